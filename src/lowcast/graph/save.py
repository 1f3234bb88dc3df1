"""Check a model and write it, with its weights beside it when protobuf cannot hold them."""

from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.skeleton import is_weight, skeleton, to_proto
from lowcast.graph.tensors import wide_bytes
from lowcast.support.errors import one_line
from lowcast.support.files import as_written, atomic

INLINE_LIMIT = 1900 << 20  # bytes of weights; protobuf stops at 2 GiB in all
_ALIGNMENT = 4096  # so that runtimes can map each weight
_CACHE_LINE = 64  # enough for kernels, where a page for each weight would add a hundredth to the file


def checker_complaint(model: ir.Model) -> str | None:
    """Return what ONNX's full checker finds wrong with the model, if anything."""
    try:
        onnx.checker.check_model(skeleton(model)[0], full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return one_line(error)
    return None


def stored_bytes(model: ir.Model, data_name: str | None = None) -> int:
    """Return how many bytes `save` writes for the model, or a few more."""
    if data_name is not None:
        graph, contents = _with_external_weights(model, data_name)
        return int(to_proto(graph).ByteSize()) + max((at + each.nbytes for at, each in contents.items()), default=0)
    proto, weights = skeleton(model)
    padding = _ALIGNMENT * len(walk.constants(model.graph)) if wide_bytes(model) > INLINE_LIMIT else 0
    return int(proto.ByteSize()) + sum(tensor.nbytes for tensor in weights.values()) + padding


def data_path(path: Path) -> Path:
    """Return the path of the file that holds the weights of a large model saved at `path`."""
    return path.with_name(path.name + ".data")


def save(model: ir.Model, path: Path, data_name: str | None = None) -> int:
    """Write the model atomically, and return the number of bytes written.

    Weights go to a file of their own if they would not fit into the model's in float32, so that a model has the same
    files in every precision. With `data_name`, they always go to the file of that name.
    """
    external = wide_bytes(model) > INLINE_LIMIT or data_name is not None
    data_file = data_path(path) if data_name is None else path.with_name(data_name)
    with atomic(path, dependent=external) as file:
        if external:
            model, contents = _with_external_weights(model, data_file.name)
            with atomic(data_file) as data:
                _write_weights(data, contents)
        file.write(to_proto(model).SerializeToString(deterministic=True))
    written = [path, data_file] if external else [path]
    return sum(as_written(each).stat().st_size for each in written)


class _Parted(NamedTuple):
    model: ir.Model
    contents: dict[int, ir.TensorProtocol]
    """What its data file must hold, by offset."""


def _with_external_weights(model: ir.Model, location: str) -> _Parted:
    """Return a copy of the model that refers to its weights in a file of that name. Nothing is written."""
    alignment = _ALIGNMENT if wide_bytes(model) > INLINE_LIMIT else _CACHE_LINE
    model = model.clone()
    contents = {}
    offset = 0
    for value in walk.constants(model.graph):
        tensor = value.const_value
        if tensor is None or not _can_be_external(tensor):
            continue
        shape = ir.Shape(tensor.shape.numpy())
        value.const_value = ir.ExternalTensor(
            location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=walk.name_of(value)
        )
        contents[offset] = tensor
        offset += tensor.nbytes + -tensor.nbytes % alignment
    return _Parted(model, contents)


def _write_weights(file: BinaryIO, contents: Mapping[int, ir.TensorProtocol]) -> None:
    for offset, tensor in contents.items():
        file.write(bytes(offset - file.tell()))
        if tensor.dtype.bitwidth < 8:  # only these need a copy, to pack them
            file.write(tensor.tobytes())
        else:
            file.write(np.ascontiguousarray(tensor.numpy()).view(np.uint8).data)


def _can_be_external(tensor: ir.TensorProtocol) -> bool:
    """Small tensors stay inside, since shape inference reads them, and only from the model's own file."""
    return is_weight(tensor) or (tensor.dtype != ir.DataType.STRING and tensor.nbytes > _ALIGNMENT)
