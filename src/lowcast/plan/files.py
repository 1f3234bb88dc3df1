"""Plans as JSON, with their arrays in an .npz beside it.

Version 2 added `formats`, and lets any node take any precision. A plan that was read from version 1 is written as
version 1 again, so that it stays what its author stored.
"""

import hashlib
import json
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from lowcast.data.readers import read_tensors
from lowcast.data.writers import write_npz
from lowcast.formats.arrays import Tensors
from lowcast.formats.floats import FLOAT32
from lowcast.formats.precisions import FULL, LADDERS, Precision, half_ladders
from lowcast.plan import TABLES, Plan, Range, Weights, built_in_precisions, named_precisions, names_in_use, with_formats
from lowcast.support.documents import bind, with_known_keys
from lowcast.support.errors import InputError, did_you_mean
from lowcast.support.files import as_written, read_json, together, write_text
from lowcast.targets.scheme import Scheme, meanings_of

VERSION = 2
_FIELDS = [field.name for field in fields(Plan)]
_ONLY_IF_USED = (
    "formats",
    "dimensions",
    "widens",
    "stores_matrices_in",
    "views",
    "unfused",
    "weights_only",
    "shares_weights",
    "fuses_biases",
    "explicit_defaults",
    "fusions",
    "shapes",
    "constants",
    "results",
    "streams",
    "cuts",
)
_SCHEME_KEYS_OF_V1 = ("placement", "activations", "symmetric", "weight_bits", "integer_bias", "gather_integers")
_ONLY_FOR_QUANTISED = ("scheme", "smoothing", "ranges", "weights", "rest")


def arrays_path(path: Path) -> Path:
    return path.with_suffix(".npz")


def as_document(plan: Plan) -> dict[str, Any]:
    """The plan as plain data, without its arrays, and without the tables that it has no use for."""
    document: dict[str, Any] = {"version": VERSION if plan.formats else 1, "precision": plan.precision, "formats": {}}
    document |= {name: getattr(plan, name) for name in _FIELDS}
    for table in TABLES:
        document[table] = {name: _without_arrays(entry) for name, entry in getattr(plan, table).items()}
    document["scheme"] = _scheme_document(plan.scheme)
    document["rest"] = None if plan.rest is None else as_document(plan.rest)
    document |= {key: list(value) for key, value in document.items() if isinstance(value, tuple)}
    document = {key: value for key, value in document.items() if value or key not in _ONLY_IF_USED}
    if not _quantises(plan):
        document = {key: value for key, value in document.items() if key not in _ONLY_FOR_QUANTISED}
    return document


def save_plan(plan: Plan, path: Path) -> None:
    arrays = {
        f"{table}/{name}/{field}": array
        for table in TABLES
        for name, entry in getattr(plan, table).items()
        for field, array in vars(entry).items()
        if isinstance(array, np.ndarray) and (array.size or field != "scales")
    }
    document = as_document(plan)
    with together():
        if arrays:
            write_npz(arrays_path(path), arrays)
            document["arrays_sha256"] = _digest(as_written(arrays_path(path)))
        write_text(path, json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def load_plan(path: Path) -> Plan:
    document = read_json(path, "plan")
    try:
        return _parse(document, path)
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"Cannot use the plan {path}: {error}") from error


def _scheme_document(scheme: Scheme) -> dict[str, Any]:
    """Keys that version 1 lacks are left out where they have their defaults."""
    usual = asdict(Scheme())
    kept = {key: value for key, value in asdict(scheme).items() if key in _SCHEME_KEYS_OF_V1 or value != usual[key]}
    return dict(json.loads(json.dumps(kept)))  # which turns tuples into lists


def _without_arrays(entry: Any) -> dict[str, Any]:
    if isinstance(entry, Precision):
        return asdict(entry)
    plain = {field: value for field, value in vars(entry).items() if not isinstance(value, np.ndarray)}
    if isinstance(entry, Range) and not entry.split:  # version 1 has no such field
        del plain["split"]
    if isinstance(entry, Weights) and not entry.precision:
        del plain["precision"]
    return {field: list(value) if isinstance(value, tuple) else value for field, value in plain.items()}


