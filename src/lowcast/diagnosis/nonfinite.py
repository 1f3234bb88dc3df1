"""Trace a NaN or an infinity in the outputs when no kernel is off by more than rounding.

Such a run is broken all the same. Somewhere a small error took all the digits of a value, and a later op such as Log
or Sqrt turned that into NaN or infinity. The model is shrunk to the part that breaks, and the ruined elements are
followed back to the node that ruins them. If that node approximates a function, and a correctly rounded result would
have served, the kernel is at fault. Otherwise any backend could do the same, and the graph is.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from lowcast.diagnosis.case import Case, Failure, Miss, Trial, in_own_type
from lowcast.diagnosis.causes import SUMS
from lowcast.diagnosis.finding import Fault, list_nodes
from lowcast.diagnosis.locate import Located
from lowcast.diagnosis.reproducer import Reproducer
from lowcast.diagnosis.shrink_graph import Parts, shrink_graph
from lowcast.formats.arrays import Array, Tensors, is_float
from lowcast.formats.floats import FloatFormat, spell
from lowcast.graph import walk
from lowcast.graph.ops import op
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.backends.remote import Remote
from lowcast.runtime.backends.worker import flat
from lowcast.runtime.oracle.estimate import Estimate, distance
from lowcast.runtime.oracle.rounding import APPROXIMATED
from lowcast.support.errors import LaunchError


@dataclass(frozen=True)
class _Ruin:
    """Elements of a tensor that have no correct digit left."""

    value: ir.Value
    elements: Array


def broken_outputs(case: Case, outputs: Tensors) -> list[str]:
    """The outputs that hold a NaN, or an infinity that the exact result does not have."""
    broken = []
    for name, got in outputs.items():
        exact = case.exact[name].exact
        if is_float(got.dtype):
            rightly_infinite = got == exact if got.shape == exact.shape else False
            if (~np.isfinite(got) & ~np.asarray(rightly_infinite)).any():
                broken.append(name)
    return broken


def has_number_for_nan(case: Case, outputs: Tensors) -> bool:
    """Whether an output is finite where the exact one is NaN. ONNX leaves that open, so it is not right or wrong."""
    for name, got in outputs.items():
        exact = case.exact[name].exact
        is_comparable = is_float(got.dtype) and is_float(exact.dtype) and got.shape == exact.shape
        if is_comparable and (np.isnan(exact) & np.isfinite(got)).any():
            return True
    return False


def trace_non_finite(case: Case, sample: str, backend: Remote, outputs: Tensors) -> Fault | Located:
    """A fault of the graph, or else a located fault of the backend."""
    whole = _breakage(case, outputs)
    if whole is None:
        return _broken_without_rounding(case, sample, broken_outputs(case, outputs)[0])
    failure = shrink_graph(Parts(case, _breaking_on(backend)), case.nodes) or whole
    located = Located.in_whole(case, sample, failure, math.inf)
    part = failure.case
    try:
        seen = part.observe(backend, part.values.keys() & part.truth.keys())
    except LaunchError:
        return located
    got = part.sample | {name: arrays[0] for name, arrays in seen.items()}
    unfused = _breakage(part, got)
    if unfused is None:  # it breaks only when its nodes are fused
        return located
    assert isinstance(unfused.symptom, Miss)
    broken = unfused.symptom
    exact = _exact_values(part)
    ruin = _first_ruin(_Ruin(part.values[broken.tensor], broken.expected.broken(broken.got)), exact, got)

    node, name = ruin.value.producer(), name_of(ruin.value)
    assert node is not None
    want, instead = exact[name][ruin.elements][0], got[name][ruin.elements][0]
    story = f"{op(node)} '{node.name}' gives {instead:.7g} for {want:.7g}"
    if name != broken.tensor:
        story += f", which makes '{broken.tensor}' NaN or infinite"
    if op(node) in APPROXIMATED and _correct_rounding_would_serve(part, ruin, exact[name], got):
        return replace(located, nodes=(name_of(node),), remark=f"{story}.")
    cause, reason = _cause_in_graph(node, ruin.value, abs(want))
    detail = f"{story}: {reason}. In float64 the result is finite."
    reproducer = Reproducer.of(failure, backend.script())
    return Fault(
        "graph", (name_of(node),), cause, detail, before=list_nodes(part.nodes), sample=sample, _reproducer=reproducer
    )


def _breakage(case: Case, got: Tensors) -> Failure | None:
    """The failure of the first output that is not finite where it should be."""
    for name, exact in case.exact.items():
        if exact.broken(got[name]).any():
            return Failure(case, Miss(name, case.expected[name], got[name]))
    return None


def _breaking_on(backend: Backend) -> Trial:
    def trial(case: Case) -> Failure | None:
        try:
            return _breakage(case, backend.open(case.model)(case.sample))
        except LaunchError:
            return None

    return trial


def _exact_values(case: Case) -> Tensors:
    """Every tensor in float64, where `Case.truth` would already have overflowed or underflowed."""
    exact = case.sample | {name: each.exact for name, each in case.exact.items()}

    def keep(name: str, estimate: Estimate) -> None:
        if name in case.truth:
            exact[name] = estimate.exact

    case.oracle.exact(case.sample, keep)
    return exact


def _is_ruined(exact: Array, got: Array) -> Array:
    error = distance(exact, got)
    return np.asarray((error > 0) & (error >= np.abs(exact) / 2))


def _first_ruin(ruin: _Ruin, exact: Tensors, got: Tensors) -> _Ruin:
    """Walk back through ruined inputs, to a node whose inputs are sound."""
    while True:
        node = ruin.value.producer()
        assert node is not None
        earlier = []
        for value in walk.outer_reads(node):
            name = name_of(value)
            if value.producer() and name in got and is_float(got[name].dtype) and got[name].shape == exact[name].shape:
                elements = _is_ruined(exact[name], got[name])
                # Any large tensor has some elements near zero with no correct digit, so keep to those that matter.
                if elements.shape == ruin.elements.shape and (elements & ruin.elements).any():
                    elements = np.asarray(elements & ruin.elements)
                if elements.any():
                    earlier.append(_Ruin(value, elements))
        if not earlier:
            return ruin
        ruin = max(earlier, key=lambda each: each.elements.mean())


def _correct_rounding_would_serve(case: Case, ruin: _Ruin, exact: Array, got: Tensors) -> bool:
    """Whether the node's exact result on the backend's inputs, once stored in its type, is free of ruin."""
    node = ruin.value.producer()
    assert node is not None
    alone = case.part([node])
    rounded = Case(alone.model, {name: got[name] for name in alone.sample}).truth[name_of(ruin.value)]
    return not _is_ruined(exact, rounded)[ruin.elements].all()


def _cause_in_graph(node: ir.Node, result: ir.Value, size: float) -> tuple[str, str]:
    """The cause in a word or two, and a clause that explains it. `size` is what a ruined element should have."""
    assert result.dtype is not None
    limits = FloatFormat.of(result.dtype.numpy())
    if size > limits.largest:
        return "overflow", f"{limits.name} ends at {spell(limits.largest)}"
    if 0 < size < limits.smallest_normal:
        return "underflow", f"{limits.name}'s smallest normal number is {spell(limits.smallest_normal)}"
    if op(node) in SUMS:
        return "cancellation", f"its terms cancel, and in {limits.name} only their rounding errors are left"
    return "coarse rounding", f"rounding to {limits.name} moves its input to where the op has no finite result"


def _broken_without_rounding(case: Case, sample: str, output: str) -> Fault:
    """Blame the first node on the way to an output whose true result is NaN, or too large for its type."""
    is_nan = bool(np.isnan(case.true_outputs[output]).any())
    broken = _in_order_of_breaking(case, np.isnan if is_nan else np.isinf)
    name = output
    while name in case.values and (node := case.values[name].producer()) is not None:
        inner_results = [value for body in walk.subgraphs(node) for value in body.outputs]
        sources = {value.name for value in (*walk.outer_reads(node), *inner_results)}
        # In a loop, a node's inputs may break only later, as a consequence.
        before = broken[: broken.index(name)] if name in broken else broken
        earlier = [each for each in before if each in sources]
        if not earlier:
            cause = "different result" if is_nan else "overflow"
            what = "NaN" if is_nan else "a result too large for its type"
            detail = f"{op(node)} '{node.name}' gives {what} even in exact arithmetic, and that reaches '{output}'."
            return Fault("graph", (name_of(node),), cause, detail, sample=sample)
        name = earlier[0]
    detail = f"The input '{name}' is not finite, and so neither is '{output}'. Fix or remove the sample."
    return Fault("graph", (), "different result", detail, sample=sample)


def _in_order_of_breaking(case: Case, is_broken: Callable[[Array], Array]) -> list[str]:
    """The inputs and results, those in subgraphs too, whose true value has a broken element in its own type."""
    names = [name for name, array in case.sample.items() if is_float(array.dtype) and is_broken(array).any()]

    def record(name: str, estimate: Estimate) -> None:
        array = flat(estimate.exact)
        if name in case.values and is_float(array.dtype) and is_broken(in_own_type(array, case.values[name])).any():
            names.append(name)

    case.oracle.exact(case.sample, record)
    return list(dict.fromkeys(names))
