"""Formats that are raw bytes with a small description: safetensors, and PyPTO's .data with its .csv."""

import csv
import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from lowcast.formats.arrays import Array, Tensors
from lowcast.support.files import read_text

# fmt: off
_SAFETENSORS = {
    "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "<u2", "I16": "<i2", "U32": "<u4", "I32": "<i4", "U64": "<u8",
    "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8", "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2,
}
_PYPTO = {
    1: "i1", 2: "<i2", 3: "<i4", 4: "<i8", 6: "<f2", 7: "<f4", 8: ml_dtypes.bfloat16, 11: "u1", 12: "<u2", 13: "<u4",
    14: "<u8", 15: "?", 16: "<f8", 17: ml_dtypes.float8_e4m3fn, 18: ml_dtypes.float8_e5m2, 19: ml_dtypes.float8_e8m0fnu,
}
# fmt: on


def read_safetensors(path: Path) -> Tensors:
    """The header is parsed here, since the library's NumPy reader has no bfloat16."""
    raw = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    if start > len(raw):
        raise ValueError("it is cut short, or not in the safetensors format")
    try:
        header = {name: entry for name, entry in json.loads(raw[8:start].tobytes()).items() if name != "__metadata__"}
        return {
            name: _shaped(raw[start:][slice(*entry["data_offsets"])], _SAFETENSORS, entry["dtype"], entry["shape"])
            for name, entry in header.items()
        }
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("its header is damaged") from error


def read_pypto(path: Path) -> Tensors:
    """Read a .data file, whose type and shape are rows of the .csv file beside it."""
    description = path.with_suffix(".csv")
    rows = csv.reader(read_text(description, "description of a PyPTO tensor").splitlines())
    try:
        fields = {row[0].strip().lower(): row[1].strip() for row in rows if len(row) > 1}
    except csv.Error as error:
        raise ValueError(f"{description.name} is damaged") from error
    if not {"dtype", "shape"} <= fields.keys():
        raise ValueError(f"{description.name} must have the rows dtype and shape")
    shape = [int(size) for size in fields["shape"].lower().split("x") if size]
    return {"": _shaped(np.fromfile(path, np.uint8), _PYPTO, int(fields["dtype"]), shape)}


def _shaped(raw: Array, types: dict[Any, Any], code: object, shape: list[int]) -> Array:
    """View bytes as an array of that shape, and of the type that `code` stands for in `types`."""
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"it has the shape {shape}")
    if code not in types:
        raise ValueError(f"it has the element type {code}, which lowcast cannot read")
    dtype = np.dtype(types[code])
    if len(raw) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"it has {len(raw):,} bytes, which is not {dtype.name}{shape}")
    return np.asarray(raw.view(dtype).reshape(shape))
