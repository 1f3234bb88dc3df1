"""Turn a task into bytes in which each large thing, such as a weight or a sample, is only named by its digest.

The large things are the task's *parts*. The digest of the whole is the task's key in the cache, and a worker need only
be sent the parts that it lacks. The bytes are pickles, as all of Dask's messages are. They are hashed or sent to the
user's own cluster, and never kept in the cache.
"""

import io
import pickle
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from types import MappingProxyType, NoneType
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
import xxhash

from lowcast.data.samples import Samples
from lowcast.data.spool import Spool
from lowcast.formats.arrays import Array, Tensors
from lowcast.graph import edit, walk
from lowcast.graph.skeleton import without_contents

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Parts = dict[str, Callable[[], bytes | memoryview]]
"""For each digest, a function that gives the part's bytes. So samples stay on disk until they are sent."""

_SMALLEST_PART = 4096  # bytes
_PLAIN_TYPES = frozenset({str, float, int, bool, NoneType, tuple, list, dict})
_array_digests: dict[int, str] = {}  # by the id of an array that is alive
_sample_digests: weakref.WeakKeyDictionary[Samples | Spool, list[str]] = weakref.WeakKeyDictionary()


class Lazy(Generic[T_co]):
    """`function(*arguments)`, computed once in each process that needs it. The arguments must not change."""

    def __init__(self, function: Callable[..., T_co], *arguments: Any) -> None:
        self._function = function
        self._arguments = arguments

    @staticmethod
    def of(value: T) -> "Lazy[T]":
        """Wrap a value that many tasks share, so that it is packed only once."""
        return Lazy(_identity, value)

    @cached_property
    def value(self) -> T_co:
        return self._function(*(each.value if isinstance(each, Lazy) else each for each in self._arguments))

    @cached_property
    def packed(self) -> "Packed":
        packer = _PartsPacker()
        data = packer.pack((self._function, *self._arguments))
        digest = _digest(data)
        return Packed(digest, packer.parts | {digest: lambda: data})


@dataclass(frozen=True)
class Packed:
    """A `Lazy` that is ready to travel. Its own pickle is one of the parts, under `digest`."""

    digest: str
    parts: Parts


class Store(Protocol):
    """Where a worker finds the parts that it was sent."""

    def read(self, digest: str) -> Array: ...

    def lazy(self, digest: str) -> Lazy[Any]: ...


def digest_of(value: object) -> str:
    """Return a key that depends only on the value's contents."""
    return _digest(_PartsPacker().pack(value))


def forget_digests() -> None:
    """Call this between two commands, since the user may have changed a model's arrays in place."""
    _array_digests.clear()


def pack_whole(value: object) -> bytes:
    """Pack a value with its arrays inside. This is for what is sent only once, such as a result."""
    return _Packer().pack(value)


def unpack(data: bytes | Array, store: Store | None = None) -> Any:
    return _Unpacker(data, store).load()


def raw_bytes(array: Array) -> memoryview:
    """Return the array's bytes in C order, without a copy if they lie that way already."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class _Packer(pickle.Pickler):
    """A pickler that also takes models, and that gives the same bytes for equal values in every process."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)

    def pack(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, item: Any) -> tuple[Any, ...] | None:
        """Pickle calls this for every object. None means that it is to be pickled as usual."""
        return None if type(item) in _PLAIN_TYPES else self._reference(item)

    def _reference(self, item: Any) -> tuple[Any, ...] | None:
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            axes = _axes_in_memory(item)
            return "array", self._contents(item, axes), item.dtype, item.shape, axes
        if isinstance(item, set | frozenset):
            return "set", type(item), sorted(item)
        if isinstance(item, MappingProxyType):
            return "mapping", dict(item)
        if isinstance(item, ir.Model):
            with without_contents(item, lambda tensor: tensor.dtype != ir.DataType.STRING) as tensors:
                graph = ir.serde.serialize_model(item).SerializeToString(deterministic=True)
            return "model", graph, {name: (tensor.numpy(), int(tensor.dtype)) for name, tensor in tensors.items()}
        return None

    def _contents(self, array: Array, axes: list[int]) -> bytearray | str:
        return bytearray(raw_bytes(array.transpose(axes)))


class _PartsPacker(_Packer):
    """A packer that puts digests in place of large arrays, samples and lazy values, and collects those as `parts`."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: Parts = {}
        # Without the memo, the bytes do not depend on which equal objects happen to be the same one.
        self.fast = True

    def _reference(self, item: Any) -> tuple[Any, ...] | None:
        if isinstance(item, Lazy):
            self.parts |= item.packed.parts
            return "lazy", item.packed.digest
        if isinstance(item, Samples | Spool):
            digests = _digests_of_samples(item)
            self.parts |= {digest: partial(_pack_sample, item, index) for index, digest in enumerate(digests)}
            return "samples", digests
        return super()._reference(item)

    def _contents(self, array: Array, axes: list[int]) -> bytearray | str:
        if array.nbytes <= _SMALLEST_PART:
            return super()._contents(array, axes)
        contents = partial(raw_bytes, array.transpose(axes))
        if id(array) not in _array_digests:
            _array_digests[id(array)] = _digest(contents())
            weakref.finalize(array, _array_digests.pop, id(array), None)
        digest = _array_digests[id(array)]
        self.parts[digest] = contents
        return digest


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
                for value in walk.constants(model.graph):
                    if value.name in tensors:
                        array, dtype = tensors[value.name]
                        edit.set_contents(value, ir.Tensor(array, ir.DataType(dtype)))
                return model
            case "lazy", digest:
                return self._store.lazy(digest)
            case "samples", digests:
                return _StoredSamples(self._store, digests)
        raise pickle.UnpicklingError(f"Unknown kind of part: {reference[0]}")


@dataclass(frozen=True)
class _StoredSamples:
    """Stands in for `Samples` or a `Spool` on a worker, and reads each sample from its disk on demand."""

    store: Store
    digests: list[str]

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, index: int) -> Tensors:
        sample: Tensors = unpack(self.store.read(self.digests[index]))
        return sample


def _axes_in_memory(array: Array) -> list[int]:
    """Order the axes from the slowest to the fastest. A copy keeps that order, as a sum's last bits depend on it."""
    if array.flags.c_contiguous:
        return list(range(array.ndim))
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


def _digests_of_samples(samples: Samples | Spool) -> list[str]:
    """Hash each sample only once. Samples may be added to a spool, but those in it never change."""
    digests = _sample_digests.setdefault(samples, [])
    for index in range(len(digests), len(samples)):
        digests.append(_digest(_pack_sample(samples, index)))
    return list(digests)


def _pack_sample(samples: Samples | Spool, index: int) -> bytes:
    return pack_whole(samples[index])


def _identity(value: T) -> T:
    return value


def _digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)
