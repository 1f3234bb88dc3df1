"""Decide which axis of each input is the batch, from how the graph uses it.

Each candidate is followed through the graph. Keeping its rows apart does not yet make an axis the batch, since time
and channels often do that too. So the evidence is weighed, the strongest first:

1. An op such as Conv or GRU gets the rows on the axis that it calls its batch, or on another.
2. A model's inputs tend to have their batch on the same axis.
3. Exporters put the batch first, and leave it open or at 1.
4. An axis that is open or of size 1 is likelier than one with a larger, fixed size, unless it is an image's channel.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from lowcast.data.samples import Samples
from lowcast.data.signature import inputs_of
from lowcast.extensions.batching.follow import Fault, Opener, StuckError, Trail, follow
from lowcast.extensions.batching.ports import Candidate, GivenAxes, Ports, candidates_for
from lowcast.extensions.batching.resize import declare_batch
from lowcast.extensions.batching.trials import trials_for
from lowcast.graph import walk
from lowcast.graph.cut import ancestors, needs
from lowcast.graph.walk import name_of
from lowcast.passes.branches import Folded, fold_constant_ifs
from lowcast.support.errors import InputError, RunError

_RETRIES = 8  # for each node at which a candidate gets stuck
_HARMS = (Fault.MIXES, Fault.DROPS, Fault.COUNTS, Fault.SQUEEZES)
_CHANNEL_AXES = {4: (1, 3)}  # by rank: NCHW and NHWC
_COLUMN_AXES = {2: (1,)}


@dataclass(frozen=True)
class Found:
    """Batch axes with which the rows stay apart all through the graph."""

    ports: Ports
    source: Folded
    """The model that the trail belongs to, which is the source without the Ifs that its batch size decides."""
    trail: Trail
    notes: Sequence[str] = ()
    """What speaks for other axes."""


@dataclass(frozen=True)
class _Failed:
    ports: Ports
    error: StuckError | RunError
    """A RunError means that the source does not run on samples that are cut along these axes."""
    reached: int
    """How many nodes came before the one at which it stopped."""

    def has(self, *faults: Fault) -> bool:
        return isinstance(self.error, StuckError) and self.error.fault in faults


_Attempt = Found | _Failed


def find_batch(model: ir.Model, given: GivenAxes, samples: Samples | None, open_: Opener) -> Found:
    """Find the batch and the repairs for it.

    Raises InputError if several axes are equally likely, StuckError if none works, and RunError if the source fails.
    """
    first, *others = candidates_for(model, given)
    search = _Search(model, samples, open_)
    usual = search.attempt(first)
    likely = [each for each in others if _is_likely(model, each.ports, usual)]
    attempts = [usual, *map(search.attempt, likely)]
    if any(isinstance(each, Found) for each in attempts):
        return _chosen(model, attempts)

    unlikely = [search.attempt(each) for each in others if each not in likely]
    working = [each for each in unlikely if isinstance(each, Found)]
    confirmed = [each for each in working if each.trail.is_confirmed]
    assert isinstance(usual, _Failed)
    if len(confirmed) == 1 and (usual.has(Fault.WRONG_AXIS) or first.ports.size > 1):
        return confirmed[0]
    failed = [each for each in (*attempts, *unlikely) if isinstance(each, _Failed)]
    raise _refusal(model, failed, working)


def spell_axes(model: ir.Model, ports: Ports) -> str:
    """The option with which a user chooses these axes."""
    pairs = [f"{each.name}={ports.axes.get(each.name, 'none')}" for each in inputs_of(model) if each.shape]
    return f"--batch-axis {' '.join(pairs)}"


def _is_likely(model: ir.Model, ports: Ports, usual: _Attempt) -> bool:
    """Whether a later axis could well be the batch. An open one is a length, unless the usual one is a poor batch."""
    if ports.is_open:
        return usual.ports.size > 1 or len(ports.axes) > len(usual.ports.axes)
    if ports.size > 1 or _lies_on(model, ports, _CHANNEL_AXES):
        return False
    if _lies_on(model, ports, _COLUMN_AXES):  # one number for each row, or else the token ids of a time-first model
        return isinstance(usual, _Failed)
    return True


def _lies_on(model: ir.Model, ports: Ports, axes_by_rank: Mapping[int, Collection[int]]) -> bool:
    ranks = {each.name: len(each.shape or ()) for each in inputs_of(model)}
    return all(axis in axes_by_rank.get(ranks[name], ()) for name, axis in ports.axes.items())


def _chosen(model: ir.Model, attempts: Sequence[_Attempt]) -> Found:
    """Choose among the likely candidates, of which the usual one comes first and at least one works."""
    usual = attempts[0]
    working = [each for each in attempts if isinstance(each, Found)]
    best = [each for each in working if each.trail.is_confirmed] or working
    if len({frozenset(each.ports.axes) for each in best}) == 1:  # they only disagree on the axes
        best = [each for each in best if _is_uniform(each.ports)] or best
    if best[0] is usual and _is_as_exported(best[0]):
        best = best[:1]
    if len(best) > 1:
        options = " or ".join(spell_axes(model, each.ports) for each in best)
        raise InputError(f"The graph does not show which axis is the batch: several keep rows apart. Give {options}.")

    chosen = best[0]
    notes = [
        f"Rows would also stay apart with {spell_axes(model, each.ports)}. Give that if it is the batch."
        for each in working
        if each is not chosen
    ]
    if chosen.trail.is_confirmed:
        return replace(chosen, notes=notes)

    rivals = attempts if chosen.ports.size > 1 else [usual]
    for harmed in (each for each in rivals if isinstance(each, _Failed) and each.has(*_HARMS)):
        # Models mix along a length all the time, but along an axis of size 1 only if it is the batch.
        if harmed.ports.declared == 1:
            raise _refusal(model, [harmed], working)
        axis = "first" if harmed is usual else "open"
        option = spell_axes(model, harmed.ports)
        notes.append(f"The {axis} axis was taken for a length, because with {option}, {harmed.error}")
    return replace(chosen, notes=notes)


def _is_uniform(ports: Ports) -> bool:
    return len(set(ports.axes.values())) == 1


def _is_as_exported(found: Found) -> bool:
    """Whether a first axis looks like an exporter's batch: of size 1, or open and in need of no repair."""
    return found.ports.declared == 1 or (found.ports.is_open and not found.trail.repairs)