def _quantises(plan: Plan) -> bool:
    known = named_precisions(plan)
    return any(known[name].is_quantised for name in names_in_use(plan) if name in known)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _parse(document: Any, path: Path) -> Plan:
    if isinstance(document, dict):
        document = with_known_keys(document, [*_FIELDS, "version", "arrays_sha256"])
    if not isinstance(document, dict) or "version" not in document:
        raise ValueError("it has no 'version'. Give a plan that `lowcast lower` wrote.")
    version = document.pop("version")
    if isinstance(version, bool) or not isinstance(version, int | float):
        raise ValueError("'version' must be a whole number.")
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"it has version {version!r}, and this lowcast reads up to version {VERSION}. Upgrade lowcast."
        )
    if digest := document.pop("arrays_sha256", None):
        _put_arrays_in(document, _read_arrays(arrays_path(path), str(digest)))
    rest = document.pop("rest", None)
    plan = replace(bind(Plan, document), rest=_parse(rest, path) if rest else None)
    if plan.precision not in LADDERS:
        raise ValueError(f"'precision' is {json.dumps(plan.precision)}, and must be one of {', '.join(LADDERS)}.")
    plan = replace(plan, formats=_own_formats(plan))
    _check(plan)
    return plan if version == 1 and not plan.formats else with_formats(plan)


def _own_formats(plan: Plan) -> dict[str, Precision]:
    """The precisions that the plan defines. Built-in ones are only spelled out, and always follow the scheme."""
    formats = {name.strip().lower(): precision for name, precision in plan.formats.items()}
    built_in = built_in_precisions(plan)
    for name in formats.keys() & built_in.keys():
        if formats[name] not in meanings_of(name, plan.scheme.blocks):
            raise ValueError(f"'formats' changes the built-in precision '{name}'. Give your formats another name.")
    return {name: precision for name, precision in formats.items() if name not in built_in}


def _read_arrays(path: Path, digest: str) -> Tensors:
    if not path.is_file() or _digest(path) != digest.lower():
        raise ValueError(f"its arrays, {path}, are missing or from another plan. Keep the two together.")
    return read_tensors(path)


def _put_arrays_in(document: dict[str, Any], arrays: Tensors) -> None:
    """An array is stored as TABLE/NAME/FIELD, where the name may hold slashes. Its entry may have been edited away."""
    for key, array in arrays.items():
        table, _, remainder = key.partition("/")
        name, _, field = remainder.rpartition("/")
        entries = document.get(table)
        if isinstance(entries, dict) and isinstance(entries.get(name), dict):
            entries[name][field] = array


def _check(plan: Plan) -> None:
    newest = onnx.defs.onnx_opset_version()
    if not 0 <= plan.opset <= newest:
        raise ValueError(f"'opset' must be from 0 to {newest}, the newest that this onnx knows.")
    known = named_precisions(plan)
    for name, choice in (*plan.nodes.items(), *plan.results.items()):
        if choice.precision not in known:
            remedy = did_you_mean(choice.precision, known) or f" Use one of {', '.join(known)}, or add it to 'formats'."
            raise ValueError(f"node '{name}' has the unknown precision '{choice.precision}'.{remedy}")
    for name, choice in plan.results.items():
        activations = known[choice.precision].activations
        if plan.scheme.has_floats or not (activations.is_static or choice.precision == FULL):
            raise ValueError(f"the result of '{name}' needs placement 'everything', and fixed scales or {FULL}.")
    top = FLOAT32.largest
    for name, each in plan.ranges.items():
        if not (-top <= each.low <= each.high <= top and -top <= each.least <= each.most <= top):
            raise ValueError(f"the range of '{name}' must run from a float32 number to a higher one.")
    if plan.rest is not None and plan.rest.precision not in half_ladders():
        raise ValueError(f"'rest' must be a plan for {' or '.join(half_ladders())}.")
    if plan.precision in half_ladders() and (plan.smoothing or plan.weights or plan.rest):
        raise ValueError(f"'smoothing', 'weights' and 'rest' have no meaning in a plan for {plan.precision}.")
