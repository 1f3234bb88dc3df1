"""Check a model and write it, with its weights beside it when protobuf cannot hold them."""

from pathlib import Path
from typing import BinaryIO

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


def checker_complaint(model: ir.Model) -> str | None:
    """What ONNX's full checker finds wrong, if anything."""
    try:
        onnx.checker.check_model(skeleton(model)[0], full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return one_line(error)
    return None


def data_path(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def save(model: ir.Model, path: Path) -> int:
    """Returns the bytes written. Weights that would not fit in float32 stay outside in every precision."""
    external = wide_bytes(model) > INLINE_LIMIT
    with atomic(path, dependent=external) as file:
        if external:
            with atomic(data_path(path)) as data:
                model = _with_weights_in(data, data_path(path).name, model)
        file.write(to_proto(model).SerializeToString(deterministic=True))
    return as_written(path).stat().st_size + (as_written(data_path(path)).stat().st_size if external else 0)


def _with_weights_in(file: BinaryIO, location: str, model: ir.Model) -> ir.Model:
    model = model.clone()
    for value in walk.constants(model.graph):
        if (tensor := value.const_value) is not None and _can_be_external(tensor):
            file.write(bytes(-file.tell() % _ALIGNMENT))
            shape, name = ir.Shape(tensor.shape.numpy()), walk.name_of(value)
            value.const_value = ir.ExternalTensor(
                location, file.tell(), tensor.nbytes, tensor.dtype, shape=shape, name=name
            )
            # Only types of less than a byte need a copy, to pack them.
            whole = tensor.dtype.bitwidth >= 8
            file.write(np.ascontiguousarray(tensor.numpy()).view(np.uint8).data if whole else tensor.tobytes())
    return model


def _can_be_external(tensor: ir.TensorProtocol) -> bool:
    """Shape inference reads small int64 tensors, and only from the model's own file."""
    return is_weight(tensor) or (tensor.dtype != ir.DataType.STRING and tensor.nbytes > _ALIGNMENT)
