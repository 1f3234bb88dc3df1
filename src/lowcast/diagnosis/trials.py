"""Run parts of a model on a backend, fed with true values, and have the oracle judge each result."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array, Tensors
from lowcast.formats.floats import FLOAT32
from lowcast.graph import walk
from lowcast.graph.cut import cut, fixed_values, needs
from lowcast.graph.ops import op
from lowcast.graph.qdq import dequantiser_behind
from lowcast.graph.walk import name_of
from lowcast.runtime.arithmetic.integers import quantised_grids, quantiser_after
from lowcast.runtime.backends.base import Backend, Runner
from lowcast.runtime.oracle.estimate import Estimate, distance
from lowcast.runtime.oracle.interpreter import Oracle
from lowcast.support.errors import LaunchError

_SMALL = 100_000  # elements; below this, more draws cost nothing
_LAST_DIGITS = 64 * FLOAT32.roundoff
_MASKED = 1e4


@dataclass(frozen=True)
class Miss:
    """A result that rounding does not explain."""

    tensor: str
    expected: Estimate
    got: Array

    @property
    def wrong(self) -> Array:
        return self.expected.wrong(self.got)


@dataclass(frozen=True)
class Failure:
    case: "Case"
    symptom: Miss | LaunchError

    @property
    def kind(self) -> str:
        return self.symptom.cause if isinstance(self.symptom, LaunchError) else "wrong numbers"


class Case:
    """A model with one sample."""

    def __init__(self, model: ir.Model, sample: Tensors, oracle: Oracle | None = None) -> None:
        self.model, self.sample, self.oracle = model, sample, oracle or Oracle(model)
        self.nodes = list(model.graph)

    @cached_property
    def values(self) -> dict[str, ir.Value]:
        """The results of the main graph's nodes."""
        return {name_of(value): value for node in self.nodes for value in walk.outputs_of(node)}

    @property
    def truth(self) -> Tensors:
        """Every tensor by the oracle, in its own type."""
        return self._exact_run[0]

    @property
    def ideal(self) -> dict[str, Estimate]:
        """The outputs, with no allowance for the rounding before them."""
        return self._exact_run[1]

    @cached_property
    def _exact_run(self) -> tuple[Tensors, dict[str, Estimate]]:
        found = dict(self.sample)

        def keep(name: str, estimate: Estimate) -> None:
            value = self.values.get(name)
            if value is not None and isinstance(estimate.exact, np.ndarray):
                found[name] = estimate.exact.astype(value.dtype.numpy()) if value.dtype else estimate.exact

        return found, self.oracle.estimate(self.sample, 0, keep)

    @cached_property
    def expected(self) -> dict[str, Estimate]:
        return self.oracle.estimate(self.sample, self._draws)

    @property
    def _draws(self) -> int:
        return 8 if len(self.nodes) < 20 and sum(array.size for array in self.sample.values()) < _SMALL else 2

    def misses(self, got: Tensors) -> list[Miss]:
        """Judge the outputs."""
        return [Miss(name, each, got[name]) for name, each in self.expected.items() if each.wrong(got[name]).any()]

    def own_misses(self, got: Tensors) -> list[Miss]:
        """Judge each tensor given the backend's own values for those before it, so that nothing is inherited."""
        found = []

        def check(name: str, estimate: Estimate) -> Array | None:
            if name not in got or not isinstance(estimate.exact, np.ndarray):
                return None
            if estimate.wrong(got[name]).any() and not _within_last_digits(estimate, got[name]):
                found.append(Miss(name, estimate, got[name]))
            usable = got[name].shape == estimate.exact.shape or estimate.draws is None
            return got[name].astype(estimate.exact.dtype, copy=False) if usable else None

        self.oracle.estimate(self.sample, self._draws, check)
        return found

    def attempt(self, run: Runner) -> Failure | None:
        try:
            misses = self.misses(run(self.sample))
        except LaunchError as error:
            return Failure(self, error)
        return Failure(self, misses[0]) if misses else None

    def on(self, backend: Backend) -> Failure | None:
        return self.attempt(backend.open(self.model))

    def exposing(self, names: Collection[str]) -> ir.Model:
        model = self.model.clone()
        for node in model.graph:
            for value in node.outputs:
                if value.name in names and not value.is_graph_output():
                    value.shape = ir.Shape([None] * self.truth[name_of(value)].ndim)
                    model.graph.outputs.append(value)
        return model

    @property
    def own_nodes(self) -> list[str]:
        """The nodes' names, without those that only unpack a weight."""
        return [name_of(node) for node in [each for each in self.nodes if not self.unpacks_weight(each)] or self.nodes]

    def is_fixed(self, node: ir.Node) -> bool:
        return node.outputs[0] in self._fixed

    def unpacks_weight(self, node: ir.Node) -> bool:
        return node.op_type == "DequantizeLinear" and self.is_fixed(node)

    def part(self, chosen: Collection[ir.Node]) -> "Case":
        """Those nodes alone. What depends on shapes and weights only is frozen, as a compiler would fold it."""
        whole = [node for node in chosen if not _loses_its_quantisers(node, chosen)]
        members = {*chosen, *(each for node in whole for each in node.predecessors() if self.unpacks_weight(each))}
        while opaque := [v for v in needs(list(members)) if v.name not in self.truth and not v.is_initializer()]:
            members.update(node for value in opaque if (node := value.producer()))  # sequences cannot be fed
        nodes = [node for node in self.nodes if node in members]
        outputs = [
            value
            for node in nodes
            for value in walk.outputs_of(node)
            if value.name in self.truth
            and (value.is_graph_output() or not members.issuperset(self._readers.get(value, [None])))
        ]
        fed = [value for value in needs(nodes) if not value.is_initializer()]
        arrays = {name_of(value): self.truth[name_of(value)] for value in (*fed, *outputs)}
        frozen = {name_of(value): arrays[name_of(value)] for value in fed if value in self._fixed}
        model = cut(self.model, nodes, outputs, {name: array.shape for name, array in arrays.items()}, frozen)
        return Case(model, {name_of(value): arrays[name_of(value)] for value in model.graph.inputs})

    @cached_property
    def _fixed(self) -> set[ir.Value]:
        return fixed_values(self.model.graph, given_shapes=True)

    @cached_property
    def _readers(self) -> dict[ir.Value, Sequence[ir.Node | None]]:
        readers: dict[ir.Value, list[ir.Node]] = {}
        for node in self.nodes:
            for value in walk.outer_reads(node):
                readers.setdefault(value, []).append(node)
        return dict(readers)


def _loses_its_quantisers(node: ir.Node, chosen: Collection[ir.Node]) -> bool:
    """Such an integer product gets float weights. Packed ones would bring in a kernel that the model never runs."""
    if op(node) not in ("MatMul", "Gemm") or quantised_grids(node) is None:
        return False
    before, after = dequantiser_behind(node.inputs[0]), quantiser_after(node)
    return before not in chosen or (after is not None and after[0] not in chosen)


def _within_last_digits(estimate: Estimate, got: Array) -> bool:
    """A fused kernel may work from earlier tensors than those it shows, and then small elements lose some digits."""
    if estimate.number_format is None or got.shape != estimate.exact.shape:
        return False
    sizes = np.abs(estimate.exact)
    errors = distance(estimate.exact, got)[estimate.wrong(got)]
    return bool(errors.max() <= _LAST_DIGITS * sizes.max(where=sizes < _MASKED, initial=0))
