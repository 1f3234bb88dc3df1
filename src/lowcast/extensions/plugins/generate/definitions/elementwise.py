"""Ops that compute each element from the one at the same place."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx_ir as ir
from tvm import te, tirx

from lowcast.extensions.plugins.generate.definitions.building import Attributes, Expr, Tensor
from lowcast.extensions.plugins.spec import UnsupportedError


def is_inf(attributes: Attributes, x: Tensor) -> Tensor:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if attributes.get(name, 1)]
    ends = [tirx.const(sign * math.inf, x.dtype) for sign in signs]
    return _mapped(x, lambda value: reduce(tirx.Or, (tirx.EQ(value, end) for end in ends), tirx.const(False)))


def softplus(_: Attributes, x: Tensor) -> Tensor:
    return _mapped(x, _softplus)


def mish(_: Attributes, x: Tensor) -> Tensor:
    return _mapped(x, lambda value: value * tirx.tanh(_softplus(value)))


def log1p(_: Attributes, x: Tensor) -> Tensor:
    return _mapped(x, tirx.log1p)


def expm1(_: Attributes, x: Tensor) -> Tensor:
    return _mapped(x, lambda value: tirx.call_pure_extern(x.dtype, "expm1", value))


def bit_cast(attributes: Attributes, x: Tensor) -> Tensor:
    source, target = np.dtype(str(x.dtype)), ir.DataType(attributes["to"]).numpy()
    if source.itemsize != target.itemsize or target == np.float16 or "b" in (source.kind, target.kind):
        raise UnsupportedError("it is a BitCast of bool, or of float16, which kernels hold as float32")
    return _mapped(x, lambda value: tirx.call_pure_extern(target.name, "reinterpret", value))


def _mapped(x: Tensor, formula: Callable[[Expr], Expr]) -> Tensor:
    return te.compute(x.shape, lambda *at: formula(x(*at)))


def _softplus(x: Expr) -> Expr:
    """In this form the exponential cannot overflow."""
    return tirx.max(x, tirx.const(0, x.ty.dtype)) + tirx.log1p(tirx.exp(-tirx.abs(x)))
