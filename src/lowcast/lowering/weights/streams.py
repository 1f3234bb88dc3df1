"""Run a model a piece at a time, in float32 and as it is being quantised, for many calls side by side.

Each piece reaches from the tensors that are known to the next ones that are asked for. Only the tensors that later
pieces read are kept, and only one piece has a session, so memory does not grow with the model's depth.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from lowcast.formats.arrays import Array, Tensors
from lowcast.graph import walk
from lowcast.graph.cut import ancestors, cut
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.emulator import Emulator


class Streams:
    """`goals` are tensors of the main graph that pass `can_stream`, each as often as it will be asked for."""

    def __init__(
        self, model: ir.Model, goals: Collection[ir.Value], calls: Sequence[Tensors], emulator: Emulator
    ) -> None:
        self._model, self._emulator = model, emulator
        self._order = {node: place for place, node in enumerate(model.graph)}
        self._goals = Counter(goals)
        self._reads_left = Counter(value for node in ancestors(goals) for value in walk.outer_reads(node))
        self._known = set(model.graph.inputs)
        self._exact = [dict(call) for call in calls]
        self._lowered = [dict(call) for call in calls]

    def exact(self, value: ir.Value) -> list[Array]:
        """The tensor in the float32 model, for each call."""
        return [tensors[name_of(value)] for tensors in self._exact]

    def lowered(self, value: ir.Value) -> list[Array]:
        return [tensors[name_of(value)] for tensors in self._lowered]

    def advance(self, goals: Collection[ir.Value], lower: Callable[[ir.Model], ir.Model]) -> None:
        """Compute these tensors. `lower` quantises the piece of the model that leads to them."""
        missing = [value for value in goals if value not in self._known]
        nodes = sorted(ancestors(missing, self._known), key=self._order.__getitem__)
        self._reads_left.subtract(value for node in nodes for value in walk.outer_reads(node))
        results = [value for node in nodes for value in walk.outputs_of(node) if self._is_needed(value)]
        self._known = {value for value in (*self._known, *results) if self._is_needed(value)}
        if nodes:
            piece = cut(self._model, nodes, results, {})
            for value in (*piece.graph.inputs, *piece.graph.outputs):
                value.shape = None  # inferred sizes may be wrong, and a runtime would hold the piece to them
            self._run(self._emulator.open(piece), self._exact)
            self._run(self._emulator.open(lower(piece)), self._lowered)

    def forget(self, goals: Collection[ir.Value]) -> None:
        """Strike these tensors off the goals, once each."""
        self._goals.subtract(goals)

    def _is_needed(self, value: ir.Value) -> bool:
        return self._reads_left[value] > 0 or self._goals[value] > 0

    def _run(self, run: Runner, stream: list[dict[str, Array]]) -> None:
        kept = set(map(name_of, self._known))
        for index, tensors in enumerate(stream):
            # A copy, since a result would keep all of its session's memory alive.
            results = {name: array.copy() for name, array in run(tensors).items()}
            stream[index] = {name: array for name, array in (tensors | results).items() if name in kept}


def can_stream(goals: Collection[ir.Value]) -> bool:
    """Whether all that leads to these values is a tensor of a known type, and so can pass from piece to piece."""
    return all(isinstance(value.type, ir.TensorType) for node in ancestors(goals) for value in walk.outputs_of(node))
