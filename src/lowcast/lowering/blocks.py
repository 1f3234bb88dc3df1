"""Measure what a change to a few nodes does to the outputs, running only what lies downstream of it.

The model is cut into consecutive blocks, and each keeps an open session. The tensors that cross each cut are kept
once for each sample. A trial then lowers and opens only the blocks that hold the changed nodes, starts from the
tensors kept before them, and finishes in the sessions that are already open.
"""

import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import onnx_ir as ir

from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.branches import worst_noise
from lowcast.evaluate.kinds.comparison import Comparison
from lowcast.evaluate.kinds.rubric import Rubric
from lowcast.evaluate.score import Score
from lowcast.formats.arrays import Tensors
from lowcast.formats.precisions import FULL
from lowcast.graph import walk
from lowcast.graph.cut import ancestors, cut, fixed_values
from lowcast.graph.ops import only_moves, op
from lowcast.graph.tensors import is_large
from lowcast.graph.walk import name_of
from lowcast.passes.draws import with_fixed_draws
from lowcast.plan import Choice, Plan, Range
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.workload import Workload
from lowcast.support.errors import RunError
from lowcast.support.threads import map_concurrently

_MOST_BLOCKS = 16
_FEWEST_NODES = 4  # in a block


class _Call(NamedTuple):
    sample: int
    recorded: Tensors


