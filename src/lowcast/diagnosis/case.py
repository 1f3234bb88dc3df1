"""A case: a model with one sample, whose results on a backend the oracle can judge.

The oracle knows the true value of every tensor. So any part of the model, or one iteration of a loop, can be cut out
and fed true values, and is then a case of its own. That is how faults are both confirmed and shrunk.

An output that is no tensor, such as a sequence, is judged as one flat array, which is how backends hand it over.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from lowcast.diagnosis.approximation import is_approximation
from lowcast.evaluate.agreement import Agreement
from lowcast.formats.arrays import Array, Tensors, is_float
from lowcast.formats.floats import FLOAT32
from lowcast.graph import walk
from lowcast.graph.cut import cut, fixed_values, needs
from lowcast.graph.ops import op
from lowcast.graph.qdq import dequantiser_behind
from lowcast.graph.walk import name_of
from lowcast.passes.masks import MASK_THRESHOLD
from lowcast.runtime.arithmetic.integers import quantised_grids, quantiser_after
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.backends.worker import flat
from lowcast.runtime.observer import Observer
from lowcast.runtime.oracle.estimate import Estimate, distance
from lowcast.runtime.oracle.interpreter import Oracle
from lowcast.support.errors import LaunchError

Seen = Mapping[str, Sequence[Array]]
"""What a backend gave for some tensors: one array for each time that the tensor was computed."""

WRONG_NUMBERS = "wrong numbers"
_FEW_NODES = 20
_FEW_ELEMENTS = 100_000
_LAST_DIGITS = 64 * FLOAT32.roundoff


@dataclass(frozen=True)
class Miss:
    """A backend's result that rounding does not explain."""

    tensor: str
    expected: Estimate
    got: Array
    occurrence: int = 0
    """For a tensor inside a loop, how many times it had been computed before."""

    @property
    def wrong(self) -> Array:
        return self.expected.wrong(self.got)

    @cached_property
    def noise(self) -> float:
        return noise_between(self.expected.exact, self.got)

    @property
    def least_noise_of_same_fault(self) -> float:
        """A smaller case whose error is 30 dB below this one's most likely shows another fault."""
        return min(self.noise, 1.0) / 1000


@dataclass(frozen=True)
class Failure:
    """A case that a backend gets wrong, or gives no result for."""

    case: "Case"
    symptom: Miss | LaunchError

    @property
    def kind(self) -> str:
        return self.symptom.cause if isinstance(self.symptom, LaunchError) else WRONG_NUMBERS


Trial = Callable[["Case"], Failure | None]
"""Runs a case, and returns its failure if it has the kind of failure that is being looked for."""


