"""Repairs for the stretch of a graph in which the source has squeezed its batch of 1 away.

The node that drops the batch axis is made to keep it. Each node after it then has one axis more than it was written
for, and is rewritten as `vmap` would: the batch moves to the front, and whatever counts axes counts one further.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from lowcast.extensions.batching.site import Batch, Repair, Site, input_at, turn_into
from lowcast.graph import edit, walk
from lowcast.graph.edit import Cursor, Editor, int64
from lowcast.graph.ops import SHAPE_ONLY, op

_Rule = Callable[[Site, Editor, ir.Node, Batch], None]
"""Rewrites a node whose operands with rows have the batch as a new first axis."""

_INT64 = ir.DataType.INT64
_AXES_AS_INPUT = 13  # the opset from which Squeeze and Unsqueeze take their axes as an input
_BATCH_DIMS = 12  # the opset from which GatherND has batch_dims
_SIDE_BY_SIDE = frozenset({"Concat", "GatherElements", "ScatterElements"})
"""Ops whose operands must all have the batch, because they do not broadcast."""


def hides_the_fault(site: Site) -> bool:
    """Whether the node gives the right rows for several samples, and needs a repair all the same."""
    if 0 not in site.layouts:
        return False
    if site.operands[0].is_squeezed:
        # The readers of a Shape expect the source's sizes, and an axis that is off by one may do no harm by chance.
        return op(site.node) in SHAPE_ONLY or _names_axes(site)
    # Without axes, a Squeeze would drop the batch whenever there is just one row.
    return op(site.node) == "Squeeze" and site.old == 1 and not site.axes()


def repairs_for(site: Site) -> Iterator[Repair]:
    """The repairs for a node that squeezes the batch away, or that comes after one."""
    is_squeezed = any(each.is_squeezed for each in site.operands.values())
    if op(site.node) == "Squeeze" and 0 in site.layouts:
        yield partial(_squeeze_all_but_batch, site)
    elif op(site.node) in SHAPE_ONLY and is_squeezed:
        yield partial(_measure_one_row, site)
    elif is_squeezed:
        yield from keeping_batch_first(site)
    elif op(site.node) == "Gather" and site.old == 1 and list(site.layouts) == [0]:  # x[0]
        yield _take_every_row


def keeping_batch_first(site: Site) -> list[Repair]:
    """The repairs that give the node's results the batch as a new first axis."""
    for index, layout in site.layouts.items():
        if not layout.added and site.operands[index].shape[layout.axis] != 1:
            return []  # the batch shares an axis, so no Transpose can move it
    return [partial(_with_batch_first, rule, site) for rule in _rules_for(site)]


def restore_batch(site: Site, axis: int, editor: Editor, node: ir.Node, batch: Batch) -> None:
    """Make an Unsqueeze put the batch, in place of a 1, on one of its new axes."""
    rank = len(site.result_shape)
    new_axes = sorted(each % rank for each in site.axes() or ())
    add = editor.before(node)
    position = axis - new_axes.index(axis)
    moved = _moved(add, input_at(node, 0), len(site.operands[0].shape) + 1, site.layouts[0].axis, position)
    turn_into(node, "Identity", _unsqueezed(add, site, moved, [each for each in new_axes if each != axis]))


def reshape_onto_axis(site: Site, axis: int, editor: Editor, node: ir.Node, batch: Batch) -> None:
    """Make a Reshape work on each row by itself, and put the batch in place of a 1 on that axis of its result."""
    add, data = editor.before(node), input_at(node, 0)
    shape, layout = site.operands[0].shape, site.layouts[0]
    if layout.added:
        data = _moved(add, data, len(shape) + 1, layout.axis, 0)
    else:  # split the axis into [outer, batch, inner], of which the longer may be an open size
        outer, inner = (-1, 1) if layout.outer == shape[layout.axis] else (layout.outer, -1)
        before = _sizes(add, data, range(layout.axis))
        after = _sizes(add, data, range(layout.axis + 1, len(shape)))
        data = add("Reshape", data, add("Concat", before, int64(outer), batch.size, int64(inner), after, axis=0))
        data = _moved(add, data, len(shape) + 2, layout.axis + 1, 0)
    rows = add("Reshape", data, add("Concat", batch.size, node.inputs[1], axis=0))
    rows = _with_axes(add, site, "Squeeze", rows, [axis + 1])
    turn_into(node, "Identity", _moved(add, rows, len(site.result_shape), 0, axis))


def _take_every_row(editor: Editor, node: ir.Node, batch: Batch) -> None:
    turn_into(node, "Identity", input_at(node, 0))


