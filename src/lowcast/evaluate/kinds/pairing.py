"""Pair the rows that a candidate selected with the reference's: as a set, or as a sequence whose order is kept.

Rows are paired where their ids are equal and their numbers are nearest. A box that is in its place but has another
label is paired too, so that the label is then judged as the decision that it is.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lowcast.formats.arrays import Array, Tensors, is_numeric

_MOST_IDS = 4  # in a row; more are a picture, such as an instance's mask, and do not identify it
_MOST_FIELDS = 16  # in a row; more share one scale
_MOST_COLUMNS = 64  # that are looked at
_MOST_RIVALS = 4096  # rows with equal ids; more are paired in the order given
_MOST_STEPS = 1 << 25  # in the table of an alignment
_TELLING_NUMBERS = 4  # in a row, which identify it without its ids, as a box's corners do
_IN_PLACE = 1e-3  # the distance under which a row is taken not to have moved
_NEAREST_STRANGER, _FARTHEST_PARTNER = 0.02, 0.5
_OUTLIER = 8  # times the median distance of pairs


@dataclass(frozen=True)
class Rows:
    keys: list[bytes]
    """Each row's ids."""
    numbers: Array
    """Each row's other values, scaled so that the distance between rows is a share of their size."""

    @classmethod
    def of(cls, outputs: Tensors, reference: Tensors, id_columns: Mapping[str, Array]) -> "Rows":
        count = len(next(iter(outputs.values())))
        keys, numbers = [np.zeros((count, 0), np.int64)], [np.zeros((count, 0))]
        for name, rows in outputs.items():
            if not is_numeric(rows):
                keys.append(np.vectorize(lambda text: zlib.crc32(str(text).encode()), otypes=[np.int64])(rows))
                continue
            is_key = id_columns[name] & (id_columns[name].sum() <= _MOST_IDS)
            with np.errstate(invalid="ignore"):
                ids = rows[:, is_key]
                keys.append((ids if ids.dtype.kind in "biu" else np.rint(ids)).astype(np.int64))
            columns = np.flatnonzero(~is_key)
            columns = columns[:: math.ceil(len(columns) / _MOST_COLUMNS) or 1]
            if len(columns):
                numbers.append(_scaled(rows[:, columns], reference[name][:, columns]))
        scaled = np.hstack(numbers) / math.sqrt(max(len(numbers) - 1, 1))
        return cls([row.tobytes() for row in np.hstack(keys)], scaled)

    def __len__(self) -> int:
        return len(self.keys)


def _scaled(rows: Array, reference: Array) -> Array:
    squares = np.square(np.nan_to_num(reference.astype(np.float64), posinf=0, neginf=0))
    power = squares.sum(0) / max(len(squares), 1)
    if len(power) > _MOST_FIELDS:
        power[:] = power.mean()
    scale = np.sqrt(np.where(power > 0, power, 1) * len(power))
    return np.asarray(np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0) / scale)


def pair_rows(ours: Rows, theirs: Rows, margins: Array | None, *, in_order: bool) -> Array:
    """For each of the reference's rows, return the index of its partner among the candidate's, or -1.

    `margins` says how much noise it would take to drop each of the reference's rows, where that is known.
    """
    partners = _as_sequence(ours, theirs) if in_order else _as_set(ours, theirs)
    paired = np.flatnonzero(partners >= 0)
    if len(paired):
        # A pair that is much farther apart than the others is two different things, and not one with noise,
        # unless it would take more noise still to drop the row.
        distances = np.linalg.norm(ours.numbers[paired] - theirs.numbers[partners[paired]], axis=1)
        limit = np.clip(_OUTLIER * np.median(distances), _NEAREST_STRANGER, _FARTHEST_PARTNER)
        if margins is not None:
            limit = np.fmax(limit, np.minimum(margins[paired], _FARTHEST_PARTNER))
        partners[paired[distances > limit]] = -1
    return partners


def _as_set(ours: Rows, theirs: Rows) -> Array:
    partners = np.full(len(ours), -1)
    shared = min(len(ours), len(theirs))
    in_place = np.linalg.norm(ours.numbers[:shared] - theirs.numbers[:shared], axis=1)
    for row in np.flatnonzero(in_place <= _IN_PLACE):
        if ours.keys[row] == theirs.keys[row]:
            partners[row] = row

    def pair(places: Array, rivals: Array, within: float) -> None:
        if len(places) and len(rivals):
            chosen = _nearest_first(ours.numbers[places], theirs.numbers[rivals], within)
            partners[places] = np.where(chosen < 0, -1, rivals[chosen])

    free = _by_key(theirs.keys, np.setdiff1d(np.arange(len(theirs)), partners))
    for key, rows in _by_key(ours.keys, np.flatnonzero(partners < 0)).items():
        pair(np.array(rows), np.array(free.get(key, [])), _FARTHEST_PARTNER)
    if ours.numbers.shape[1] >= _TELLING_NUMBERS:
        pair(np.flatnonzero(partners < 0), np.setdiff1d(np.arange(len(theirs)), partners), _NEAREST_STRANGER)
    return partners


def _by_key(keys: list[bytes], rows: Array) -> dict[bytes, list[int]]:
    found = defaultdict(list)
    for row in rows.tolist():
        found[keys[row]].append(row)
    return found


def _nearest_first(ours: Array, theirs: Array, within: float) -> Array:
    """Pair rows greedily, starting with those that have a close partner. Return each one's partner, or -1."""
    chosen = np.full(len(ours), -1)
    shared = min(len(ours), len(theirs))
    if shared > _MOST_RIVALS:
        chosen[:shared] = np.arange(shared)
        return chosen
    apart = np.array([np.linalg.norm(theirs - row, axis=1) for row in ours])
    for row in np.argsort(apart.min(1), kind="stable"):
        nearest = apart[row].argmin()
        if apart[row, nearest] <= within:
            chosen[row] = nearest
            apart[:, nearest] = np.inf
    return chosen


def can_align(our_count: int, their_count: int) -> bool:
    """Whether sequences of these lengths are short enough to be paired in order."""
    return our_count * their_count <= _MOST_STEPS


def _as_sequence(ours: Rows, theirs: Rows) -> Array:
    """Find the closest pairs that do not cross, by Needleman and Wunsch's alignment."""
    codes = {key: code for code, key in enumerate(theirs.keys)}
    their_codes = np.array([codes[key] for key in theirs.keys], np.int64)
    for_other_ids = _FARTHEST_PARTNER / 2 if ours.numbers.shape[1] else _FARTHEST_PARTNER
    # best[i, j] is the most closeness that our first i rows and their first j can gather.
    best = np.zeros((len(ours) + 1, len(theirs) + 1), np.float32)
    for row, key in enumerate(ours.keys):
        closeness = _FARTHEST_PARTNER - np.linalg.norm(theirs.numbers - ours.numbers[row], axis=1)
        closeness[their_codes != codes.get(key, -1)] -= for_other_ids
        best[row + 1, 1:] = np.maximum.accumulate(np.maximum(best[row, 1:], best[row, :-1] + closeness))

    partners = np.full(len(ours), -1)
    row, rival = len(ours), len(theirs)
    while row and rival:
        if best[row, rival] == best[row - 1, rival]:
            row -= 1
        elif best[row, rival] == best[row, rival - 1]:
            rival -= 1
        else:
            row, rival = row - 1, rival - 1
            partners[row] = rival
    return partners
