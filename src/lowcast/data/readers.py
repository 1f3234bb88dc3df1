"""Read named arrays from files. Nothing here unpickles."""

import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lowcast.data.raw_files import read_pypto, read_safetensors
from lowcast.data.torch_files import read_torch
from lowcast.errors import InputError, one_line
from lowcast.numerics.arrays import Tensors


def _read_numpy(path: Path) -> Tensors:
    with path.open("rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise ValueError("it is not in NumPy's format")
    contents = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(contents, np.ndarray):
        return {"": contents}
    with contents:
        return {name: np.asarray(array) for name, array in contents.items()}


READERS: dict[str, Callable[[Path], Tensors]] = {
    ".npz": _read_numpy,
    ".npy": _read_numpy,
    ".safetensors": read_safetensors,
    ".pt": read_torch,
    ".pth": read_torch,
    ".data": read_pypto,
}
"""By suffix. A file that holds one array without a name gives it the name ''."""


def read_tensors(path: Path) -> Tensors:
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"Cannot read {path}: expected a file ending in {', '.join(READERS)}, or a folder of them.")
    try:
        return reader(path)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds Python objects" if "object" in str(error).lower() else one_line(error)
        raise InputError(f"Cannot read {path}: {cause}. Save plain arrays with numpy.savez.") from error


def tensor_files(path: Path) -> list[Path]:
    """The file itself, or a folder's readable files with 2 before 10."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give an .npz or .npy file, or a folder of them.")
    if not path.is_dir():
        return [path]
    files = [file for file in path.iterdir() if file.suffix.lower() in READERS and not file.name.startswith(".")]
    files = [file for file in files if not file.name.endswith(".onnx.data")]  # a model's weights
    if not files:
        raise InputError(f"The folder {path} has no file ending in {', '.join(READERS)}.")
    return sorted(files, key=lambda file: natural_order(file.name))


def natural_order(name: str) -> list[tuple[str, int]]:
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)]
