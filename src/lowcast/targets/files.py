"""Read a target from TOML. Each built-in target is a file in this folder."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from lowcast.formats.precisions import LADDERS
from lowcast.support.documents import bind, with_known_keys
from lowcast.support.errors import InputError, as_known, did_you_mean
from lowcast.support.files import PathLike, not_valid, read_text
from lowcast.targets.compute import INPUT_TYPES, REFERENCE, ComputeType, Support
from lowcast.targets.ops import FUSED_SINCE
from lowcast.targets.target import Target

VERSION = 1
_MATRIX_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FOLDER = Path(__file__).parent


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def load_target(source: PathLike) -> Target:
    """Load a built-in target by its name, or any other by the path of its file."""
    path = _locate(source)
    text = read_text(path, "target")
    if not text.strip():
        raise InputError(f"The target {path} is empty. Start from a built-in one, or from `lowcast probe`.")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The target {path} {not_valid('TOML', text, error)}") from error
    try:
        return _parse(table, default_name=path.stem)
    except ValueError as error:
        raise InputError(f"Cannot use the target {path}: {error}") from error


def _locate(source: PathLike) -> Path:
    names = built_in_names()
    exists = os.path.lexists(source)
    # A file of the user's wins over a loose spelling of a built-in name, but not over the exact name.
    name = str(source) if exists else as_known(str(source), names)
    if isinstance(source, str) and name in names:
        return _FOLDER / f"{name}.toml"
    if not exists and not Path(source).suffix:
        hint = did_you_mean(str(source), names)
        raise InputError(f"There is no target '{source}'. Give one of {', '.join(names)}, or a TOML file.{hint}")
    return Path(source)


def _parse(table: dict[str, Any], default_name: str) -> Target:
    table = with_known_keys(table, ["version", "name"])
    if table.pop("version", None) != VERSION:
        raise ValueError(f"it must say `version = {VERSION}`, the format that this lowcast reads.")
    target = bind(Target, {"name": default_name} | table)
    if target.backend.startswith("cmd:"):
        raise ValueError("a target cannot name a command as its backend. Give that to `lowcast compare --backend`.")
    op_inputs = with_known_keys(target.op_inputs, _MATRIX_OPS)
    if unknown := op_inputs.keys() - _MATRIX_OPS:
        raise ValueError(f"[op_inputs.{min(unknown)}] must name one of {', '.join(_MATRIX_OPS)}.")
    known = target.known_compute_types
    return replace(
        target,
        precisions=tuple(map(_known_precision, target.precisions)),
        float32_ops=_in_onnx_spelling(target.float32_ops),
        inputs=_checked_inputs("inputs", target.inputs, known),
        op_inputs={name: _checked_inputs(f"op_inputs.{name}", table, known) for name, table in op_inputs.items()},
        fuse=tuple(map(_fusable, target.fuse)),
    )


def _known_precision(written: str) -> str:
    name = as_known(written, LADDERS)
    if name not in LADDERS:
        raise ValueError(f"it has an unknown precision '{written}'.{did_you_mean(written, LADDERS)}")
    return name


def _fusable(written: str) -> str:
    name = as_known(written, FUSED_SINCE)
    if name not in FUSED_SINCE:
        raise ValueError(f"it cannot fuse '{written}'. Choose from {', '.join(FUSED_SINCE)}.")
    return name


def _in_onnx_spelling(op_types: tuple[str, ...]) -> tuple[str, ...]:
    """A name that ONNX does not know stays as it is, since it may be a vendor's op."""
    standard = {schema.name for schema in onnx.defs.get_all_schemas()} if op_types else set()
    return tuple(name if name in standard else as_known(name, standard) for name in op_types)


def _checked_inputs(key: str, table: Mapping[str, Support], known: dict[str, ComputeType]) -> dict[str, Support]:
    by_type = with_known_keys(table, INPUT_TYPES)
    return {kind: _checked_support(f"[{key}.{kind}]", kind, support, known) for kind, support in by_type.items()}


def _checked_support(where: str, input_type: str, support: Support, known: dict[str, ComputeType]) -> Support:
    """Check one [inputs.TYPE] table. If it names no default, the most exact compute type becomes it."""
    if input_type not in INPUT_TYPES or not support.compute_types:
        raise ValueError(f"{where} must name one of {', '.join(INPUT_TYPES)}, and list its compute_types.")
    offered = tuple(as_known(name, known) for name in support.compute_types)
    default = as_known(support.default, known) or offered[-1]
    environment = {variable: as_known(name, known) for variable, name in support.environment.items()}
    fitting = [name for name, compute_type in known.items() if compute_type.takes(input_type)]
    for name in offered:
        if name not in fitting:
            raise ValueError(f"{where} cannot have the compute type '{name}'. Choose from {', '.join(fitting)}.")
    for name in (default, *(each for each in environment.values() if each != REFERENCE)):
        if name not in offered:
            raise ValueError(f"{where} uses {name!r}, which is not among its compute_types.")
    return Support(offered, default, environment)