def _squeeze_all_but_batch(site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    shape, layout = site.operands[0].shape, site.layouts[0]
    given = site.axes() or [axis for axis, size in enumerate(shape) if size == 1]
    axes = [axis % len(shape) for axis in given]
    if layout.added:
        axes = [axis + 1 if axis >= layout.axis else axis for axis in axes]
    else:
        axes = [axis for axis in axes if axis != layout.axis]
    if not axes:
        turn_into(node, "Identity", input_at(node, 0))
    elif site.opset < _AXES_AS_INPUT:
        node.attributes["axes"] = ir.AttrInt64s("axes", axes)
    else:
        editor.set_operand(node, 1, int64(*axes))


def _measure_one_row(site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    node.replace_input_with(0, editor.before(node)("Gather", node.inputs[0], np.int64(0), axis=site.layouts[0].axis))


def _with_batch_first(rule: _Rule, site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    add = editor.before(node)
    for index, layout in site.layouts.items():
        value = input_at(node, index)
        if not layout.added:  # the source's axis of size 1 must stay behind
            value = _unsqueezed(add, site, value, [layout.axis + 1])
        node.replace_input_with(index, _moved(add, value, len(site.operands[index].shape) + 1, layout.axis, 0))
    rule(site, editor, node, batch)


def _rules_for(site: Site) -> list[_Rule]:
    node = site.node
    if op(node) == "Gather" and 1 in site.layouts:
        return [_gather_by_row] if 0 in site.layouts and site.opset >= _BATCH_DIMS else []
    if walk.subgraphs(node):
        return []
    if op(node) in _RULES:
        return [_RULES[op(node)]]
    if _names_axes(site):
        return [_shift_axes]
    return [_broadcast, _merge_with_first_axis]


def _names_axes(site: Site) -> bool:
    """Whether the op has an attribute or an input that says which axes it works on."""
    if site.node.domain or not onnx.defs.has(site.node.op_type, site.opset):
        return False
    schema = onnx.defs.get_schema(site.node.op_type, site.opset)
    return not {"axis", "axes"}.isdisjoint([*schema.attributes, *(each.name for each in schema.inputs)])


def _shift_axes(site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    """Add 1 to each axis that the node names, as an attribute or as an input. Those counted from the end stay."""
    schema = onnx.defs.get_schema(node.op_type, site.opset)
    if "axis" in schema.attributes:
        axis = node.attributes.get_int("axis", schema.attributes["axis"].default_value.i)
        edit.set_int(node, "axis", _shifted([axis])[0])
    if "axes" in schema.attributes:
        axes = node.attributes.get_ints("axes") or _default_axes(site)
        node.attributes["axes"] = ir.AttrInt64s("axes", _shifted(axes))
    for index, formal in enumerate(schema.inputs):
        if formal.name not in ("axis", "axes"):
            continue
        if (given := site.contents(index)) is not None and given.size:
            editor.set_operand(node, index, np.where(given < 0, given, given + 1))
        else:
            editor.set_operand(node, index, int64(*_shifted(_default_axes(site))))
    if op(node) in _SIDE_BY_SIDE:
        add = editor.before(node)
        for index in sorted(site.operands.keys() - site.layouts.keys()):
            one_row = _unsqueezed(add, site, input_at(node, index), [0])
            node.replace_input_with(index, batch.repeated(add, one_row, (1, *site.operands[index].shape), 0))


def _default_axes(site: Site) -> range:
    """The axes that a node works on if it names none: as many as a Slice has bounds, and all for other ops."""
    if op(site.node) != "Slice":
        return range(len(site.operands[0].shape))
    starts = site.node.attributes.get_ints("starts")
    return range(site.operands[1].shape[0] if starts is None else len(starts))


def _shifted(axes: Sequence[int]) -> list[int]:
    return [axis if axis < 0 else axis + 1 for axis in axes]


def _broadcast(site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    """Bring the operands with rows to the highest rank, so that broadcasting lines their batches up."""
    rank = max(len(each.shape) for each in site.operands.values())
    for index in site.layouts:
        _pad_rank(site, editor, node, index, rank)


def _matmul(site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    """A vector with a batch looks like a matrix, so it becomes a matrix of one row or column for the product."""
    add = editor.before(node)
    rank = max(2, *(len(each.shape) for each in site.operands.values()))
    vectors = [index for index in site.layouts if len(site.operands[index].shape) == 1]
    for index in site.layouts:
        value, own_rank = input_at(node, index), len(site.operands[index].shape)
        if index in vectors:
            value, own_rank = _unsqueezed(add, site, value, [1 + index]), 2
        node.replace_input_with(index, _unsqueezed(add, site, value, range(1, 1 + rank - own_rank)))
    if vectors:
        product = node.outputs[0]
        product_rank = 1 + len(site.result_shape) + len(vectors)
        axes = range(product_rank - len(vectors), product_rank)
        if vectors == [0] and len(site.operands[1].shape) > 1:
            axes = range(product_rank - 2, product_rank - 1)
        editor.follow_with(product, "matrix", lambda add: _with_axes(add, site, "Squeeze", product, axes))


def _merge_with_first_axis(site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    """An op such as Conv or Gemm treats its first axis as a batch, so the two merge for the length of the node."""
    add = editor.before(node)
    for index in site.layouts:
        value = input_at(node, index)
        trailing = _sizes(add, value, range(2, len(site.operands[index].shape) + 1))
        node.replace_input_with(index, add("Reshape", value, add("Concat", int64(-1), trailing, axis=0)))
    result = node.outputs[0]

    def split(add: Cursor) -> ir.Value:
        trailing = _sizes(add, result, range(1, len(site.result_shape)))
        return add("Reshape", result, add("Concat", batch.size, int64(-1), trailing, axis=0))

    editor.follow_with(result, "merged", split)


def _transpose(site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    order = node.attributes.get_ints("perm") or range(len(site.result_shape))[::-1]
    node.attributes["perm"] = ir.AttrInt64s("perm", [0, *_shifted(order)])


def _reshape(site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    _prepend(batch.size, 1, editor, node)


def _flatten(site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    add, data = editor.before(node), input_at(node, 0)
    rank = len(site.operands[0].shape)
    columns = range(1, rank + 1)[node.attributes.get_int("axis", 1) :]
    target = add("Concat", batch.size, int64(-1), add("ReduceProd", _sizes(add, data, columns)), axis=0)
    turn_into(node, "Reshape", data, target)


def _expand(site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    _pad_rank(site, editor, node, 0, len(site.result_shape))


def _tile(site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    _prepend(int64(1), 1, editor, node)


def _pad(site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    """Pads are all the beginnings and then all the ends, and the batch gets a 0 in each half."""
    rank = len(site.result_shape)
    if (axes := site.contents(3)) is not None:
        editor.set_operand(node, 3, np.where(axes < 0, axes, axes + 1))
    elif (pads := node.attributes.get_ints("pads")) is not None:
        node.attributes["pads"] = ir.AttrInt64s("pads", [0, *pads[:rank], 0, *pads[rank:]])
    else:
        _prepend(int64(0), 1, editor, node)
        order = int64(*range(rank + 1), 0, *range(rank + 1, 2 * rank + 1))
        node.replace_input_with(1, editor.before(node)("Gather", node.inputs[1], order))


def _gather_by_row(site: Site, editor: Editor, node: ir.Node, batch: Batch) -> None:
    """Each row has its own indices into its own data, which is a GatherND along the data's first axis."""
    add = editor.before(node)
    data_rank, index_rank = len(site.operands[0].shape), len(site.operands[1].shape)
    axis = node.attributes.get_int("axis", 0) % data_rank
    data = _moved(add, input_at(node, 0), data_rank + 1, axis + 1, 1)
    indices = _unsqueezed(add, site, add.cast(input_at(node, 1), _INT64), [index_rank + 1])
    gathered = add("GatherND", data, indices, batch_dims=1)
    of_indices = range(1, 1 + index_rank)
    of_data = range(1 + index_rank, index_rank + data_rank)
    turn_into(node, "Identity", _transposed(add, gathered, [0, *of_data[:axis], *of_indices, *of_data[axis:]]))


_RULES: dict[str, _Rule] = {
    "Expand": _expand,
    "Flatten": _flatten,
    "MatMul": _matmul,
    "Pad": _pad,
    "Reshape": _reshape,
    "Tile": _tile,
    "Transpose": _transpose,
}


def _prepend(first: np.ndarray | ir.Value, index: int, editor: Editor, node: ir.Node) -> None:
    """Put one more element in front of an operand that has one for each axis."""
    rest = input_at(node, index)
    if isinstance(first, np.ndarray) and (known := walk.array_of(rest)) is not None:
        editor.set_operand(node, index, np.concatenate([first, known]))
    else:
        node.replace_input_with(index, editor.before(node)("Concat", first, rest, axis=0))


def _pad_rank(site: Site, editor: Editor, node: ir.Node, index: int, rank: int) -> None:
    """Insert axes of size 1 after an operand's batch, until that many axes follow it."""
    missing = range(1, 1 + rank - len(site.operands[index].shape))
    node.replace_input_with(index, _unsqueezed(editor.before(node), site, input_at(node, index), missing))


def _sizes(add: Cursor, value: ir.Value, axes: Sequence[int]) -> ir.Value:
    return add("Gather", add("Shape", value, type=_INT64), int64(*axes))


def _moved(add: Cursor, value: ir.Value, rank: int, source: int, destination: int) -> ir.Value:
    order = [axis for axis in range(rank) if axis != source]
    order.insert(destination, source)
    return _transposed(add, value, order)


def _transposed(add: Cursor, value: ir.Value, order: list[int]) -> ir.Value:
    return value if order == sorted(order) else add("Transpose", value, perm=order)


def _unsqueezed(add: Cursor, site: Site, value: ir.Value, axes: Sequence[int]) -> ir.Value:
    return _with_axes(add, site, "Unsqueeze", value, axes) if axes else value


def _with_axes(add: Cursor, site: Site, op_type: str, value: ir.Value, axes: Sequence[int]) -> ir.Value:
    if site.opset < _AXES_AS_INPUT:
        return add(op_type, value, axes=list(axes))
    return add(op_type, value, int64(*axes))
