"""Turn the evidence of a fault into the nodes to blame and the smallest case that fails.

There is one function for each kind of evidence: a launch that gave no result, a group of suspects, and outputs that
are wrong although no view shows why.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.diagnosis.case import Case, Failure, Miss, Trial, failing_on, noise_between
from lowcast.diagnosis.examine import Examination
from lowcast.diagnosis.shrink_graph import Parts, shrink_graph
from lowcast.diagnosis.suspects import Suspect
from lowcast.formats.arrays import Tensors
from lowcast.graph import edit, walk
from lowcast.graph.cut import ancestors
from lowcast.graph.qdq import is_quantiser
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Backend
from lowcast.support.errors import LaunchError

_SHORTEST_TELLING_NAME = 4  # characters; a shorter name may be in an error message by chance
_MUCH_MORE_NOISE = 30.0
_GROSS_NOISE = 0.05  # 13 dB; a tenth of it is still beyond what rounding to 8 bits gives
_NEARBY_NODES = 20  # about five integer kernels, with their Q/DQ nodes


@dataclass(frozen=True)
class Located:
    failure: Failure
    """The smallest failing case."""
    nodes: tuple[str, ...]
    """The nodes to blame: the failing case's, and others that fail in the same way."""
    sample: str
    effect: float
    """Noise over signal at the whole model's outputs."""
    still_fails: Callable[[Backend], bool]
    """Whether the whole model shows the fault on another backend, such as one with other options."""
    remark: str = ""
    """A sentence to add to the description of the failure."""

    @classmethod
    def in_whole(cls, case: Case, sample: str, failure: Failure, effect: float) -> "Located":
        """A fault that shows in the whole model's own outputs. No node is blamed if it could not be shrunk at all."""
        nodes = () if failure.case is case and len(case.nodes) > 1 else failure.case.own_nodes
        return cls(failure, nodes, sample, effect, lambda backend: case.on(backend) is not None)


def locate_launch_error(case: Case, sample: str, backend: Backend, error: LaunchError) -> Located:
    """Bisect for the nodes that a backend crashes on, hangs on or refuses. A node that it names is tried first."""
    parts = Parts(case, failing_on(backend, error.cause))
    named = [
        node for node in case.nodes if len(name_of(node)) >= _SHORTEST_TELLING_NAME and name_of(node) in str(error)
    ]
    likeliest = sorted(named, key=lambda node: len(name_of(node)))[-1:]
    failure = shrink_graph(parts, likeliest if likeliest and parts.fail(likeliest) else case.nodes)
    return Located.in_whole(case, sample, failure or Failure(case, error), math.inf)


def locate_suspects(group: Sequence[Suspect], backend: Backend) -> Located:
    """Shrink around the first of a group of suspects, and blame the others too if its kernel is wrong by itself."""
    first = group[0]
    failure = _shrink_around(first, backend)
    if failure is None:
        failure = _in_context(first, backend)
        nodes = _kernels_around(first, backend) or tuple(map(name_of, first.region))
    else:
        nodes = failure.case.own_nodes
    if nodes == (first.node.name,):
        nodes += tuple(name_of(suspect.node) for suspect in group[1:] if len(suspect.region) == 1)
    tensors = {suspect.tensor for suspect in group}

    def still_fails(other: Backend) -> bool:
        try:
            seen = first.case.observe(other, first.shown)
        except LaunchError:
            return True
        misses = [miss for miss in first.case.own_misses(seen) if miss.tensor in tensors]
        return not all(first.case.is_excused(miss, other) for miss in misses)

    return Located(failure, tuple(dict.fromkeys(nodes)), first.sample, first.effect, still_fails)


