"""Read an Einsum's equation."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.ops import op
from lowcast.graph.schemas import is_float32

ELLIPSIS = "."


@dataclass(frozen=True)
class Equation:
    """The labels of each tensor's axes, one character for each. `ELLIPSIS` stands for any number of axes."""

    operands: tuple[str, ...]
    result: str

    @classmethod
    def of(cls, node: ir.Node) -> "Equation":
        text = (node.attributes.get_string("equation") or "").replace(" ", "").replace("...", ELLIPSIS)
        left, arrow, result = text.partition("->")
        if not arrow:  # the result then has the labels that appear once, in alphabetical order
            once = sorted(label for label, count in Counter(left).items() if count == 1 and label.isalpha())
            result = "".join([ELLIPSIS, *once] if ELLIPSIS in left else once)
        return cls(tuple(left.split(",")), result)


def axis_of(label: str, labels: str) -> int:
    """Return the axis that has the label. After an ellipsis, it counts from the end."""
    place = labels.index(label)
    return place - len(labels) if ELLIPSIS in labels[:place] else place


@dataclass(frozen=True)
class WeightedEinsum:
    """The labels of an Einsum that multiplies its data by a constant weight."""

    weight_index: int
    weight: str
    data: str
    result: str

    @classmethod
    def of(cls, node: ir.Node) -> "WeightedEinsum | None":
        """Return None unless the node has two operands, just one of them constant, and sums over an axis of both."""
        if op(node) != "Einsum" or len(node.inputs) != 2 or not all(map(is_float32, node.inputs)):
            return None
        constants = [index for index, value in enumerate(node.inputs) if walk.array_of(value) is not None]
        if len(constants) != 1:
            return None
        equation, (index,) = Equation.of(node), constants
        found = cls(index, equation.operands[index], equation.operands[1 - index], equation.result)
        return found if found.summed and ELLIPSIS not in found.weight else None

    @property
    def summed(self) -> str:
        """The axes of both operands that the result lacks, in the data's order."""
        return "".join(label for label in self.data if label in self.weight and label not in self.result)

    @property
    def outputs(self) -> str:
        """The axes that the result has from the weight alone, in the result's order."""
        return "".join(label for label in self.result if label in self.weight and label not in self.data)

    @property
    def rows(self) -> str:
        """The axes of the data that are not summed."""
        return "".join(label for label in self.data if label not in self.summed)
