"""One view of Conv, ConvTranspose, Gemm and MatMul with a constant weight: a matrix for each group of channels.

Smoothing, GPTQ and bias correction are written once against this view, whatever the op's own layout.
"""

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
from lowcast.graph.sharing import is_shared
from lowcast.graph.windows import Window

SMALLEST_TABLE = 4096  # elements


def is_table(node: ir.Node) -> bool:
    """Whether the node is an embedding lookup: a Gather of rows from a large and finite float32 matrix."""
    if op(node) != "Gather" or not is_float32(node.inputs[0]) or node.attributes.get_int("axis"):
        return False
    table = walk.array_of(node.inputs[0])
    if table is None or table.ndim != 2 or table.size < SMALLEST_TABLE:
        return False
    return bool(np.isfinite([table.min(), table.max()]).all())


@dataclass(frozen=True)
class Layer:
    """A matrix op whose second input is a constant float32 weight."""

    node: ir.Node

    @classmethod
    def of(cls, node: ir.Node) -> "Layer | None":
        """Return the view of a node, or None if it is not such an op."""
        if op(node) not in BILINEAR or not is_float32(node.inputs[1]):
            return None
        weight = walk.array_of(node.inputs[1])
        if weight is None or not weight.size:
            return None
        return cls(node) if weight.ndim == 2 or "Conv" in op(node) else None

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
        """The axis of the weight along which its output channels lie."""
        return 0 if op(self.node) == "Conv" or self.attributes.get("transB") else 1

    @property
    def channel_axis(self) -> int:
        """The axis of the input along which its channels lie, as a negative index."""
        return 1 - self.weight.ndim - int(self.attributes.get("transA", 0))

    @property
    def result_axis(self) -> int:
        """The axis of the result along which its channels lie, as a negative index."""
        return 1 - self.weight.ndim

    @property
    def outputs(self) -> int:
        """The number of output channels."""
        size = int(self.weight.shape[self.output_axis])
        return size * self.groups if op(self.node) == "ConvTranspose" else size

    @property
    def taps(self) -> int:
        """The number of the matrix's columns for each input channel: for a Conv, its kernel's positions."""
        return math.prod(self.weight.shape[2:]) if op(self.node) == "Conv" else 1

    @property
    def owns_weight(self) -> bool:
        """Whether no other node reads the weight, or a copy of it."""
        return not is_shared(self.node, 1)

    @property
    def takes_bias(self) -> bool:
        """Whether adding a vector to each product of the matrix comes down to changing a constant bias."""
        bias = walk.operand(self.node, 2)
        unscaled = self.attributes.get("alpha", 1) == self.attributes.get("beta", 1) == 1
        return op(self.node) != "ConvTranspose" and unscaled and (bias is None or bias.const_value is not None)

    @property
    def pads(self) -> bool:
        """Whether it pads its input with zeros."""
        return any(self.attributes.get("pads", ())) or self.attributes.get("auto_pad", "").startswith("SAME")

    def matrix(self, like_weight: Array) -> Array:
        """Lay out the weight, or an array that broadcasts to it, as [groups, outputs, inputs].

        For ConvTranspose, each position of the kernel counts as an output.
        """
        full = np.broadcast_to(like_weight, self.weight.shape)
        grouped = full.reshape(self.groups, len(full) // self.groups, -1)
        return grouped.swapaxes(1, 2) if self.output_axis else grouped

    def from_matrix(self, matrix: Array) -> Array:
        """Undo `matrix`, giving an array in the weight's own layout."""
        grouped = matrix.swapaxes(1, 2) if self.output_axis else matrix
        return np.ascontiguousarray(grouped).reshape(self.weight.shape)

    def by_column(self, by_channel: Array) -> Array:
        """Spread a vector over the input channels so that it broadcasts against the matrix."""
        return np.repeat(by_channel, self.taps).reshape(self.groups, 1, -1)

    def rows(self, x: Array, most: int, random: np.random.Generator) -> Array:
        """Sample up to `most` of the vectors in the input `x` that the matrix multiplies: [groups, rows, inputs]."""
        if op(self.node) == "Conv":
            return self._patches(x, most, random)
        rows = np.moveaxis(x, self.channel_axis, -1).reshape(-1, x.shape[self.channel_axis])
        rows = rows[np.sort(random.permutation(len(rows))[:most])]
        return rows.reshape(len(rows), self.groups, -1).swapaxes(0, 1)

    def _patches(self, x: Array, most: int, random: np.random.Generator) -> Array:
        """Sample the rows of a Conv's im2col matrix, without building the whole of it."""
        window = Window.of(self.attributes, self.weight.shape[2:], x.shape[2:])
        extents = window.extents(x.shape[2:])
        padded = window.padded(x)
        total = len(x) * math.prod(extents)
        chosen = np.sort(random.choice(total, min(most, total), replace=False))
        item, *position = np.unravel_index(chosen, (len(x), *extents))

        corners = np.array(position) * np.array(window.strides)[:, None]  # [axes, rows]
        offsets = np.indices(window.kernel).reshape(len(extents), -1) * np.array(window.dilations)[:, None]
        places = corners[:, None, :] + offsets[:, :, None]  # [axes, taps, rows]
        flat = np.ravel_multi_index(tuple(places), padded.shape[2:]) + item * math.prod(padded.shape[2:])
        taken = padded.swapaxes(0, 1).reshape(x.shape[1], -1).take(flat, 1)  # [channels, taps, rows]
        return np.asarray(taken.reshape(self.groups, -1, len(item)).swapaxes(1, 2))

    def bias_holder(self) -> tuple[ir.Node, int] | None:
        """Return the node and the input index for its bias. A MatMul's is in the Add after it, if there is one."""
        if op(self.node) != "MatMul":
            return self.node, 2
        adder = walk.sole_reader(self.node.outputs[0])
        if adder is None or op(adder) != "Add":
            return None
        for index, value in enumerate(adder.inputs):
            if walk.array_of(value) is not None:
                return adder, index
        return None

    def add_bias(self, editor: edit.Editor, vector: Array) -> ir.Value:
        """Add a vector to its bias, making one if need be, and return the constant that now holds the whole bias."""
        holder = self.bias_holder()
        if holder is None:
            result = self.node.outputs[0]
            bias = editor.constant(vector, f"{self.node.name}_bias", self.node.graph)
            editor.follow_with(result, "unbiased", lambda add: add("Add", result, bias))
            return bias
        node, index = holder
        old = walk.array_of(walk.operand(node, index))
        return editor.set_operand(node, index, vector if old is None else old + vector)
