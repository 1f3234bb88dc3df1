"""Dynamic quantisation: a layer's input gets its scale and zero point at run time, from its own extremes.

The pass needs layers whose weights have been quantised by output channel, and whose inputs are still floats. It writes
each as DynamicQuantizeLinear, MatMulInteger, Cast and two Mul nodes, which is the very pattern that ONNX Runtime fuses,
with the bias after it, into DynamicQuantizeMatMul or MatMulIntegerToFloat. The MatMulInteger keeps the layer's name.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.layers import Layer
from lowcast.graph.ops import op

_FLOAT, _UINT8 = ir.DataType.FLOAT, ir.DataType.UINT8


@dataclass(frozen=True)
class _QuantisedInput:
    stored: ir.Value
    scale: ir.Value
    zero: ir.Value


def can_be_dynamic(node: ir.Node) -> bool:
    """Whether the node is a plain product with a constant matrix. ConvInteger is slower than a float Conv."""
    if op(node) not in ("MatMul", "Gemm") or Layer.of(node) is None or node.attributes.get_int("transA"):
        return False
    return node.attributes.get_float("alpha", 1) == node.attributes.get_float("beta", 1) == 1


def quantise_inputs_at_run_time(editor: edit.Editor, layers: Iterable[ir.Node]) -> None:
    """Rewrite the layers, which must be in graph order. Those of one graph that read one tensor quantise it once."""
    quantised: dict[tuple[ir.Value, ir.Graph], _QuantisedInput] = {}
    for node in layers:
        key = walk.inputs_of(node)[0], edit.graph_of(node)
        if key not in quantised:
            quantised[key] = _quantised(editor, node)
        _multiply_integers(editor, node, quantised[key])


def _quantised(editor: edit.Editor, reader: ir.Node) -> _QuantisedInput:
    stored = editor.before(reader)("DynamicQuantizeLinear", reader.inputs[0], type=_UINT8)
    quantiser = stored.producer()
    assert quantiser is not None
    quantiser.resize_outputs(3)
    _, scale, zero = quantiser.outputs
    for value, suffix, dtype in ((scale, "scale", _FLOAT), (zero, "zero", _UINT8)):
        value.name = editor.value_names.fresh(f"{stored.name}_{suffix}")
        value.dtype = dtype
    return _QuantisedInput(stored, scale, zero)


def _multiply_integers(editor: edit.Editor, node: ir.Node, data: _QuantisedInput) -> None:
    dequantiser = walk.inputs_of(node)[1].producer()
    assert dequantiser is not None
    weights, weight_scales, weight_zeros = walk.inputs_of(dequantiser)
    add = editor.before(node)
    if node.attributes.get_int("transB"):  # a runtime does this once, at load
        weights = add("Transpose", weights, perm=(1, 0))
    sums = add("MatMulInteger", data.stored, weights, data.zero, weight_zeros, type=ir.DataType.INT32)
    result = add("Mul", add.cast(sums, _FLOAT), add("Mul", data.scale, weight_scales))
    if (bias := walk.operand(node, 2)) is not None:
        result = add("Add", result, bias)
    edit.replace(node, result)
    product = sums.producer()
    assert product is not None
    product.name = node.name
    product.metadata_props.update(node.metadata_props)
