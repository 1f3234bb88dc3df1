"""Find the nodes at which a backend departs from the oracle, in few launches.

One launch with every tensor exposed checks all kernels at once. If exposing changes the outputs, the fault needs a
fusion, and sparser checkpoints are tried until it shows with some of them in place.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from lowcast.diagnosis.reduce import Reducer
from lowcast.diagnosis.symptoms import describe_symptom
from lowcast.diagnosis.trials import Case, Failure, Miss
from lowcast.evaluate.score import Score, agreements_of
from lowcast.evaluate.tolerance import FLOAT32_TOLERANCE, coarsest_ladder
from lowcast.formats.arrays import Array, Tensors, is_numeric
from lowcast.graph import walk
from lowcast.graph.cut import ancestors, fixed_values
from lowcast.graph.ops import INTEGER_MATRIX, QUANTISERS, is_heavy, only_moves, op
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.oracle.estimate import Estimate, distance
from lowcast.support import progress
from lowcast.support.errors import LaunchError, RunError

_MOST_FAULTS = 3  # kinds that get a reproducer each
_WRONG = "wrong numbers"


@dataclass(frozen=True)
class Located:
    failure: Failure
    """The smallest failing case."""
    nodes: tuple[str, ...]
    """Its nodes, and others that fail in the same way."""
    still_fails: Callable[[Backend], bool]
    """Whether the whole model shows it on another backend."""


def is_quantised(model: ir.Model) -> bool:
    return any(node.op_type in QUANTISERS | INTEGER_MATRIX for node in walk.nodes(model.graph))


@dataclass
class Locator:
    case: Case
    backend: Backend
    notes: list[str]
    found: list[Located] = field(default_factory=list)

    def failed_launch(self, error: LaunchError) -> list[Located]:
        reducer = Reducer(self.case, self.backend, error.cause)
        named = [node for node in self.case.nodes if len(name_of(node)) > 3 and name_of(node) in str(error)]
        suspect = max(named, key=lambda node: len(name_of(node)), default=None)
        failure = reducer.reduce([suspect] if suspect and reducer.fails([suspect]) else self.case.nodes)
        return [self._end_to_end(failure or Failure(self.case, error))]

    def examine(self, got: Tensors) -> list[Located]:
        """The faults behind these outputs; none if rounding explains them."""
        case, each_is_right = self.case, False
        guilty: set[str] = set()  # the tensors around nodes that are known to be wrong
        for names, dense in _checkpoints(case):
            progress.announce(f"Checking {len(names):,} tensors against the oracle")
            names |= guilty
            try:
                seen = self.backend.open(case.exposing(names))(case.sample)
            except LaunchError as error:
                self.notes.append(f"The backend could not give {len(names):,} inner tensors as outputs. {error}")
                continue
            misses = [miss for miss in case.own_misses(seen) if miss.tensor not in guilty]
            self._follow(misses, names, fused=each_is_right)
            each_is_right |= dense
            for node in filter(None, (case.values[miss.tensor].producer() for miss in misses)):
                guilty |= {name_of(value) for value in (*node.outputs, *walk.inputs_of(node))} & case.values.keys()
            if _same(got, seen) or (self.found and not dense) or not self._differs(got, seen):
                return self.found
        if not self.found and (misses := case.misses(got)):
            failure = Reducer(case, self.backend, _WRONG).reduce(case.nodes)
            self.found.append(self._end_to_end(failure or Failure(case, misses[0])))
        return self.found

    def _differs(self, got: Tensors, seen: Tensors) -> bool:
        """Whether exposing changed the outputs by more than rounding."""
        # One index near a tie can make the oracle's bounds wide. A needless look costs only launches.
        changes = Score({0: agreements_of(got, seen)})
        if coarsest_ladder(self.case.model) is None and not FLOAT32_TOLERANCE.met_by(changes):
            return True
        for name, expected in self.case.expected.items():
            if expected.draws is None or not isinstance(expected.exact, np.ndarray) or not is_numeric(got[name]):
                continue
            if got[name].shape != seen[name].shape:
                return True
            if got[name].shape == expected.exact.shape:
                both_nan = (got[name] != got[name]) & (seen[name] != seen[name])
                if ((distance(seen[name], got[name]) > expected.tolerance) & ~both_nan).any():
                    return True
        return False

    def _follow(self, misses: list[Miss], names: Collection[str], *, fused: bool) -> None:
        """Reduce the first miss of each kind that reaches the outputs."""
        case, known = self.case, {self.case.values[name] for name in names}
        segments = {miss.tensor: ancestors([case.values[miss.tensor]], known) for miss in misses}
        kinds: dict[frozenset[str], list[Miss]] = {}
        for miss in misses:
            nodes = segments[miss.tensor]
            kinds.setdefault(frozenset(map(op, filter(is_heavy, nodes))) or frozenset([op(nodes[0])]), []).append(miss)
        reducer = Reducer(case, self.backend, _WRONG, fused=fused)
        for alike in kinds.values():
            node = segments[alike[0].tensor][0]
            if len(self.found) >= _MOST_FAULTS:
                self.notes.append(f"{op(node)} '{node.name}' is wrong too, and was not followed up.")
            elif (first := next(filter(self._matters, alike[:3]), None)) is None:
                self.notes.append(f"{op(node)} '{node.name}' departs from the oracle, with no effect on the outputs.")
            elif (reduced := self._reduce(reducer, first, segments[first.tensor])) is not None:
                failure, blamed = reduced
                if _is_overflow(failure) and any(_is_overflow(each.failure) for each in self.found):
                    continue  # a type that is too narrow fails again wherever the large values go
                if blamed == [segments[first.tensor][0].name]:  # a kernel that is wrong by itself
                    blamed += [name_of(segments[miss.tensor][0]) for miss in alike if len(segments[miss.tensor]) == 1]
                self.found.append(Located(failure, tuple(dict.fromkeys(blamed)), self._recheck(names, alike)))

    def _reduce(self, reducer: Reducer, miss: Miss, segment: list[ir.Node]) -> tuple[Failure, list[str]] | None:
        """With more and more context, until the fault shows. Returns the nodes to blame too."""
        before = ancestors([self.case.values[miss.tensor]])
        failure = (
            reducer.reduce(segment)
            or (reducer.fails(nearby := _with_neighbours(segment)) and reducer.reduce(nearby))
            or (reducer.fails(before) and reducer.reduce(before))
        )
        if failure:
            return failure, failure.case.own_nodes
        failure = Case(self.case.exposing([miss.tensor]), self.case.sample).on(self.backend)
        return None if failure is None else (failure, list(map(name_of, segment)))

    def _matters(self, miss: Miss) -> bool:
        """Whether the wrong elements, planted in the oracle's run, move an output."""
        if self.case.values[miss.tensor].is_graph_output() or miss.got.shape != miss.expected.exact.shape:
            return True

        def plant(name: str, estimate: Estimate) -> Array | None:
            if name != miss.tensor:
                return None
            with np.errstate(all="ignore"):
                return np.where(miss.wrong, miss.got, estimate.exact).astype(estimate.exact.dtype)

        try:
            moved = self.case.oracle.exact(self.case.sample, plant)
        except (RunError, ValueError):
            return True
        return any(each.wrong(moved[name]).any() for name, each in self.case.ideal.items())

    def _recheck(self, names: Collection[str], misses: list[Miss]) -> Callable[[Backend], bool]:
        case, tensors = self.case, {miss.tensor for miss in misses}

        def still_fails(backend: Backend) -> bool:
            try:
                seen = backend.open(case.exposing(names))(case.sample)
            except LaunchError:
                return True
            return any(miss.tensor in tensors for miss in case.own_misses(seen))

        return still_fails

    def _end_to_end(self, failure: Failure) -> Located:
        nodes = () if failure.case is self.case and len(self.case.nodes) > 1 else failure.case.own_nodes
        return Located(failure, tuple(nodes), lambda backend: self.case.on(backend) is not None)


