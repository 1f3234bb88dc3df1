"""Matrix ops on float inputs: round the operands, and perhaps each partial sum."""

import numpy as np
import onnx_ir as ir

from lowcast.formats.floats import FLOAT32
from lowcast.graph import edit, walk
from lowcast.graph.edit import Cursor, int64
from lowcast.runtime.arithmetic.matrices import INT64, Operand, Product, along_outputs, as_product, attributes_of
from lowcast.targets.compute import INTEGER_LIMITS, SIGNIFICANT_BITS, SMALLEST_PEAK, ComputeType

_FLOAT, _HALF, _BOOL = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BOOL
_STORED = {"float16": _HALF, "bfloat16": ir.DataType.BFLOAT16}


class FloatArithmetic:
    def __init__(self, editor: edit.Editor) -> None:
        self._editor = editor
        self._rounded: dict[tuple[ir.Value, ComputeType], ir.Value] = {}

    def rewrite(self, node: ir.Node, unit: ComputeType) -> None:
        operands, result = walk.inputs_of(node)[:2], node.outputs[0]
        exact = _STORED.get(unit.operands) == result.dtype or (unit.operands == "tf32" and result.dtype != _FLOAT)
        if exact and unit.accumulator == "wide" and not unit.flush_subnormals:
            return
        add, (first, second) = self._editor.before(node), (self._operand(value, unit) for value in operands)
        bias = None if (given := walk.operand(node, 2)) is None else add.cast(given, _FLOAT)
        if unit.accumulator == "wide":
            total = add(node.op_type, first, second, *([bias] if bias else []), **attributes_of(node))
        else:
            weights = second if (array := walk.array_of(second)) is None else array
            product = as_product(add, node, first, weights)
            total = product.restore(self._summed_narrowly(add, product, unit.block))
            total = add("Mul", total, np.float32(node.attributes.get_float("alpha", 1.0)))
            if bias is not None:
                bias = add("Mul", bias, np.float32(node.attributes.get_float("beta", 1.0)))
                total = add("Add", total, along_outputs(add, node, bias, weights))
        edit.replace(node, add.cast(total, result.dtype or _FLOAT))

    def _operand(self, value: ir.Value, unit: ComputeType) -> ir.Value:
        if (value, unit) not in self._rounded:
            if (tensor := value.const_value) is not None:
                if (key := f"lowcast.{unit}") not in tensor.meta:  # kept for the next trial
                    tensor.meta[key] = ir.Tensor(unit.rounded(tensor.numpy()))
                rounded = self._editor.constant(tensor.meta[key], f"{value.name}_rounded", edit.graph_of(value))
            else:
                add = self._editor.after(value)
                rounded = _rounded(add, add.cast(value, _FLOAT), unit)
                rounded.shape = value.shape
            self._rounded[value, unit] = rounded
        return self._rounded[value, unit]

    def _summed_narrowly(self, add: Cursor, product: Product, block: int) -> ir.Value:
        """A Loop over blocks of terms. A slice past the end is empty, and adds nothing."""
        weights: Operand = product.weights if isinstance(product.weights, ir.Value) else add.constant(product.weights)
        length = add("Gather", add("Shape", product.data, type=INT64), np.int64(-1))
        count = add("Div", add("Add", length, np.int64(block - 1)), np.int64(block))
        name = self._editor.value_names.fresh
        index, going, total = (
            ir.val(name("block"), INT64, ir.Shape([])),
            ir.val(name("going"), _BOOL),
            ir.val(name("sum"), _FLOAT),
        )
        body = ir.Graph([index, going, total], [], nodes=[], name="accumulate")
        inside = self._editor.at_end(body, "accumulate")
        start = inside("Mul", index, int64(block))
        end = inside("Add", start, int64(block))
        terms = (inside("Slice", each, start, end, int64(axis)) for each, axis in ((product.data, -1), (weights, -2)))
        added = inside("Add", total, inside("MatMul", *terms))
        body.outputs.extend([inside("Identity", going), inside.cast(inside.cast(added, _HALF), _FLOAT)])
        none = (
            add("Slice", each, int64(0), int64(0), int64(axis)) for each, axis in ((product.data, -1), (weights, -2))
        )
        return add("Loop", count, np.True_, add("MatMul", *none), type=_FLOAT, body=body)


def _rounded(add: Cursor, x: ir.Value, unit: ComputeType) -> ir.Value:
    """`ComputeType.rounded`, in ONNX."""
    if limit := INTEGER_LIMITS.get(unit.operands):
        peak = add("Max", add("ReduceMax", add("Abs", x), keepdims=0), np.float32(SMALLEST_PEAK))
        factor = add("Div", np.float32(limit), peak)
        x = add("Div", add("Round", add("Mul", x, factor)), factor)
    elif unit.rounding == "truncate":
        x = _truncated(add, x, SIGNIFICANT_BITS[unit.operands])
    elif unit.operands == "tf32":
        x = _nearest(add, x, SIGNIFICANT_BITS["tf32"])
    elif unit.operands != "float32":
        x = add.cast(add.cast(x, _STORED[unit.operands]), _FLOAT)
    if unit.flush_subnormals:
        tiny = add("Less", add("Abs", x), np.float32(unit.smallest_normal), type=_BOOL)
        x = add("Where", tiny, np.float32(0), x, type=_FLOAT)
    return x


def _nearest(add: Cursor, x: ir.Value, bits: int) -> ir.Value:
    """Veltkamp's splitting, since most opsets cannot see a float's bits. Numbers above 1e34 keep more bits."""
    largest = np.float32(FLOAT32.largest)
    scaled = add("Clip", add("Mul", x, np.float32(2 ** (24 - bits) + 1)), -largest, largest)
    return add("Sub", scaled, add("Sub", scaled, x))


def _truncated(add: Cursor, x: ir.Value, bits: int) -> ir.Value:
    """Where the nearest value lies farther from zero, shrink it by just over half a step and round again."""
    near = _nearest(add, x, bits)
    beyond = add.cast(add("Greater", add("Div", near, x), np.float32(1), type=_BOOL), _FLOAT)
    factor = add("Sub", np.float32(1), add("Mul", beyond, np.float32(1.125 * 2.0**-bits)))
    return _nearest(add, add("Mul", near, factor), bits)
