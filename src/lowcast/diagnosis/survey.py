"""A survey: a candidate's damage node by node, as reports show it.

`Damage` measures tensors, and a converter gives one result several forms: as computed, cast, quantised and
dequantised. A survey counts all the forms to the node that gives the result, and adds the limits of its type.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import onnx_ir as ir

from lowcast.diagnosis.damage import COPIES, Damage, Origin, TensorFigures
from lowcast.diagnosis.storage import Storage, precision_of, tightest
from lowcast.diagnosis.surroundings import Surroundings, surroundings
from lowcast.evaluate.agreement import decibels
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance, usual_tolerance
from lowcast.formats.arrays import Tensors
from lowcast.graph import walk
from lowcast.graph.infer import type_name
from lowcast.graph.ops import op
from lowcast.graph.walk import name_of
from lowcast.passes.apply import prepare
from lowcast.plan import Plan
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.workload import last_call
from lowcast.support.errors import RunError

_LOWERING_SAMPLES = 2


@dataclass(frozen=True)
class Measured:
    """The figures of a node's result. Of several results, they are those of the one that is furthest off."""

    total: TensorFigures
    own_sqnr_db: float | None
    low: float
    high: float
    """With `low`, the range of the reference's values."""
    storage: Storage | None
    mask: bool
    """Whether the result carries a Softmax's mask."""

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def out_of_range(self) -> bool:
        """Whether the values do not fit their type. A mask may saturate, as long as that makes no NaN."""
        harmless = self.mask and self.own_sqnr_db != -math.inf
        return self.storage is not None and not self.storage.holds(self.low, self.high) and not harmless


@dataclass(frozen=True)
class SurveyedNode:
    name: str
    op: str
    """The op type, or "input" for an input that the candidate rounds."""
    precision: str
    measured: Measured | None = None
    is_origin: bool = False


@dataclass(frozen=True)
class Survey:
    nodes: tuple[SurveyedNode, ...] = ()
    """The reference's nodes that the candidate still has, in order."""
    tensors: tuple[TensorFigures, ...] = ()
    samples: int = 0
    origin: Origin | None = None
    surroundings: Surroundings = ()
    """The nodes around the origin."""
    macs: Mapping[str, float] = field(default_factory=dict)
    """Each node's share of the multiply-adds, where they were counted."""
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, damage: Damage, tensors: tuple[TensorFigures, ...], origin: Origin | None, samples: int) -> "Survey":
        around = surroundings(damage.candidate, [origin.node]) if origin else ()
        return cls(tuple(_measured_nodes(damage, tensors, origin)), tensors, samples, origin, around)


def survey(
    reference: ir.Model,
    candidate: ir.Model,
    emulator: Emulator,
    samples: Sequence[Tensors],
    broken: Tolerance | None,
    reference_emulator: Emulator | None = None,
) -> Survey:
    """Measure every node on the samples, of which the worst must come first.

    Given a tolerance that the candidate breaks, look for the origin too. Where nothing can be measured, the survey
    still lists the nodes with their precisions.
    """
    if not samples:
        return _unmeasured(reference, candidate)
    if broken is not None and broken.needs_task and broken.noise is None:
        broken = usual_tolerance(
            candidate, reference
        )  # a task's bound is on many samples, and errors are traced on one
    try:
        damage = Damage(reference, candidate, emulator, reference_emulator)
        tensors = damage.measure(samples)
        return Survey.of(damage, tensors, None if broken is None else damage.origin(broken), len(samples))
    except RunError as error:
        note = f"Inner tensors were not compared. {error}"
    except MemoryError:
        note = "Inner tensors were not compared, as they do not fit in memory. Try smaller samples."
    return replace(_unmeasured(reference, candidate), notes=(note,))


