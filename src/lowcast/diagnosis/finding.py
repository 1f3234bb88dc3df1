"""What every stage of a diagnosis returns: its faults, and what it could not judge."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from lowcast.diagnosis.reproducer import Reproducer
from lowcast.diagnosis.surroundings import Surroundings
from lowcast.diagnosis.survey import Survey
from lowcast.evaluate.verdict import Measurement

Stage = Literal["graph", "pass", "kernel"]

MOST_FAULTS = 8
"""A stage follows up this many faults, and mentions any others in its notes."""
_MOST_LISTED_NODES = 40


@dataclass(frozen=True)
class Fault:
    stage: Stage
    nodes: tuple[str, ...]
    """The nodes at fault, named as in the user's model."""
    cause: str
    """A word or two, such as "overflow" or "crash"."""
    detail: str
    passes: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    """The op types that the passes bring in."""
    before: tuple[str, ...] = ()
    """The reproducer's nodes, one line for each."""
    after: tuple[str, ...] = ()
    """What the passes make of those nodes."""
    workaround: str = ""
    """Python source that opens the model so that the fault does not show."""
    sample: str = ""
    _reproducer: Reproducer | None = field(default=None, repr=False, compare=False)
    _survey: Survey | None = field(default=None, repr=False, compare=False)
    _surroundings: Surroundings = field(default=(), repr=False, compare=False)


@dataclass(frozen=True)
class Findings:
    faults: tuple[Fault, ...] = ()
    """The one with the largest effect on the outputs comes first."""
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    """A sentence for each thing that could not be judged. Any doubt rules out a pass."""

    def __add__(self, other: "Findings") -> "Findings":
        return Findings(self.faults + other.faults, self.notes + other.notes, self.doubts + other.doubts)

    def measurements(self) -> list[Measurement]:
        return [Measurement.counting("faults", self.faults), *map(Measurement.missing, self.doubts)]


def list_nodes(nodes: Sequence[ir.Node]) -> tuple[str, ...]:
    """Write each node as a line such as `y = Add(a, b)`."""

    def names(values: Sequence[ir.Value | None]) -> str:
        return ", ".join(value.name or "" if value else "" for value in values)

    return tuple(f"{names(node.outputs)} = {node.op_type}({names(node.inputs)})" for node in nodes[:_MOST_LISTED_NODES])
