"""Read the tensors in a file from `torch.save`, without PyTorch and without unpickling.

Such a file is a zip of raw storages and one pickle, which says how each tensor views its storage. `pickles` parses
that pickle, and this module stands in for the few functions of PyTorch that it would call. Any other call is refused.
"""

import io
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from lowcast.data import pickles
from lowcast.data.archives import check_expansion, check_zip
from lowcast.formats.arrays import Array, Tensors
from lowcast.support.errors import InputError

_STORAGE_TYPES = {
    "torch.FloatStorage": np.float32,
    "torch.DoubleStorage": np.float64,
    "torch.HalfStorage": np.float16,
    "torch.BFloat16Storage": ml_dtypes.bfloat16,
    "torch.LongStorage": np.int64,
    "torch.IntStorage": np.int32,
    "torch.ShortStorage": np.int16,
    "torch.CharStorage": np.int8,
    "torch.ByteStorage": np.uint8,
    "torch.BoolStorage": np.bool_,
    "torch.storage.UntypedStorage": np.uint8,
}
_TYPES_OF_UNTYPED_STORAGES = {
    "torch.uint16": np.uint16,
    "torch.uint32": np.uint32,
    "torch.uint64": np.uint64,
    "torch.float8_e4m3fn": ml_dtypes.float8_e4m3fn,
    "torch.float8_e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "torch.float8_e5m2": ml_dtypes.float8_e5m2,
    "torch.float8_e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "torch.float8_e8m0fnu": ml_dtypes.float8_e8m0fnu,
}
_PLAIN_VALUES = {"torch.Size", "torch.device", "numpy.dtype"} | {
    f"{module}.{name}"
    for module in ("builtins", "__builtin__")
    for name in ("set", "frozenset", "complex", "bytes", "bytearray", "range", "xrange", "slice")
}
_MOST_DEPTH = 32
_MOST_VISITS = 1_000_000  # beyond one for each byte of the pickle


class _UnknownTypeError(Exception):
    """The argument is PyTorch's name for an element type or a storage that cannot be read."""


def read_torch(source: Path | io.BytesIO) -> Tensors:
    """A lone tensor gets the name ''. Those in dicts and lists get dotted names, and other values are passed over."""
    if not zipfile.is_zipfile(source):
        raise ValueError("it is not in the format of PyTorch 1.6 or later")
    label = source if isinstance(source, Path) else "A tensor"
    packed = source.stat().st_size if isinstance(source, Path) else len(source.getvalue())
    with zipfile.ZipFile(source) as archive:
        check_zip(archive, label, packed)
        record = next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)
        if record is None:
            raise ValueError("it is an archive that torch.save did not write")
        try:
            found = _named_tensors(_parse(archive, record), _MOST_VISITS + archive.getinfo(record).file_size)
        except pickles.DAMAGE as error:
            raise ValueError("it is damaged") from error
        except _UnknownTypeError as error:
            raise InputError(f"{label} holds a {error}, which lowcast cannot read. Save it as float32.") from error
    # A view can repeat one element without end.
    check_expansion(label, packed, sum(array.nbytes for array in found.values()))
    return found


def _parse(archive: zipfile.ZipFile, record: str) -> Any:
    folder = record.removesuffix("data.pkl")
    read = cache(archive.read)  # many views may share one storage
    if f"{folder}byteorder" in archive.namelist() and read(f"{folder}byteorder") != b"little":
        raise ValueError("it was saved on a big-endian machine")

    def storage(reference: tuple[Any, ...]) -> Array:
        _, kind, key, *_ = reference
        return np.frombuffer(read(f"{folder}data/" + key), _element_type(kind, _STORAGE_TYPES))

    return pickles.parse(archive.read(record), _construct, storage)


def _construct(maker: pickles.Name, arguments: tuple[Any, ...]) -> Any:
    """Give what the call would have given, with NumPy arrays for tensors."""
    match maker.text, arguments:
        case "torch._utils._rebuild_tensor_v2", (storage, offset, shape, strides, _, _, *flags):
            return _tensor(storage, offset, shape, strides, *flags)
        case "torch._utils._rebuild_tensor_v2", (storage, offset, shape, strides, *_):
            return _tensor(storage, offset, shape, strides)
        case "torch._utils._rebuild_tensor_v3", (storage, offset, shape, strides, _, _, dtype, *flags):
            typed = storage.view(_element_type(dtype, _TYPES_OF_UNTYPED_STORAGES))
            return _tensor(typed, offset, shape, strides, *flags)
        case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", (tensor, *_):
            return tensor
        case "torch._tensor._rebuild_from_type_v2", (rebuild, _, inner, _) if rebuild != maker:  # it has attributes
            return _construct(rebuild, inner)
        case ("collections.OrderedDict", ()) | ("collections.defaultdict", _):
            return {}
        case "_codecs.encode", (str(text), "latin1"):  # how protocol 2 writes bytes
            return text.encode("latin1")
        case name, _ if name in _PLAIN_VALUES or name.endswith(("multiarray.scalar", pickles.ARRAY_MAKER)):
            return pickles.Call(maker, arguments)
    raise ValueError(f"it holds Python objects ({maker.text})")


def _element_type(name: pickles.Name, known: dict[str, Any]) -> Any:
    if name.text not in known:
        raise _UnknownTypeError(name.text)
    return known[name.text]


def _tensor(
    storage: Array, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], flags: dict[str, bool] | None = None
) -> Array:
    if not all(isinstance(number, int) and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError("it is damaged")
    reach = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if all(shape) and reach >= storage.size:
        raise ValueError("a tensor reaches beyond its storage")
    if flags and flags.get("neg"):  # PyTorch negates some views only when they are read
        storage = -storage
    steps = [stride * storage.itemsize for stride in strides]
    return np.ndarray(shape, storage.dtype, storage.view(np.uint8), offset * storage.itemsize, steps)


def _named_tensors(contents: Any, most_visits: int) -> Tensors:
    """A pickle stores a repeated object once, so a small one can unfold without end. Hence the bound on visits."""
    found: Tensors = {}
    for visits, (name, item) in enumerate(_walk(contents, (), frozenset())):
        if visits > most_visits:
            raise ValueError("its lists and dicts repeat each other too often")
        if isinstance(item, pickles.Call):
            with suppress(ValueError):  # anything but a NumPy array of numbers
                item = pickles.as_array(item)
        if isinstance(item, np.ndarray):
            if name in found:
                raise ValueError(f"two of its tensors would both be called '{name}'")
            found[name] = item
    return found


def _walk(item: Any, keys: tuple[Any, ...], ancestors: frozenset[int]) -> Iterator[tuple[str, Any]]:
    """Yield everything that is nested in the item, with its dotted name. Only a container within itself is skipped."""
    yield ".".join(map(str, keys)), item
    if not isinstance(item, dict | list | tuple) or id(item) in ancestors:
        return
    if len(keys) > _MOST_DEPTH:
        raise ValueError(f"it is nested more than {_MOST_DEPTH} deep")
    ancestors |= {id(item)}
    for key, child in item.items() if isinstance(item, dict) else enumerate(item):
        yield from _walk(child, (*keys, key), ancestors)
