"""Plans as JSON, with their arrays in an .npz beside it."""

import hashlib
import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx

from lowcast.data.readers import read_tensors
from lowcast.data.writers import write_npz
from lowcast.formats.arrays import Array, Tensors
from lowcast.formats.floats import FLOAT32, HALF_FORMATS
from lowcast.plan import FULL, PRECISIONS, TABLES, Plan
from lowcast.support.errors import InputError, as_known, did_you_mean
from lowcast.support.files import as_written, read_json, together, write_text
from lowcast.targets.scheme import Scheme

VERSION = 1
_KINDS: dict[Any, str] = {str: "a string", int: "a whole number", float: "a number", bool: "true or false"}
_KINDS |= {list: "a list", dict: "an object"}
_ONLY_HALF, _ONLY_QUANTISED = ("rescales",), ("scheme", "smoothing", "ranges", "weights", "rest")
_WORDS = ("precision", "kind", "placement", "activations")
_Entry = TypeVar("_Entry")


def arrays_path(path: Path) -> Path:
    return path.with_suffix(".npz")


def as_document(plan: Plan) -> dict[str, Any]:
    document = {"version": VERSION} | {each.name: getattr(plan, each.name) for each in fields(plan)}
    for table in TABLES:
        entries = getattr(plan, table).items()
        document[table] = {
            key: {k: v for k, v in vars(e).items() if not isinstance(v, np.ndarray)} for key, e in entries
        }
    document |= {"folds": list(plan.folds), "scheme": asdict(plan.scheme), "rest": plan.rest and as_document(plan.rest)}
    return {key: value for key, value in document.items() if key not in _foreign_keys(plan.precision)}


def _foreign_keys(precision: object) -> tuple[str, ...]:
    return _ONLY_QUANTISED if precision in HALF_FORMATS else _ONLY_HALF


def save_plan(plan: Plan, path: Path) -> None:
    arrays = {
        f"{table}/{key}/{name}": array
        for table in TABLES
        for key, entry in getattr(plan, table).items()
        for name, array in vars(entry).items()
        if isinstance(array, np.ndarray)
    }
    document = as_document(plan)
    with together():
        if arrays:
            write_npz(arrays_path(path), arrays)
            document["arrays_sha256"] = _digest(as_written(arrays_path(path)))
        write_text(path, json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def load_plan(path: Path) -> Plan:
    try:
        document, arrays = _in_our_case(read_json(path, "plan"), Plan, "version", "arrays_sha256"), {}
        if isinstance(document, dict) and (digest := document.pop("arrays_sha256", None)):
            if not arrays_path(path).is_file() or _digest(arrays_path(path)) != str(digest).lower():
                raise ValueError(
                    f"its arrays, {arrays_path(path)}, are missing or from another plan. Keep the two together."
                )
            arrays = read_tensors(arrays_path(path))
        return _parse(document, arrays)
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"Cannot use the plan {path}: {error}") from error


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _in_our_case(entry: Any, kind: Any, *also: str) -> Any:
    """Keys and fixed words may be in any letter case. The names of nodes and tensors are the model's, and may not."""
    if not isinstance(entry, dict):
        return entry
    known, spelled = [*(each.name for each in fields(kind)), *also], {}
    for written, value in entry.items():
        if (key := as_known(written, known)) in spelled:
            raise ValueError(f"it gives '{key}' twice. Keep one.")
        spelled[key] = value.strip().lower() if key in _WORDS and isinstance(value, str) else value
    return spelled


def _parse(document: Any, arrays: Tensors) -> Plan:
    document = _in_our_case(document, Plan, "version")
    if not isinstance(document, dict) or "version" not in document:
        raise ValueError("it has no 'version'. Give a plan that `lowcast lower` wrote.")
    if (version := _expect(document.pop("version"), int, "version")) != VERSION:
        raise ValueError(f"it has version {version!r}, and this lowcast reads version {VERSION}. Upgrade lowcast.")
    if (precision := document.get("precision")) not in PRECISIONS:
        raise ValueError(f"'precision' is {json.dumps(precision)}, and must be one of {', '.join(PRECISIONS)}.")
    for key in filter(document.get, _foreign_keys(precision)):
        raise ValueError(f"'{key}' has no meaning in a plan for {precision}.")
    for name, kind in TABLES.items():
        table = _expect(document.get(name, {}), dict, name)
        document[name] = {key: _build(kind, entry, f"{name}/{key}", arrays) for key, entry in table.items()}
    document["scheme"] = _build(Scheme, document.get("scheme", {}), "scheme", {})
    document["rest"] = _parse(document["rest"], {}) if document.get("rest") else None
    plan = _build(Plan, document, "the plan", {})
    _check(plan)
    return plan


def _check(plan: Plan) -> None:
    if not 0 <= plan.opset <= (newest := onnx.defs.onnx_opset_version()):
        raise ValueError(f"'opset' must be from 0 to {newest}, the newest that this onnx knows.")
    allowed = (FULL, plan.precision, *(["int16"] if plan.precision == "int8" else []))
    for name, choice in plan.nodes.items():
        if choice.precision not in allowed:
            raise ValueError(f"node '{name}' has precision '{choice.precision}'; use one of {', '.join(allowed)}.")
    for name, rescale in plan.rescales.items():
        if max(abs(rescale.first), abs(rescale.second), abs(rescale.first + rescale.second)) > 126:
            raise ValueError(f"the exponents of '{name}' are beyond float32's range.")
    for name, mask in plan.masks.items():
        if not 0 < mask.magnitude <= FLOAT32.largest:
            raise ValueError(f"the magnitude of the mask '{name}' must be above 0, and within float32's range.")
    for name, each in plan.ranges.items():
        top = FLOAT32.largest
        if not (-top <= each.low <= each.high <= top and -top <= each.least <= each.most <= top):
            raise ValueError(f"the range of '{name}' must run from a float32 number to a higher one.")
    for name, smoothing in plan.smoothing.items():
        if smoothing.kind not in ("input", "scores", "values"):
            raise ValueError(f"the smoothing of '{name}' has the kind '{smoothing.kind}'; use input, scores or values.")
    if plan.rest is not None and plan.rest.precision not in HALF_FORMATS:
        raise ValueError(f"'rest' must be a plan for {' or '.join(HALF_FORMATS)}.")


def _build(kind: type[_Entry], entry: Any, where: str, arrays: Tensors) -> _Entry:
    known = {each.name: each.type for each in fields(kind)}  # type: ignore[arg-type]
    entry = _in_our_case(_expect(entry, dict, where), kind)
    for key, value in entry.items():
        if key not in known or known[key] == Array:
            raise ValueError(f"{where} has an unknown key '{key}'.{did_you_mean(key, known)}")
        if known[key] == tuple[str, ...]:
            entry[key] = tuple(_expect(name, str, key) for name in _expect(value, list, key))
        elif known[key] in _KINDS:
            entry[key] = _expect(value, known[key], key)
    entry |= {key: arrays[f"{where}/{key}"] for key in known if f"{where}/{key}" in arrays}
    try:
        return kind(**entry)
    except TypeError as error:
        raise ValueError(f"{where} lacks '{next(key for key in known if key not in entry)}'.") from error


def _expect(value: Any, kind: Any, where: str) -> Any:
    if (kind, type(value)) == (float, int) or (kind is int and type(value) is float and value.is_integer()):
        return kind(value)
    if type(value) is not kind:
        raise ValueError(f"'{where}' must be {_KINDS[kind]}, not {json.dumps(value)[:60]}.")
    return value
