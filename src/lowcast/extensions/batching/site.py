"""What a repair is chosen from, which is a node as the source runs it, and what it builds with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.extensions.batching.layout import Layout
from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.edit import Cursor, int64


@dataclass(frozen=True)
class Operand:
    """An input of a node, as the source has it on one sample."""

    shape: tuple[int, ...]
    layout: Layout | None
    """None if it has no rows."""
    contents: Array | None
    """Kept only for a tensor that may hold sizes, axes or indices."""
    is_constant: bool = False

    @property
    def is_squeezed(self) -> bool:
        """Whether it has a batch axis that the source has squeezed away."""
        return self.layout is not None and self.layout.added


@dataclass(frozen=True)
class Site:
    """A node that may need a repair."""

    node: ir.Node
    operands: dict[int, Operand]
    """By position. Optional inputs that are left out are missing."""
    result_shape: tuple[int, ...]
    """That of the source's first result."""
    old: int
    """The source's batch size."""

    @property
    def opset(self) -> int:
        return edit.graph_of(self.node).opset_imports[""]

    @property
    def layouts(self) -> dict[int, Layout]:
        """Those of the operands that have rows, by position."""
        return {index: each.layout for index, each in self.operands.items() if each.layout is not None}

    def contents(self, index: int) -> Array | None:
        return self.operands[index].contents if index in self.operands else None

    def axes(self) -> list[int] | None:
        """The axes of a Squeeze or an Unsqueeze, which later opsets take as an input."""
        if (given := self.contents(1)) is not None:
            return list(given.ravel().tolist())
        attribute = self.node.attributes.get_ints("axes")
        return None if attribute is None else list(attribute)


@dataclass(frozen=True)
class Batch:
    """A change of batch size, with the nodes that express it."""

    old: int
    new: int | ir.Value
    """A size, or a tensor of shape [1] that holds one."""

    @property
    def size(self) -> Array | ir.Value:
        """The new size, as an operand of shape [1]."""
        return int64(self.new) if isinstance(self.new, int) else self.new

    def scaled(self, add: Cursor, sizes: ir.Value | Array, marks: Array) -> ir.Value:
        """Grow those of the sizes that are marked by a 1 from the old batch to the new."""
        known = walk.array_of(sizes) if isinstance(sizes, ir.Value) else sizes
        if known is None:
            factors = add("Add", add("Mul", add.constant(marks), self.size), 1 - marks)
            return add("Div", add("Mul", sizes, factors), np.where(marks, self.old, 1))
        if isinstance(self.new, int):
            return add.constant(np.where(marks, known // self.old * self.new, known))
        return add("Add", add("Mul", known * marks // self.old, self.new), known * (1 - marks))

    def repeated(self, add: Cursor, value: ir.Value, shape: Sequence[int], axis: int) -> ir.Value:
        """Repeat what a tensor holds for one row, once for each row of the new batch."""
        if self.old > 1:
            value = add("Gather", value, np.arange(shape[axis] // self.old, dtype=np.int64), axis=axis)
        marks = one_hot(axis, len(shape))
        return add("Tile", value, self.scaled(add, np.where(marks, self.old, 1), marks))

    def row_numbers(self, add: Cursor, times: int) -> ir.Value:
        """Count from 0 up to the new batch size, repeating each number that many times."""
        count = self.scaled(add, int64(self.old * times), int64(1))
        if (known := walk.array_of(count)) is not None:
            return add.constant(np.arange(known.item(), dtype=np.int64) // times)
        return add("Div", add("Range", np.int64(0), add("Reshape", count, int64()), np.int64(1)), np.int64(times))


Repair = Callable[[edit.Editor, ir.Node, Batch], None]
"""Rewrites a site's node for another batch size, in any copy of the model.

A repair is only a guess. `follow` tries it on real values, and keeps the first that gives each row its own result.
"""


def one_hot(index: int, count: int) -> Array:
    return np.array([each == index for each in range(count)], np.int64)


def input_at(node: ir.Node, index: int) -> ir.Value:
    """An input that the node is known to have."""
    value = node.inputs[index]
    assert value is not None
    return value


def turn_into(node: ir.Node, op_type: str, *inputs: ir.Value) -> None:
    """Make the node another op without attributes. Its results keep their names and their readers."""
    node.op_type = op_type
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