def _refusal(model: ir.Model, failed: Sequence[_Failed], working: Sequence[Found]) -> Exception:
    """Blame the node that stops the likeliest candidate, and list the less likely ones that would work."""
    blamed = min(failed, key=_implausibility)
    if blamed.has(Fault.WRONG_AXIS):  # any candidate that gets past that node is better
        blamed = max(failed, key=lambda each: (each.reached > blamed.reached, each is blamed))
    if isinstance(blamed.error, RunError):
        return blamed.error
    if len(failed) == 1 and not working:
        return blamed.error
    advice = f"This is with {spell_axes(model, blamed.ports)}."
    if working:
        options = " or ".join(spell_axes(model, each.ports) for each in working)
        advice += f" If the batch lies elsewhere, give {options}, with which rows stay apart."
    return blamed.error.with_advice(advice)


def _implausibility(failed: _Failed) -> tuple[bool, bool, int, bool]:
    """Orders failed candidates. One that mixes rows is likelier than one whose axis cannot even grow."""
    ports = failed.ports
    return ports.size > 1, failed.has(Fault.WRONG_AXIS), -len(ports.axes), failed.has(Fault.FAILS)


def _as_run(model: ir.Model, ports: Ports) -> Folded:
    """Fold the Ifs that are constant at the source's batch size, so that every row takes the source's branch."""
    model = model.clone()
    declare_batch(model, ports, ports.size)
    return fold_constant_ifs(model)


class _Search:
    def __init__(self, model: ir.Model, samples: Samples | None, open_: Opener) -> None:
        self._model = model
        self._samples = samples
        self._open = open_
        self._positions = {name_of(node): index for index, node in enumerate(walk.nodes(model.graph))}

    def attempt(self, candidate: Candidate) -> _Attempt:
        """Follow a candidate. While that gets further, move the batch in the inputs that feed the node in the way."""
        best = self._follow(candidate.ports)
        while isinstance(best, _Failed):
            for ports in itertools.islice(self._variations(candidate, best), _RETRIES):
                attempt = self._follow(ports)
                if isinstance(attempt, Found) or attempt.reached > best.reached:
                    best = attempt
                    break
            else:
                break
        return best

    def _follow(self, ports: Ports) -> _Attempt:
        samples = trials_for(self._model, ports, self._samples).followed
        source = _as_run(self._model, ports)
        try:
            return Found(ports, source, follow(source.model, ports, samples, self._open))
        except (StuckError, RunError) as error:
            error.__cause__ = error.__context__ = None  # tracebacks would keep the experiment's tensors alive
            reached = self._positions.get(name_of(error.reached), 0) if isinstance(error, StuckError) else -1
            return _Failed(ports, error.with_traceback(None), reached)

    def _variations(self, candidate: Candidate, failed: _Failed) -> Iterator[Ports]:
        """Other axes for the suspect inputs. Those of one shape, such as a cache's layers, move together first."""
        suspects = [name for name in self._inputs_behind(failed) if len(candidate.choices[name]) > 1]
        by_shape = defaultdict(list)
        for each in inputs_of(self._model):
            if each.name in suspects:
                by_shape[each.shape].append(each.name)
        tried = [failed.ports]
        for groups in (list(by_shape.values()), [[name] for name in suspects]):
            for axes in itertools.product(*(candidate.choices[names[0]] for names in groups)):
                changes = {name: axis for names, axis in zip(groups, axes, strict=True) for name in names}
                ports = failed.ports.with_axes(changes)
                if ports not in tried:
                    tried.append(ports)
                    yield ports

    def _inputs_behind(self, failed: _Failed) -> list[str]:
        inputs = list(map(name_of, self._model.graph.inputs))
        if isinstance(failed.error, RunError):
            return inputs
        read = set(map(name_of, needs(ancestors(failed.error.reached.outputs))))
        return [name for name in inputs if name in read]
