"""A candidate's damage node by node, with the casts and Q/DQ pairs of a result counted to the node that gives it."""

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
from lowcast.evaluate.tolerance import Tolerance
from lowcast.formats.arrays import Tensors
from lowcast.graph import walk
from lowcast.graph.infer import type_name
from lowcast.graph.ops import op
from lowcast.graph.walk import name_of
from lowcast.passes.apply import prepare
from lowcast.plan import Plan
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.workload import first_call
from lowcast.support.errors import RunError

_LOWERING_SAMPLES = 2


@dataclass(frozen=True)
class Measured:
    """A node's result; of several, the one that is furthest off."""

    total: TensorFigures
    own_sqnr_db: float | None
    low: float
    high: float
    """The reference's extremes."""
    storage: Storage | None
    mask: bool

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def out_of_range(self) -> bool:
        """A mask may saturate, as long as that makes no NaN."""
        harmless = self.mask and self.own_sqnr_db != -math.inf
        return self.storage is not None and not self.storage.holds(self.low, self.high) and not harmless


@dataclass(frozen=True)
class Surveyed:
    name: str
    op: str
    """Or 'input', for one that the candidate rounds."""
    precision: str
    measured: Measured | None = None
    is_origin: bool = False


@dataclass(frozen=True)
class Survey:
    nodes: tuple[Surveyed, ...] = ()
    """Those of the reference that the candidate still has, in order."""
    tensors: tuple[TensorFigures, ...] = ()
    samples: int = 0
    origin: Origin | None = None
    surroundings: Surroundings = ()
    """Of the origin."""
    macs: Mapping[str, float] = field(default_factory=dict)
    """Each node's share of the multiply-adds, where they were counted."""
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, damage: Damage, tensors: tuple[TensorFigures, ...], origin: Origin | None, samples: int) -> "Survey":
        around = surroundings(damage.models[1], [origin.node]) if origin else ()
        return cls(tuple(_measured_nodes(damage, tensors, origin)), tensors, samples, origin, around)


def survey(
    reference: ir.Model, candidate: ir.Model, emulator: Emulator, samples: Sequence[Tensors], broken: Tolerance | None
) -> Survey:
    """The worst sample comes first. Given the tolerance that the candidate breaks, look for the origin too."""
    notes: tuple[str, ...] = ()
    try:
        if samples:
            damage = Damage(reference, candidate, emulator)
            tensors = damage.measure(samples)
            return Survey.of(damage, tensors, None if broken is None else damage.origin(broken), len(samples))
    except RunError as error:
        notes = (f"Inner tensors were not compared. {error}",)
    except MemoryError:
        notes = ("Inner tensors were not compared, as they do not fit in memory. Try smaller samples.",)
    names = {node.name for node in walk.nodes(reference.graph)}
    kept = (node for node in walk.nodes(candidate.graph) if node.name in names or op(node) not in COPIES)
    return Survey(tuple(Surveyed(name_of(node), node.op_type, precision_of(node)) for node in kept), notes=notes)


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
    """For a lowering, which runs nothing for it until it is called."""
    samples = (
        [first_call(evaluator.workload, index) for index in score.worst_samples()[:_LOWERING_SAMPLES]]
        if evaluator and score
        else []
    )
    broken = tolerance if score and not tolerance.met_by(score) else None

    @cache
    def run() -> Survey:
        # Folding and smoothing change inner tensors on purpose, so the reference is the model after them.
        found, total = survey(prepare(source, plan), lowered, emulator, samples, broken), sum(macs.values())
        return replace(found, macs={name: count / total for name, count in macs.items() if count})

    return run


def _measured_nodes(damage: Damage, tensors: Sequence[TensorFigures], origin: Origin | None) -> Iterator[Surveyed]:
    reference, candidate = damage.models
    values = {name_of(value): value for value in walk.values(candidate.graph)}
    namesakes = {name_of(node): node for node in walk.nodes(candidate.graph)}
    forms = defaultdict[str, list[TensorFigures]](list)
    for each in tensors:
        forms[damage.pairs[each.name]].append(each)

    def measured(name: str) -> Measured:
        total = min(forms[name], key=lambda each: each.sqnr_db)
        storage = tightest(values[each.name] for each in forms[name])
        return Measured(total, _own(forms[name], values), *damage.extents[name], storage, name in damage.masks)

    for value in reference.graph.inputs:
        if (name := name_of(value)) in forms:
            starts = origin is not None and origin.tensor == name
            yield Surveyed(name, "input", type_name(value.dtype), measured(name), starts)
    for node in walk.nodes(reference.graph):
        results = [name for name in map(name_of, node.outputs) if name in forms]
        worst = min(map(measured, results), key=lambda each: each.total.sqnr_db, default=None)
        # Names that loading made up depend on a node's place, so a namesake may be another node.
        twin = namesakes.get(name_of(node))
        if twin is None or twin.op_type != node.op_type or (results and _gives_another(twin, results, damage)):
            twin = _maker(values[forms[results[0]][0].name], node) if results else None
        if twin is not None:
            starts = origin is not None and origin.tensor in results
            yield Surveyed(name_of(twin), twin.op_type, precision_of(twin), worst, starts)


def _maker(value: ir.Value, original: ir.Node) -> ir.Node | None:
    """The node that computes a value, behind any that a converter added to hand it on."""
    node = value.producer()
    while node and op(node) in COPIES and op(node) != op(original) and (before := walk.inputs_of(node)[0].producer()):
        node = before
    return node


def _gives_another(node: ir.Node, results: Sequence[str], damage: Damage) -> bool:
    given = [damage.pairs[name] for name in map(name_of, node.outputs) if name in damage.pairs]
    return bool(given) and set(given).isdisjoint(results)


def _own(forms: Sequence[TensorFigures], values: Mapping[str, ir.Value]) -> float | None:
    """The node's own noise, plus that of the coarsest rounding of its result."""
    first, *copies = forms
    if first.own_sqnr_db is None:
        return None
    # A cast to a wider type would only count the first rounding again.
    source = values[first.name]
    rounded = (each for each in copies if tightest([source, values[each.name]]) != Storage.of(source))
    levels = first.own_sqnr_db, min((e.own_sqnr_db for e in rounded if e.own_sqnr_db is not None), default=math.inf)
    return decibels(sum(10 ** (-level / 10) for level in levels))
