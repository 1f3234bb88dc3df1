"""Weights in memory: each is converted once however many trials ask, and a large model's are never held twice."""

import mmap

import numpy as np
import onnx_ir as ir

from lowcast.formats.floats import FloatFormat
from lowcast.graph import walk

LARGE = 1 << 30  # bytes of weights in float32


def dtype_of(number_format: FloatFormat) -> ir.DataType:
    return ir.DataType.from_numpy(number_format.dtype)


def wide_bytes(model: ir.Model) -> int:
    """What its weights would take in float32 or wider, which lowering hardly changes."""
    tensors = (value.const_value for value in walk.constants(model.graph))
    return sum(max(tensor.nbytes, 4 * tensor.size) for tensor in tensors if tensor is not None)


def weight_count(node: ir.Node) -> int:
    """How many elements the node's constant inputs have."""
    return sum(value.const_value.size for value in walk.inputs_of(node) if value.const_value is not None)


def is_large(model: ir.Model) -> bool:
    """Whether memory matters more than time."""
    return wide_bytes(model) > LARGE


def converted(tensor: ir.TensorProtocol, number_format: FloatFormat) -> ir.TensorProtocol:
    # Clones of a model share their tensors, so a result kept on the tensor serves them all and dies with it.
    key = f"lowcast.{number_format.name}"
    if key not in tensor.meta:
        tensor.meta[key] = ir.Tensor(number_format.store(np.asarray(tensor.numpy())))
    _unload(tensor)
    result: ir.TensorProtocol = tensor.meta[key]
    return result


def _unload(tensor: ir.TensorProtocol) -> None:
    """Give back the pages of a tensor that is mapped from a file. They are read again if they are needed."""
    holder = tensor.raw
    while isinstance(holder, np.ndarray | memoryview):
        holder = holder.base if isinstance(holder, np.ndarray) else holder.obj
    if isinstance(holder, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and memoryview(holder).readonly:
        holder.madvise(mmap.MADV_DONTNEED)
