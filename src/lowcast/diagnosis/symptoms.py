"""Put a backend's failure into words: its likely cause, and where the wrong elements lie."""

import math

import numpy as np

from lowcast.diagnosis.case import Miss
from lowcast.diagnosis.causes import Explanation
from lowcast.formats.arrays import Array, is_numeric
from lowcast.formats.floats import FLOAT16, spell
from lowcast.runtime.oracle.estimate import distance
from lowcast.support.errors import LaunchError

_COARSEST = 2.0**-6  # the share of a result by which bfloat16 inside a kernel can be off
_UNKNOWN = Explanation("different result", "")


def describe_symptom(symptom: Miss | LaunchError) -> Explanation:
    """The explanation's text is one or two whole sentences."""
    if isinstance(symptom, LaunchError):
        return Explanation(symptom.cause, str(symptom))
    want, got = symptom.expected.exact, symptom.got
    if want.shape != got.shape:
        text = f"'{symptom.tensor}' has shape {list(got.shape)} instead of {list(want.shape)}."
        return Explanation("different result", text)
    wrong = symptom.wrong
    counted = f"{wrong.sum():,} of the {wrong.size:,} elements of '{symptom.tensor}' are wrong{_whereabouts(wrong)}."
    if not is_numeric(want):
        return Explanation("different result", counted)
    worst = np.unravel_index(np.where(wrong, distance(want, got), -1).argmax(), wrong.shape)
    example = f"At {list(map(int, worst))} it gives {got[worst]:.7g} for {want[worst]:.7g}"
    with np.errstate(all="ignore"):
        cause, remark = _pattern(symptom)
    return Explanation(cause, f"{counted} {example}{remark}.")


def _pattern(miss: Miss) -> Explanation:
    """What the wrong elements have in common. The text, if there is any, continues a sentence."""
    everything = miss.expected.exact.astype(np.float64)
    want = everything[miss.wrong]
    got = miss.got[miss.wrong].astype(np.float64)
    if np.isinf(got).any():
        return Explanation("overflow", "")
    if np.isnan(got).any():
        return _UNKNOWN
    if miss.got.dtype in (np.int64, np.uint64) and np.abs(want).min() >= 2**31:
        return Explanation("overflow", "; only values beyond 32 bits are wrong")
    if not got.any() and np.abs(want).max() < FLOAT16.smallest_normal < np.abs(everything).max():
        return Explanation("underflow", "; only small values are wrong, and they become zero")

    low, high = float(miss.got.min()), float(miss.got.max())
    at_an_end = ((got == high) & (want > high)) | ((got == low) & (want < low))
    merges_values = len(np.unique(want)) > len(np.unique(got)) or not got.any()
    if low < high and at_an_end.all() and merges_values:
        return Explanation("clipping", f"; results are cut to between {spell(low)} and {spell(high)}")

    error = np.abs(got - want).max()
    if miss.expected.number_format is None:
        return Explanation("coarse rounding", "; each is one step off") if error == 1 else _UNKNOWN
    share = error / np.abs(everything).max(where=np.isfinite(everything), initial=0)
    if share < _COARSEST and want.size > np.count_nonzero(everything) / 4:
        return Explanation("coarse rounding", f", as if it kept about {round(-math.log2(share))} bits")
    return _UNKNOWN


def _whereabouts(wrong: Array) -> str:
    """A clause such as ", all in the last 3 of axis 1", or nothing if the wrong elements are scattered."""
    places = []
    for axis, size in enumerate(wrong.shape):
        hit = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(size, -1).any(1))
        first, last = hit[0], hit[-1]
        is_one_run = last - first + 1 == len(hit)
        if not is_one_run or len(hit) > size / 2 or wrong.sum() == len(hit):
            continue
        if last == size - 1:
            places.append(f"the last {len(hit)} of axis {axis}")
        elif first == last:
            places.append(f"index {first} of axis {axis}")
        else:
            places.append(f"index {first} to {last} of axis {axis}")
    return f", all in {' and '.join(places)}" if places else ""
