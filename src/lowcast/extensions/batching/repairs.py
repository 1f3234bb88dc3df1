"""Repairs for a node that has the batch size baked into its sizes, its constants or its indices.

Reshape is left to `reshapes`, and what happens to a batch that is squeezed away to `squeezed`.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from lowcast.extensions.batching.site import Batch, Repair, Site, input_at, one_hot
from lowcast.formats.arrays import Array
from lowcast.graph.edit import Editor, int64
from lowcast.graph.ops import RECURRENT, op

_SIZES = {"Expand": 1, "ConstantOfShape": 0, "Slice": 2, "Resize": 3, "Split": 1, "MaxUnpool": 2, "AffineGrid": 1}
"""The operand that holds sizes."""
_RECURRENT_BATCH_AXES = {4: 0, 5: 1, 6: 1}
"""The batch axis of a time-first recurrent op's lengths and initial states, by operand."""
_RANGE_OPSET = 11


def repairs_for(site: Site) -> Iterator[Repair]:
    """The repairs that could fit the node, the likeliest first."""
    yield from _for_sizes(site)
    yield from _for_constants(site)
    yield from _for_indices(site)


def grow_sizes(index: int, marks: Array, editor: Editor, node: ir.Node, batch: Batch) -> None:
    """Grow the marked elements of an operand that holds sizes."""
    node.replace_input_with(index, batch.scaled(editor.before(node), input_at(node, index), marks))


def _for_sizes(site: Site) -> Iterator[Repair]:
    """Any size that is a multiple of the old batch may hold it."""
    index = _SIZES.get(op(site.node))
    if index is None or (sizes := site.contents(index)) is None or sizes.dtype != np.int64:
        return
    if op(site.node) == "Split":
        yield partial(grow_sizes, index, np.ones_like(sizes))
        return
    for axis, size in enumerate(sizes):
        if size > 0 and size % site.old == 0:
            yield partial(grow_sizes, index, one_hot(axis, len(sizes)))


def _for_constants(site: Site) -> Iterator[Repair]:
    """An operand without rows, such as a class token or an initial state, may be needed once for each row."""
    if op(site.node) == "Expand" and 0 not in site.layouts and site.old > 1:
        for axis, size in enumerate(site.operands[0].shape):
            if size == site.old:
                yield partial(_repeat, site, {0: axis})
    if not site.layouts:
        return
    is_time_first = op(site.node) in RECURRENT and not site.node.attributes.get_int("layout")
    axes = _RECURRENT_BATCH_AXES if is_time_first else _axes_facing_the_batch(site)
    lacking = {index: axis for index, axis in axes.items() if index in site.operands and index not in site.layouts}
    if lacking:
        yield partial(_repeat, site, lacking)


def _axes_facing_the_batch(site: Site) -> dict[int, int]:
    """For each operand, the axis that broadcasting lines up with the batch, if it has the same size."""
    first, layout = next(iter(site.layouts.items()))
    if layout.added:
        return {}
    shape = site.operands[first].shape
    axes = {}
    for index, operand in site.operands.items():
        axis = layout.axis + len(operand.shape) - len(shape)
        if axis >= 0 and operand.shape[axis] == shape[layout.axis]:
            axes[index] = axis
    return axes


def _for_indices(site: Site) -> Iterator[Repair]:
    """Indices that address the first row must address each row in turn."""
    if op(site.node) not in ("Gather", "GatherND", "ScatterND") or site.opset < _RANGE_OPSET:
        return
    layout, indices = site.layouts.get(0), site.contents(1)
    if layout is None or layout.added or 1 in site.layouts or indices is None or indices.dtype != np.int64:
        return
    row_length = site.operands[0].shape[layout.axis] // site.old
    if op(site.node) == "Gather":
        if row_length == 1:  # such indices pick whole rows, and an offset would change which
            return
        step, axes = int64(row_length), range(indices.ndim)
    else:  # the last axis of the indices holds coordinates
        step, axes = one_hot(layout.axis, indices.shape[-1]) * row_length, range(indices.ndim - 1)
    for axis in axes:
        if step.any() and indices.shape[axis] % site.old == 0:
            yield partial(_offset_indices, site, axis, step)


def _repeat(site: Site, axes: Mapping[int, int], editor: Editor, node: ir.Node, batch: Batch) -> None:
    """Repeat operands for each row. `axes` gives the batch axis of each, by position."""
    for index, axis in axes.items():
        repeated = batch.repeated(editor.before(node), input_at(node, index), site.operands[index].shape, axis)
        node.replace_input_with(index, repeated)


def _offset_indices(site: Site, axis: int, step: Array, editor: Editor, node: ir.Node, batch: Batch) -> None:
    """Repeat the indices along an axis, with any updates that have no rows, and add a `step` for each further row."""
    _repeat(site, {index: axis for index in site.operands if index not in site.layouts}, editor, node, batch)
    add = editor.before(node)
    shape = site.operands[1].shape
    along_axis = np.where(one_hot(axis, len(shape)), -1, 1)
    rows = add("Reshape", batch.row_numbers(add, shape[axis] // batch.old), along_axis)
    node.replace_input_with(1, add("Add", node.inputs[1], add("Mul", rows, step)))