class Case:
    def __init__(self, model: ir.Model, sample: Tensors, oracle: Oracle | None = None) -> None:
        self.model = model
        self.sample = sample
        self.oracle = oracle or Oracle(model)
        self.nodes = list(model.graph)

    @cached_property
    def values(self) -> dict[str, ir.Value]:
        """The results of all nodes by name, those in subgraphs too."""
        return {name_of(value): value for node in walk.nodes(self.model.graph) for value in walk.outputs_of(node)}

    @property
    def own_nodes(self) -> tuple[str, ...]:
        """The names of the main graph's nodes, without those that only dequantise a weight."""
        return tuple(map(name_of, [node for node in self.nodes if not self.unpacks_weight(node)] or self.nodes))

    def is_fixed(self, node: ir.Node) -> bool:
        """Whether the node's result depends on nothing but weights and shapes."""
        return node.outputs[0] in self._fixed

    def unpacks_weight(self, node: ir.Node) -> bool:
        return node.op_type == "DequantizeLinear" and self.is_fixed(node)

    # What the oracle says

    @property
    def truth(self) -> Tensors:
        """The oracle's value for each tensor of the main graph, in the tensor's own type."""
        return self._exact_run[0]

    @property
    def true_outputs(self) -> Tensors:
        """The oracle's value for each output, in the output's own type."""
        outputs = self.model.graph.outputs
        return {name_of(value): in_own_type(self.exact[name_of(value)].exact, value) for value in outputs}

    @property
    def exact(self) -> dict[str, Estimate]:
        """The outputs, with no allowance for the rounding of earlier nodes."""
        return self._exact_run[1]

    @cached_property
    def expected(self) -> dict[str, Estimate]:
        """The outputs, with an allowance for all the rounding on the way to them."""
        return _as_arrays(self.oracle.estimate(self.sample, self._draws))

    def compare_given(self, seen: Seen) -> list[Miss]:
        """Pair each seen tensor, right or wrong, with its exact value given the backend's values for earlier ones."""
        pairs: list[Miss] = []
        self.oracle.exact(self.sample, _following(seen, pairs.append))
        return pairs

    def own_misses(self, seen: Seen) -> list[Miss]:
        """Judge each seen tensor given the backend's own values for those before it, so that none inherits an error."""
        misses = []

        def judge(result: Miss) -> None:
            if result.expected.unexplained(result.got).any() and not _is_in_last_digits(result):
                misses.append(result)

        self.oracle.estimate(self.sample, self._draws, _following(seen, judge))
        return misses

    def noise_of(self, outputs: Tensors) -> float:
        """Noise over signal in the output that is furthest from its exact value."""
        return max((noise_between(each.exact, outputs[name]) for name, each in self.exact.items()), default=0.0)

    # Running on a backend

    def on(self, backend: Backend, least_noise: float = 0.0) -> Failure | None:
        """Run the case and judge its outputs. Returns None if they are right, or no noisier than `least_noise`."""
        try:
            outputs = backend.open(self.model)(self.sample)
        except LaunchError as error:
            return Failure(self, error)
        for name, expected in self.expected.items():
            miss = Miss(name, expected, outputs[name])
            if miss.wrong.any() and miss.noise >= least_noise and not self.is_excused(miss, backend):
                return Failure(self, miss)
        return None

    def is_excused(self, miss: Miss, backend: Backend) -> bool:
        """Whether the miss is no more than the error that this backend makes by design."""
        return is_approximation(backend, self.values.get(miss.tensor), miss.expected.exact, miss.got)

    def observer(self, backend: Backend, names: Collection[str]) -> Callable[[Tensors], Seen]:
        """A function that runs a sample on the backend, and gives the named tensors beside the outputs."""
        model = self.model.clone()
        for node in model.graph:
            for value in node.outputs:
                # Some backends refuse an output of unknown rank.
                if value.name in names and value.name in self.truth and not value.is_graph_output():
                    value.shape = ir.Shape([None] * self.truth[name_of(value)].ndim)
        observer = Observer(model, backend, [name for name in self.values if name in names])

        def observe(sample: Tensors) -> Seen:
            observation = observer.observe(sample)
            return {name: observation.occurrences(name) for name in observation.tensors}

        return observe

    def observe(self, backend: Backend, names: Collection[str]) -> Seen:
        return self.observer(backend, names)(self.sample)

    def outputs_in(self, seen: Seen) -> Tensors:
        return {name: seen[name][0] for name in map(name_of, self.model.graph.outputs)}

    # Smaller cases

    def part(self, chosen: Collection[ir.Node]) -> "Case":
        """The chosen nodes of the main graph alone, fed with true values.

        What depends only on shapes and weights becomes a constant, as a compiler would fold it.
        """
        members = set(chosen)
        for node in chosen:
            if not _loses_its_quantisers(node, chosen):
                members.update(filter(self.unpacks_weight, node.predecessors()))
        # A sequence cannot be fed, so the nodes that build it come along.
        while unfed := [v for v in needs(list(members)) if v.name not in self.truth and not v.is_initializer()]:
            members.update(writer for value in unfed if (writer := value.producer()))
        nodes = [node for node in self.nodes if node in members]

        def leaves(value: ir.Value) -> bool:
            if value.is_graph_output():
                return True
            readers = self._readers.get(value)
            return value.name in self.truth and (not readers or not members.issuperset(readers))

        results = [value for node in nodes for value in walk.outputs_of(node)]
        return self._cut(nodes, list(filter(leaves, results)), self.truth)

    def iteration(self, body: ir.Graph, index: int) -> "Case | None":
        """A subgraph alone, fed with the true values of one of its runs; -1 stands for the last.

        Returns None if it never runs that often, or reads anything but tensors.
        """
        latest = dict(self.truth)
        runs: dict[int, Tensors] = {}
        reads = [name_of(value) for value in needs(list(body)) if not value.is_initializer()]
        last_result = name_of(walk.outputs_of(body[-1])[-1])
        values = {name_of(value): value for value in walk.values(self.model.graph)}
        count = 0

        def record(name: str, estimate: Estimate) -> None:
            nonlocal count
            if name in values and name not in self.truth and isinstance(estimate.exact, np.ndarray):
                latest[name] = in_own_type(estimate.exact, values[name])
            if name == last_result:
                if index in (count, -1):
                    runs[index] = dict(latest)
                count += 1

        self.oracle.exact(self.sample, record)
        if index not in runs or not runs[index].keys() >= set(reads):
            return None
        return self._cut(list(body), [value for value in body.outputs if value.name in runs[index]], runs[index])

    def _cut(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], truth: Tensors) -> "Case":
        fed = [value for value in needs(nodes) if not value.is_initializer()]
        shapes = {name_of(value): truth[name_of(value)].shape for value in (*fed, *outputs) if value.name in truth}
        frozen = {name_of(value): truth[name_of(value)] for value in fed if value in self._fixed}
        model = cut(self.model, nodes, outputs, shapes, frozen)
        return Case(model, {name_of(value): truth[name_of(value)] for value in model.graph.inputs})

    @cached_property
    def _exact_run(self) -> tuple[Tensors, dict[str, Estimate]]:
        truth = dict(self.sample)

        def keep(name: str, estimate: Estimate) -> None:
            value = self.values.get(name)
            if value is not None and value.graph is self.model.graph and isinstance(estimate.exact, np.ndarray):
                truth[name] = in_own_type(estimate.exact, value)

        return truth, _as_arrays(self.oracle.estimate(self.sample, 0, keep))

    @property
    def _draws(self) -> int:
        """A small case gets more draws of its rounding, since they cost next to nothing there."""
        elements = sum(array.size for array in self.sample.values())
        return 8 if len(self.nodes) < _FEW_NODES and elements < _FEW_ELEMENTS else 2

    @cached_property
    def _fixed(self) -> set[ir.Value]:
        return fixed_values(self.model.graph, given_shapes=True)

    @cached_property
    def _readers(self) -> dict[ir.Value, list[ir.Node]]:
        readers: dict[ir.Value, list[ir.Node]] = {}
        for node in self.nodes:
            for value in walk.outer_reads(node):
                readers.setdefault(value, []).append(node)
        return readers


