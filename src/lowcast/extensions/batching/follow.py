"""Follow the batch through a graph by experiment, and find the repair for each node that needs one.

Each node runs on a few samples one by one, and then on all of them as one batch. Comparing the two shows where the
rows went. A node always gets the source's own values as inputs, so the first whose rows come out wrong is at fault.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
import onnx_ir as ir

from lowcast.extensions.batching import repairs, reshapes, squeezed
from lowcast.extensions.batching.layout import Layout, alike, layout_of
from lowcast.extensions.batching.ports import Ports
from lowcast.extensions.batching.site import Batch, Operand, Repair, Site
from lowcast.extensions.batching.trials import made_distinct
from lowcast.formats.arrays import Array, Tensors
from lowcast.graph import edit, walk
from lowcast.graph.cut import ancestors, cut, fixed_values, needs
from lowcast.graph.ops import RECURRENT, op
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Runner
from lowcast.support import progress
from lowcast.support.errors import RunError

Opener = Callable[[ir.Model], Runner]

_RETRIES = 6  # for each node at which the experiment gets stuck
_MOST_RUNS = 24
# fmt: off
_BATCH_FIRST = frozenset({
    "AveragePool", "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool",
    "GridSample", "GroupNormalization", "InstanceNormalization", "LRN", "MaxPool", "QLinearConv",
})
"""Ops whose specification calls the first axis of their first input the batch."""
# fmt: on


class Fault(Enum):
    """Why a node cannot be batched, as the rest of a sentence about it."""

    MIXES = "mixes the rows of a batch, so a row's result depends on the others"
    DROPS = "keeps one row of a batch and drops the others"
    COUNTS = "gives a row a result that depends on the batch size"
    RAGGED = "gives each row a result of another size, so they cannot share a tensor"
    FAILS = "does not run on a larger batch"
    SQUEEZES = "drops the batch axis"
    WRONG_AXIS = "has its batch on another axis than the one that holds the rows"


class StuckError(Exception):
    """No repair makes a node keep the rows apart."""

    def __init__(self, node: ir.Node, fault: Fault, detail: str = "", reached: ir.Node | None = None) -> None:
        super().__init__(f"{node.op_type} '{node.name}' {fault.value}{detail.rstrip('.')}.")
        self.node = node
        self.fault = fault
        self.reached = reached or node
        """Where the experiment stopped. That lies after `node` if the harm showed only later."""

    def with_advice(self, sentences: str) -> "StuckError":
        self.args = (f"{self} {sentences}",)
        return self


@dataclass(frozen=True)
class Trail:
    """What an experiment that reached the outputs has found."""

    repairs: dict[str, Repair]
    """By node."""
    layouts: dict[str, Layout | None]
    """By output. None for one that has no rows."""
    shape_outputs: set[str]
    """The outputs that depend on shapes alone."""
    is_confirmed: bool
    """Whether the rows reached an op such as Conv or GRU on the axis that it calls its batch."""


@dataclass(frozen=True)
class _Doubt:
    """A node that has several places for the batch. Like layers of a model have equal doubts, and share an answer."""

    shape_before: tuple[int, ...]
    layout_before: Layout
    shape_after: tuple[int, ...]
    answers: int


def follow(model: ir.Model, ports: Ports, samples: Sequence[Tensors], open_: Opener) -> Trail:
    """Trace the samples' rows to the outputs. Raises StuckError, or RunError if the source itself fails.

    When the experiment gets stuck, it starts over with another answer to one of the doubts that lie before that node.
    """
    model = model.clone()
    forget_shapes(model.graph)
    position = {node: index for index, node in enumerate(model.graph)}
    pending: list[dict[_Doubt, int]] = [{}]
    furthest = -1
    blamed = None
    was_on_own_axis = False
    for _ in range(_MOST_RUNS):
        experiment = _Experiment(model, ports, samples, open_, answers=pending.pop(0))
        # Another answer can hide the batch from a node that truly mixes rows, by merging it with some other axis.
        # That node is cleared only if the batch comes back to an axis of its own afterwards.
        is_suspect = blamed is not None and blamed.fault is Fault.MIXES and was_on_own_axis
        try:
            trail = experiment.run()
        except StuckError as stuck:
            if position[stuck.reached] > furthest:
                furthest = position[stuck.reached]
                pending = [*experiment.other_answers(stuck.reached)[:_RETRIES], *pending[:_RETRIES]]
                if not is_suspect or experiment.has_own_axis:
                    blamed = stuck
                    was_on_own_axis = experiment.has_own_axis
        else:
            if not is_suspect or experiment.has_own_axis:
                return trail
        if not pending:
            break
    assert blamed is not None
    raise blamed


def forget_shapes(graph: ir.Graph, keep: Collection[ir.Value] = ()) -> None:
    """Drop the shape annotations, in subgraphs too, since any of them may hold the old batch size."""
    # ONNX Runtime refuses a Loop whose counter or condition has no shape.
    loop_bodies = [walk.subgraphs(node)[0] for node in walk.nodes(graph) if op(node) == "Loop"]
    kept = {*keep, *(value for body in loop_bodies for value in body.inputs[:2])}
    for value in walk.values(graph):
        if not value.is_initializer() and value not in kept:
            value.shape = None


@dataclass(frozen=True)
class _Drop:
    """The node at which the source loses its batch axis, and which axis that was."""

    node: ir.Node
    axis: int


@dataclass(frozen=True)
class _Traced:
    """A tensor of the experiment."""

    parts: Sequence[Array]
    """The source's value on each sample."""
    batched: Array
    layout: Layout | None
    drop: _Drop | None = None
    """Set while the source's tensor lacks the batch axis."""

    def with_parts(self, parts: Sequence[Array]) -> "_Traced":
        return replace(self, parts=parts, batched=self.layout.join(parts) if self.layout else self.batched)


