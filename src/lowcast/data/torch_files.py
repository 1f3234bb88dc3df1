"""Read the tensors in a file from `torch.save`, without PyTorch and without unpickling."""

import io
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from lowcast.data import pickles
from lowcast.data.archives import check_expansion
from lowcast.formats.arrays import Array, Tensors

# fmt: off
_STORAGES = {
    "Float": np.float32, "Double": np.float64, "Half": np.float16, "BFloat16": ml_dtypes.bfloat16, "Long": np.int64,
    "Int": np.int32, "Short": np.int16, "Char": np.int8, "Byte": np.uint8, "Bool": np.bool_,
}
# fmt: on
_DEEPEST = 32


def read_torch(path: Path | io.BytesIO) -> Tensors:
    """A lone tensor has the name ''. Those in dicts and lists get dotted names."""
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not in the format of PyTorch 1.6 or later")
    label, packed = (path, path.stat().st_size) if isinstance(path, Path) else ("A tensor", len(path.getvalue()))
    with zipfile.ZipFile(path) as archive:
        check_expansion(label, packed, sum(info.file_size for info in archive.infolist()))
        record = next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)
        if record is None:
            raise ValueError("it is an archive that torch.save did not write")
        try:
            found = _flatten(_parse(archive, record), (), set())
        except pickles.DAMAGE as error:
            raise ValueError("it is damaged") from error
    # A view can repeat one element without end.
    check_expansion(label, packed, sum(array.nbytes for array in found.values()))
    return found


def _parse(archive: zipfile.ZipFile, record: str) -> Any:
    read = cache(archive.read)  # many views may share one storage

    def storage(reference: tuple[Any, ...]) -> Array:
        kind, key = reference[1:3]
        dtype = _STORAGES.get(kind.text.removeprefix("torch.").removesuffix("Storage"))
        if dtype is None:
            raise ValueError(f"it has tensors of the kind {kind.text}")
        return np.frombuffer(read(record.removesuffix("data.pkl") + "data/" + key), dtype)

    return pickles.parse(archive.read(record), _construct, storage)


def _construct(maker: pickles.Name, arguments: tuple[Any, ...]) -> Any:
    if maker.text == "collections.OrderedDict" and not arguments:
        return {}
    if maker.text == "torch._utils._rebuild_parameter":
        return arguments[0]
    if maker.text != "torch._utils._rebuild_tensor_v2":
        raise ValueError(f"it holds Python objects ({maker.text})")
    storage, offset, shape, strides = arguments[:4]
    if not all(isinstance(number, int) and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError("it is damaged")
    reach = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if all(shape) and reach >= storage.size:
        raise ValueError("a tensor reaches beyond its storage")
    steps = [stride * storage.itemsize for stride in strides]
    return np.ndarray(shape, storage.dtype, storage.view(np.uint8), offset * storage.itemsize, steps)


def _flatten(item: Any, path: tuple[Any, ...], seen: set[int]) -> Tensors:
    if isinstance(item, np.ndarray):
        return {".".join(map(str, path)): item}
    if not isinstance(item, dict | list | tuple) or id(item) in seen or len(path) > _DEEPEST:
        return {}
    seen.add(id(item))
    children = item.items() if isinstance(item, dict) else enumerate(item)
    return {name: array for key, child in children for name, array in _flatten(child, (*path, key), seen).items()}
