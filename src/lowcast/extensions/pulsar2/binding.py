"""Read a config, with the command line's overrides, into a checked `Config`.

The overrides are written into the parsed document, and pydantic then checks that against schema.py. What it finds wrong
is worded here, with the field's place in the config and a remedy.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar, get_args

from pydantic_core import ErrorDetails

from lowcast.extensions.pulsar2.protobuf import UNKNOWN_FIELD, as_list, given_fields
from lowcast.extensions.pulsar2.schema import EVERY_TENSOR, Config, Idle
from lowcast.extensions.pulsar2.syntax import read_document
from lowcast.support.documents import bind, expectation, shown
from lowcast.support.errors import InputError, as_known, did_you_mean
from lowcast.support.files import PathLike

_INDEX = re.compile(r"\[(\d+)\]")
_URL = re.compile(r"\w\w+://")

Place = Sequence[str | int]
"""The way to a value in a document, by the names of fields and the indices of lists."""


@dataclass(frozen=True)
class Request:
    """A config, and what only its source can tell."""

    config: Config
    idle: Mapping[str, str]
    """The fields that were given but have no effect here, by dotted name, each with the reason."""
    folder: Path | None
    """The folder of the config's file, if it came from one."""

    def locate(self, name: str) -> Path:
        """Find a file that the config names: from the working folder, as Pulsar2 does, or else beside the config."""
        if _URL.match(name):
            raise InputError(f"lowcast reads only local files, not {name}. Download it, and give its path.")
        if self.folder is not None and not os.path.lexists(name) and os.path.lexists(self.folder / name):
            return self.folder / name
        return Path(name)

    def finds(self, name: str) -> bool:
        """Whether a file that the config names is on this machine."""
        return bool(name) and not _URL.match(name) and os.path.lexists(self.locate(name))


def read_request(source: PathLike | Mapping[str, Any], overrides: Mapping[str, Any]) -> Request:
    """Read a config from a file or a dict. `overrides` are by dotted name, and beat what it says."""
    path = None if isinstance(source, Mapping) else Path(source)
    document = source if path is None else read_document(path)
    for name in sorted(overrides, key=lambda name: name.count(".")):  # a whole table before the fields within it
        try:
            document = _overridden(document, _place_named(name), overrides[name])
        except IndexError as error:
            raise InputError(f"There is no field '{name}', since the config's list has no such entry.") from error
    try:
        config = bind(Config, document, explain=_explain)
    except ValueError as error:
        raise InputError(str(error)) from error
    return Request(config, dict(_idle_fields(Config, document)), path and path.parent)


def output_folder(source: PathLike | None, overrides: Mapping[str, Any]) -> Path | None:
    """Find where a build was to write, even if the rest of its config is wrong."""
    tables = [overrides]
    if source is not None:
        with suppress(InputError):
            tables.append(read_document(Path(source)))
    for table in (each for each in tables if isinstance(each, Mapping)):
        for key, value in table.items():
            if as_known(str(key), ["output_dir"]) == "output_dir":
                return Path(value) if value and isinstance(value, str) else None
    return None


class _ForTensor(Protocol):
    @property
    def tensor_name(self) -> str: ...


_Entry = TypeVar("_Entry", bound=_ForTensor)


def by_tensor(entries: Iterable[_Entry], names: Collection[str], where: str, side: str) -> dict[str, _Entry]:
    """Give each of the tensors in `names` the entry that names it, or else the DEFAULT one if there is one.

    For messages, `where` is the config's field that holds the entries, and `side` is "input" or "output".
    """
    named: dict[str, _Entry] = {}
    for entry in entries:
        name = entry.tensor_name
        if name not in names and name != EVERY_TENSOR:
            hint = did_you_mean(name, names) or f" It has {', '.join(names)}."
            raise InputError(f"{where} names '{name}', but the model has no such {side}.{hint}")
        if named.setdefault(name, entry) != entry:
            raise InputError(f"{where} has two entries for '{name}'. Merge them.")
    default = named.get(EVERY_TENSOR)
    return {name: found for name in names if (found := named.get(name, default)) is not None}


def dotted_names(message: Any = Config) -> Iterator[str]:
    """Yield the name of every field at any depth, as in "quant.input_configs[].tensor_name"."""
    for field in fields(message):
        yield field.name
        if (inner := _message_in(field.type)) is not None:
            prefix = field.name if inner is field.type else f"{field.name}[]"
            yield from (f"{prefix}.{name}" for name in dotted_names(inner))


def _message_in(annotation: Any) -> Any:
    """Return the dataclass of a field that holds a table or a list of tables, and None for any other field."""
    if is_dataclass(annotation):
        return annotation
    arguments = get_args(annotation)
    return _message_in(arguments[0]) if arguments else None


def _place_named(override: str) -> Place:
    """Read an override's name, such as "quant.input_configs[0].calibration_size"."""
    known = list(dotted_names())
    if "[]" in override or as_known(_INDEX.sub("[]", override), known) not in known:
        hint = did_you_mean(override, known)
        if "[]" in hint:
            hint = " Fields inside a list can be set only in the config."
        raise InputError(f"There is no option or field '{override}'.{hint}")
    steps = _INDEX.sub(r".\1", override).split(".")
    return [int(step) if step.isdecimal() else step for step in steps]


def _overridden(document: Any, place: Place, value: Any) -> Any:
    """Return a copy of the document that has the value at that place. A table that is missing on the way is added."""
    if not place:
        return value
    step, *rest = place
    if isinstance(step, int):
        items = [] if document is None else as_list(document)
        items[step] = _overridden(items[step], rest, value)
        return items
    if not isinstance(document, Mapping | None):
        return document  # which the schema will refuse
    table = dict(document or {})
    present = None
    for key in list(table):
        if as_known(str(key), [step]) == step:
            present = table.pop(key)
    return table | {step: _overridden(present, rest, value)}


def _idle_fields(message: Any, table: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted name and the reason of each field in a valid table that has no effect here."""
    given = given_fields(message, table)
    for field in fields(message):
        if field.name not in given:
            continue
        for mark in get_args(field.type):
            if isinstance(mark, Idle):
                yield prefix + field.name, mark.why
        if (inner := _message_in(field.type)) is not None:
            for item in as_list(given[field.name]):
                yield from _idle_fields(inner, item, f"{prefix}{field.name}.")


def _explain(error: ErrorDetails) -> str:
    place = error["loc"]
    if error["type"] == "missing":
        return f"{_spelled(place[:-1])} needs the field '{place[-1]}'."
    if error["type"] == UNKNOWN_FIELD:
        key = error["ctx"]["key"]
        return f"{_spelled(place)} has no field '{key}'.{_suggestion(key, error['ctx']['known'])}"
    if error["type"] == "value_error":
        return f"{_spelled(place)} {error['ctx']['error']}"
    return f"{_spelled(place)} must be {expectation(error)}, not {shown(error['input'])}."


def _suggestion(key: str, known: Sequence[str]) -> str:
    """Suggest a near name in the same table, or else the table in which the key belongs, or else list the fields."""
    # What a processor calls mean and std, a calibration set calls calibration_mean and calibration_std.
    prefixed = [name for name in known if name.endswith(key)]
    if near := did_you_mean(key, known) or did_you_mean(f"calibration_{key}", prefixed):
        return near
    for name in dotted_names():
        if name.rpartition(".")[2] == key:
            return f" It belongs at '{name}'."
    return f" It has {', '.join(known)}."


def _spelled(place: Place) -> str:
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).removeprefix(".")
    return f"The config's '{name}'" if name else "The config"
