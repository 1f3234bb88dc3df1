"""Raw files, as `ndarray.tofile` writes them. Only the model's input says what type and shape they have.

A file of the wrong type often has a size that fits, so its values are also checked for the marks of the usual slips.
"""

import math
from pathlib import Path

import numpy as np

from lowcast.data.signature import Decoded, Input, spell_shape
from lowcast.formats.arrays import Array
from lowcast.support.errors import InputError
from lowcast.support.files import check_contents

RAW_SUFFIXES = (".bin", ".raw")
_WIDEST_SPREAD = 12  # octaves between the quartiles of real magnitudes
_REMEDY = "Save it as .npy, which records its type and shape."


def read_raw(path: Path, wanted: Input) -> Decoded:
    """Read the file in the input's type. Its size settles one open axis, or else how many samples it holds."""
    check_contents(path)
    file_size = path.stat().st_size
    facts = f"{path} has {file_size:,} raw bytes, and the input '{wanted.name}' is {wanted}"
    if wanted.shape is None or wanted.dtype.hasobject:
        raise InputError(f"{facts}, so its shape is unknown. {_REMEDY}")
    open_axes = [axis for axis, size in enumerate(wanted.shape) if isinstance(size, str)]
    assumes_batch_of_one = len(open_axes) == 2 and open_axes[0] == 0
    if len(open_axes) > 1 and not assumes_batch_of_one:
        raise InputError(f"{facts}. With {len(open_axes)} open axes, its shape is ambiguous. {_REMEDY}")
    shape = [1 if isinstance(size, str) else size for size in wanted.shape]
    unit = math.prod(shape) * wanted.dtype.itemsize
    if unit == 0 or file_size % unit:
        raise InputError(f"{facts}, which does not divide them. Is it of another type or size? {_REMEDY}")
    values = np.fromfile(path, wanted.dtype)
    if (other := _likelier_type(values)) is not None:
        raise InputError(f"{facts}, but its values look like {other}. {_REMEDY}")

    notes = []
    count = file_size // unit
    if open_axes:
        shape[open_axes[-1]] = count
    elif count > 1:
        shape.insert(0, count)
        notes.append(f"Raw files that are larger than {wanted.dtype.name}{spell_shape(wanted.shape)} were split.")
    assumption = f", with {wanted.shape[0]} taken as 1" if assumes_batch_of_one else ""
    notes.append(f"Raw files for '{wanted.name}' were read as {wanted}{assumption}.")
    return Decoded(values.reshape(shape), tuple(notes))


def _likelier_type(values: Array) -> str | None:
    if values.dtype == np.float32 and _are_halves_of_float64(values):
        return "float64"
    if values.dtype == np.float32 and _have_unreal_magnitudes(values):
        return "float16, integers, or the other byte order"
    if values.dtype == np.int32 and _are_halves_of_int64(values):
        return "int64"
    if values.dtype == np.int64 and _are_pairs_of_int32(values):
        return "int32"
    return None


def _are_halves_of_float64(values: Array) -> bool:
    """The upper half of an ordinary float64 reads as a float32 near 1, and the lower as noise or as zero."""
    if values.size % 2:
        return False
    lower = np.abs(values[::2])
    upper = np.abs(values[1::2])
    upper_is_near_one = upper.any() and ((upper == 0) | ((upper > 0.01) & (upper < 32))).all()
    lower_is_noise = not (lower < 1e15).all()
    lower_is_zero = lower.size >= 32 and not lower.any()
    return bool(upper_is_near_one and (lower_is_noise or lower_is_zero))


def _have_unreal_magnitudes(values: Array) -> bool:
    """Bytes that were never exponents give values that are vanishingly small, or spread over too many octaves."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    if magnitudes.size < 8:
        return False
    low, middle, high = np.log2(np.percentile(magnitudes, [25, 50, 75], method="nearest"))
    return bool(middle < -100 or (magnitudes.size >= 32 and high - low > _WIDEST_SPREAD))


def _are_halves_of_int64(values: Array) -> bool:
    """The upper half of a small int64 is zero. A mask of zeros and ones proves nothing."""
    return bool(values.size >= 8 and values.size % 2 == 0 and values.max() > 1 and not values[1::2].any())


def _are_pairs_of_int32(values: Array) -> bool:
    return bool(np.abs(values).max() >= 2**32 and np.abs(values.view(np.int32)).max() < 2**20)
