"""Write weights in blocks as ONNX Runtime's MatMulNBits and GatherBlockQuantized, where the target asks for those.

The pass needs a prepared float32 model. Each MatMul, Gemm or table with such weights and float activations becomes one
of the two ops, under its own name. A matrix is stored once however many nodes read it, in the widest format that any
of them asks for. Every other node is left for `passes/quantise.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.formats.blocks import Blocked, as_codes, round_to_nearest
from lowcast.formats.format import Format
from lowcast.formats.precisions import DEFAULT_SUMS, Precision
from lowcast.graph import edit, walk
from lowcast.graph.matrices import Matrix, matrices_of
from lowcast.graph.ops import op
from lowcast.graph.vendor import MICROSOFT
from lowcast.passes.grids import fits_blocks, fitted_for
from lowcast.plan import Plan
from lowcast.support.errors import InputError
from lowcast.targets.blocks import INT8_ACCURACY, BlockScheme

_FEWEST_BLOCKS_FOR_CODES = 4  # in a row; with fewer, the row's unit takes what one-byte scales save
_FEWEST_SCALES_FOR_CODES = 512  # with fewer, the nodes that widen them do


@dataclass(frozen=True)
class _Stored:
    """A matrix in the graph."""

    rows: ir.Value
    """uint8 [outputs, bytes of a row], as GatherBlockQuantized reads it."""
    blocks: ir.Value
    """The same bytes as [outputs, blocks, bytes of a block], as MatMulNBits reads them."""
    scales: ir.Value
    """[outputs, blocks]"""


def pack(editor: edit.Editor, precisions: Mapping[ir.Node, Precision], plan: Plan) -> None:
    """`precisions` has the nodes that the plan quantises."""
    scheme = plan.scheme.blocks
    for matrix, weights in matrices_in_blocks(editor.model.graph, precisions, scheme).items():
        if not scheme.packs(weights):
            continue
        in_float32 = plan.rest is None and not any(precisions[node].activations.is_half for node in matrix.readers)
        rounded = _rounded(matrix, weights, plan)
        stored = _store(editor, matrix, rounded, scheme, in_float32=in_float32)
        for node in matrix.readers:
            if op(node) == "Gather":
                _pack_table(editor, node, stored, rounded)
            else:
                _pack_layer(editor, node, stored, rounded, scheme.accuracy_level)
        editor.model.opset_imports.setdefault(MICROSOFT, 1)


def matrices_in_blocks(
    graph: ir.Graph, precisions: Mapping[ir.Node, Precision], scheme: BlockScheme
) -> dict[Matrix, Format]:
    """Return each matrix that is stored in blocks of integers and read with float activations, with its format.

    Only GatherBlockQuantized looks up rows in blocks. Without it, a table by itself has a scale for each row.
    """
    in_blocks = {node: each for node, each in precisions.items() if each.is_weight_only and each.weights.is_coarse}
    nodes = [node for node, each in in_blocks.items() if each.sums == DEFAULT_SUMS]  # the packed ops sum their own way
    found = {}
    for matrix in matrices_of(graph, nodes) if nodes else ():
        weights = max((precisions[node].weights for node in matrix.readers), key=lambda each: (each.bits, -each.block))
        has_op = bool(matrix.layers) or scheme.packs(weights)
        if has_op and weights.is_integer and fits_blocks(len(matrix.array), weights, scheme):
            found[matrix] = weights
    return found


def _rounded(matrix: Matrix, weights: Format, plan: Plan) -> Blocked:
    """The matrix as the plan has fitted it, or else rounded to the nearest."""
    fitted = fitted_for(plan, matrix.name, weights)
    if fitted is None or not fitted.scales.size:
        return round_to_nearest(matrix.array, weights, signed=True)
    values, scales = matrix.turned(fitted.values), matrix.turned(fitted.scales)
    inputs, outputs = matrix.array.shape
    if values.shape != (inputs, outputs) or scales.shape != (-(-inputs // weights.block), outputs):
        raise InputError(f"The plan's weights for '{matrix.name}' have another shape. Was it made for this model?")
    return Blocked(values, scales, weights)


def _store(editor: edit.Editor, matrix: Matrix, rounded: Blocked, scheme: BlockScheme, *, in_float32: bool) -> _Stored:
    leader = matrix.leader
    if len(matrix.readers) == 1:
        add = editor.before(leader)
    else:  # its readers may lie in different branches
        graph = editor.model.graph
        add = edit.Cursor(editor, graph, matrix.name, lambda new: graph.insert_before(graph[0], new))
    blocks = _as_bytes(rounded)
    worthwhile = len(rounded.scales) >= _FEWEST_BLOCKS_FOR_CODES and rounded.scales.size >= _FEWEST_SCALES_FOR_CODES
    # ONNX Runtime cannot fold a 16-bit Mul while it loads a model, so codes would be widened on every run.
    coded = as_codes(rounded.scales) if scheme.byte_scales and in_float32 and worthwhile else None
    if coded is None:
        scales = add.constant(np.ascontiguousarray(rounded.scales.T))
    else:
        codes, units = coded
        widened = add.cast(add.constant(np.ascontiguousarray(codes.T)), ir.DataType.FLOAT)
        scales = add("Mul", widened, units[:, None])
    # The int8 kernel returns zeros if it finds its weights constant and their scales not. So wherever scales are
    # computed, or may be cast, the weights pass through a Reshape. A session then folds both or neither.
    needs_reshape = scheme.accuracy_level == INT8_ACCURACY and (coded is not None or not scheme.byte_scales)
    if not needs_reshape and not matrix.has_table:
        constant = add.constant(blocks)
        return _Stored(constant, constant, scales)
    rows = add.constant(blocks.reshape(len(blocks), -1))
    return _Stored(rows, add("Reshape", rows, edit.int64(*blocks.shape)), scales)


def _as_bytes(rounded: Blocked) -> Array:
    """Lay out the integers as [outputs, blocks, bytes], unsigned, and with the earlier of two in a byte's low bits."""
    block, bits = rounded.format.block, rounded.format.bits
    values = np.pad(rounded.values.astype(np.int8, copy=False), [(0, -len(rounded.values) % block), (0, 0)])
    unsigned: Array = values.view(np.uint8) + np.uint8(1 << (bits - 1))
    if bits == 4:
        unsigned = unsigned[::2] | unsigned[1::2] << 4
    return np.ascontiguousarray(unsigned.T).reshape(values.shape[1], len(rounded.scales), -1)