_Values = dict[ir.Value, _Traced]
_Parts = dict[ir.Value, list[Array]]


@dataclass(frozen=True)
class _Step:
    """Nodes that are run together, cut out as a model, with their inputs and the results that they should give."""

    nodes: list[ir.Node]
    model: ir.Model
    fed: _Values
    wanted: _Parts

    @property
    def batch(self) -> Tensors:
        return {name_of(value): each.batched for value, each in self.fed.items()}

    @property
    def layouts(self) -> list[Layout]:
        return [each.layout for each in self.fed.values() if each.layout is not None]

    @property
    def drop(self) -> _Drop | None:
        return next((each.drop for each in self.fed.values() if each.drop is not None), None)


class _Experiment:
    """One pass over the graph, with one answer to each doubt. A doubt without one gets its likeliest."""

    def __init__(
        self, model: ir.Model, ports: Ports, samples: Sequence[Tensors], open_: Opener, answers: Mapping[_Doubt, int]
    ) -> None:
        self._model = model
        self._ports = ports
        self._samples = samples
        self._open = open_
        self._answers = answers
        self._from_shapes = fixed_values(model.graph, given_shapes=True)
        self._live: _Values = {}
        self._doubts: dict[ir.Node, _Doubt] = {}
        self._repairs: dict[str, Repair] = {}
        self._is_confirmed = False
        self.has_own_axis = True
        """Whether the batch has an axis to itself at the point that the experiment has reached."""

    def run(self) -> Trail:
        graph = self._model.graph
        batch = self._ports.batch_of(self._samples)
        for value in graph.inputs:
            name = name_of(value)
            layout = Layout(self._ports.axes[name]) if name in self._ports.axes else None
            self._live[value] = _Traced([each[name] for each in self._samples], batch[name], layout)

        groups = list(_groups(graph))
        readers = Counter([*(value for nodes in groups for value in needs(nodes)), *graph.outputs])
        for nodes in progress.track(groups, "Following the batch axis"):
            if results := [value for node in nodes for value in node.outputs if readers[value]]:
                self._live |= self._advance(nodes, results)
            for value in needs(nodes):
                readers[value] -= 1
                if not readers[value]:
                    self._live.pop(value, None)
        self._note_axes([self._live[value] for value in graph.outputs])
        return Trail(
            repairs=self._repairs,
            layouts={name_of(value): self._live[value].layout for value in graph.outputs},
            shape_outputs={name_of(value) for value in graph.outputs if value in self._from_shapes},
            is_confirmed=self._is_confirmed,
        )

    def other_answers(self, node: ir.Node) -> list[dict[_Doubt, int]]:
        """This run's answers, each time with a later one for one doubt before the node, the nearest doubt first."""
        doubts = dict.fromkeys(self._doubts[each] for each in ancestors(node.outputs) if each in self._doubts)
        return [
            {**self._answers, doubt: answer}
            for doubt in doubts
            for answer in range(self._answers.get(doubt, 0) + 1, doubt.answers)
        ]

    def _advance(self, nodes: list[ir.Node], results: list[ir.Value]) -> _Values:
        """Find out where the nodes put the rows, repairing them if need be."""
        model = cut(self._model, nodes, results, {})
        run = self._open(model)
        fed = {value: self._live[value] for value in needs(nodes) if value in self._live}
        self._note_axes(list(fed.values()))
        real = _Step(nodes, model, fed, self._one_by_one(run, fed, results))
        if any(len({each.shape for each in parts}) > 1 for parts in real.wanted.values()):
            raise _stuck(real, Fault.RAGGED)
        found = self._all_at_once(self._with_distinct_rows(real, run), run)

        if (axis := _declared_batch_axis(nodes[-1])) is not None:
            self._is_confirmed |= _first_layout(real) == Layout(axis)
        traced = {}
        for value, each in found.items():
            traced[value] = each.with_parts(real.wanted[value])
            if each.layout is not None and each.layout.added:
                drop = real.drop or _Drop(nodes[-1], (real.layouts or [each.layout])[0].axis)
                traced[value] = replace(traced[value], drop=drop)
        return traced

    def _note_axes(self, tensors: Sequence[_Traced]) -> None:
        self.has_own_axis = all(
            not each.layout.added and each.parts[0].shape[each.layout.axis] == self._ports.size
            for each in tensors
            if each.layout is not None
        )

    def _one_by_one(self, run: Runner, fed: _Values, results: Sequence[ir.Value]) -> _Parts:
        runs = []
        for index in range(len(self._samples)):
            runs.append(run({name_of(value): each.parts[index] for value, each in fed.items()}))
        return {value: [each[name_of(value)] for each in runs] for value in results}

    def _with_distinct_rows(self, step: _Step, run: Runner) -> _Step:
        """Rows that happen to agree would hide a node that mixes them, so make them differ if the node allows it."""
        fed = dict(step.fed)
        for value, each in step.fed.items():
            if each.layout is not None and value not in self._from_shapes:
                fed[value] = each.with_parts(made_distinct(each.parts))
        try:
            wanted = self._one_by_one(run, fed, list(step.wanted))
        except RunError:
            return step
        if any(part.shape != step.wanted[value][0].shape for value, parts in wanted.items() for part in parts):
            return step
        return replace(step, fed=fed, wanted=wanted)

    def _all_at_once(self, step: _Step, run: Runner) -> _Values:
        """The results for the whole batch, from the first repair that works or else from the nodes as they are."""
        try:
            got = run(step.batch)
        except RunError as error:
            if (found := self._repaired(step, None)) is None:
                raise _stuck(step, Fault.FAILS, f". {error}") from error
            return found
        unrepaired = self._judge(step, got)
        if (found := self._repaired(step, unrepaired) or unrepaired) is None:
            raise _stuck(step, _fault_in(step, got))
        return found

    def _repaired(self, step: _Step, unrepaired: _Values | None) -> _Values | None:
        """Keep the first repair that works, and return its results. Return None if none works or none is needed."""
        for repair in self._repairs_to_try(step, unrepaired):
            if (found := self._try(repair, step)) is not None:
                self._repairs[name_of(step.nodes[-1])] = repair
                return found
        return None

    def _try(self, repair: Repair, step: _Step) -> _Values | None:
        model = step.model.clone()
        repair(edit.Editor(model), model.graph[-1], Batch(self._ports.size, self._ports.size * len(self._samples)))
        try:
            return self._judge(step, self._open(model)(step.batch))
        except RunError:
            return None

    def _repairs_to_try(self, step: _Step, unrepaired: _Values | None) -> list[Repair]:
        if len(step.nodes) > 1:
            return []
        node = step.nodes[0]
        operands = {index: self._operand(value) for index, value in enumerate(node.inputs) if value is not None}
        site = Site(node, operands, next(iter(step.wanted.values()))[0].shape, self._ports.size)
        if reshapes.has_placements(site):
            return self._repairs_that_place(site, step, unrepaired)
        if unrepaired is None or squeezed.hides_the_fault(site):
            return [*repairs.repairs_for(site), *squeezed.repairs_for(site)]
        return []

    def _repairs_that_place(self, site: Site, step: _Step, unrepaired: _Values | None) -> list[Repair]:
        """The repairs for a node that decides where the batch goes. There are none if it is there already."""
        present = next(iter(unrepaired.values())).layout if unrepaired else None
        if op(site.node) == "Unsqueeze":
            assert step.drop is not None
            placements = reshapes.of_unsqueeze(site, home=step.drop.axis)
        elif present is not None and self._follows_the_batch(walk.inputs_of(site.node)[1]):
            return []
        else:
            placements = reshapes.of_reshape(site, present, may_add_axis=self._ports.declared == 1)

        if len(placements) > 1:
            doubt = _Doubt(site.operands[0].shape, site.layouts[0], site.result_shape, len(placements))
            self._doubts[site.node] = doubt
            placements = placements[self._answers.get(doubt, 0) :]
        if not placements or placements[0].describes(present):
            return []
        return [repair for each in placements for repair in each.repairs]

    def _follows_the_batch(self, sizes: ir.Value) -> bool:
        traced = self._live.get(sizes)
        return traced is not None and not np.array_equal(traced.batched, traced.parts[0])

    def _operand(self, value: ir.Value) -> Operand:
        traced = self._live.get(value)
        array = walk.array_of(value) if traced is None else traced.parts[0]
        assert array is not None
        contents = array if np.issubdtype(array.dtype, np.integer) else None
        return Operand(array.shape, traced.layout if traced else None, contents, is_constant=traced is None)

    def _judge(self, step: _Step, got: Tensors) -> _Values | None:
        """Trace the step's results, or return None if any row of one is wrong."""
        found = {}
        for value, parts in step.wanted.items():
            batched, slack = got[name_of(value)], _slack_for(value)
            if (layout := layout_of(batched, parts, slack, step.layouts)) is not None:
                found[value] = _Traced(parts, layout.join(parts), layout)
            elif self._may_change(value, step) or all(alike(batched, part, slack) for part in parts):
                found[value] = _Traced(parts, batched, None)
            else:
                return None
        # With equal rows, a node that drops all but the first would pass for one whose result has no rows.
        has_rows = any(each.layout is not None for each in found.values())
        return found if has_rows or all(self._may_change(value, step) for value in found) else None

    def _may_change(self, value: ir.Value, step: _Step) -> bool:
        """Whether a result comes from shapes and not from rows. It may differ in a batch, so its readers are judged."""
        return value in self._from_shapes or not step.layouts