def _checkpoints(case: Case) -> Iterator[tuple[set[str], bool]]:
    """Every tensor; then those that fusions seldom swallow; then other sparse sets. Each with whether it is the first.

    A quantised model starts at the second: ties blur its outputs, so only its fused kernels can clear it.
    """
    tensors = {name: value for name, value in case.values.items() if name in case.truth and value.dtype}
    if not is_quantised(case.model):
        yield set(tensors), True
    fixed, position = fixed_values(case.model.graph, given_shapes=True), {n: i for i, n in enumerate(case.nodes)}
    heavy_before = list(itertools.accumulate(map(is_heavy, case.nodes)))
    natural, opposite = [], []
    for name, value in tensors.items():
        writer, readers = value.producer(), [use.node for use in value.uses() if use.node in position]
        if value in fixed or writer is None or op(writer) == "DequantizeLinear" or not readers:
            continue
        feeds_heavy = any(map(is_heavy, readers)) and not (only_moves(writer) and op(writer) in ("Transpose", "Pad"))
        # A residual stream: read again after other layers have run.
        skips = len(readers) > 1 and max(heavy_before[position[n]] for n in readers) > heavy_before[position[writer]]
        if feeds_heavy or skips or op(writer) == "QuantizeLinear":
            natural.append(name)
        if is_heavy(writer) or (skips and not feeds_heavy):
            opposite.append(name)
    yield set(natural), False
    if opposite and not is_quantised(case.model):  # for a fusion that ends in a heavy op
        yield set(opposite), False
    if len(natural) > 8:
        yield from ((set(natural[start::7]), False) for start in (0, 3))


def _with_neighbours(nodes: list[ir.Node]) -> list[ir.Node]:
    after = [use.node for value in nodes[0].outputs for use in value.uses()]
    around = [*nodes, *(each for node in nodes for each in node.predecessors()), *after]
    return [node for node in around if node.graph is nodes[0].graph]


def _is_overflow(failure: Failure) -> bool:
    return describe_symptom(failure.symptom)[0] == "overflow"


def _same(got: Tensors, seen: Tensors) -> bool:
    return all(np.array_equal(array, seen[name], equal_nan=array.dtype.kind == "f") for name, array in got.items())
