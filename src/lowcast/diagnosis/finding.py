"""One fault, as every stage of a diagnosis reports it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from lowcast.diagnosis.reproducer import Reproducer
from lowcast.diagnosis.surroundings import Surroundings
from lowcast.diagnosis.survey import Survey

Stage = Literal["graph", "pass", "kernel"]

_SHOWN = 40  # nodes


@dataclass(frozen=True)
class Fault:
    stage: Stage
    nodes: tuple[str, ...]
    """Named as in the user's model."""
    cause: str
    detail: str
    passes: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    """The op types that the passes bring in."""
    before: tuple[str, ...] = ()
    """The reproducer's nodes."""
    after: tuple[str, ...] = ()
    """What the passes make of them."""
    workaround: str = ""
    """Python source."""
    sample: str = ""
    _reproducer: Reproducer | None = field(default=None, repr=False, compare=False)
    _survey: Survey | None = field(default=None, repr=False, compare=False)
    _surroundings: Surroundings = field(default=(), repr=False, compare=False)


def spell_nodes(nodes: Sequence[ir.Node]) -> tuple[str, ...]:
    def names(values: Sequence[ir.Value | None]) -> str:
        return ", ".join(value.name or "" if value else "" for value in values)

    return tuple(f"{names(node.outputs)} = {node.op_type}({names(node.inputs)})" for node in nodes[:_SHOWN])
