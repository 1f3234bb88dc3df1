"""Floors: no sample, no row of a batch and no channel may be lost, however little it weighs in the whole.

Ordinary noise is uneven, so a floor lies well under the tolerance. A slice of an output is *lost* if it is under the
floor, and also has more noise than the tolerance allows a slice of usual loudness. The second condition spares a quiet
sample, a rare class and a nearly dead unit. It leaves room for chance, which matters in a slice of few elements, but
far less where the candidate gives nothing but zeros.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from lowcast.evaluate.agreement import spelled_decibels
from lowcast.evaluate.kinds.parts import Level, Slices, subscripted
from lowcast.evaluate.score import Score
from lowcast.evaluate.verdict import Measurement

_FLOOR = 0.4  # of the tolerance's decibels
_LUMPS = 3  # how many large elements chance may bring down to the floor in any one slice
_LUMPS_AMONG_CLASSES = 12  # a class or a row of probabilities may also lose a near tie outright
_ZEROED_LUMPS = 8  # of the noise allowed in a large element, which may push a small one under a Relu
_UNDER_A_STEP = 1e-3  # of the usual power, which an 8-bit grid may round to zero
_PEAK_SHARE = 0.02  # of a large element's square, which counts too, as a few such elements set that grid's step


@dataclass(frozen=True)
class _Worst:
    """The slice that is nearest to being lost, or farthest beyond."""

    index: int
    excess: float
    """Its noise over what it is allowed."""
    relative_noise: float


@dataclass(frozen=True)
class _Floor:
    noise: float
    """The noise over signal that the tolerance allows."""

    @property
    def _floor(self) -> float:
        return max(math.pow(self.noise, _FLOOR), self.noise)

    def _worst(self, slices: Slices, usual: Level, lumps: float) -> _Worst:
        signal, noise = slices.signal.astype(np.float64), slices.noise.astype(np.float64)
        if_noisy = self.noise * usual.power * slices.elements + lumps * self._floor * usual.lump
        spared = np.where(noise == signal, min(self._may_vanish(usual, slices.elements), if_noisy), if_noisy)
        with np.errstate(all="ignore"):
            allowed = np.maximum(self._floor * signal, spared)
            excess = np.nan_to_num(noise / allowed)
            at = int(excess.argmax())
            index = at if slices.indices is None else int(slices.indices[at])
            return _Worst(index, float(excess[at]), float(np.nan_to_num(noise[at] / signal[at], posinf=np.inf)))

    def _may_vanish(self, usual: Level, elements: int) -> float:
        """The signal of a slice that rounding or a Relu may turn into nothing but zeros."""
        if usual.has_zeros:
            return self.noise * (usual.power * elements + _ZEROED_LUMPS * usual.lump)
        return min(self.noise, _UNDER_A_STEP) * (usual.power + _PEAK_SHARE * usual.lump) * elements

    def _measurement(self, what: str, score: Score, found: Iterable[tuple[str, _Worst]]) -> Measurement:
        name, worst = max(found, key=lambda each: each[1].excess, default=("", _Worst(0, 0.0, 0.0)))
        level, floor = spelled_decibels(worst.relative_noise), spelled_decibels(self._floor)
        finding = f"{name} is lost: it has {level}, and the floor is {floor}."
        if any(part.relative_noise > self._floor for part in score.parts.values()):
            finding = ""  # a whole part is lost, so one slice of it is no news
        # A floor is for accidents, so a search leaves it no margin.
        return Measurement(what, worst.excess, 1.0, feared=worst.excess, finding=finding)


class EachSample(_Floor):
    """No sample is lost, and no row of a batch."""

    def measure(self, score: Score) -> Measurement:
        return self._measurement("noise in the worst sample", score, self._slices(score))

    def _slices(self, score: Score) -> Iterator[tuple[str, _Worst]]:
        for sample in score.comparisons.values():
            where = f"On {sample.label}, " if sample.label else ""
            for label, part in sample.parts.items():
                if part.usual is None or part.agreement.broken:
                    continue
                whole = self._worst(Slices.of_whole(part.agreement), part.usual, _LUMPS)
                yield where + label, whole
                if part.rows is not None and whole.excess <= 1:
                    row = self._worst(part.rows, part.usual, _lumps_for(part.usual))
                    yield where + _named(part.output, label, part.rows, row.index), row


class EachChannel(_Floor):
    """No index of any axis of fixed size is lost, over all samples."""

    def measure(self, score: Score) -> Measurement:
        return self._measurement("noise in the worst channel", score, self._slices(score))

    def _slices(self, score: Score) -> Iterator[tuple[str, _Worst]]:
        for label, part in score.parts.items():
            if part.usual is None or part.agreement.broken:
                continue
            for slices in part.channels:
                channel = self._worst(slices, part.usual, _lumps_for(part.usual))
                yield _named(part.output, label, slices, channel.index), channel


def _lumps_for(usual: Level) -> float:
    return _LUMPS_AMONG_CLASSES if usual.probabilities else _LUMPS


def _named(output: str, part: str, slices: Slices, index: int) -> str:
    name = subscripted(output, slices.axis, index)
    return name if part == output or slices.indices is not None else f"{name} within {part}"
