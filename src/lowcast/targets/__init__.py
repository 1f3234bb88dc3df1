"""Hardware, as data. Each built-in target is a TOML file in this folder."""

import os
import tomllib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from lowcast.support.errors import InputError, as_known, did_you_mean
from lowcast.support.files import PathLike, not_valid, read_text
from lowcast.targets.compute import BUILT_IN, INPUT_TYPES, ComputeType, Support
from lowcast.targets.scheme import QUANTISED, Scheme

VERSION = 1
_FOLDER = Path(__file__).parent
_ENTRIES = {"inputs": Support(), "compute_types": ComputeType()}


@dataclass(frozen=True)
class Target:
    name: str
    description: str = ""
    precisions: tuple[str, ...] = ("fp16", "bf16", *QUANTISED)
    float32_ops: tuple[str, ...] = ()
    flush_subnormals: bool = False
    rounds_between_nodes: bool = True
    unknown: tuple[str, ...] = ()
    quantisation: Scheme = field(default_factory=Scheme)
    inputs: Mapping[str, Support] = field(default_factory=dict)
    compute_types: Mapping[str, ComputeType] = field(default_factory=dict)


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def load_target(source: PathLike) -> Target:
    """A built-in target by name, or a TOML file."""
    names, exists = built_in_names(), os.path.lexists(source)
    name = str(source) if exists else as_known(str(source), names)
    path = _FOLDER / f"{name}.toml" if isinstance(source, str) and name in names else Path(source)
    if not path.suffix and not exists:
        raise InputError(
            f"There is no target '{source}'. Give one of {', '.join(names)}, or a TOML file."
            + did_you_mean(str(source), names)
        )
    if not (text := read_text(path, "target")).strip():
        raise InputError(f"The target {path} is empty. Start from a built-in one, or from `lowcast probe`.")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The target {path} {not_valid('TOML', text, error)}") from error
    table = _keyed(table, ["version"], path)
    if table.pop("version", None) != VERSION:
        raise InputError(f"The target {path} must say `version = {VERSION}`, the format that this lowcast reads.")
    target: Target = _filled(Target(path.stem), table, path)
    known = Target("").precisions
    target = replace(target, precisions=tuple(as_known(precision, known) for precision in target.precisions))
    for precision in sorted(set(target.precisions) - set(known)):
        raise InputError(f"The target {path} has an unknown precision '{precision}'.{did_you_mean(precision, known)}")
    known_types = BUILT_IN | dict(target.compute_types)
    inputs = _keyed(target.inputs, INPUT_TYPES, path)
    return replace(
        target,
        float32_ops=_op_types(target.float32_ops),
        inputs={kind: _checked(kind, each, known_types, path) for kind, each in inputs.items()},
    )


def _op_types(names: tuple[str, ...]) -> tuple[str, ...]:
    """In ONNX's letter case. Any other name may be a vendor's op."""
    standard = {schema.name for schema in onnx.defs.get_all_schemas()}
    return tuple(name if name in standard else as_known(name, standard) for name in names)


def _keyed(table: Mapping[str, Any], known: Collection[str], path: Path) -> dict[str, Any]:
    """The table with its keys spelled as they are known."""
    keys = [as_known(key, known) for key in table]
    for key in (key for key, count in Counter(keys).items() if count > 1):
        raise InputError(f"The target {path} gives '{key}' twice. Keep one.")
    return dict(zip(keys, table.values(), strict=True))


def _checked(kind: str, support: Support, known: dict[str, ComputeType], path: Path) -> Support:
    """Without a default, the most exact type is it."""
    where = f"In the target {path}, [inputs.{kind}]"
    if kind not in INPUT_TYPES or not support.compute_types:
        raise InputError(f"{where} must name one of {', '.join(INPUT_TYPES)}, and list its compute_types.")
    support = Support(
        tuple(as_known(name, known) for name in support.compute_types),
        as_known(support.default, known),
        {variable: as_known(str(name), known) for variable, name in support.environment.items()},
    )
    for name in support.compute_types:
        if name not in known or not known[name].takes(kind):
            fitting = [each for each, unit in known.items() if unit.takes(kind)]
            raise InputError(f"{where} cannot have the compute type '{name}'. Choose from {', '.join(fitting)}.")
    for name in (support.default, *support.environment.values()):
        if name != "" and name not in support.compute_types:
            raise InputError(f"{where} uses {name!r}, which is not among its compute_types.")
    return replace(support, default=support.default or support.compute_types[-1])


def _filled(defaults: Any, table: dict[str, Any], path: Path) -> Any:
    table = _keyed(table, [each.name for each in fields(defaults)], path)
    try:
        return replace(defaults, **{key: _field(key, value, defaults, path) for key, value in table.items()})
    except ValueError as error:
        raise InputError(f"In the target {path}, {error}") from error


def _field(key: str, value: Any, defaults: Any, path: Path) -> Any:
    known = [each.name for each in fields(defaults)]
    if key not in known:
        raise InputError(f"The target {path} has an unknown key '{key}'.{did_you_mean(key, known)}")
    kind = type(getattr(defaults, key))
    if kind is tuple and isinstance(value, list) and all(isinstance(item, str) for item in value):
        return tuple(value)
    if key in _ENTRIES and isinstance(defaults, Target) and isinstance(value, dict):
        if all(isinstance(entry, dict) for entry in value.values()):
            return {name: _filled(_ENTRIES[key], entry, path) for name, entry in value.items()}
        raise InputError(f"In the target {path}, write each entry of '{key}' as a table, [{key}.NAME].")
    if is_dataclass(kind) and isinstance(value, dict):
        return _filled(getattr(defaults, key), value, path)
    if type(value) is not kind:
        wanted = {tuple: "a list of strings", bool: "true or false", str: "a string", int: "a number"}.get(
            kind, "a table"
        )
        raise InputError(f"In the target {path}, '{key}' must be {wanted}, not {value!r}.")
    return value.strip().lower() if kind is str and isinstance(defaults, Scheme | ComputeType) else value
