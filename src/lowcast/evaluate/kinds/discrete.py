"""Compare values that are either right or wrong: ids, labels, masks, sizes and the members of a selection.

Such a value must match exactly, unless the model decides it from floats, as an ArgMax or a threshold does. Rounding
may then tip a near tie. So each change is counted, and where the scores behind it are known, so is its *gap*: how far
the reference's scores were from giving the candidate's answer, as a share of their size.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowcast.evaluate.kinds.masks import USUAL_MASK
from lowcast.evaluate.kinds.parts import Level
from lowcast.formats.arrays import Array, is_float, is_numeric

_MANY = 64  # values, from which the commonest can be told
_FEW = 16  # values, under which a share means little


@dataclass(frozen=True)
class Changes:
    """How many discrete values differ from the reference's."""

    noun: str
    """What the values are, in the plural."""
    count: int
    changed: int
    may_tie: bool = False
    """Whether they are decided from floats."""
    widest_gap: float | None = None
    """Among the changes. None if the scores behind the values are not known."""

    def __add__(self, other: "Changes") -> "Changes":
        gaps = [gap for gap in (self.widest_gap, other.widest_gap) if gap is not None]
        count, changed = self.count + other.count, self.changed + other.changed
        return Changes(self.noun, count, changed, self.may_tie, max(gaps, default=None))

    def as_if_exact(self) -> "Changes":
        return Changes(self.noun, self.count, 0, self.may_tie, None if self.widest_gap is None else 0.0)

    @property
    def relative_noise(self) -> float:
        """About how much noise in the scores would change this many. The share that flips grows with its amplitude."""
        if not self.may_tie:
            return 1.0 if self.changed else 0.0
        return (self.changed / self.count) ** 2 if self.count else 0.0


def is_discrete(dtype: np.dtype[Any]) -> bool:
    """Whether the type holds ids, flags or text. Integers of 8 and 16 bits are taken for quantised numbers."""
    return dtype.kind in "bOSU" or (dtype.kind in "iu" and dtype.itemsize > 2)


def differs(want: Array, got: Array) -> Array:
    """Where the values differ. Whole numbers that travel as floats may be off by less than a half."""
    if is_float(want.dtype) or is_float(got.dtype):
        with np.errstate(invalid="ignore"):
            return np.asarray(~(np.abs(want.astype(np.float64) - got.astype(np.float64)) < 0.5))
    return np.asarray(want != got)


def count_changes(want: Array, changed: Array, *, may_tie: bool, gaps: Array | None = None) -> Changes:
    """Count the changes. `gaps` has the shape of `changed`, and is NaN where a value's gap is not known."""
    if not may_tie:
        return Changes("values", changed.size, int(changed.sum()))
    count, widest = changed.size, None
    if gaps is not None and not np.isnan(gaps).all():
        widest = float(gaps.max(where=changed & ~np.isnan(gaps), initial=0))
    elif want.size >= _MANY and is_numeric(want):
        # Most of a map may be background, and the share of changes must not hide in that.
        background = np.partition(want, want.size // 2, axis=None)[want.size // 2]
        foreground = np.count_nonzero(changed | (want != background))
        count = min(count, max(math.ceil(1.5 * foreground), _FEW))
    return Changes("decisions", count, int(changed.sum()), may_tie=True, widest_gap=widest)


def gaps_to_labels(scores: Array, labels: Array) -> Array:
    """How far the score of each label lies under the best one. `scores` has one more axis, at the end."""
    labels = np.nan_to_num(np.rint(labels.astype(np.float64)), nan=-1)
    known = (labels >= 0) & (labels < scores.shape[-1])
    chosen = np.take_along_axis(scores, np.where(known, labels, 0).astype(np.int64)[..., None], -1)[..., 0]
    with np.errstate(invalid="ignore"):
        return np.where(known, scores.max(-1) - chosen, np.inf)


def level_of_scores(scores: Array) -> Level:
    """The level of the scores behind a decision, masks apart."""
    scores = scores.astype(np.float64)
    return Level.of(scores[(scores > -USUAL_MASK) & (scores < np.inf)])
