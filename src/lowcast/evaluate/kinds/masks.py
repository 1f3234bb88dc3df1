"""Find mask constants in an output, such as the -1e9 of a logit that is not allowed.

A mask outweighs every real value in a norm, and its exact size means nothing. It is recognised from the reference's
values: it lies far beyond all the others, and it hardly varies.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from lowcast.formats.arrays import Array

USUAL_MASK = 9e3
"""Just under the mildest mask in common use, 10,000. Any value beyond it silences as well as any other."""

_MILDEST = {-1: 64.0, 1: USUAL_MASK}  # by sign; a large positive constant is more often a real value
_FAR_APART = 16
_APART_IF_WRITTEN = 4  # for one whole number, such as -100, which no arithmetic gives
_SPREAD = 0.02  # of a mask that was added to real values, as a share of it
_WIDEST_SPREAD = 0.15  # where the real values are that large beside it


@dataclass(frozen=True)
class Mask:
    sign: int
    threshold: float
    """The reference's elements of this sign and of at least this magnitude are masked."""
    others: float
    """The largest magnitude among the reference's other elements."""

    def covers(self, reference: Array) -> Array:
        return np.asarray(self.sign * reference >= self.threshold)

    @property
    def is_mild(self) -> bool:
        """Whether it is so small that it may as well be a real value that hardly varies, such as a longitude."""
        return self.threshold < USUAL_MASK

    def lapses(self, want: Array, got: Array) -> int:
        """Count the masked elements that the candidate no longer masks. It may soften a mask, or make it infinite."""
        enough = np.minimum(0.9 * np.abs(want, dtype=np.float64), max(USUAL_MASK, _FAR_APART * self.others))
        return int((self.sign * got < enough).sum())


def find_masks(arrays: Callable[[], Iterable[Array]], least: float, most: float) -> list[Mask]:
    """Return the masks of an output whose values lie between `least` and `most`. `arrays` gives its samples."""
    extremes = {-1: -least, 1: most}
    signs = [sign for sign, extreme in extremes.items() if extreme >= _MILDEST[sign]]
    found = (_mask_of_sign(arrays, sign) for sign in signs)
    return [mask for mask in found if mask is not None]


def _mask_of_sign(arrays: Callable[[], Iterable[Array]], sign: int) -> Mask | None:
    """Take in clusters of large values, from the largest down, for as long as each is nearly constant."""
    clusters = _clusters(arrays, sign)
    masked = 0
    for low, high in clusters:
        if high > low * (1 + _WIDEST_SPREAD) or (sign > 0 and high > low):
            break
        masked += 1
    # Masks may come in several sizes, as where two are added. The smallest must stand clear of the real values.
    for count in range(masked, 0, -1):
        low, high = clusters[count - 1]
        others = max((_peak_beside(array, sign, low) for array in arrays()), default=-1.0)
        apart = _APART_IF_WRITTEN if sign < 0 and low == high and low.is_integer() else _FAR_APART
        varies_little = all(top <= bottom * (1 + _SPREAD) + 3 * others for bottom, top in clusters[:count])
        if 0 <= others * apart <= low and varies_little:
            return Mask(sign, low, others)
    return None


def _clusters(arrays: Callable[[], Iterable[Array]], sign: int) -> list[tuple[float, float]]:
    """The lowest and highest magnitude of each cluster of large values, largest first. Each is a power of two wide."""
    octaves: dict[int, tuple[float, float]] = {}
    for array in arrays():
        large = sign * array[sign * array >= _MILDEST[sign]]
        finite = large[np.isfinite(large)]
        exponents = np.frexp(finite)[1]
        for exponent in np.flatnonzero(np.bincount(exponents)).tolist():
            members = finite[exponents == exponent]
            low, high = octaves.get(exponent, (np.inf, 0.0))
            octaves[exponent] = min(low, float(members.min())), max(high, float(members.max()))
        if np.isinf(large).any():
            octaves[np.iinfo(np.int32).max] = np.inf, np.inf
    return sorted(octaves.values(), reverse=True)


def _peak_beside(array: Array, sign: int, threshold: float) -> float:
    """The largest finite magnitude among the elements that are not masked, or -1 if there is none."""
    return float(np.abs(array).max(where=(sign * array < threshold) & np.isfinite(array), initial=-1))
