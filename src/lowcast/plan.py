"""A plan: every decision about how to lower one model, each with its reason, as data that users can edit."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

from lowcast.errors import InputError, did_you_mean
from lowcast.files import PathLike, read_text, write_text
from lowcast.numerics.formats import HALF_FORMATS

VERSION = 1
FULL = "fp32"


@dataclass(frozen=True)
class Choice:
    """The precision of one node."""

    precision: str
    reason: str = ""


@dataclass(frozen=True)
class Rescale:
    """A matrix op's operands are multiplied by these powers of two, and its result is divided back in float32."""

    first: int
    second: int
    reason: str = ""


@dataclass(frozen=True)
class Mask:
    """A constant's entries beyond `magnitude` are cut down to it, keeping their sign."""

    magnitude: float
    reason: str = ""


@dataclass(frozen=True)
class Plan:
    """Nodes take `precision` unless `nodes` says otherwise. Applying a plan needs no data."""

    precision: str
    opset: int = 0
    """The model is raised to this opset if it is older."""
    lower_io: bool = False
    folds: tuple[str, ...] = ()
    """BatchNormalization nodes to fold."""
    masks: Mapping[str, Mask] = field(default_factory=dict)
    rescales: Mapping[str, Rescale] = field(default_factory=dict)
    nodes: Mapping[str, Choice] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in _TABLES:
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @property
    def kept(self) -> set[str]:
        """The nodes that stay in float32."""
        return {name for name, choice in self.nodes.items() if choice.precision == FULL}

    def to_dict(self) -> dict[str, Any]:
        plain = {each.name: getattr(self, each.name) for each in fields(self)}
        tables = {name: {key: asdict(entry) for key, entry in plain[name].items()} for name in _TABLES}
        return {"version": VERSION} | plain | {"folds": list(self.folds)} | tables

    def save(self, path: PathLike) -> None:
        write_text(Path(path), json.dumps(self.to_dict(), indent=1, ensure_ascii=False) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> "Plan":
        try:
            return _parse(json.loads(read_text(Path(path), "plan")))
        except (ValueError, RecursionError) as error:
            raise InputError(f"Cannot use the plan {path}: {error}") from error


_TABLES: dict[str, type] = {"masks": Mask, "rescales": Rescale, "nodes": Choice}
_KINDS = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_Entry = TypeVar("_Entry")


def _parse(document: Any) -> Plan:
    if not isinstance(document, dict) or "version" not in document:
        raise ValueError("it has no 'version'. Give a plan that `lowcast lower` wrote.")
    if (version := document.pop("version")) != VERSION:
        raise ValueError(f"it has version {version!r}, and this lowcast reads version {VERSION}. Upgrade lowcast.")
    for name, kind in _TABLES.items():
        table = _expect(document.get(name, {}), dict, name)
        document[name] = {key: _build(kind, entry, f"{name}.{key}") for key, entry in table.items()}
    document["folds"] = tuple(_expect(name, str, "folds") for name in _expect(document.get("folds", []), list, "folds"))
    plan = _build(Plan, document, "the plan")
    if plan.precision not in HALF_FORMATS:
        raise ValueError(f"'precision' is '{plan.precision}', and must be one of {', '.join(HALF_FORMATS)}.")
    for name, choice in plan.nodes.items():
        if choice.precision not in (FULL, plan.precision):
            raise ValueError(f"node '{name}' has precision '{choice.precision}'; use '{FULL}' or '{plan.precision}'.")
    for name, rescale in plan.rescales.items():
        if max(abs(rescale.first), abs(rescale.second), abs(rescale.first + rescale.second)) > 126:
            raise ValueError(f"the exponents of '{name}' are beyond float32's range.")
    for name, mask in plan.masks.items():
        if not mask.magnitude > 0:
            raise ValueError(f"the magnitude of the mask '{name}' must be above 0.")
    return plan


def _build(kind: type[_Entry], entry: Any, where: str) -> _Entry:
    known = {each.name: each.type for each in fields(kind)}  # type: ignore[arg-type]
    for key, value in _expect(entry, dict, where).items():
        if key not in known:
            raise ValueError(f"{where} has an unknown key '{key}'.{did_you_mean(key, known)}")
        if known[key] in _KINDS:
            _expect(value, known[key], key)
    try:
        return kind(**entry)
    except TypeError as error:
        raise ValueError(f"{where} lacks '{next(key for key in known if key not in entry)}'.") from error


def _expect(value: Any, kind: Any, where: str) -> Any:
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise ValueError(f"'{where}' must be {_KINDS[kind]}, not {json.dumps(value)[:60]}.")
    return value
