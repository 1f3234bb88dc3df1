"""Follow the batch by experiment: run each node on a few samples one by one, then on all of them at once.

Each node gets the source's own values as inputs, so the first one whose rows come out wrong is the one at fault.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from lowcast.extensions.batching.layout import Layout, alike, layout_of
from lowcast.extensions.batching.ports import Ports, made_distinct
from lowcast.extensions.batching.repairs import Batch, Operand, Repair, batch_axes, repairs, reshapings
from lowcast.formats.arrays import Array, Tensors
from lowcast.graph import edit, walk
from lowcast.graph.cut import ancestors, cut, fixed_values, needs
from lowcast.graph.ops import op
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Runner
from lowcast.support import progress
from lowcast.support.errors import RunError

_RETRIES = 6
_Kind = tuple[tuple[int, ...], int, tuple[int, ...]]
"""A Reshape's shapes before and after, and where its batch was. Like layers of a model have like kinds."""


@dataclass(frozen=True)
class Trail:
    repairs: dict[str, Repair]
    """By node."""
    layouts: dict[str, Layout | None]
    """By output. None for one that has no rows."""
    sizes: set[str]
    """The outputs that tell of shapes alone."""


class StuckError(Exception):
    """No repair makes this node keep rows apart."""

    def __init__(self, node: ir.Node, why: str) -> None:
        super().__init__(f"{node.op_type} '{node.name}' {why.rstrip('.')}.")
        self.node = node


def follow(model: ir.Model, ports: Ports, samples: Sequence[Tensors], open_: Callable[[ir.Model], Runner]) -> Trail:
    """Raises StuckError, or RunError if the source itself fails."""
    model = model.clone()
    for value in walk.values(model.graph):
        value.shape = value.shape if value.is_initializer() else None
    position = {node: index for index, node in enumerate(model.graph)}
    # Some Reshapes can put the batch on either of two axes, and only a later node shows which was meant.
    pending, furthest = [frozenset[_Kind]()], None
    for _ in range(_RETRIES):
        experiment = _Experiment(model, ports, samples, open_, flipped := pending.pop(0))
        try:
            return experiment.run()
        except StuckError as stuck:
            if furthest is None or position[stuck.node] > position[furthest.node]:
                doubts = (experiment.doubts.get(node) for node in ancestors(stuck.node.outputs))
                kinds = dict.fromkeys(kind for kind in doubts if kind is not None and kind not in flipped)
                pending, furthest = [*(flipped | {kind} for kind in kinds), *pending], stuck
        if not pending:
            break
    assert furthest is not None
    raise furthest


@dataclass(frozen=True)
class _Known:
    parts: Sequence[Array]
    """The source's value on each sample."""
    batched: Array
    layout: Layout | None


Values = dict[ir.Value, _Known]


