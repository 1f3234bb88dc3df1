"""Check a document against the schema, as leniently as protobuf's JSON reader, and make a Config of it."""

import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, TypeVar, get_args, get_origin

from lowcast.extensions.pulsar2.schema import Config, Idle, Numbered
from lowcast.extensions.pulsar2.syntax import read_document
from lowcast.support.errors import InputError, did_you_mean
from lowcast.support.files import PathLike

_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a table"}
_EVERY = "DEFAULT"


@dataclass(frozen=True)
class Request:
    config: Config
    idle: Mapping[str, str]
    """The fields given that have no effect here, and why."""
    folder: Path | None
    """The config file's."""

    def locate(self, name: str) -> Path:
        """Relative to the working folder, as in Pulsar2, or failing that to the config's."""
        if re.match(r"\w\w+://", name):
            raise InputError(f"lowcast reads only local files, not {name}. Download it, and give its path.")
        beside = None if self.folder is None or os.path.lexists(name) else self.folder / name
        return beside if beside is not None and os.path.lexists(beside) else Path(name)


def read_request(source: PathLike | Mapping[str, Any], overrides: Mapping[str, Any]) -> Request:
    """`overrides` are by dotted name, and beat the document."""
    path = None if isinstance(source, Mapping) else Path(source)
    document = source if path is None else read_document(path)
    binder = _Binder({_key(name): (name, item) for name, item in overrides.items()})
    config = binder.table(Config, document, "")
    for name, _ in binder.overrides.values():
        hint = did_you_mean(name, _dotted_names(Config, ""))
        hint = " Fields inside a list can be set only in the config." if "[]" in hint else hint
        raise InputError(f"There is no option or field '{name}'.{hint}")
    return Request(config, binder.idle, path and path.parent)


class _ForTensor(Protocol):
    @property
    def tensor_name(self) -> str: ...


_Entry = TypeVar("_Entry", bound=_ForTensor)


def by_tensor(entries: Iterable[_Entry], names: Collection[str], where: str, side: str) -> dict[str, _Entry]:
    """The entry that names each tensor, or else the one for all."""
    named: dict[str, _Entry] = {}
    for entry in entries:
        if (name := entry.tensor_name) not in (*names, _EVERY):
            hint = did_you_mean(name, names) or f" It has {', '.join(names)}."
            raise InputError(f"{where} names '{name}', but the model has no such {side}.{hint}")
        if named.setdefault(name, entry) != entry:
            raise InputError(f"{where} has two entries for '{name}'. Merge them.")
    return {name: found for name in names if (found := named.get(name, named.get(_EVERY))) is not None}


@dataclass
class _Binder:
    overrides: dict[str, tuple[str, Any]]
    """Those not yet used."""
    idle: dict[str, str] = field(default_factory=dict)

    def table(self, kind: Any, item: Any, path: str) -> Any:
        if not isinstance(item, Mapping):
            raise InputError(f"{_place(path)} must be a table of fields, not {_shown(item)}.")
        known, prefix = {_key(each.name): each for each in fields(kind)}, f"{path}." if path else ""
        given: dict[str, Any] = {}
        for name, value in item.items():
            if _key(str(name)) not in known:
                raise InputError(f"{_place(path)} has no field '{name}'.{_suggestion(str(name), kind)}")
            if given.setdefault(_key(str(name)), value) is not value:
                raise InputError(f"{_place(path)} has '{name}' twice, in different spellings. Keep one.")
        found = {}
        for key, each in known.items():
            _, value = self.overrides.pop(_key(prefix + each.name), (None, given.get(key)))
            if value is None and is_dataclass(each.type):
                value = {}  # overrides may still reach into it
            bound = None if value is None else self._value(each.type, value, prefix + each.name)
            if bound is not None:
                found[each.name] = bound
            elif each.default is MISSING and each.default_factory is MISSING:
                raise InputError(f"{_place(path)} needs the field '{each.name}'.")
        return kind(**found)

    def _value(self, kind: Any, item: Any, path: str) -> Any:
        kind, *marks = get_args(kind) if get_origin(kind) is Annotated else (kind,)
        self.idle |= {re.sub(r"\[\d+\]", "", path): mark.why for mark in marks if isinstance(mark, Idle)}
        if is_dataclass(kind):
            return self.table(kind, item, path)
        if get_origin(kind) is tuple:
            items = item if isinstance(item, list | tuple) else [item]
            return tuple(self._value(get_args(kind)[0], each, f"{path}[{at}]") for at, each in enumerate(items))
        if get_origin(kind) is Literal:
            numbered = next((mark.words for mark in marks if isinstance(mark, Numbered)), None)
            return _word(get_args(kind), numbered or get_args(kind), item, path)
        return _plain(get_origin(kind) or kind, item, path)


def _word(words: tuple[Any, ...], numbered: tuple[Any, ...], item: Any, path: str) -> Any:
    """None for the default."""
    text = _shown(item).strip("'")
    text = str(numbered[int(text)]) if text.isdecimal() and int(text) < len(numbered) else text
    if not text or text.lower() in ("defaultdatatype", "defaultlayout"):
        return None
    for word in words:
        if str(word).lower() == text.lower():
            return word
    offered = [str(word) for word in words if word != ""]
    raise InputError(f"{_place(path)} must be one of {', '.join(offered)}, not {text}.{did_you_mean(text, offered)}")


def _plain(kind: type, item: Any, path: str) -> Any:
    if kind is dict and isinstance(item, Mapping):
        return dict(item)
    if kind is str and isinstance(item, str | int | os.PathLike) and "\0" not in str(item) and type(item) is not bool:
        return str(item)  # exporters number their tensors, and YAML reads such a name as a number
    if kind is bool and isinstance(item, int | str) and str(item).lower() in _TRUTH:
        return _TRUTH[str(item).lower()]
    if kind in (int, float) and isinstance(item, int | float | str) and not isinstance(item, bool):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := float(item)) and (kind is float or number.is_integer()):
                return kind(number)
    raise InputError(f"{_place(path)} must be {_KINDS[kind]}, not {_shown(item)}.")


def _suggestion(name: str, kind: Any) -> str:
    here = [each.name for each in fields(kind)]
    elsewhere = [each for each in _dotted_names(Config, "") if each.rpartition(".")[2] == name]
    near = did_you_mean(name, here) or did_you_mean(f"calibration_{name}", [n for n in here if n.endswith(name)])
    return near or (f" It belongs at '{elsewhere[0]}'." if elsewhere else f" It has {', '.join(here)}.")


def _dotted_names(kind: Any, prefix: str) -> Iterator[str]:
    for each in fields(kind):
        yield prefix + each.name
        for inner in filter(is_dataclass, (each.type, *get_args(each.type))):
            yield from _dotted_names(inner, f"{prefix}{each.name}{'' if inner is each.type else '[]'}.")


def _key(name: str) -> str:
    """Protobuf also takes names in camel case."""
    return name.replace("_", "").replace("-", "").lower()


def _place(path: str) -> str:
    return f"The config's '{path}'" if path else "The config"


def _shown(item: Any) -> str:
    """Never a whole list, which YAML's aliases can make enormous."""
    if isinstance(item, Mapping | list | tuple):
        return "a table" if isinstance(item, Mapping) else "a list"
    return "nothing" if item is None else repr(item)[:80]