def locate_hidden(case: Case, sample: str, backend: Backend, outputs: Tensors, found: Examination) -> Located | None:
    """Look for a fault that every view switches off, by bisecting the whole model."""
    noise = case.noise_of(outputs)
    if found.noise_shown and noise > _MUCH_MORE_NOISE * found.noise_shown:
        # Smaller errors would lead the bisection astray, so only one nearer to the run's size than to theirs counts.
        least = math.sqrt(min(noise, 1.0) * found.noise_shown)

        def still_fails(other: Backend) -> bool:
            return _noisier_than(least, other)(case) is not None

        failure = shrink_graph(Parts(case, _noisier_than(least, backend)), case.nodes)
        if failure is not None and isinstance(failure.symptom, Miss) and failure.symptom.wrong.any():
            return Located(failure, failure.case.own_nodes, sample, noise, still_fails)
    misses = [] if found.suspects else case.own_misses({name: [array] for name, array in outputs.items()})
    misses = [miss for miss in misses if not case.is_excused(miss, backend)]
    if not misses:
        return None
    failure = shrink_graph(Parts(case, failing_on(backend)), case.nodes)
    return Located.in_whole(case, sample, failure or Failure(case, misses[0]), noise)


def _shrink_around(suspect: Suspect, backend: Backend) -> Failure | None:
    """Cut the suspect's region out with more and more context, until the fault shows."""
    case: Case | None = suspect.case
    if suspect.node.graph is not suspect.case.model.graph:
        case = suspect.case.iteration(edit.graph_of(suspect.node), suspect.worst.occurrence)
    if case is None:
        return None
    by_name = {node.name: node for node in case.nodes}
    region = [by_name[node.name] for node in suspect.region]
    # A node that is cut from its quantisers may run on another kernel, with a small error of its own.
    parts = Parts(case, failing_on(backend, least_noise=suspect.worst.least_noise_of_same_fault))
    fewest = 2 if suspect.needs_fusion else 1
    if (failure := shrink_graph(parts, region, fewest)) is not None:
        return failure
    for context in _wider_contexts(case, region):
        if parts.fail(context) and (failure := shrink_graph(parts, context, fewest)) is not None:
            return failure
    return None


def _wider_contexts(case: Case, region: Sequence[ir.Node]) -> Iterator[list[ir.Node]]:
    """The region with its neighbours, then with all that feeds it, then with all that runs before it."""
    last = region[0]
    feeders = [each for node in region for each in node.predecessors()]
    yield [node for node in (*region, *feeders, *last.successors()) if node.graph is last.graph]
    yield ancestors(last.outputs)
    yield case.nodes[: case.nodes.index(last) + 1]


def _kernels_around(suspect: Suspect, backend: Backend) -> tuple[str, ...]:
    """For a gross fault that needs several integer kernels together: the fewest that still give such an error.

    The oracle's bounds grow wide over a few roundings to integers, so these trials go by the size of the error.
    """
    last, case = suspect.node, suspect.case
    if not is_quantiser(last) or last.graph is not case.model.graph or suspect.worst.noise < _GROSS_NOISE:
        return ()
    readers = [node for dequantiser in last.successors() for node in dequantiser.successors()]
    ends = [node.outputs[0] for reader in readers for node in reader.successors() if node.graph is last.graph]
    context = [*suspect.region, *ancestors(ends)[: _NEARBY_NODES * len(ends)]]
    parts = Parts(case, _noisier_than(min(suspect.worst.noise, 1.0) / 10, backend))
    failure = shrink_graph(parts, context) if parts.fail(context) else None
    return () if failure is None else failure.case.own_nodes


def _in_context(suspect: Suspect, backend: Backend) -> Failure:
    """For a fault that no part shows alone: the loop around it, or else the whole model with its tensor shown."""
    case = suspect.case
    if around := walk.Nesting(case.model.graph).around(suspect.node):
        return case.part(around[-1:]).on(backend) or Failure(case, suspect.worst)
    model = case.model.clone()
    value = next(value for node in model.graph for value in node.outputs if value.name == suspect.tensor)
    if not value.is_graph_output():
        value.shape = ir.Shape(case.truth[suspect.tensor].shape)
        model.graph.outputs.append(value)
    whole = Case(model, case.sample)
    return whole.on(backend) or Failure(whole, suspect.worst)


def _noisier_than(least: float, backend: Backend) -> Trial:
    """A trial that goes by the size of an error. It works where the oracle's bounds are too wide to help."""

    def trial(case: Case) -> Failure | None:
        try:
            got = backend.open(case.model)(case.sample)
        except LaunchError:
            return None
        for name, each in case.exact.items():
            if noise_between(each.exact, got[name]) > least:
                return Failure(case, Miss(name, case.expected[name], got[name]))
        return None

    return trial
