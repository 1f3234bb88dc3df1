"""Keep one copy of each weight, in a layout that a runtime does not expand again when it loads the model.

A runtime folds a Transpose of a constant into a second constant. So the copy that stays is one that a matrix op reads
as it is, and a lookup of rows in the transposed copy becomes a lookup of columns in this one.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.ops import is_heavy, op
from lowcast.graph.opset import opset_of
from lowcast.graph.qdq import grid_of, is_dequantiser, is_quantiser
from lowcast.graph.sharing import Copy, SharedWeight, shared_weights
from lowcast.graph.views import View, view_between
from lowcast.graph.walk import name_of

_FIRST_OPSET_WITH_ALLOWZERO = 14
_FIRST_OPSET_THAT_IS_REPACKED = 21


def store_once(model: ir.Model) -> bool:
    """Merge the constants that hold the same weight, in place, and return whether there were any.

    It needs a model in normal form. It moves the copy that stays to the main graph, where every branch and loop body
    can read it, and adds the nodes that rearrange it for readers of another layout. It leaves every result the same
    to the bit.
    """
    weights = [weight for weight in shared_weights(model.graph) if len(weight.copies) > 1]
    if not weights:
        return False
    editor = edit.Editor(model)
    for weight in weights:
        _merge(editor, weight)
    edit.prune(model.graph)
    return True


def prevent_repacking(model: ir.Model) -> None:
    """Keep ONNX Runtime from turning a DequantizeLinear of an outer graph's matrix, and its reader, into MatMulNBits.

    It looks for the constants in the subgraph alone, and then refuses to load the model. It passes over a node whose
    axis counts from the end, which means the same and still fuses into the integer kernels.
    """
    if opset_of(model) < _FIRST_OPSET_THAT_IS_REPACKED:
        return
    for node in filter(is_dequantiser, walk.nodes(model.graph)):
        stored, grid = walk.array_of(node.inputs[0]), grid_of(node)
        if stored is None or stored.ndim != 2 or grid is None or grid.axis is None:
            continue
        if any(value.graph is not node.graph for value in walk.inputs_of(node)):
            edit.set_int(node, "axis", grid.axis % 2 - 2)


def _merge(editor: edit.Editor, weight: SharedWeight) -> None:
    kept = _merge_identical(editor.model.graph, weight.copies)
    keeper = min(kept, key=_effort_to_keep)
    contents = walk.array_of(keeper)
    for value in kept:
        array = walk.array_of(value)
        assert contents is not None and array is not None and keeper.dtype is not None
        if value is keeper or not _can_be_computed(value):
            continue
        view = view_between(contents, array)
        # Runtimes have no Reshape for types of less than a byte.
        if view is not None and (_transposes_a_matrix(view) or keeper.dtype.bitwidth >= 8):
            _move_to(editor.model.graph, keeper)
            _read_through(editor, keeper, view, value)


def _merge_identical(main: ir.Graph, copies: tuple[Copy, ...]) -> list[ir.Value]:
    """Leave one constant for each layout, and return those."""
    by_layout: dict[View, ir.Value] = {}
    for copy in copies:
        first = by_layout.setdefault(copy.view, copy.value)
        if first is not copy.value:
            _move_to(main, first)
            copy.value.replace_all_uses_with(first)
    return list(by_layout.values())


def _move_to(main: ir.Graph, constant: ir.Value) -> None:
    if constant.graph is not main:
        del edit.graph_of(constant).initializers[name_of(constant)]
        main.initializers.add(constant)


def _effort_to_keep(value: ir.Value) -> int:
    """Rank the copies: first one that has to stay, then one that feeds a matrix op, and last one for lookups alone."""
    readers = [use.node for use in value.uses()]
    if not _can_be_computed(value):
        return 0
    if any(is_heavy(node) or (is_dequantiser(node) and any(map(is_heavy, node.successors()))) for node in readers):
        return 1
    return 3 if all(map(_looks_up_rows, readers)) else 2


def _can_be_computed(value: ir.Value) -> bool:
    """Whether nodes may stand in for the constant. Kernels want their scales as constants, and vectors are small."""
    if sum(size != 1 for size in value.shape or ()) < 2:
        return False
    return not any(index and (is_quantiser(node) or is_dequantiser(node)) for node, index in value.uses())


def _looks_up_rows(node: ir.Node) -> bool:
    return op(node) == "Gather" and not node.attributes.get_int("axis")


def _transposes_a_matrix(view: View) -> bool:
    return len(view.source) == 2 and view.reorders and view.shape == view.source[::-1]


def _read_through(editor: edit.Editor, keeper: ir.Value, view: View, copy: ir.Value) -> None:
    """Have each reader of the copy read the keeper in its place."""
    is_transposed_matrix = _transposes_a_matrix(view)
    for node, index in list(copy.uses()):
        if is_transposed_matrix and index == 0 and _looks_up_rows(node):
            _look_up_columns(editor, node, keeper)
        elif is_transposed_matrix and index == 0 and _is_plain_dequantiser(node):
            _dequantise_first(editor, node, keeper, view)
        elif is_transposed_matrix and index == 1 and op(node) == "Gemm":
            node.replace_input_with(1, keeper)
            edit.set_int(node, "transB", not node.attributes.get_int("transB"))
        else:
            node.replace_input_with(index, _rearranged(editor.before(node), keeper, view))


def _is_plain_dequantiser(node: ir.Node) -> bool:
    return op(node) == "DequantizeLinear" and grid_of(node) is not None and not node.outputs[0].is_graph_output()


def _dequantise_first(editor: edit.Editor, node: ir.Node, matrix: ir.Value, view: View) -> None:
    """Have a DequantizeLinear read the transposed matrix, as backends expect a constant there. Its readers adapt."""
    grid, result = grid_of(node), node.outputs[0]
    assert grid is not None
    add = editor.before(node)
    parameters = [add.constant(np.asarray(each.T, order="C")) for each in (grid.scale, grid.zero)]
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    if grid.axis is not None:
        attributes["axis"] = 1 - grid.axis % 2
    count = len(walk.inputs_of(node)) - 1
    real = add("DequantizeLinear", matrix, *parameters[:count], type=result.dtype, **attributes)
    real.shape = matrix.shape
    _read_through(editor, real, view, result)


def _rearranged(add: edit.Cursor, value: ir.Value, view: View) -> ir.Value:
    if view.split != view.source:
        value = add("Reshape", value, edit.int64(*view.split))
    if view.reorders:
        value = add("Transpose", value, perm=list(view.order))
    if view.transposed != view.shape:
        value = add("Reshape", value, edit.int64(*view.shape))
    return value


def _look_up_columns(editor: edit.Editor, node: ir.Node, matrix: ir.Value) -> None:
    """Turn a Gather of rows into one of the transposed matrix's columns. Flat indices make it work at any rank."""
    indices, columns = walk.inputs_of(node)[1], node.outputs[0]
    assert matrix.shape is not None
    width = matrix.shape.numpy()[0]
    add = editor.before(node)
    shape = add("Concat", add("Shape", indices, type=ir.DataType.INT64), edit.int64(width), axis=0)
    node.replace_input_with(0, matrix)
    node.replace_input_with(1, add("Reshape", indices, edit.int64(-1)))
    edit.set_int(node, "axis", 1)
    keeps_zeros: dict[str, Any] = {"allowzero": 1} if opset_of(editor.model) >= _FIRST_OPSET_WITH_ALLOWZERO else {}

    def as_rows(after: edit.Cursor) -> ir.Value:
        return after("Reshape", after("Transpose", columns, perm=[1, 0]), shape, **keeps_zeros)

    editor.follow_with(columns, "columns", as_rows)
    columns.shape = None
