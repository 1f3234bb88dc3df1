"""Suspects: the tensors that a backend gets wrong, each with its effect on the model's outputs.

The effect is measured by planting the wrong elements, and nothing else, in the oracle's exact run. It decides which
departures count as faults, and in which order they are reported.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from lowcast.diagnosis.case import Case, Miss, Seen
from lowcast.formats.arrays import Array, is_float
from lowcast.graph import walk
from lowcast.graph.cut import ancestors, needs
from lowcast.graph.ops import is_heavy, op
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.worker import flat
from lowcast.runtime.oracle.estimate import Estimate
from lowcast.support.errors import RunError

Guilty = Mapping[ir.Node, frozenset[str]]
"""The nodes whose results are known to be wrong, each with the boundary of the region that makes it so."""

_FEW = 3  # more suspects of one kind than this are taken for one kernel that is wrong everywhere
_STANDS_OUT = 100.0  # times the noise of any other suspect of its kind


@dataclass(frozen=True)
class Suspect:
    case: Case
    sample: str
    """The label of the case's sample."""
    misses: tuple[Miss, ...]
    """All of one tensor. There are several only inside a loop."""
    region: tuple[ir.Node, ...]
    """The nodes that compute the tensor from others that were shown, starting with its own."""
    shown: frozenset[str]
    """The tensors that were shown in the launch that revealed it."""
    needs_fusion: bool
    """Whether each of the region's nodes is known to be right alone."""
    effect: float = 0.0
    """Noise over signal at the outputs, from this error alone. It is 0 until it has been measured."""

    @property
    def tensor(self) -> str:
        return self.misses[0].tensor

    @property
    def node(self) -> ir.Node:
        return self.region[0]

    @property
    def worst(self) -> Miss:
        return max(self.misses, key=lambda miss: miss.noise)

    @property
    def kind(self) -> frozenset[str]:
        """The op types that most likely stand for the kernel at fault."""
        return frozenset(map(op, filter(is_heavy, self.region))) or frozenset([op(self.node)])


def suspects_in(case: Case, sample: str, seen: Seen, *, needs_fusion: bool) -> list[Suspect]:
    """Judge every tensor of one launch on its own inputs. Returns the wrong ones in the order of computing."""
    misses = defaultdict[str, list[Miss]](list)
    for miss in case.own_misses(seen):
        if miss.tensor in case.values:
            misses[miss.tensor].append(miss)
    shown = {case.values[name] for name in seen if name in case.values}
    suspects = []
    has_broken = False
    for tensor, of_tensor in misses.items():
        value = case.values[tensor]
        region = [node for node in ancestors([value], shown) if node.graph is value.graph]
        # ONNX leaves open what most ops make of a NaN or an infinity, so its readers are not blamed for it.
        if has_broken and any(_has_non_finite(seen.get(name_of(each), ())) for each in needs(region)):
            continue
        has_broken |= any(miss.expected.broken(miss.got).any() for miss in of_tensor)
        suspects.append(Suspect(case, sample, tuple(of_tensor), tuple(region), frozenset(seen), needs_fusion))
    return suspects


def with_effects(suspects: Sequence[Suspect]) -> list[Suspect]:
    """Measure the suspects' effects, and keep those that reach an output.

    Each measurement is a run of the oracle. So of many of one kind only the noisiest few are measured, and the rest
    are kept if any of those matters.
    """
    kept: dict[str, Suspect] = {}
    for alike in _by_kind(suspects):
        noisiest = sorted(alike, key=lambda suspect: -suspect.worst.noise)
        measured = [replace(suspect, effect=_effect(suspect)) for suspect in noisiest[:_FEW]]
        if harmful := [suspect for suspect in measured if suspect.effect]:
            kept |= {suspect.tensor: suspect for suspect in (*harmful, *noisiest[_FEW:])}
    return [kept[suspect.tensor] for suspect in suspects if suspect.tensor in kept]


def group_by_fault(suspects: Sequence[Suspect]) -> list[list[Suspect]]:
    """Put together the suspects that one fault explains. Groups and their members go from the largest effect down."""
    groups = []
    for alike in _by_kind(suspects):
        noisiest, *others = sorted(alike, key=lambda suspect: -suspect.worst.noise)
        if len(alike) <= _FEW:
            groups += [[suspect] for suspect in alike]
        elif noisiest.worst.noise > _STANDS_OUT * others[0].worst.noise:
            groups += [[noisiest], others]
        else:
            groups.append(alike)
    groups = [sorted(group, key=lambda suspect: -suspect.effect) for group in groups]
    return sorted(groups, key=lambda group: -group[0].effect)


def boundary_of(region: Sequence[ir.Node]) -> frozenset[str]:
    """What a region reads from other nodes, and what its first node writes. Showing these isolates its error."""
    values = [*needs(region), *walk.outputs_of(region[0])]
    return frozenset(name_of(value) for value in values if value.producer() is not None)


def boundaries_in(guilty: Guilty) -> set[str]:
    return {name for boundary in guilty.values() for name in boundary}


def _by_kind(suspects: Sequence[Suspect]) -> list[list[Suspect]]:
    kinds = defaultdict[frozenset[str], list[Suspect]](list)
    for suspect in suspects:
        kinds[suspect.kind].append(suspect)
    return list(kinds.values())


def _effect(suspect: Suspect) -> float:
    """Noise over signal at the outputs, or 0 if they move by no more than their own rounding."""
    case = suspect.case
    if suspect.tensor in case.exact:
        return suspect.worst.noise
    if any(miss.got.shape != miss.expected.exact.shape for miss in suspect.misses):
        return math.inf
    misses = {miss.occurrence: miss for miss in suspect.misses}
    counts = Counter[str]()

    def plant(name: str, estimate: Estimate) -> Array | None:
        miss = misses.get(counts[name]) if name == suspect.tensor else None
        counts[name] += 1
        return None if miss is None else _with_error_of(miss, estimate.exact)

    try:
        moved = {name: flat(result) for name, result in case.oracle.exact(case.sample, plant).items()}
    except (RunError, ValueError):  # the error took an index or a shape with it
        return math.inf
    if not any(exact.wrong(moved[name]).any() for name, exact in case.exact.items()):
        return 0.0
    return case.noise_of(moved)


def _with_error_of(miss: Miss, exact: Array) -> Array:
    """Add a miss's own error to a tensor. The backend's values themselves would bring in those of earlier faults."""
    planted = miss.got
    if exact.dtype.kind in "fiu":
        expected = miss.expected.exact.astype(np.float64)
        planted = np.where(np.isfinite(expected), miss.got + (exact - expected), miss.got)
    if exact.dtype.kind in "iu":
        planted = np.clip(planted, np.iinfo(exact.dtype).min, np.iinfo(exact.dtype).max)
    return np.where(miss.wrong, planted, exact).astype(exact.dtype)


def _has_non_finite(arrays: Iterable[Array]) -> bool:
    return any(is_float(array.dtype) and not np.isfinite(array).all() for array in arrays)
