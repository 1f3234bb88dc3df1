"""Hardware, as data. Each built-in target is a TOML file in this folder."""

import tomllib
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from lowcast.errors import InputError, did_you_mean
from lowcast.files import PathLike, read_text
from lowcast.targets.scheme import QUANTISED, Scheme

VERSION = 1
_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Target:
    name: str
    description: str = ""
    precisions: tuple[str, ...] = ("fp16", "bf16", *QUANTISED)
    float32_ops: tuple[str, ...] = ()
    flush_subnormals: bool = False
    quantisation: Scheme = field(default_factory=Scheme)


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def load_target(source: PathLike) -> Target:
    """A built-in target by name, or a TOML file."""
    path = _FOLDER / f"{source}.toml" if source in built_in_names() else Path(source)
    if not path.suffix and not path.exists():
        names = built_in_names()
        raise InputError(
            f"There is no target '{source}'. Give one of {', '.join(names)}, or a TOML file."
            + did_you_mean(str(source), names)
        )
    try:
        table = tomllib.loads(read_text(path, "target"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"The target {path} is not valid TOML: {error}.") from error
    if table.pop("version", None) != VERSION:
        raise InputError(f"The target {path} must say `version = {VERSION}`, the format that this lowcast reads.")
    target: Target = _filled(Target(path.stem), table, path)
    for precision in set(target.precisions) - set(known := Target("").precisions):
        raise InputError(f"The target {path} has an unknown precision '{precision}'.{did_you_mean(precision, known)}")
    return target


def _filled(defaults: Any, table: dict[str, Any], path: Path) -> Any:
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
    if is_dataclass(kind) and isinstance(value, dict):
        return _filled(getattr(defaults, key), value, path)
    if type(value) is not kind:
        wanted = {tuple: "a list of strings", bool: "true or false", str: "a string", int: "a number"}.get(
            kind, "a table"
        )
        raise InputError(f"In the target {path}, '{key}' must be {wanted}, not {value!r}.")
    return value
