"""Examine one run of a backend: find the inner tensors that it gets wrong, in few launches.

Each launch shows one view, and every tensor in it is judged on the backend's own values for its inputs. So an error
is seen where it arises, however much rounding follows. Showing tensors can change what a backend does, so the
examination goes on until some view gives the outputs of the run that is being examined.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from lowcast.diagnosis.case import Case, Seen, noise_between
from lowcast.diagnosis.suspects import Guilty, Suspect, boundaries_in, boundary_of, suspects_in, with_effects
from lowcast.diagnosis.views import View, is_quantised, views_of
from lowcast.evaluate.tolerance import coarsest_ladder
from lowcast.formats.arrays import Array, Tensors, is_float, is_numeric
from lowcast.graph.ops import op
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.oracle.estimate import distance
from lowcast.support import progress
from lowcast.support.errors import LaunchError

_NEGLIGIBLE_NOISE = 1e-8  # 80 dB


@dataclass
class Examination:
    suspects: list[Suspect] = field(default_factory=list)
    """Only those whose error reaches an output."""
    reproduced: bool = False
    """Whether some view gave the run's outputs, so that the suspects are all that is wrong with it."""
    noise_shown: float = 0.0
    """The most noise over signal that the outputs had in any view."""
    seen: Seen = field(default_factory=dict)
    """What the last launch showed."""
    notes: list[str] = field(default_factory=list)


def examine(case: Case, sample: str, backend: Backend, outputs: Tensors, known: Guilty) -> Examination:
    """Find the suspects behind a run's outputs, apart from the `known` nodes, which were found to be wrong before."""
    found = Examination()
    guilty = dict(known)
    kernels_checked = False
    for view in views_of(case):
        try:
            found.seen = _show(case, backend, view, boundaries_in(guilty))
        except LaunchError as error:
            found.notes.append(f"The backend could not give {len(view.tensors):,} inner tensors as outputs. {error}")
            continue
        if not view.in_loops <= found.seen.keys():
            found.notes.append("The backend could not hand out the tensors inside loops, so each was judged whole.")

        departures = suspects_in(case, sample, found.seen, needs_fusion=kernels_checked)
        departures = [suspect for suspect in departures if suspect.node not in guilty]
        departures = [suspect for suspect in departures if not case.is_excused(suspect.worst, backend)]
        suspects = with_effects(departures)
        found.suspects += suspects
        found.notes += _notes_on_harmless(departures, suspects)
        guilty |= {suspect.node: boundary_of(suspect.region) for suspect in suspects}
        kernels_checked |= view.shows_all

        shown = case.outputs_in(found.seen)
        noise = case.noise_of(shown)
        found.noise_shown = max(found.noise_shown, noise)
        # A view of regions that has turned up errors as large as the run's leaves nothing larger to look for.
        explains_enough = bool(found.suspects) and not view.shows_all and _change(outputs, shown) <= noise
        if explains_enough or _is_same_run(case, outputs, shown):
            found.reproduced = True
            break
    return found


def _show(case: Case, backend: Backend, view: View, also: set[str]) -> Seen:
    progress.announce(f"Checking {len(view.tensors):,} tensors against the oracle")
    if view.in_loops:
        try:
            return case.observe(backend, view.tensors | view.in_loops | also)
        except LaunchError:
            also = also - view.in_loops
    return case.observe(backend, view.tensors | also)


def _notes_on_harmless(departures: list[Suspect], harmful: list[Suspect]) -> list[str]:
    """One note for each kind of departure that does not reach the outputs."""
    reaching = {suspect.tensor for suspect in harmful}
    first_of_kind = {suspect.kind: suspect.node for suspect in reversed(departures) if suspect.tensor not in reaching}
    return [
        f"{op(node)} '{node.name}' departs from the oracle, with no effect on the outputs."
        for node in first_of_kind.values()
    ]


def _change(outputs: Tensors, shown: Tensors) -> float:
    """Noise over signal between a run's outputs and a view's. An output that has NaN in both counts as unchanged."""
    changes = [0.0]
    for name, array in outputs.items():
        if _has_nan(array) != _has_nan(shown[name]):
            return math.inf
        if not _has_nan(array):
            changes.append(noise_between(shown[name], array))
    return max(changes)


def _has_nan(array: Array) -> bool:
    return is_float(array.dtype) and bool(np.isnan(array).any())


def _is_same_run(case: Case, outputs: Tensors, shown: Tensors) -> bool:
    """Whether showing a view changed the outputs by no more than rounding."""
    change = _change(outputs, shown)
    if not change:
        return True
    # Ties make the oracle's bounds on a quantised model's outputs wide enough to hide a real change.
    if is_quantised(case.model):
        return change <= _NEGLIGIBLE_NOISE
    # So can one index near a tie in any model, and a needless view costs only a launch.
    if math.isinf(change) or (coarsest_ladder(case.model) is None and change > _NEGLIGIBLE_NOISE):
        return False
    for name, expected in case.expected.items():
        got = outputs[name]
        if is_numeric(got) and got.shape == expected.exact.shape:
            beyond_rounding = distance(shown[name], got) > expected.tolerance
            if (beyond_rounding & (got == got)).any():
                return False
    return True
