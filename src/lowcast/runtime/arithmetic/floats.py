"""Rewrite a matrix op on float inputs so that it computes as a compute type does.

The operands are rounded to the compute type's format and then multiplied in float32, which stands for a wide
accumulator. A float16 accumulator becomes a Loop that rounds the running sum after each block of terms.
"""

import numpy as np
import onnx_ir as ir

from lowcast.formats.floats import FLOAT32
from lowcast.graph import edit, walk
from lowcast.graph.edit import Cursor, int64
from lowcast.runtime.arithmetic.matrices import (
    INT64,
    Operand,
    Product,
    along_outputs,
    as_product,
    attributes_of,
    contents,
)
from lowcast.targets.compute import SMALLEST_PEAK, ComputeType

_FLOAT = ir.DataType.FLOAT
_BOOL = ir.DataType.BOOL


class FloatArithmetic:
    """Rewrites the float matrix ops of one model. An operand that several of them share is rounded once."""

    def __init__(self, editor: edit.Editor) -> None:
        self._editor = editor
        self._rounded: dict[tuple[ir.Value, ComputeType], ir.Value] = {}

    def rewrite(self, node: ir.Node, unit: ComputeType) -> None:
        """Replace the node by nodes that compute as `unit` does, unless that would change nothing."""
        dtype = node.outputs[0].dtype or _FLOAT
        if unit.holds(dtype.numpy()) and not unit.has_narrow_sums and not unit.flush_subnormals:
            return
        add = self._editor.before(node)
        inputs = walk.inputs_of(node)
        data = self._operand(inputs[0], unit)
        weights = self._operand(inputs[1], unit)
        bias = add.cast(inputs[2], _FLOAT) if len(inputs) > 2 else None
        if unit.has_narrow_sums:
            total = self._narrow_op(add, node, data, contents(weights), bias, unit.block)
        else:
            operands = [data, weights] if bias is None else [data, weights, bias]
            total = add(node.op_type, *operands, **attributes_of(node))
        edit.replace(node, add.cast(total, dtype))

    def _operand(self, value: ir.Value, unit: ComputeType) -> ir.Value:
        """Return the value as the unit sees it, in float32."""
        if (value, unit) in self._rounded:
            return self._rounded[value, unit]
        if (tensor := value.const_value) is not None:
            key = f"lowcast.{unit}"
            if key not in tensor.meta:  # copies of the model share the tensor, so a search's next trial finds this
                tensor.meta[key] = ir.Tensor(unit.rounded(tensor.numpy()))
            rounded = self._editor.constant(tensor.meta[key], f"{value.name}_rounded", edit.graph_of(value))
        else:
            add = self._editor.after(value)
            rounded = _rounded(add, add.cast(value, _FLOAT), unit)
            rounded.shape = value.shape
        self._rounded[value, unit] = rounded
        return rounded

    def _narrow_op(
        self, add: Cursor, node: ir.Node, data: ir.Value, weights: Operand, bias: ir.Value | None, block: int
    ) -> ir.Value:
        """Compute the op with a float16 accumulator. Gemm's factors and the bias come after it, in float32."""
        product = as_product(add, node, data, weights)
        total = product.restore(self._narrow_sums(add, product, block))
        total = add("Mul", total, np.float32(node.attributes.get_float("alpha", 1.0)))
        if bias is None:
            return total
        bias = add("Mul", bias, np.float32(node.attributes.get_float("beta", 1.0)))
        return add("Add", total, along_outputs(add, node, bias, weights))

    def _narrow_sums(self, add: Cursor, product: Product, block: int) -> ir.Value:
        """Add a Loop that sums the product's terms block by block, rounding to float16 after each."""
        weights = product.weights if isinstance(product.weights, ir.Value) else add.constant(product.weights)

        def sum_of_terms(place: Cursor, start: Operand, end: Operand) -> ir.Value:
            data_part = place("Slice", product.data, start, end, int64(-1))
            weights_part = place("Slice", weights, start, end, int64(-2))
            return place("MatMul", data_part, weights_part)

        fresh = self._editor.value_names.fresh
        index = ir.val(fresh("block"), INT64, ir.Shape([]))
        going = ir.val(fresh("going"), _BOOL)
        total = ir.val(fresh("sum"), _FLOAT)
        body = ir.Graph([index, going, total], [], nodes=[], name="accumulate")
        inside = self._editor.at_end(body, "accumulate")
        start = inside("Mul", index, int64(block))
        end = inside("Add", start, int64(block))  # Slice clips it to the last term
        added = inside("Add", total, sum_of_terms(inside, start, end))
        body.outputs.extend([inside("Identity", going), inside.cast(inside.cast(added, ir.DataType.FLOAT16), _FLOAT)])

        length = add("Gather", add("Shape", product.data, type=INT64), np.int64(-1))
        blocks = add("Div", add("Add", length, np.int64(block - 1)), np.int64(block))
        zeros = sum_of_terms(add, int64(0), int64(0))  # no terms, but the result's shape
        return add("Loop", blocks, np.True_, zeros, type=_FLOAT, body=body)


def _rounded(add: Cursor, x: ir.Value, unit: ComputeType) -> ir.Value:
    """Add the nodes that do to a float32 value what `ComputeType.rounded` does to an array."""
    if limit := unit.integer_limit:
        peak = add("Max", add("ReduceMax", add("Abs", x), keepdims=0), np.float32(SMALLEST_PEAK))
        factor = add("Div", np.float32(limit), peak)
        x = add("Div", add("Round", add("Mul", x, factor)), factor)
    elif unit.rounding == "truncate":
        x = _truncated(add, x, unit.significant_bits)
    elif unit.half_type is not None:
        x = add.cast(add.cast(x, ir.DataType.from_numpy(unit.half_type)), _FLOAT)
    elif not unit.holds(np.float32):
        x = _nearest(add, x, unit.significant_bits)
    if unit.flush_subnormals:
        tiny = add("Less", add("Abs", x), np.float32(unit.smallest_normal), type=_BOOL)
        x = add("Where", tiny, np.float32(0), x, type=_FLOAT)
    return x


def _nearest(add: Cursor, x: ir.Value, bits: int) -> ir.Value:
    """Round to that many significant bits by Veltkamp's splitting, since most opsets cannot see a float's bits.

    Numbers above 1e34 keep more bits.
    """
    largest = np.float32(FLOAT32.largest)
    scaled = add("Clip", add("Mul", x, np.float32(2 ** (24 - bits) + 1)), -largest, largest)
    return add("Sub", scaled, add("Sub", scaled, x))


def _truncated(add: Cursor, x: ir.Value, bits: int) -> ir.Value:
    """Round towards zero to that many significant bits.

    Where the nearest value lies farther from zero than x, it is shrunk by just over half a step and rounded again.
    """
    near = _nearest(add, x, bits)
    beyond = add.cast(add("Greater", add("Div", near, x), np.float32(1), type=_BOOL), _FLOAT)
    factor = add("Sub", np.float32(1), add("Mul", beyond, np.float32(1.125 * 2.0**-bits)))
    return _nearest(add, add("Mul", near, factor), bits)
