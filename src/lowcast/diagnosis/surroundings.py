"""The few nodes around a fault, as data that a report can draw."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from lowcast.formats.floats import spell
from lowcast.graph import walk
from lowcast.graph.infer import type_name
from lowcast.graph.ops import SHAPE_ONLY
from lowcast.graph.walk import name_of

MOST_DRAWN = 12
"""A diagram shows at most this many nodes at fault."""
_STEPS = 2  # away from the nodes at fault
_NEAREST = 4  # nodes kept at the first step
_WIDTH = 2  # nodes kept at each further step


@dataclass(frozen=True)
class Neighbour:
    name: str
    op: str
    """A node's op type, or else "input", "constant" or "output"."""
    type: str
    """The type of its result, followed by the value of a scalar constant."""
    sources: tuple[int, ...]
    """The positions of the earlier neighbours that it reads."""
    kind: Literal["node", "fault", "value"]


Surroundings = tuple[Neighbour, ...]


def surroundings(model: ir.Model, names: Collection[str]) -> Surroundings:
    """In graph order: the named nodes, the nearest before and after them, and the inputs and outputs among those."""
    flow = walk.Flow(model.graph)
    faults = [node for node in flow.nodes if node.name in names][:MOST_DRAWN]
    near = {
        *faults,
        *_near(faults, lambda node: (flow.writer[value] for value in walk.reads(node) if value in flow.writer)),
        *_near(faults, lambda node: (reader for value in walk.writes(node) for reader in flow.readers[value])),
    }
    found: list[Neighbour] = []
    places: dict[ir.Value, int] = {}
    for node in filter(near.__contains__, flow.nodes):
        given = [value for value in dict.fromkeys(walk.reads(node)) if value.producer() is None]
        for value in [each for each in given if node in faults or each.const_value is None][:_NEAREST]:
            if value not in places:
                places[value] = len(found)
                found.append(_value(value, "input" if value.const_value is None else "constant"))
        sources = tuple(dict.fromkeys(places[value] for value in walk.reads(node) if value in places))
        places |= dict.fromkeys(node.outputs, len(found))
        kind: Literal["fault", "node"] = "fault" if node.name in names else "node"
        found.append(Neighbour(name_of(node), node.op_type, type_name(node.outputs[0].dtype), sources, kind))
    leaving = [value for value in dict.fromkeys(model.graph.outputs) if value in places]
    return (*found, *(_value(value, "output", places[value]) for value in leaving[:_NEAREST]))


def _near(start: Sequence[ir.Node], step: Callable[[ir.Node], Iterable[ir.Node]]) -> list[ir.Node]:
    """The nodes a few steps away in one direction. Where there are too many, Shape nodes are dropped first."""
    seen = list(start)
    edge = list(start)
    for distance in range(_STEPS if len(start) < 4 else 1):  # a long pattern needs less around it
        fresh = dict.fromkeys(other for node in edge for other in step(node) if other not in seen)
        edge = sorted(fresh, key=lambda node: node.op_type in SHAPE_ONLY)[: _WIDTH if distance else _NEAREST]
        seen += edge
    return seen


def _value(value: ir.Value, role: str, *sources: int) -> Neighbour:
    text, tensor = type_name(value.dtype), value.const_value
    if tensor is not None and tensor.size == 1 and tensor.dtype != ir.DataType.STRING:
        text += f": {spell(tensor.numpy().item())}"
    return Neighbour(name_of(value), role, text, sources, "value")
