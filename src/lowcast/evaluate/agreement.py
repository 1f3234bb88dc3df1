"""How closely one tensor follows another, as running sums that pool over samples."""

import math
from dataclasses import dataclass, fields

import numpy as np

from lowcast.formats.arrays import Array, is_numeric

_CHUNK = 1 << 16  # elements widened to float64 at a time, so that the copies stay in cache


@dataclass(frozen=True)
class Agreement:
    """Sums over the elements that are finite on both sides, and counts of those that are not."""

    signal: float = 0.0
    noise: float = 0.0
    energy: float = 0.0
    dot: float = 0.0
    largest_error: float = 0.0
    elements: int = 0
    nans: int = 0
    """NaNs in the candidate, even where the reference has one too."""
    infs: int = 0
    """Other elements that differ and are not finite on one side."""
    wrong_shapes: int = 0
    rows: int = 0
    same_top1: int = 0

    @classmethod
    def between(cls, reference: Array, candidate: Array) -> "Agreement":
        if reference.shape != candidate.shape:
            return cls(wrong_shapes=1)
        if not is_numeric(reference) or not is_numeric(candidate):
            return cls.between(*_as_numbers(reference, candidate))
        total = cls()
        want, got = reference.reshape(-1), candidate.reshape(-1)
        for start in range(0, want.size, _CHUNK):
            total += _sums(want[start : start + _CHUNK], got[start : start + _CHUNK])
        return total

    @classmethod
    def of_top1(cls, reference: Array, candidate: Array) -> "Agreement":
        """Only count the rows of the last axis, and those whose largest element is in the same place."""
        if not reference.size or not reference.ndim or reference.shape[-1] == 1:
            return cls()
        same = np.asarray(reference.argmax(-1) == candidate.argmax(-1))
        return cls(rows=same.size, same_top1=int(same.sum()))

    def as_if_exact(self) -> "Agreement":
        """The agreement of a candidate that equals the reference."""
        return Agreement(signal=self.signal, energy=self.signal, dot=self.signal, elements=self.elements)

    def __add__(self, other: "Agreement") -> "Agreement":
        sums = {name: getattr(self, name) + getattr(other, name) for name in _FIELDS}
        sums["largest_error"] = max(self.largest_error, other.largest_error)
        return Agreement(**sums)

    @property
    def broken(self) -> bool:
        """No tolerance covers a NaN, an overflow or a changed shape."""
        return bool(self.nans or self.infs or self.wrong_shapes)

    @property
    def relative_noise(self) -> float:
        if self.broken:
            return math.inf
        if not self.noise:
            return 0.0
        return self.noise / self.signal if self.signal else math.inf

    @property
    def sqnr_db(self) -> float:
        """Signal over noise in decibels: +inf if identical, -inf if broken."""
        return decibels(self.relative_noise)

    @property
    def cosine(self) -> float:
        """NaN if broken."""
        if self.broken:
            return math.nan
        if not self.noise:
            return 1.0
        lengths = math.sqrt(self.signal) * math.sqrt(self.energy)
        return min(self.dot / lengths, 1.0) if lengths else 0.0

    @property
    def gain(self) -> float:
        """The candidate's size over the reference's."""
        if not self.noise:
            return 1.0
        return math.sqrt(self.energy / self.signal) if self.signal else math.inf

    @property
    def top1(self) -> float | None:
        return self.same_top1 / self.rows if self.rows else None


_FIELDS = [field.name for field in fields(Agreement)]


def decibels(relative_noise: float) -> float:
    return -10 * math.log10(relative_noise) if relative_noise else math.inf


def spelled_decibels(relative_noise: float) -> str:
    return "only noise" if math.isinf(relative_noise) else f"{decibels(relative_noise) + 0:.1f} dB"


def _sums(reference: Array, candidate: Array) -> Agreement:
    with np.errstate(all="ignore"):
        want, got = reference.astype(np.float64), candidate.astype(np.float64)
        error = got - want
        nans = infs = 0
        if not np.isfinite(error).all():
            finite = np.isfinite(error)
            nans = int(np.isnan(got).sum())
            infs = int((~finite & (got != want)).sum()) - nans
            want, got, error = want[finite], got[finite], error[finite]
        largest = float(np.abs(error).max(initial=0))
        signal, noise, energy, dot = (_dot(a, b) for a, b in ((want, want), (error, error), (got, got), (want, got)))
    return Agreement(signal, noise, energy, dot, largest, want.size, nans, infs)


def _dot(first: Array, second: Array) -> float:
    # Not BLAS: its threads would spin against ONNX Runtime's.
    return float(np.einsum("i,i->", first, second))


def _as_numbers(reference: Array, candidate: Array) -> tuple[Array, Array]:
    """Complex numbers as pairs; strings as 1 where they match and 0 where not."""
    if reference.dtype.kind == "c":
        return np.stack([reference.real, reference.imag]), np.stack([candidate.real, candidate.imag])
    return np.ones(reference.shape), np.asarray(reference == candidate)
