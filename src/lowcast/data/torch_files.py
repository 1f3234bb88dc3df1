"""Read the tensors in a file from `torch.save`, without PyTorch and without unpickling.

The pickle's instructions are only parsed. Names in it stay strings, so nothing is imported and nothing is called.
"""

import io
import pickletools
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from lowcast.data.archives import check_expansion
from lowcast.numerics.arrays import Array, Tensors

# fmt: off
_STORAGES = {
    "Float": np.float32, "Double": np.float64, "Half": np.float16, "BFloat16": ml_dtypes.bfloat16, "Long": np.int64,
    "Int": np.int32, "Short": np.int16, "Char": np.int8, "Byte": np.uint8, "Bool": np.bool_,
}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
# fmt: on
_MAKERS: dict[str, Any] = {"NONE": type(None), "NEWTRUE": bool, "NEWFALSE": bool}
_MAKERS |= {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": tuple}
_DEEPEST = 32


@dataclass(frozen=True)
class _Name:
    text: str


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
            found = _flatten(_Parser(archive, record.removesuffix("data.pkl")).parse(archive.read(record)), (), set())
        except (IndexError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError("it is damaged") from error
    # A view can repeat one element without end.
    check_expansion(label, packed, sum(array.nbytes for array in found.values()))
    return found


class _Parser:
    def __init__(self, archive: zipfile.ZipFile, folder: str) -> None:
        self._archive, self._folder = archive, folder
        self._read: dict[str, bytes] = {}

    def parse(self, instructions: bytes) -> Any:
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[Any, Any] = {}

        def take(count: int | None = None) -> list[Any]:
            start = marks.pop() if count is None else len(stack) - count
            taken, stack[start:] = stack[start:], []
            return taken

        for opcode, argument, _ in pickletools.genops(instructions):
            match opcode.name:
                case "PROTO" | "FRAME" | "STOP":
                    pass
                case "MARK":
                    marks.append(len(stack))
                case name if name in _LITERALS:
                    stack.append(argument)
                case name if name in _MAKERS:
                    stack.append(_MAKERS[name]() if name != "NEWTRUE" else True)
                case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                    memo[len(memo) if argument is None else argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                    stack.append(tuple(take(int(opcode.name[5:]) if opcode.name[5:] else None)))
                case "APPEND" | "APPENDS":
                    items = take(1 if opcode.name == "APPEND" else None)
                    stack[-1].extend(items)
                case "SETITEM" | "SETITEMS":
                    items = take(2 if opcode.name == "SETITEM" else None)
                    if not all(isinstance(key, str | int | float) for key in items[::2]):
                        raise ValueError("it holds Python objects")  # hashing a deep tuple could take for ever
                    stack[-1].update(zip(items[::2], items[1::2], strict=True))
                case "GLOBAL":
                    stack.append(_Name(str(argument).replace(" ", ".")))
                case "STACK_GLOBAL":
                    stack.append(_Name(".".join(take(2))))
                case "BINPERSID":
                    stack.append(self._storage(*stack.pop()[1:3]))
                case "REDUCE":
                    stack.append(_construct(*take(2)))
                case "BUILD":  # a state dict's metadata
                    stack.pop()
                case _:
                    raise ValueError("it holds Python objects")
        return stack[-1]

    def _storage(self, kind: _Name, key: str) -> Array:
        dtype = _STORAGES.get(kind.text.removeprefix("torch.").removesuffix("Storage"))
        if dtype is None:
            raise ValueError(f"it has tensors of the kind {kind.text}")
        if (name := f"{self._folder}data/" + key) not in self._read:  # many views may share one storage
            self._read[name] = self._archive.read(name)
        return np.frombuffer(self._read[name], dtype)


def _construct(maker: _Name, arguments: tuple[Any, ...]) -> Any:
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