class Blocks:
    def __init__(
        self,
        model: ir.Model,
        emulator: Emulator,
        workload: Workload,
        macs: Mapping[str, float],
        input_ranges: Mapping[str, Range],
        branches: Mapping[int, tuple[str, ...]],
        rubric: Rubric | None = None,
    ) -> None:
        self._rubric = rubric
        """None if the answers that are judged are not simply the graph's outputs."""
        self._branches = branches
        self._input_ranges = input_ranges
        """For the tensors that enter a block without a range of their own in the plan."""
        self._model = with_fixed_draws(model)  # before cutting, since each draw's seed follows from its place
        self._emulator, self._workload = emulator, workload
        graph = self._model.graph
        original = {node.name for node in walk.nodes(model.graph)}
        self._added = {name_of(node): Choice(FULL) for node in walk.nodes(graph) if node.name not in original}
        # Nodes that compute only from constants belong to every block that needs them.
        self._fixed = fixed_values(graph, given_shapes=False) - set(graph.outputs)
        self._nodes = [node for node in graph if not self._fixed.issuperset(node.outputs)]
        self._order = {node: place for place, node in enumerate(graph)}
        self._last_read = {value: at for at, node in enumerate(self._nodes) for value in walk.outer_reads(node)}
        self._last_read |= dict.fromkeys(graph.outputs, len(self._nodes))
        self._declared = set(map(name_of, graph.outputs))
        self._starts = self._choose_cuts(macs)
        self._block_of: dict[str, set[int]] = {}
        self._runners: list[Runner] = []
        frugal = is_large(model)
        for block in range(len(self._starts) - 1):
            part = self._part(block, block)
            self._runners.append(emulator.open_fused(part, frugal=frugal))
            for node in walk.nodes(part.graph):
                self._block_of.setdefault(name_of(node), set()).add(block)
        self._reach_joins(graph)
        self._outputs = [name_of(value) for value in graph.outputs if value.producer() is not None]
        self._editing = threading.Lock()
        """Trials run side by side, but take turns at graph work, since their models share tensors."""
        self._calls: dict[int, list[Tensors]] = {}

    def noise(
        self, apply: Callable[[ir.Model, Plan], ir.Model], plan: Plan, nodes: Collection[str], samples: Sequence[int]
    ) -> float:
        """Apply a plan that changes only `nodes`, and return noise over signal at the worst part and branch."""
        blocks = {block for name in nodes for block in self._block_of.get(name, ())}
        if not blocks or not self._outputs:
            return 0.0
        first, last = min(blocks), max(blocks)
        with self._editing:
            missing = [index for index in samples if index not in self._calls]
            self._calls |= zip(missing, map_concurrently(self._record, missing), strict=True)
        calls = [_Call(index, tensors) for index in samples for tensors in self._calls[index]]
        branches = {place: self._branches.get(call.sample, ()) for place, call in enumerate(calls)}
        try:
            with self._editing:
                changed = self._open_changed(apply, plan, first, last)
            comparisons = map_concurrently(partial(self._compare, [changed, *self._runners[last + 1 :]]), calls)
            return worst_noise(replace(Score.of(dict(enumerate(comparisons))), branches=branches))
        except RunError:  # rounding changed a shape or an index
            return math.inf

    def _reach_joins(self, graph: ir.Graph) -> None:
        """Let a trial of a node take in each Concat or Where that joins its result into an output.

        A target may give all that is joined one grid, and the harm of that shows only with the join in the same part.
        """
        flow = walk.Flow(graph)
        for join in flow.upstream(graph.outputs, only_moves):
            if op(join) in ("Concat", "Where"):
                for node in flow.upstream(walk.inputs_of(join), only_moves):
                    self._block_of.get(name_of(node), set()).update(self._block_of.get(name_of(join), ()))

    def _open_changed(self, apply: Callable[[ir.Model, Plan], ir.Model], plan: Plan, first: int, last: int) -> Runner:
        part = self._part(first, last)
        inputs = map(name_of, part.graph.inputs)
        ranges = {name: self._input_ranges[name] for name in inputs if name in self._input_ranges}
        plan = replace(self._for_a_part(plan), ranges={**ranges, **plan.ranges})
        return self._emulator.open(apply(part, plan))

    def _for_a_part(self, plan: Plan) -> Plan:
        """Tensors cross a cut in float32, and the nodes that stand in for random draws are not lowered.

        A part holds only some readers of a weight, so each is lowered by itself, and adds its own noise.
        """
        rest = None if plan.rest is None else self._for_a_part(plan.rest)
        return replace(plan, lower_io=False, shares_weights=False, nodes={**plan.nodes, **self._added}, rest=rest)

    def _record(self, index: int) -> list[Tensors]:
        """For each call that the sample makes of the unchanged model, its inputs and all that crosses a cut."""
        return [_run_in_turn(self._runners, inputs) for inputs in self._workload.calls(index)]

    def _compare(self, runners: Sequence[Runner], call: _Call) -> Comparison:
        got = _run_in_turn(runners, call.recorded)
        expected = {name: call.recorded[name] for name in self._outputs}
        if self._rubric is None:
            return Comparison.of_numbers({name: Agreement.between(want, got[name]) for name, want in expected.items()})
        return self._rubric.compare(call.sample, expected, got)

    def _part(self, first: int, last: int) -> ir.Model:
        """The blocks from `first` to `last`, as one model that gives all that is read after them."""
        start, end = self._starts[first], self._starts[last + 1]
        nodes = self._nodes[start:end]
        outputs = [value for node in nodes for value in node.outputs if self._last_read.get(value, 0) >= end]
        constants = [value for node in nodes for value in walk.outer_reads(node) if value in self._fixed]
        nodes = sorted({*nodes, *ancestors(constants)}, key=self._order.__getitem__)
        part = cut(self._model, nodes, outputs, {})
        for value in (*part.graph.inputs, *part.graph.outputs):
            # A runtime would hold the part to these. Inferred sizes may be wrong, and so may an output's declared rank.
            known_rank = value.shape is not None and value.name not in self._declared
            value.shape = ir.Shape([None] * len(value.shape or ())) if known_rank else None
        return part

    def _choose_cuts(self, macs: Mapping[str, float]) -> list[int]:
        """Return where each block starts, and the end. Blocks have about equal work, and few tensors between them."""
        crossing = self._count_crossing()
        total = sum(macs.values()) or 1.0
        work = list(accumulate(macs.get(name_of(node), 0.0) / total + 1 / len(self._nodes) for node in self._nodes))
        count = min(_MOST_BLOCKS, len(self._nodes) // _FEWEST_NODES)
        marks = [work[-1] * (step + 0.5) / count for step in range(count)] if work else []
        starts = {0, len(self._nodes)}
        for low, high in pairwise(marks):
            places = range(bisect_left(work, low) + 1, bisect_right(work, high) + 1)
            if places and math.isfinite(crossing[best := min(places, key=crossing.__getitem__)]):
                starts.add(best)
        return sorted(starts)

    def _count_crossing(self) -> list[float]:
        """How many float tensors cross a cut before each node. It is infinite where a sequence or the like would."""
        floats, others = [0] * (len(self._nodes) + 2), [0] * (len(self._nodes) + 2)
        for at, node in enumerate(self._nodes):
            for value in node.outputs:
                dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
                if value in self._last_read and (dtype is None or dtype.is_floating_point()):
                    changes = others if dtype is None else floats
                    changes[at + 1] += 1
                    changes[self._last_read[value] + 1] -= 1
        return [
            math.inf if other else count for count, other in zip(accumulate(floats), accumulate(others), strict=True)
        ]


def _run_in_turn(runners: Sequence[Runner], known: Tensors) -> Tensors:
    """Return the known tensors, with those that the runners compute added or put in their place."""
    tensors = dict(known)
    for run in runners:
        tensors |= run(tensors)
    return tensors
