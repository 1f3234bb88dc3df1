"""Field types that make pydantic as lenient as protobuf's JSON reader, for which Pulsar2's configs are written.

Names may be in camel case, and null stands for a field's default. A number may be quoted, an enum's value may be given
by its number, and a single item may stand for a list of one.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BeforeValidator, FailFast, FiniteFloat, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema, PydanticCustomError, PydanticKnownError, PydanticUseDefault, core_schema

from lowcast.support.documents import shown
from lowcast.support.errors import as_known, did_you_mean

T = TypeVar("T")

UNKNOWN_FIELD = "unknown_field"
"""The type of the error for a key that a message does not have. Its context holds that `key` and the `known` ones."""
_WORDS_FOR_THE_DEFAULT = ("", "defaultdatatype", "defaultlayout")


class Message:
    """The base of a dataclass that stands for a protobuf message, which is a table in a config."""

    @model_validator(mode="before")
    @classmethod
    def _given_fields(cls, table: Any) -> Any:
        return given_fields(cls, table) if isinstance(table, Mapping) else table


def given_fields(message: Any, table: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the table's entries that are not null, under the names that the message's dataclass has for them."""
    known = [field.name for field in fields(message)]
    given: dict[str, Any] = {}
    for written, value in table.items():
        name = as_known(str(written), known)
        if name not in known:
            raise PydanticCustomError(UNKNOWN_FIELD, "unknown field", {"key": name, "known": known})
        if given.setdefault(name, value) is not value:
            raise ValueError(f"has '{written}' twice, in different spellings. Keep one.")
    return {name: value for name, value in given.items() if value is not None}


@dataclass(frozen=True)
class Enum:
    """Marks a Literal as an enum, whose words may be written in any letter case or as their numbers."""

    by_number: tuple[str, ...] = ()
    """The word for each number from 0, if not the Literal's own in order. An empty word means the default."""

    def __get_pydantic_core_schema__(self, literal: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_before_validator_function(partial(self._word, get_args(literal)), handler(literal))

    def _word(self, words: tuple[Any, ...], value: Any) -> Any:
        text = shown(value).strip("' ").removesuffix(".0")
        by_number = self.by_number or words
        if text.isdecimal() and int(text) < len(by_number):
            text = str(by_number[int(text)])
        if text.lower() in _WORDS_FOR_THE_DEFAULT:
            raise PydanticUseDefault
        for word in words:
            if str(word).lower() == text.lower():
                return word
        offered = [str(word) for word in words if word != ""]
        raise ValueError(f"must be one of {', '.join(offered)}, not {text}.{did_you_mean(text, offered)}")


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> str:
    """Exporters number their tensors, and YAML reads such a name as a number."""
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or "\0" in str(value):
        raise PydanticKnownError("string_type")
    return str(value)


def _as_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise PydanticKnownError("float_type")
    if isinstance(value, str):
        with suppress(ValueError):  # pydantic refuses the text, and says what it expected
            return float(value)
    return value


def _as_integer(value: Any) -> Any:
    if isinstance(value, bool):
        raise PydanticKnownError("int_type")
    number = _as_number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


Text = Annotated[str, BeforeValidator(_as_text)]
Integer = Annotated[int, BeforeValidator(_as_integer)]
Number = Annotated[FiniteFloat, BeforeValidator(_as_number)]
Repeated = Annotated[tuple[T, ...], FailFast(), BeforeValidator(as_list)]
Struct = dict[Any, Any]
"""A table whose keys are not checked."""
