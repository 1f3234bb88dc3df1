"""ONNX's own test cases, with tensors in and out."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases


@cache
def cases():
    """By name: the model, its inputs, its expected outputs, and the case with its tolerances."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    found = {}
    for case in collected:
        ports = case.model.graph.input, case.model.graph.output
        if all(port.type.HasField("tensor_type") for side in ports for port in side):
            inputs, outputs = (
                {port.name: _array(array) for port, array in zip(side, arrays, strict=True)}
                for side, arrays in zip(ports, case.data_sets[0], strict=True)
            )
            found[case.name] = case.model, inputs, outputs, case
    return found


def one_per_op():
    """The first case of each op whose main operand is float32."""
    chosen = {}
    for name, (model, inputs, _, _) in cases().items():
        if len(model.graph.node) == 1 and inputs and next(iter(inputs.values())).dtype == np.float32:
            chosen.setdefault(model.graph.node[0].op_type, name)
    return {name: cases()[name] for name in chosen.values()}


def close(got, want, rtol, atol):
    if got.shape != want.shape:
        return False
    if want.dtype.kind in "OSU":
        return np.array_equal(got.astype(str), want.astype(str))
    return np.allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol, equal_nan=True)


def _array(item):
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)