@dataclass
class _Experiment:
    model: ir.Model
    ports: Ports
    samples: Sequence[Tensors]
    open: Callable[[ir.Model], Runner]
    flipped: Collection[_Kind]
    doubts: dict[ir.Node, _Kind] = field(default_factory=dict)
    _known: Values = field(default_factory=dict)
    _repairs: dict[str, Repair] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._from_sizes = fixed_values(self.model.graph, given_shapes=True)

    def run(self) -> Trail:
        graph, batch = self.model.graph, self.ports.batch_of(self.samples)
        for value in graph.inputs:
            name = name_of(value)
            layout = Layout(self.ports.axes[name]) if name in self.ports.axes else None
            self._known[value] = _Known([each[name] for each in self.samples], batch[name], layout)
        steps = list(_steps(graph))
        waiting = Counter([*(value for nodes in steps for value in needs(nodes)), *graph.outputs])
        for nodes in progress.track(steps, "Following the batch axis"):
            results = [value for node in nodes for value in node.outputs if waiting[value]]
            self._known |= self._step(nodes, results) if results else {}
            waiting.subtract(needs(nodes))
            for value in (value for value in needs(nodes) if not waiting[value]):
                self._known.pop(value, None)
        layouts = {name_of(value): self._known[value].layout for value in graph.outputs}
        return Trail(self._repairs, layouts, {name_of(value) for value in graph.outputs if value in self._from_sizes})

    def _step(self, nodes: list[ir.Node], results: list[ir.Value]) -> Values:
        part = cut(self.model, nodes, results, {})
        run, fed = self.open(part), {value: self._known[value] for value in needs(nodes) if value in self._known}
        real = self._one_by_one(run, fed, results)
        if not all(len({each.shape for each in parts}) == 1 for parts in real.values()):
            raise StuckError(nodes[-1], "gives each row a result of another size, so they cannot share a tensor")
        # Rows that happen to agree, even only in their largest element, would hide a node that mixes them.
        wanted, varied = real, {value: self._varied(value, known) for value, known in fed.items()}
        with suppress(RunError):
            found = self._one_by_one(run, varied, results)
            if all(each.shape == real[value][0].shape for value in results for each in found[value]):
                fed, wanted = varied, found
        return {
            value: _Known(real[value], each.layout.join(real[value]) if each.layout else each.batched, each.layout)
            for value, each in self._together(nodes, part, run, fed, wanted).items()
        }

    def _one_by_one(self, run: Runner, fed: Values, results: list[ir.Value]) -> dict[ir.Value, list[Array]]:
        runs = [run({name_of(v): each.parts[at] for v, each in fed.items()}) for at in range(len(self.samples))]
        return {value: [each[name_of(value)] for each in runs] for value in results}

    def _varied(self, value: ir.Value, known: _Known) -> _Known:
        if known.layout is None or value in self._from_sizes:
            return known
        return _Known(parts := made_distinct(known.parts), known.layout.join(parts), known.layout)

    def _together(
        self, nodes: list[ir.Node], part: ir.Model, run: Runner, fed: Values, wanted: dict[ir.Value, list[Array]]
    ) -> Values:
        """The results for the whole batch, from the node as it is or else repaired."""
        node, batch = nodes[-1], {name_of(value): each.batched for value, each in fed.items()}
        likely = [each.layout for each in fed.values() if each.layout is not None]
        try:
            as_it_is = self._judge(run(batch), wanted, likely)
            why = "mixes the rows of a batch, so a row's result depends on the others"
        except RunError as error:
            as_it_is, why = None, f"fits only a batch of {self.ports.size}. {error}"
        for repair in self._repairs_for(node, next(iter(wanted.values()))[0], as_it_is) if len(nodes) == 1 else ():
            editor = edit.Editor(mended := part.clone())
            repair(
                editor.before(mended.graph[-1]),
                mended.graph[-1],
                Batch(self.ports.size, self.ports.size * len(self.samples)),
            )
            with suppress(RunError):
                found = self._judge(self.open(mended)(batch), wanted, likely)
                if found is not None and any(each.layout for each in found.values()):
                    self._repairs[name_of(node)] = repair
                    return found
        if as_it_is is None:
            raise StuckError(node, why)
        return as_it_is

    def _repairs_for(self, node: ir.Node, result: Array, as_it_is: Values | None) -> list[Repair]:
        operands = [None if value is None else self._operand(value) for value in node.inputs]
        data, old = operands[0] if operands else None, self.ports.size
        if op(node) != "Reshape" or len(operands) < 2 or data is None or data.layout is None:
            # An Unsqueeze works on a batch that was squeezed away and kept, but should not add its axis again.
            restores = op(node) == "Unsqueeze" and data is not None and data.layout is not None and data.layout.added
            return [] if as_it_is is not None and not restores else list(repairs(node, operands, old))
        # A Reshape can keep rows apart and still put them on an axis that the next node sums over.
        shape = self._known.get(walk.inputs_of(node)[1])
        if as_it_is is not None and shape is not None and not np.array_equal(shape.batched, shape.parts[0]):
            return []  # it follows the batch already
        lead = data.layout.lead(data.array.shape)
        options = list(zip(batch_axes(lead, result.shape, old), reshapings(node, operands, result, old), strict=True))
        present = next(iter(as_it_is.values())).layout if as_it_is else None
        if present is not None and all(result.shape[axis] != old for axis, _ in options):
            options.sort(key=lambda option: option[0] != present.axis)
        if options[1:]:
            self.doubts[node] = kind = data.array.shape, lead, result.shape
            options = options[1:] if kind in self.flipped else options
        if not options or (present is not None and present.axis == options[0][0]):
            return []
        return [repair for _, ways in options for repair in ways]

    def _operand(self, value: ir.Value) -> Operand | None:
        if (array := walk.array_of(value)) is not None:
            return Operand(array, None, constant=True)
        known = self._known[value]
        return Operand(known.parts[0], known.layout, constant=False)

    def _judge(self, got: Tensors, wanted: dict[ir.Value, list[Array]], likely: Sequence[Layout]) -> Values | None:
        found = {}
        for value, parts in wanted.items():
            batched, slack = got[name_of(value)], slack_for(value)
            if (layout := layout_of(batched, parts, slack, likely)) is not None:
                found[value] = _Known(parts, layout.join(parts), layout)
            elif self._is_about_sizes(value, likely) or all(alike(batched, part, slack) for part in parts):
                found[value] = _Known(parts, batched, None)
            else:
                return None
        # With equal rows, a node that drops all but the first would pass for one whose result has no rows.
        rowless = bool(likely) and all(each.layout is None for each in found.values())
        return None if rowless and not all(self._is_about_sizes(value, likely) for value in found) else found

    def _is_about_sizes(self, value: ir.Value, likely: Sequence[Layout]) -> bool:
        """Shapes and what follows from them differ with the batch, and the nodes that use them are judged instead."""
        return value in self._from_sizes or not likely


def slack_for(value: ir.Value) -> float:
    return 2e-2 if value.dtype is not None and value.dtype.bitwidth <= 16 else 1e-4


def _steps(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    """Single nodes, but those between which a sequence passes go together."""
    nodes: list[ir.Node] = []
    readers = Counter(value for node in graph for value in walk.outer_reads(node))
    for node in graph:
        nodes.append(node)
        readers.subtract(walk.outer_reads(node))
        if not any(readers[v] and not isinstance(v.type, ir.TensorType) for each in nodes for v in each.outputs):
            yield nodes
            nodes = []
