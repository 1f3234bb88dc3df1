"""A matrix op with a constant weight, seen as groups of matrices whatever its op type."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.ops import BILINEAR, op
from lowcast.graph.schemas import is_float32
from lowcast.graph.windows import Window

_SMALLEST_TABLE = 4096  # elements


def is_table(node: ir.Node) -> bool:
    """An embedding lookup."""
    table = walk.array_of(node.inputs[0]) if op(node) == "Gather" and is_float32(node.inputs[0]) else None
    if table is None or node.attributes.get_int("axis"):
        return False
    return table.ndim == 2 and table.size >= _SMALLEST_TABLE and bool(np.isfinite([table.min(), table.max()]).all())


@dataclass(frozen=True)
class Layer:
    node: ir.Node

    @classmethod
    def of(cls, node: ir.Node) -> "Layer | None":
        weight = walk.array_of(node.inputs[1]) if op(node) in BILINEAR and is_float32(node.inputs[1]) else None
        return cls(node) if weight is not None and weight.size and (weight.ndim == 2 or "Conv" in op(node)) else None

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {name: attribute.value for name, attribute in self.node.attributes.items()}

    @property
    def weight(self) -> Array:
        weight = walk.array_of(self.node.inputs[1])
        assert weight is not None
        return weight

    @property
    def groups(self) -> int:
        return int(self.attributes.get("group", 1))

    @property
    def output_axis(self) -> int:
        """Of the weight."""
        return 0 if op(self.node) == "Conv" or self.attributes.get("transB") else 1

    @property
    def channel_axis(self) -> int:
        """Of the input, counted from its end."""
        return 1 - self.weight.ndim - int(self.attributes.get("transA", 0))

    @property
    def result_axis(self) -> int:
        return 1 - self.weight.ndim

    @property
    def outputs(self) -> int:
        return int(self.weight.shape[self.output_axis]) * (self.groups if op(self.node) == "ConvTranspose" else 1)

    @property
    def taps(self) -> int:
        """The columns of the matrix for each input channel."""
        return math.prod(self.weight.shape[2:]) if op(self.node) == "Conv" else 1

    @property
    def owns_weight(self) -> bool:
        return len(walk.inputs_of(self.node)[1].uses()) == 1

    @property
    def takes_bias(self) -> bool:
        """Whether a vector can be added to each result of its matrix."""
        bias = walk.operand(self.node, 2)
        plain = self.attributes.get("alpha", 1) == self.attributes.get("beta", 1) == 1
        return op(self.node) != "ConvTranspose" and plain and (bias is None or bias.const_value is not None)

    @property
    def pads(self) -> bool:
        return any(self.attributes.get("pads", ())) or self.attributes.get("auto_pad", "").startswith("SAME")

    def matrix(self, like_weight: Array) -> Array:
        """[groups, outputs, inputs]. For ConvTranspose, each position of the kernel counts as an output."""
        full = np.broadcast_to(like_weight, self.weight.shape)
        grouped = full.reshape(self.groups, len(full) // self.groups, -1)
        return grouped.swapaxes(1, 2) if self.output_axis else grouped

    def from_matrix(self, matrix: Array) -> Array:
        return np.ascontiguousarray(matrix.swapaxes(1, 2) if self.output_axis else matrix).reshape(self.weight.shape)

    def by_column(self, by_channel: Array) -> Array:
        """A vector over input channels, to broadcast against the matrix."""
        return np.repeat(by_channel, self.taps).reshape(self.groups, 1, -1)

    def rows(self, x: Array, most: int, random: np.random.Generator) -> Array:
        """Some of the vectors that the matrix is applied to: [groups, rows, inputs]."""
        if op(self.node) != "Conv":
            rows = np.moveaxis(x, self.channel_axis, -1).reshape(-1, x.shape[self.channel_axis])
            rows = rows[np.sort(random.permutation(len(rows))[:most])]
            return rows.reshape(len(rows), self.groups, -1).swapaxes(0, 1)
        window = Window.of(self.attributes, self.weight.shape[2:], x.shape[2:])
        extents, padded = window.extents(x.shape[2:]), window.padded(x)
        total = len(x) * math.prod(extents)
        item, *corner = np.unravel_index(np.sort(random.choice(total, min(most, total), False)), (len(x), *extents))
        offsets = np.indices(window.kernel).reshape(len(extents), -1) * np.array(window.dilations)[:, None]
        places = (np.array(corner) * np.array(window.strides)[:, None])[:, None] + offsets[:, :, None]
        flat = np.ravel_multi_index(tuple(places), padded.shape[2:]) + item * math.prod(padded.shape[2:])
        taken = padded.swapaxes(0, 1).reshape(x.shape[1], -1).take(flat, 1)
        return np.asarray(taken.reshape(self.groups, -1, len(item)).swapaxes(1, 2))

    def bias_holder(self) -> tuple[ir.Node, int] | None:
        """The node and input that hold its bias. A MatMul's is in the Add after it, if there is one."""
        if op(self.node) != "MatMul":
            return self.node, 2
        adder = walk.sole_reader(self.node.outputs[0])
        if adder is None or op(adder) != "Add":
            return None
        return next(((adder, at) for at, value in enumerate(adder.inputs) if walk.array_of(value) is not None), None)

    def add_bias(self, editor: edit.Editor, vector: Array) -> ir.Value:
        """Returns the constant that now holds the whole bias."""
        if (holder := self.bias_holder()) is None:
            result, bias = self.node.outputs[0], editor.constant(vector, f"{self.node.name}_bias", self.node.graph)
            editor.follow_with(result, "unbiased", lambda add: add("Add", result, bias))
            return bias
        old = walk.array_of(walk.operand(*holder))
        return editor.set_operand(*holder, vector if old is None else old + vector)