def _fault_in(step: _Step, got: Tensors) -> Fault:
    """Say what is wrong with a step's results for the whole batch."""
    for value, parts in step.wanted.items():
        matches = [alike(got[name_of(value)], part, _slack_for(value)) for part in parts]
        if sum(matches) == 1 and op(step.nodes[-1]).startswith(("Gather", "Slice")):
            return Fault.DROPS
    rowless = [each for each in step.fed.values() if each.layout is None]
    if any(not np.array_equal(each.batched, each.parts[0]) for each in rowless):
        return Fault.COUNTS
    return Fault.MIXES


def _stuck(step: _Step, fault: Fault, detail: str = "") -> StuckError:
    """Name the node that is to blame for a step's fault."""
    node = step.nodes[-1]
    if step.drop is not None:  # the source has no batch axis here, so this node cannot be what mixes its rows
        later = f", and {node.op_type} '{node.name}' after it cannot be rewritten to carry one"
        return StuckError(step.drop.node, Fault.SQUEEZES, later, reached=node)
    axis, layout = _declared_batch_axis(node), _first_layout(step)
    if axis is not None and layout is not None and layout.axis != axis:
        return StuckError(node, Fault.WRONG_AXIS)
    return StuckError(node, fault, detail)


def _declared_batch_axis(node: ir.Node) -> int | None:
    """The axis of its first input that the op's specification calls the batch."""
    if op(node) in RECURRENT:
        return 0 if node.attributes.get_int("layout") else 1
    return 0 if op(node) in _BATCH_FIRST else None


def _first_layout(step: _Step) -> Layout | None:
    """The layout of the first input of the step's last node."""
    first = walk.operand(step.nodes[-1], 0)
    return step.fed[first].layout if first is not None and first in step.fed else None


def _slack_for(value: ir.Value) -> float:
    return 2e-2 if value.dtype is not None and value.dtype.bitwidth <= 16 else 1e-4


def _groups(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    """The graph's nodes one by one. Only tensors can be fed, so those between which a sequence passes go together."""
    group: list[ir.Node] = []
    readers = Counter(value for node in graph for value in walk.outer_reads(node))
    for node in graph:
        group.append(node)
        readers.subtract(walk.outer_reads(node))
        awaited = [value for each in group for value in each.outputs if readers[value]]
        if all(isinstance(value.type, ir.TensorType) for value in awaited):
            yield group
            group = []
