"""A value as bytes, in which each large thing is only named by a digest of its contents.

That gives a task its key in the cache, and lets a worker be sent just the parts that it lacks. The bytes are pickles,
as all of Dask's messages are. They are hashed or sent to the user's own cluster, and never kept in the cache.
"""

import hashlib
import io
import pickle
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from lowcast.data.samples import Samples
from lowcast.data.spool import Spool
from lowcast.formats.arrays import Array, Tensors
from lowcast.graph import edit, walk
from lowcast.graph.skeleton import without_contents

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Parts = dict[str, Callable[[], bytes | memoryview]]
"""By digest. Each is made when it is asked for, so that samples stay on disk."""

_SMALL = 4096  # bytes of an array that is not worth a part of its own
_digests: dict[int, str] = {}  # of the arrays that are alive, by id


class Lazy(Generic[T_co]):
    """`function(*arguments)`, computed once in each process that needs it. The arguments must not change."""

    def __init__(self, function: Callable[..., T_co], *arguments: Any) -> None:
        self._function, self._arguments = function, arguments

    @staticmethod
    def of(value: T) -> "Lazy[T]":
        """A value that many tasks share, so that it is packed only once."""
        return Lazy(_same, value)

    @cached_property
    def value(self) -> T_co:
        return self._function(*(each.value if isinstance(each, Lazy) else each for each in self._arguments))

    @cached_property
    def packed(self) -> "Packed":
        data = _Packer.dumps((self._function, *self._arguments), parts := Parts())
        return Packed(digest := _digest(data), parts | {digest: lambda: data})


@dataclass(frozen=True)
class Packed:
    digest: str
    parts: Parts
    """Itself, and all that it refers to."""


class Store(Protocol):
    def read(self, digest: str) -> Array:
        """The part's bytes."""
        ...

    def lazy(self, digest: str) -> Lazy[Any]: ...


def digest_of(value: object) -> str:
    return _digest(_Packer.dumps(value, {}))


def forget_digests() -> None:
    """Between two commands, the user may change a model's arrays in place."""
    _digests.clear()


def whole(value: object) -> bytes:
    """With its arrays inside, for what is sent only once."""
    return _Packer.dumps(value, None)


def unpack(data: bytes | Array, store: Store | None = None) -> Any:
    return _Unpacker(data, store).load()


class _Packer(pickle.Pickler):
    parts: Parts | None

    @classmethod
    def dumps(cls, value: object, parts: Parts | None) -> bytes:
        packer = cls(file := io.BytesIO(), protocol=5)
        # Without the memo, the bytes do not depend on which equal objects happen to be the same one.
        packer.parts, packer.fast = parts, parts is not None
        packer.dump(value)
        return file.getvalue()

    def persistent_id(self, item: Any) -> tuple[Any, ...] | None:
        if type(item) in (str, float, int, tuple, dict):
            return None
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            return self._array(item)
        if isinstance(item, set | frozenset):
            return "set", type(item), sorted(item)
        if isinstance(item, MappingProxyType):
            return "mapping", dict(item)
        if isinstance(item, ir.Model):
            with without_contents(item, lambda tensor: tensor.dtype != ir.DataType.STRING) as tensors:
                graph = ir.serde.serialize_model(item).SerializeToString(deterministic=True)
            return "model", graph, {name: (each.numpy(), int(each.dtype)) for name, each in tensors.items()}
        if isinstance(item, Lazy) and self.parts is not None:
            self.parts |= item.packed.parts
            return "lazy", item.packed.digest
        if isinstance(item, Samples | Spool) and self.parts is not None:
            makers = [partial(_sample, item, index) for index in range(len(item))]
            digests = [_digest(make()) for make in makers]
            self.parts.update(zip(digests, makers, strict=True))
            return "samples", digests
        return None

    def _array(self, array: Array) -> tuple[Any, ...]:
        # The order of the axes in memory goes along, since the last bits of a sum depend on it.
        axes = sorted(range(array.ndim), key=lambda axis: 0 if array.flags.c_contiguous else -array.strides[axis])
        contents, layout = partial(_bytes_of, array.transpose(axes)), (array.dtype, array.shape, axes)
        if self.parts is None or array.nbytes <= _SMALL:
            return "array", bytearray(contents()), *layout
        if (digest := _digests.get(id(array))) is None:
            digest = _digests[id(array)] = _digest(contents())
            weakref.finalize(array, _digests.pop, id(array), None)
        self.parts[digest] = contents
        return "array", digest, *layout


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes | Array, store: Any) -> None:
        super().__init__(io.BytesIO(memoryview(data)))  # type: ignore[arg-type]
        self._store: Store = store

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case "array", contents, dtype, shape, axes:
                raw = self._store.read(contents) if isinstance(contents, str) else np.frombuffer(contents, np.uint8)
                return np.ndarray([shape[axis] for axis in axes], dtype, raw).transpose(np.argsort(axes))
            case "set", kind, members:
                return kind(members)
            case "mapping", entries:
                return MappingProxyType(entries)
            case "model", graph, tensors:
                model = ir.serde.deserialize_model(onnx.ModelProto.FromString(graph))
                for value in (each for each in walk.constants(model.graph) if each.name in tensors):
                    array, dtype = tensors[value.name]
                    edit.set_contents(value, ir.Tensor(array, ir.DataType(dtype)))
                return model
            case "lazy", digest:
                return self._store.lazy(digest)
            case "samples", digests:
                return _Shelf(self._store, digests)
        raise pickle.UnpicklingError(f"Unknown kind of part: {reference[0]}")


@dataclass(frozen=True)
class _Shelf:
    """Samples on a worker's disk."""

    store: Store
    digests: list[str]

    def __getitem__(self, index: int) -> Tensors:
        sample: Tensors = unpack(self.store.read(self.digests[index]))
        return sample


def _same(value: T) -> T:
    return value


def _sample(samples: Samples | Spool, index: int) -> bytes:
    return whole(samples[index])


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
