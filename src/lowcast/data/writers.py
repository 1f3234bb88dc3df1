"""Write named arrays to files."""

import zipfile
from pathlib import Path

import numpy as np

from lowcast.formats.arrays import Array, Tensors, is_float
from lowcast.support.files import atomic


def write_npz(path: Path, tensors: Tensors) -> None:
    """Unlike numpy.savez, this takes any name, never pickles, and gives the same bytes each time."""
    with atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in tensors.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, storable(array), allow_pickle=False)


def storable(array: Array) -> Array:
    """Return the same values in a type that NumPy's own format has."""
    array = np.asarray(array)
    if array.dtype.isbuiltin == 2:  # one of ml_dtypes'
        return array.astype(np.float32 if is_float(array.dtype) else np.int8)
    return array.astype(str) if array.dtype.hasobject else array