def survey_later(
    source: ir.Model,
    plan: Plan,
    lowered: ir.Model,
    emulator: Emulator,
    evaluator: Evaluator | None,
    score: Score | None,
    tolerance: Tolerance,
    macs: Mapping[str, float],
) -> Callable[[], Survey]:
    """A function that surveys a lowering when it is first called, so that only a report pays for that."""
    samples = []
    if evaluator and score:
        # A decoder's first call reads a whole text, whose inner tensors take gigabytes. Its last reads one token.
        samples = [last_call(evaluator.workload, index) for index in score.worst_samples()[:_LOWERING_SAMPLES]]
    broken = tolerance if score and not tolerance.met_by(score) else None

    @cache
    def run() -> Survey:
        # Folding and smoothing change inner tensors on purpose, so the reference is the model after them.
        found = survey(prepare(source, plan), lowered, emulator, samples, broken)
        total = sum(macs.values())
        return replace(found, macs={name: count / total for name, count in macs.items() if count})

    return run


def _unmeasured(reference: ir.Model, candidate: ir.Model) -> Survey:
    names = {node.name for node in walk.nodes(reference.graph)}
    kept = (node for node in walk.nodes(candidate.graph) if node.name in names or op(node) not in COPIES)
    return Survey(tuple(SurveyedNode(name_of(node), node.op_type, precision_of(node)) for node in kept))


def _measured_nodes(damage: Damage, tensors: Sequence[TensorFigures], origin: Origin | None) -> Iterator[SurveyedNode]:
    reference = damage.reference
    candidate = damage.candidate
    values = {name_of(value): value for value in walk.values(candidate.graph)}
    namesakes = {name_of(node): node for node in walk.nodes(candidate.graph)}
    forms = defaultdict[str, list[TensorFigures]](list)
    for each in tensors:
        forms[damage.pairs[each.name]].append(each)

    def measured(name: str) -> Measured:
        total = min(forms[name], key=lambda each: each.sqnr_db)
        storage = tightest(values[each.name] for each in forms[name])
        return Measured(total, _own_sqnr_db(forms[name], values), *damage.extents[name], storage, name in damage.masks)

    for value in reference.graph.inputs:
        if (name := name_of(value)) in forms:
            starts = origin is not None and origin.tensor == name
            yield SurveyedNode(name, "input", type_name(value.dtype), measured(name), starts)
    for node in walk.nodes(reference.graph):
        results = [name for name in map(name_of, node.outputs) if name in forms]
        worst = min(map(measured, results), key=lambda each: each.total.sqnr_db, default=None)
        # Names that loading made up depend on a node's place, so a namesake may be another node.
        twin = namesakes.get(name_of(node))
        if twin is None or twin.op_type != node.op_type or (results and _gives_another(twin, results, damage)):
            twin = _maker(values[forms[results[0]][0].name], node) if results else None
        if twin is not None:
            starts = origin is not None and origin.tensor in results
            yield SurveyedNode(name_of(twin), twin.op_type, precision_of(twin), worst, starts)


def _maker(value: ir.Value, original: ir.Node) -> ir.Node | None:
    """The node that computes a value, behind any that a converter added to hand it on."""
    node = value.producer()
    while node and op(node) in COPIES and op(node) != op(original) and (before := walk.inputs_of(node)[0].producer()):
        node = before
    return node


def _gives_another(node: ir.Node, results: Sequence[str], damage: Damage) -> bool:
    """Whether the node's results are paired with other tensors of the reference than these."""
    given = [damage.pairs[name] for name in map(name_of, node.outputs) if name in damage.pairs]
    return bool(given) and set(given).isdisjoint(results)


def _own_sqnr_db(forms: Sequence[TensorFigures], values: Mapping[str, ir.Value]) -> float | None:
    """The node's own noise, plus that of the coarsest rounding of its result."""
    first, *copies = forms
    if first.own_sqnr_db is None:
        return None
    # A cast to a wider type would only count the first rounding again.
    source = values[first.name]
    rounded = (each for each in copies if tightest([source, values[each.name]]) != Storage.of(source))
    coarsest = min((each.own_sqnr_db for each in rounded if each.own_sqnr_db is not None), default=math.inf)
    return decibels(10 ** (-first.own_sqnr_db / 10) + 10 ** (-coarsest / 10))
