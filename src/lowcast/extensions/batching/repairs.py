"""Ways in which a node can have the batch baked in, each with its repair.

A repair is only a guess. The caller tries it on real values, and keeps the first that gives every row its own result.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from lowcast.extensions.batching.layout import Layout
from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.edit import Cursor, int64
from lowcast.graph.ops import RECURRENT, op

_SIZES = {"Expand": 1, "ConstantOfShape": 0, "Slice": 2, "Resize": 3, "Split": 1, "MaxUnpool": 2, "AffineGrid": 1}
"""The operand that holds sizes."""
_STATES = {4: 0, 5: 1, 6: 1}
"""The batch axis of a recurrent op's lengths and initial states."""


@dataclass(frozen=True)
class Batch:
    old: int
    new: int | ir.Value
    """A size, or a tensor that holds one."""

    def scaled(self, add: Cursor, sizes: ir.Value | Array, where: Array) -> ir.Value:
        """The sizes, with those that are marked by a 1 grown from the old batch to the new."""
        known = walk.array_of(sizes) if isinstance(sizes, ir.Value) else sizes
        if known is not None and isinstance(self.new, int):
            return add.constant(np.where(where, known // self.old * self.new, known))
        new = int64(self.new) if isinstance(self.new, int) else self.new
        if known is not None:
            return add("Add", add("Mul", known * where // self.old, new), known * (1 - where))
        factors = add("Add", add("Mul", where, new), 1 - where)
        return add("Div", add("Mul", sizes, factors), np.where(where, self.old, 1))

    def repeated(self, add: Cursor, value: ir.Value, shape: Sequence[int], axis: int) -> ir.Value:
        """What a tensor holds for one row, once for each row of the new batch."""
        if self.old > 1:
            value = add("Gather", value, np.arange(shape[axis] // self.old, dtype=np.int64), axis=axis)
        where = _only(axis, len(shape))
        return add("Tile", value, self.scaled(add, np.where(where, self.old, 1), where))

    def row_numbers(self, add: Cursor, each: int) -> ir.Value:
        """0, 1, 2 and so on up to the new batch, with each repeated that many times."""
        count = self.scaled(add, int64(self.old * each), int64(1))
        if (known := walk.array_of(count)) is not None:
            return add.constant(np.arange(known.item(), dtype=np.int64) // each)
        return add("Div", add("Range", np.int64(0), add("Reshape", count, int64()), np.int64(1)), np.int64(each))


@dataclass(frozen=True)
class Operand:
    """An input of the node, as the source has it on one sample."""

    array: Array
    layout: Layout | None
    """None if it has no rows."""
    constant: bool


Repair = Callable[[Cursor, ir.Node, Batch], None]


def repairs(node: ir.Node, operands: Sequence[Operand | None], old: int) -> Iterator[Repair]:
    """For any node but a Reshape."""
    index = _SIZES.get(op(node), len(operands))
    if index < len(operands) and (sizes := operands[index]) is not None and sizes.array.dtype == np.int64:
        count = len(sizes.array)
        marks = [_only(axis, count) for axis in range(count) if sizes.array[axis] > 0 and sizes.array[axis] % old == 0]
        every = [np.ones(count, np.int64)]
        yield from (partial(_grow, index, where) for where in (every if op(node) == "Split" else marks))
    if op(node) == "Expand" and (data := operands[0]) is not None and data.layout is None and old > 1:
        shape = data.array.shape
        yield from (partial(_repeat, {0: (shape, axis)}) for axis, size in enumerate(shape) if size == old)
    rows = next((each for each in operands if each is not None and each.layout is not None), None)
    if rows is None or rows.layout is None:
        return
    if op(node) == "Squeeze":
        yield partial(_leave_axis, rows.layout.axis, rows.array.ndim)
    if op(node) in ("Gather", "Unsqueeze") and old == 1:  # x[0], and x[None] after it
        yield _leave_out
    if op(node) in RECURRENT and not node.attributes.get_int("layout"):
        axes = _STATES
    else:
        axes = {
            index: axis
            for index, each in enumerate(operands)
            if each is not None and (axis := rows.layout.axis + each.array.ndim - rows.array.ndim) >= 0
            if axis < each.array.ndim and each.array.shape[axis : axis + 1] == rows.array.shape[rows.layout.axis :][:1]
        }
    shared = {index: each for index, each in enumerate(operands) if each is not None and each.layout is None}
    if lacking := {index: (shared[index].array.shape, axis) for index, axis in axes.items() if index in shared}:
        yield partial(_repeat, lacking)
    if op(node) in ("Gather", "GatherND", "ScatterND") and 1 in shared and (data := operands[0]) is not None:
        yield from _index_repairs(node, data, shared, old)


def reshapings(node: ir.Node, operands: Sequence[Operand | None], result: Array, old: int) -> list[list[Repair]]:
    """For each axis of a Reshape's result that could take the batch, the likeliest first, ways to say so."""
    data, shape = operands[0], operands[1]
    if data is None or data.layout is None or shape is None:
        return []
    options: list[list[Repair]] = []
    for axis in batch_axes(data.layout.lead(data.array.shape), result.shape, old):
        where, words = _only(axis, result.ndim), shape.array
        # A constant that says "the rest" or "as it was" keeps the graph free of shape arithmetic.
        wildcards = (
            [-1] * (-1 not in words) + [0] * (not node.attributes.get_int("allowzero")) if shape.constant else []
        )
        spelled: list[Repair] = [partial(_say, np.where(where, word, words)) for word in wildcards]
        options.append([*spelled, partial(_grow, 1, where)] if words[axis] > 0 else spelled)
    return options


def batch_axes(lead: int, shape: Sequence[int], old: int) -> list[int]:
    """An axis of its own is best. Failing that, the batch seldom merges with the last axis, which holds features."""
    starts = [math.prod(shape[:axis]) for axis in range(len(shape) + 1)]
    axes = [axis for axis in range(len(shape)) if starts[axis] and not lead % starts[axis]]
    axes = [axis for axis in axes if lead and not starts[axis + 1] % (lead * old)]
    return sorted(axes, key=lambda axis: (0, axis) if shape[axis] == old else (1 + (axis == len(shape) - 1), -axis))


def _index_repairs(node: ir.Node, data: Operand, shared: dict[int, Operand], old: int) -> Iterator[Repair]:
    """Indices that address row 0 must address each row in turn."""
    indices = shared[1].array
    has_range = edit.graph_of(node).opset_imports[""] >= 11
    if data.layout is None or data.layout.added or indices.dtype != np.int64 or not has_range:
        return
    stride = data.array.shape[data.layout.axis] // old
    if op(node) == "Gather":
        # Indices into an axis that is only the batch pick rows, which is not for us to reinterpret.
        steps, last = int64(stride if stride > 1 else 0), indices.ndim
    else:
        steps, last = _only(data.layout.axis, indices.shape[-1]) * stride, indices.ndim - 1
    for axis in (axis for axis in range(last) if steps.any() and indices.shape[axis] % old == 0):
        shapes = {index: (each.array.shape, axis) for index, each in shared.items() if index}
        yield partial(_offset, shapes, steps)


def _grow(index: int, where: Array, add: Cursor, node: ir.Node, batch: Batch) -> None:
    sizes = node.inputs[index]
    assert sizes is not None
    node.replace_input_with(index, batch.scaled(add, sizes, where))


def _say(shape: Array, add: Cursor, node: ir.Node, batch: Batch) -> None:
    node.replace_input_with(1, add.constant(shape))


def _repeat(operands: dict[int, tuple[tuple[int, ...], int]], add: Cursor, node: ir.Node, batch: Batch) -> None:
    for index, (shape, axis) in operands.items():
        if (value := node.inputs[index]) is not None:
            node.replace_input_with(index, batch.repeated(add, value, shape, axis))


def _offset(
    operands: dict[int, tuple[tuple[int, ...], int]], steps: Array, add: Cursor, node: ir.Node, batch: Batch
) -> None:
    _repeat(operands, add, node, batch)
    shape, axis = operands[1]
    along = np.where(_only(axis, len(shape)), -1, 1)
    rows = add("Reshape", batch.row_numbers(add, shape[axis] // batch.old), along)
    node.replace_input_with(1, add("Add", node.inputs[1], add("Mul", rows, steps)))


def _leave_axis(axis: int, rank: int, add: Cursor, node: ir.Node, batch: Batch) -> None:
    """A Squeeze keeps the batch axis."""
    given = walk.array_of(walk.operand(node, 1))
    axes = node.attributes.get_ints("axes") or () if given is None else given.tolist()
    if not (others := [each for each in axes if each % rank != axis]):
        _leave_out(add, node, batch)
    elif given is None:
        node.attributes["axes"] = ir.AttrInt64s("axes", others)
    else:
        node.replace_input_with(1, add.constant(edit.int64(*others)))


def _leave_out(add: Cursor, node: ir.Node, batch: Batch) -> None:
    node.op_type = "Identity"
    node.attributes.clear()
    node.resize_inputs(1)


def _only(axis: int, count: int) -> Array:
    return np.array([index == axis for index in range(count)], np.int64)
