"""Spell out what ONNX Runtime does to the input of a layer whose weights are in blocks.

At `accuracy_level` 4, MatMulNBits rounds its input to int8, with a scale for each row and each block of the weights.
One large element then costs its whole block most of its digits. A default session also fuses DequantizeLinear and
MatMul into such a node. The emulator rounds in plain ONNX and multiplies in float32, so it gives the same on any CPU.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.ops import op
from lowcast.graph.opset import at_opset, opset_of
from lowcast.graph.qdq import grid_of, is_dequantiser
from lowcast.targets.blocks import INT8_ACCURACY
from lowcast.targets.scheme import Scheme

_PACKED_MATMUL = "com.microsoft.MatMulNBits"
_OLDEST_OPSET = 13
_FIRST_OPSET_WITH_AXES_AS_INPUT = 18
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_TINY = np.float32(1e-30)


def with_rounded_inputs(model: ir.Model, scheme: Scheme | None) -> ir.Model:
    """Return a copy in which such inputs are rounded by nodes of their own, or the model itself if it has none.

    Without a `scheme`, no Q/DQ nodes are taken to fuse.
    """
    if not any(_blocks_of(node, scheme) for node in walk.nodes(model.graph)):
        return model
    model = at_opset(model, _OLDEST_OPSET)
    editor = edit.Editor(model)
    rounded: dict[object, ir.Value] = {}
    for node in walk.nodes(model.graph):
        if (blocks := _blocks_of(node, scheme)) is None:
            continue
        data = walk.inputs_of(node)[0]
        key = data, node.graph, blocks
        if key not in rounded:
            rounded[key] = _round_in_blocks(editor.before(node), data, *blocks, opset_of(model))
        node.replace_input_with(0, rounded[key])
        if op(node) == _PACKED_MATMUL:
            edit.set_int(node, "accuracy_level", 0)
            _fold_weights(editor, node)
    return model


def _fold_weights(editor: edit.Editor, node: ir.Node) -> None:
    """Give a MatMulNBits its weights and scales as constants. It would otherwise dequantise them all on every call."""
    arrays = [_folded(value) for value in walk.inputs_of(node)[1:3]]
    if any(array is None for array in arrays):
        return
    for index, array in enumerate(arrays, 1):
        if array is not None and walk.array_of(node.inputs[index]) is None:
            editor.set_operand(node, index, array)


def _folded(value: ir.Value) -> Array | None:
    """Return the contents of a constant, or of what the nodes that `passes/pack.py` writes make of constants."""
    node = value.producer()
    if node is None or op(node) not in ("Cast", "Mul", "Reshape") or value.dtype is None:
        return walk.array_of(value)
    operands = [array for each in walk.inputs_of(node) if (array := _folded(each)) is not None]
    if len(operands) < len(node.inputs):
        return None
    if op(node) == "Reshape":
        return operands[0].reshape(operands[1]) if operands[1].all() else None
    return operands[0].astype(value.dtype.numpy()) if op(node) == "Cast" else np.asarray(operands[0] * operands[1])


def _blocks_of(node: ir.Node, scheme: Scheme | None) -> tuple[int, int] | None:
    """Return the width of the node's input and the size of the blocks that it is rounded in, if it is rounded."""
    attributes = node.attributes
    if op(node) == _PACKED_MATMUL and attributes.get_int("accuracy_level") == INT8_ACCURACY:
        return attributes["K"].as_int(), attributes["block_size"].as_int()
    if scheme is None or scheme.placement != "kernels" or scheme.blocks.accuracy_level != INT8_ACCURACY:
        return None
    if op(node) not in ("MatMul", "Gemm") or attributes.get_int("transA") or attributes.get_int("transB"):
        return None
    data, weight = (value.producer() for value in walk.inputs_of(node)[:2])
    if weight is None or not is_dequantiser(weight) or is_dequantiser(data):
        return None
    grid, stored = grid_of(weight), walk.array_of(weight.inputs[0])
    if grid is None or stored is None or stored.ndim != 2 or grid.axis not in (0, -2) or "int" not in grid.dtype.name:
        return None
    is_kernel_size = grid.block >= 16 and grid.block.bit_count() == 1
    return (len(stored), grid.block) if is_kernel_size else None


def _round_in_blocks(add: edit.Cursor, data: ir.Value, width: int, block: int, opset: int) -> ir.Value:
    padding = -width % block
    rows = add("Reshape", data if data.dtype == _FLOAT else add.cast(data, _FLOAT), edit.int64(-1, width))
    if padding:
        rows = add("Pad", rows, edit.int64(0, 0, 0, padding))
    blocks = add("Reshape", rows, edit.int64(-1, block))
    if opset >= _FIRST_OPSET_WITH_AXES_AS_INPUT:
        peaks = add("ReduceMax", add("Abs", blocks), edit.int64(1))
    else:
        peaks = add("ReduceMax", add("Abs", blocks), axes=[1])
    steps = add("Max", add("Div", peaks, np.float32(127)), _TINY)
    rounded = add("Mul", add("Round", add("Div", blocks, steps)), steps)
    if padding:
        rows = add("Reshape", rounded, edit.int64(-1, width + padding))
        rounded = add("Slice", rows, edit.int64(0), edit.int64(width), edit.int64(1))
    # Without `allowzero`, a 0 in the shape would copy an extent of the blocks.
    keeps_zeros: dict[str, Any] = {"allowzero": 1} if opset >= 14 else {}
    result = add("Reshape", rounded, add("Shape", data, type=_INT64), **keeps_zeros)
    return result if data.dtype in (_FLOAT, None) else add.cast(result, data.dtype)
