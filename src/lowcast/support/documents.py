"""Turn a parsed JSON, TOML or YAML document into dataclasses, with errors that its author can act on.

pydantic does the checking. This module adds what files written by hand need: keys in any letter case, a suggestion
for a misspelt key, and one plain sentence for the first thing that is wrong.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BeforeValidator, ConfigDict, TypeAdapter, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticKnownError

from lowcast.support.errors import as_known, did_you_mean

T = TypeVar("T")

_EXPECTED_BY_ERROR_PREFIX = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "a string",
    "tuple": "a list",
    "dict": "a table",
    "dataclass": "a table",
}


def _in_lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _refuse_text_and_truth(value: Any) -> Any:
    if isinstance(value, str | bool):
        raise PydanticKnownError("int_type")
    return value


AnyCase = BeforeValidator(_in_lower_case)
"""Marks a field that holds one of our own words, which may be written in any letter case."""
WholeNumber = Annotated[int, BeforeValidator(_refuse_text_and_truth)]
"""17 or 17.0, but not "17" or true."""


class Document:
    """The base of a dataclass that `bind` fills. Its `__post_init__` may raise ValueError to refuse a value."""

    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(arbitrary_types_allowed=True)

    @model_validator(mode="before")
    @classmethod
    def _respell_keys(cls, table: Any) -> Any:
        if not isinstance(table, Mapping):
            return table
        known = [field.name for field in fields(cls)]  # type: ignore[arg-type]
        table = with_known_keys(table, known)
        for key in table:
            if key not in known:
                raise ValueError(f"it has an unknown key '{key}'.{did_you_mean(key, known)}")
        return table


def with_known_keys(table: Mapping[Any, T], known: Collection[str]) -> dict[str, T]:
    """Return the table with each key spelt as it is in `known`, if only case or separators differ."""
    respelt: dict[str, T] = {}
    for written, value in table.items():
        key = as_known(str(written), known)
        if key in respelt:
            raise ValueError(f"it gives '{key}' twice. Keep one.")
        respelt[key] = value
    return respelt


def bind(kind: type[T], document: Any, *, explain: Callable[[ErrorDetails], str] | None = None) -> T:
    """Build a dataclass from plain data, or raise ValueError with a sentence that starts in lower case.

    For a format that has terms of its own, `explain` words that sentence instead.
    """
    try:
        result: T = _adapter(kind).validate_python(document)  # type: ignore[arg-type]
    except ValidationError as error:
        raise ValueError((explain or _explain)(error.errors()[0])) from error
    return result


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _explain(error: ErrorDetails) -> str:
    path = [str(part) for part in error["loc"]]
    if error["type"] == "value_error":
        return f"{_within(path)}{error['ctx']['error']}"
    if not path:
        return f"it must be a table, not {shown(error['input'])}."
    *parents, key = path
    if error["type"] == "missing":
        return f"{_within(parents)}it lacks '{key}'."
    return f"{_within(parents)}'{key}' must be {expectation(error)}, not {shown(error['input'])}."


def expectation(error: ErrorDetails) -> str:
    """Say what a value should have been, as in "a whole number"."""
    if error["type"] == "literal_error":
        return "one of " + str(error["ctx"]["expected"]).replace("'", "").replace(" or ", ", ")
    fallback = error["msg"].removeprefix("Input should be ")
    return _EXPECTED_BY_ERROR_PREFIX.get(error["type"].partition("_")[0], fallback)


def _within(path: list[str]) -> str:
    return f"in {'.'.join(path)}, " if path else ""


def shown(value: Any) -> str:
    """Quote a value for a message, but never a list or a table, since YAML's aliases can make one enormous."""
    if isinstance(value, Mapping):
        return "a table"
    if isinstance(value, list | tuple):
        return "a list"
    return "nothing" if value is None else repr(value)[:80]