def failing_on(backend: Backend, kind: str = WRONG_NUMBERS, least_noise: float = 0.0) -> Trial:
    """A trial that counts only failures of one kind and size, so that a search does not stray to another fault."""

    def trial(case: Case) -> Failure | None:
        failure = case.on(backend, least_noise)
        return failure if failure is not None and failure.kind == kind else None

    return trial


def noise_between(want: Array, got: Array) -> float:
    """Noise over signal. Elements that should be NaN are left out, and so are masks that both sides have."""
    if want.shape != got.shape or want.dtype.kind not in "fiu":
        return Agreement.between(want, got).relative_noise
    if want.dtype.kind == "f":
        masked = (want <= -MASK_THRESHOLD) & np.isclose(got, want, rtol=_LAST_DIGITS)
        compared = ~np.isnan(want) & ~masked
        return Agreement.between(want[compared], got[compared]).relative_noise
    # A quantised tensor's zero point is no signal.
    middle = want.mean() if want.size > 1 and want.min() < want.max() else 0.0
    return Agreement.between(want - middle, got - middle).relative_noise


def _following(seen: Seen, judge: Callable[[Miss], None]) -> Callable[[str, Estimate], Array | None]:
    """A hook that makes the oracle go on from the backend's values. `judge` is shown each beside the oracle's own."""
    counts = Counter[str]()

    def hook(name: str, estimate: Estimate) -> Array | None:
        occurrence = counts[name]
        counts[name] += 1
        if occurrence >= len(seen.get(name, ())):
            return None
        got = seen[name][occurrence]
        judge(Miss(name, _as_array(estimate), got, occurrence))
        if not isinstance(estimate.exact, np.ndarray):  # a flat array cannot take a sequence's place
            return None
        if got.shape != estimate.exact.shape and estimate.draws is not None:
            return None
        return got.astype(estimate.exact.dtype, copy=False)

    return hook


def _as_arrays(outputs: dict[str, Estimate]) -> dict[str, Estimate]:
    return {name: _as_array(estimate) for name, estimate in outputs.items()}


def _as_array(estimate: Estimate) -> Estimate:
    """Join the estimate of a sequence, a map or an absent optional into that of one flat array."""
    if isinstance(estimate.exact, np.ndarray):
        return estimate
    exact = flat(estimate.exact)
    draws = tuple(map(flat, estimate.draws or ()))
    has_unknown_format = is_float(exact.dtype) and estimate.number_format is None
    if estimate.draws is None or has_unknown_format or any(draw.shape != exact.shape for draw in draws):
        return Estimate(exact, None)
    return replace(estimate, exact=exact, draws=draws)


def in_own_type(array: Array, value: ir.Value) -> Array:
    """One of the oracle's arrays as the model stores it, where it may overflow."""
    with np.errstate(over="ignore"):
        return array.astype(value.dtype.numpy()) if value.dtype else array


def _loses_its_quantisers(node: ir.Node, chosen: Collection[ir.Node]) -> bool:
    """Whether an integer product is cut off from its Q/DQ nodes.

    It then gets float weights, since quantised ones would bring in a kernel that the whole model never runs.
    """
    if op(node) not in ("MatMul", "Gemm") or quantised_grids(node) is None:
        return False
    after = quantiser_after(node)
    return dequantiser_behind(node.inputs[0]) not in chosen or (after is not None and after[0] not in chosen)


def _is_in_last_digits(miss: Miss) -> bool:
    """Whether the errors are tiny beside the tensor's largest element.

    A fused kernel may work from earlier tensors than those that it shows, and then small elements lose some digits.
    """
    expected = miss.expected
    if expected.number_format is None or miss.got.shape != expected.exact.shape:
        return False
    sizes = np.abs(expected.exact)
    errors = distance(expected.exact, miss.got)[miss.wrong]
    return bool(errors.max() <= _LAST_DIGITS * sizes.max(where=sizes < 10 * MASK_THRESHOLD, initial=0))
