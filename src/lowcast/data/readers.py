"""Read named arrays from a file in any known format, chosen by its suffix. Nothing here unpickles.

Each format's reader raises ValueError with a clause such as "it is cut short", which `_explained` makes a message of.
"""

import re
import tokenize
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from lowcast.data.archives import DAMAGE, check_zip, files_in
from lowcast.data.polygraphy import is_polygraphy, read_iterations
from lowcast.data.raw_files import read_pypto, read_safetensors
from lowcast.data.torch_files import read_torch
from lowcast.formats.arrays import Array, Tensors
from lowcast.support.errors import InputError, one_line
from lowcast.support.files import check_contents

UNNAMED = ("", "arr_0")
"""What a reader calls an array that has no name. The second is NumPy's word for it."""
# NumPy reads a header as a Python literal, and allocates what it says.
_FAILURES = (OSError, ValueError, TypeError, OverflowError, MemoryError, SyntaxError, tokenize.TokenError, *DAMAGE)


def _read_numpy(path: Path) -> Tensors:
    with path.open("rb") as file:
        magic = file.read(6)
        if magic == b"\x93NUMPY":
            return {"": np.load(path, mmap_mode="r", allow_pickle=False)}
        if not magic.startswith(b"PK"):
            raise ValueError("it holds Python objects" if magic.startswith(b"\x80") else "it is not in NumPy's format")
        with zipfile.ZipFile(file) as archive:
            check_zip(archive, path, path.stat().st_size)
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
            return {name.removesuffix(".npy"): _member(archive, name) for name in names if name.endswith(".npy")}


def _member(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        array: Array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # reading to the end is also what checks the CRC
            raise ValueError(f"{name} is damaged")
        return array


def _read_tensor_proto(path: Path) -> Tensors:
    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its values are in another file")
        if not isinstance(tensor.name, str) or any(size < 0 for size in tensor.dims):
            raise ValueError("it is damaged")
        return {tensor.name: onnx.numpy_helper.to_array(tensor)}
    except (DecodeError, KeyError, TypeError) as error:
        raise ValueError("it is not an ONNX tensor, or it is cut short") from error


def _read_polygraphy(path: Path) -> Tensors:
    return numbered(pair for iteration in read_iterations(path) for pair in iteration.items())


READERS: dict[str, Callable[[Path], Tensors]] = {
    ".npz": _read_numpy,
    ".npy": _read_numpy,
    ".safetensors": read_safetensors,
    ".pt": read_torch,
    ".pth": read_torch,
    ".pb": _read_tensor_proto,
    ".data": read_pypto,
    ".json": _read_polygraphy,
}
"""By suffix. A file that holds one array without a name gives it the name ''."""


def read_tensors(path: Path) -> Tensors:
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"Cannot read {path}: expected a file ending in {', '.join(READERS)}, or a folder of them.")
    with _explained(path):
        return reader(path)


def read_runs(path: Path) -> list[Tensors]:
    """Read a file's tensors run by run. Polygraphy saves several runs in one file, as does torch.save of a list."""
    if path.suffix.lower() == ".json":
        with _explained(path):
            return read_iterations(path)
    tensors = read_tensors(path)
    is_list_of_dicts = READERS[path.suffix.lower()] is read_torch and all(
        re.match(r"\d+\.\D", name) for name in tensors
    )
    if not is_list_of_dicts:
        return [tensors]
    runs: dict[str, Tensors] = {}
    for dotted, array in tensors.items():
        index, _, name = dotted.partition(".")
        runs.setdefault(index, {})[name] = array
    return list(runs.values())


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    check_contents(path)
    try:
        yield
    except _FAILURES as error:
        if re.search("object arrays|python objects", str(error), re.IGNORECASE):
            advice = "it holds Python objects, and reading them could run code. Save plain arrays with numpy.savez"
        else:
            advice = f"{one_line(error).rstrip('.')}. Save or copy it again"
        raise InputError(f"Cannot read {path}: {advice}.") from error


def numbered(tensors: Iterable[tuple[str, Array]]) -> Tensors:
    """Collect tensors by name. A name that comes again gets #2, #3 and so on."""
    found = {}
    counts = Counter[str]()
    for name, array in tensors:
        counts[name] += 1
        found[name if counts[name] == 1 else f"{name}#{counts[name]}"] = array
    return found


def holds_arrays(file: Path) -> bool:
    """Tell whether a file in a folder is meant to be read, as opposed to a config or a model's weights."""
    if file.suffix.lower() == ".json":
        return is_polygraphy(file)
    return file.suffix.lower() in READERS and not file.name.lower().endswith((".onnx.data", ".plan.npz"))


def tensor_files(path: Path) -> list[Path]:
    """Return the file itself, or the readable files directly in a folder, with 2 before 10."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give an .npz or .npy file, or a folder of them.")
    if not path.is_dir():
        return [path]
    if not (files := [file for file in files_in(path) if file.parent == path and holds_arrays(file)]):
        raise InputError(f"The folder {path} has no file ending in {', '.join(READERS)}.")
    return files