def _pack_layer(editor: edit.Editor, node: ir.Node, stored: _Stored, rounded: Blocked, accuracy_level: int) -> None:
    """Turn a MatMul or a Gemm into a MatMulNBits. What else a Gemm does becomes nodes around it."""
    data, bias, result = walk.inputs_of(node)[0], walk.operand(node, 2), node.outputs[0]
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    if node.attributes.get_int("transA"):
        data = editor.before(node)("Transpose", data, perm=[1, 0])
    inputs, outputs = rounded.values.shape
    settings = {"K": inputs, "N": outputs, "bits": rounded.format.bits, "block_size": rounded.format.block}
    _become(node, "MatMulNBits", [data, stored.blocks, stored.scales], settings | {"accuracy_level": accuracy_level})

    def finish(add: edit.Cursor) -> ir.Value:
        product = result if alpha == 1 else add("Mul", result, np.float32(alpha))
        if bias is None:
            return product
        return add("Add", product, bias if beta == 1 else add("Mul", bias, np.float32(beta)))

    if alpha != 1 or bias is not None:
        editor.follow_with(result, "product", finish)


def _pack_table(editor: edit.Editor, node: ir.Node, stored: _Stored, rounded: Blocked) -> None:
    """Turn a Gather into a GatherBlockQuantized. If rows were padded to whole blocks, a Slice cuts them back."""
    settings = {"bits": rounded.format.bits, "block_size": rounded.format.block, "gather_axis": 0, "quantize_axis": 1}
    _become(node, "GatherBlockQuantized", [stored.rows, walk.inputs_of(node)[1], stored.scales], settings)
    width, padded = len(rounded.values), node.outputs[0]
    if width % rounded.format.block:
        bounds = edit.int64(0), edit.int64(width), edit.int64(-1)
        editor.follow_with(padded, "padded", lambda add: add("Slice", padded, *bounds))
        padded.shape = None


def _become(node: ir.Node, op_type: str, inputs: list[ir.Value], settings: Mapping[str, int]) -> None:
    node.domain, node.op_type, node.version = MICROSOFT, op_type, None
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    node.attributes.clear()
    for name, number in settings.items():
        edit.set_int(node, name, number)
