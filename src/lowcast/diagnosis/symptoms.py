"""Put a backend's wrong result into words: the cause, and where the wrong elements lie."""

import math

import numpy as np

from lowcast.diagnosis.trials import Miss
from lowcast.formats.arrays import Array, is_numeric
from lowcast.formats.floats import FLOAT16, spell
from lowcast.runtime.oracle.estimate import distance
from lowcast.support.errors import LaunchError

_COARSEST = 2.0**-6  # of a result, that bfloat16 inside a kernel can be off by


def describe_symptom(symptom: Miss | LaunchError) -> tuple[str, str]:
    """The cause in a word or two, and a sentence with the figures."""
    if isinstance(symptom, LaunchError):
        return symptom.cause, str(symptom)
    want, got, name = symptom.expected.exact, symptom.got, symptom.tensor
    if want.shape != got.shape:
        return "different result", f"'{name}' has shape {list(got.shape)} instead of {list(want.shape)}."
    wrong = symptom.wrong
    counted = f"{wrong.sum():,} of the {wrong.size:,} elements of '{name}' are wrong{_whereabouts(wrong)}"
    if not is_numeric(want):
        return "different result", f"{counted}."
    at = np.unravel_index(np.where(wrong, distance(want, got), -1).argmax(), wrong.shape)
    example = f"At {list(map(int, at))} it gives {got[at]:.7g} for {want[at]:.7g}"
    cause, remark = _cause(want[wrong].astype(np.float64), got[wrong].astype(np.float64), symptom)
    return cause, f"{counted}. {example}{remark}."


def _cause(want: Array, got: Array, miss: Miss) -> tuple[str, str]:
    with np.errstate(all="ignore"):
        if not np.isfinite(got).all():
            return ("overflow" if np.isinf(got).any() else "different result"), ""
        everything, error = miss.expected.exact.astype(np.float64), np.abs(got - want)
        if miss.got.dtype.kind in "iu" and miss.got.dtype.itemsize == 8 and np.abs(want).min() >= 2**31:
            return "overflow", "; only values beyond 32 bits are wrong"
        if not got.any() and np.abs(want).max() < FLOAT16.smallest_normal < np.abs(everything).max():
            return "underflow", "; only small values are wrong, and they become zero"
        low, high = miss.got.min(), miss.got.max()
        at_an_end = ((got == high) & (want > high)) | ((got == low) & (want < low))
        if low < high and at_an_end.all() and (len(np.unique(want)) > len(np.unique(got)) or not got.any()):
            return "clipping", f"; results are cut to between {spell(float(low))} and {spell(float(high))}"
        if miss.expected.number_format is None:
            return ("coarse rounding", "; each is one step off") if error.max() == 1 else ("different result", "")
        share = error.max() / np.abs(everything).max(where=np.isfinite(everything), initial=0)
        if share < _COARSEST and want.size > np.count_nonzero(everything) / 4:
            return "coarse rounding", f", as if it kept about {round(-math.log2(share))} bits"
    return "different result", ""


def _whereabouts(wrong: Array) -> str:
    places = []
    for axis, size in enumerate(wrong.shape):
        hit = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(size, -1).any(1))
        if len(hit) <= size / 2 and hit[-1] - hit[0] + 1 == len(hit) and wrong.sum() > len(hit):
            which = f"the last {len(hit)}" if hit[-1] == size - 1 else f"index {hit[0]}"
            places.append(f"{which}{f' to {hit[-1]}' if hit[0] < hit[-1] < size - 1 else ''} of axis {axis}")
    return f", all in {' and '.join(places)}" if places else ""
