"""Convert constants between float types, once each however many trials ask."""

import numpy as np
import onnx_ir as ir

from lowcast.numerics.formats import FloatFormat


def dtype_of(number_format: FloatFormat) -> ir.DataType:
    return ir.DataType.from_numpy(number_format.dtype)


def converted(tensor: ir.TensorProtocol, number_format: FloatFormat) -> ir.TensorProtocol:
    # Clones of a model share their tensors, so a result kept on the tensor serves them all and dies with it.
    key = f"lowcast.{number_format.name}"
    if key not in tensor.meta:
        tensor.meta[key] = ir.Tensor(number_format.store(np.asarray(tensor.numpy())))
    result: ir.TensorProtocol = tensor.meta[key]
    return result
