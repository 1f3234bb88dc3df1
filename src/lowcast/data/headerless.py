"""Raw files, as `ndarray.tofile` writes them. Only the model's input says what type and shape they have."""

import math
from pathlib import Path

import numpy as np

from lowcast.data.signature import Input, spell_shape
from lowcast.formats.arrays import Array
from lowcast.support.errors import InputError
from lowcast.support.files import check_contents

RAW_SUFFIXES = (".bin", ".raw")
_WIDEST_SPREAD = 12  # octaves between the quartiles of real magnitudes
_REMEDY = "Save it as .npy, which records its type and shape."


def read_raw(path: Path, wanted: Input, notes: list[str]) -> Array:
    check_contents(path)
    where = f"{path} has {path.stat().st_size:,} raw bytes, and the input '{wanted.name}' is {wanted}"
    if wanted.shape is None or wanted.dtype.hasobject:
        raise InputError(f"{where}, so its shape is unknown. {_REMEDY}")
    unknown = [axis for axis, size in enumerate(wanted.shape) if isinstance(size, str)]
    batch_of_one = len(unknown) == 2 and unknown[0] == 0
    if len(unknown) > 1 + batch_of_one:
        raise InputError(f"{where}. With {len(unknown)} open axes, its shape is ambiguous. {_REMEDY}")
    shape = [1 if isinstance(size, str) else size for size in wanted.shape]
    count, rest = divmod(path.stat().st_size, math.prod(shape) * wanted.dtype.itemsize or math.inf)
    if rest:
        raise InputError(f"{where}, which does not divide them. Is it of another type or size? {_REMEDY}")
    values = np.fromfile(path, wanted.dtype)
    if (other := _likelier_type(values)) is not None:
        raise InputError(f"{where}, but its values look like {other}. {_REMEDY}")
    if unknown:
        shape[unknown[-1]] = int(count)
    elif count > 1:
        shape.insert(0, int(count))
        notes.append(f"Raw files that are larger than {wanted.dtype.name}{spell_shape(wanted.shape)} were split.")
    batch = f", with {wanted.shape[0]} taken as 1" if batch_of_one else ""
    notes.append(f"Raw files for '{wanted.name}' were read as {wanted}{batch}.")
    return values.reshape(shape)


def _likelier_type(values: Array) -> str | None:
    """The usual slips give files of a size that fits, and values that no real sample has."""
    if values.dtype == np.float32 and values.size % 2 == 0:
        # The upper half of an ordinary float64 reads as a float32 near 1, and the lower as noise or as zero.
        lower, upper = np.abs(values[::2]), np.abs(values[1::2])
        ordinary = upper.any() and bool(((upper == 0) | ((upper > 0.01) & (upper < 32))).all())
        if ordinary and (not (lower < 1e15).all() or (lower.size >= 32 and not lower.any())):
            return "float64"
    if values.dtype == np.float32 and (sizes := np.abs(values[np.isfinite(values) & (values != 0)])).size >= 8:
        low, middle, high = np.log2(np.percentile(sizes, [25, 50, 75], method="nearest"))
        if middle < -100 or (sizes.size >= 32 and high - low > _WIDEST_SPREAD):
            return "float16, integers, or the other byte order"
    if (
        values.dtype == np.int32
        and values.size >= 8
        and values.size % 2 == 0
        and values.max() > 1
        and not values[1::2].any()
    ):
        return "int64"
    if values.dtype == np.int64 and np.abs(values).max() >= 2**32 and np.abs(values.view(np.int32)).max() < 2**20:
        return "int32"
    return None
