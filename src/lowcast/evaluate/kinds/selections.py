"""Match the rows that a TopK or a NonMaxSuppression selects as a set, since near ties reorder them.

All outputs that follow one selection are permuted together, so a box must stay with its score and its label. Rows are
paired where their ids are equal and their numbers are nearest. A row without a partner counts as a change.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lowcast.evaluate.kinds.discrete import Changes
from lowcast.formats.arrays import Array, Tensors

Shape = tuple[int, ...]

_MANY_ROWS = 32
_MOST_IDS = 4  # in a row; more are a picture, such as an instance's mask, and do not identify it
_MOST_FIELDS = 16  # in a row; more share one scale
_MOST_COLUMNS = 64  # that are looked at
_MOST_RIVALS = 4096  # rows with equal ids; more are paired in the order given
_IN_PLACE = 1e-3  # the distance under which a row is taken not to have moved
_NEAREST_STRANGER, _FARTHEST_PARTNER = 0.02, 0.5
_OUTLIER = 8  # times the median distance of pairs


@dataclass(frozen=True)
class Follower:
    """How an output comes after a selection."""

    selector: str
    """The name of the node."""
    directly: bool
    """Whether no matrix op lies between, as one does in a detector's second stage."""
    may_be_padded: bool
    """Whether the number of rows varies, so that the model may pad them to a fixed one."""


@dataclass(frozen=True)
class Selection:
    axes: Mapping[str, int]
    """For each output that follows it, the axis of the selected rows. The axes before that are a batch."""
    counts: tuple[str, ...] = ()
    """The outputs that only say how many rows there are."""


@dataclass(frozen=True)
class Matched:
    aligned: Tensors
    """The candidate's outputs in the reference's order and shape. A row without a partner is the reference's own."""
    changes: Changes


def selection_among(
    followers: Mapping[str, Follower],
    shapes: Mapping[str, Sequence[Shape]],
    selected: Sequence[Shape | None],
    discrete: Collection[str],
) -> Selection:
    """Find the selected axis of each output that follows one selection, from its shape on every sample.

    `selected` has the selection's own shape on each sample, up to the selected axis. An output without such an axis,
    as after the routing to experts, is compared in order like any other.
    """
    axes = {}
    for name, follower in followers.items():
        axis = _axis_where(operator.eq, shapes[name], selected)
        if axis is not None and (follower.directly or _is_unmistakable(axis, shapes[name])):
            axes[name] = axis
    direct = {name: follower for name, follower in followers.items() if follower.directly}
    if not axes:
        axes = _axes_after_resizing(direct, shapes, selected)
    return Selection(axes, tuple(name for name in direct if name in discrete and name not in axes))


def _axes_after_resizing(
    followers: Mapping[str, Follower], shapes: Mapping[str, Sequence[Shape]], selected: Sequence[Shape | None]
) -> dict[str, int]:
    """The selected axes where rows were dropped or padded since. Of rival sizes, the largest is taken."""
    axes = {}
    for name, follower in followers.items():
        if follower.may_be_padded:
            axis = next(iter(_long_axes(shapes[name])), None)
        else:
            axis = _axis_where(operator.le, shapes[name], selected)
        if axis is not None:
            axes[name] = axis
    sizes = {name: [shape[axis] for shape in shapes[name]] for name, axis in axes.items()}
    longest = max(sizes.values(), key=sum, default=None)
    return {name: axis for name, axis in axes.items() if sizes[name] == longest}


def _axis_where(
    holds: Callable[[int, int], bool], shapes: Sequence[Shape], selected: Sequence[Shape | None]
) -> int | None:
    """The first axis that has the selection's batch before it, and whose size compares so with the selection's."""

    def fits(axis: int, shape: Shape, own: Shape | None) -> bool:
        return own is not None and holds(shape[axis], own[-1]) and math.prod(shape[:axis]) == math.prod(own[:-1])

    return next((axis for axis in _long_axes(shapes) if all(map(partial(fits, axis), shapes, selected))), None)


def _long_axes(shapes: Sequence[Shape]) -> list[int]:
    return [axis for axis in range(min(map(len, shapes))) if any(shape[axis] != 1 for shape in shapes)]


def _is_unmistakable(axis: int, shapes: Sequence[Shape]) -> bool:
    """Whether an axis cannot have the selection's size by chance: it varies, or it is long and not the last."""
    sizes = {shape[axis] for shape in shapes}
    return len(sizes) > 1 or (min(sizes) >= _MANY_ROWS and axis < len(shapes[0]) - 1)


def match_rows(
    selection: Selection, expected: Tensors, got: Tensors, ids: Mapping[str, Array], ranks: Array | None
) -> Matched | None:
    """Pair the candidate's rows with the reference's. None if their shapes differ in more than the count of rows.

    `ids` marks each output's discrete elements. `ranks` holds the sorted scores of a TopK, as shares of their size.
    """
    if not all(_fit(expected[name], got[name], axis) for name, axis in selection.axes.items()):
        return None
    ours = {name: _as_rows(expected[name], axis) for name, axis in selection.axes.items()}
    theirs = {name: _as_rows(got[name], axis) for name, axis in selection.axes.items()}
    if len({rows.shape[:2] for rows in ours.values()}) > 1 or len({rows.shape[:2] for rows in theirs.values()}) > 1:
        return None
    id_columns = {name: np.asarray(_as_rows(ids[name], axis).any((0, 1))) for name, axis in selection.axes.items()}
    batch, our_count, _ = next(iter(ours.values())).shape
    their_count = next(iter(theirs.values())).shape[1]
    if ranks is not None:
        ranks = ranks.reshape(batch, our_count) if ranks.size == batch * our_count else None

    aligned = {name: rows.astype(np.result_type(rows, theirs[name])) for name, rows in ours.items()}
    changes = Changes("rows", 0, 0, may_tie=True)
    for item in range(batch):
        want, have = ({name: rows[item] for name, rows in side.items()} for side in (ours, theirs))
        partners = _partners(_Rows.of(want, want, id_columns), _Rows.of(have, want, id_columns))
        paired = partners >= 0
        for name, rows in have.items():
            aligned[name][item, paired] = rows[partners[paired]]
        changed = max(our_count, their_count) - int(paired.sum())
        gap = None if ranks is None else _widest_gap(ranks[item], partners)
        changes += Changes("rows", max(_filled(want), _filled(have), changed), changed, True, gap)
    return Matched({name: rows.reshape(expected[name].shape) for name, rows in aligned.items()}, changes)


@dataclass(frozen=True)
class _Rows:
    keys: list[bytes]
    """Each row's ids."""
    numbers: Array
    """Each row's other values, scaled so that the distance between rows is a share of their size."""

    @classmethod
    def of(cls, outputs: Tensors, reference: Tensors, id_columns: Mapping[str, Array]) -> "_Rows":
        count = len(next(iter(outputs.values())))
        keys, numbers = [np.zeros((count, 0), np.int64)], [np.zeros((count, 0))]
        for name, rows in outputs.items():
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


def _scaled(rows: Array, reference: Array) -> Array:
    squares = np.square(np.nan_to_num(reference.astype(np.float64), posinf=0, neginf=0))
    power = squares.sum(0) / max(len(squares), 1)
    if len(power) > _MOST_FIELDS:
        power[:] = power.mean()
    scale = np.sqrt(np.where(power > 0, power, 1) * len(power))
    return np.asarray(np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0) / scale)


def _partners(ours: _Rows, theirs: _Rows) -> Array:
    """For each of the reference's rows, the index of its partner among the candidate's, or -1."""
    partners, distances = np.full(len(ours.keys), -1), np.zeros(len(ours.keys))
    shared = min(len(ours.keys), len(theirs.keys))
    in_place = np.linalg.norm(ours.numbers[:shared] - theirs.numbers[:shared], axis=1)
    for row in np.flatnonzero(in_place <= _IN_PLACE):
        if ours.keys[row] == theirs.keys[row]:
            partners[row], distances[row] = row, in_place[row]

    free = _by_key(theirs.keys, np.setdiff1d(np.arange(len(theirs.keys)), partners))
    for key, rows in _by_key(ours.keys, np.flatnonzero(partners < 0)).items():
        if key in free:
            places, rivals = np.array(rows), np.array(free[key])
            chosen, distances[places] = _nearest_first(ours.numbers[places], theirs.numbers[rivals])
            partners[places] = np.where(chosen < 0, -1, rivals[chosen])
    if (partners >= 0).any():
        # A pair that is much farther apart than the others is two different things, and not one with noise.
        limit = np.clip(_OUTLIER * np.median(distances[partners >= 0]), _NEAREST_STRANGER, _FARTHEST_PARTNER)
        partners[distances > limit] = -1
    return partners


def _by_key(keys: list[bytes], rows: Array) -> dict[bytes, list[int]]:
    found = defaultdict(list)
    for row in rows.tolist():
        found[keys[row]].append(row)
    return found


def _nearest_first(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """Pair rows greedily, starting with those that have a close partner. Return each one's partner and distance."""
    chosen, distances = np.full(len(ours), -1), np.zeros(len(ours))
    shared = min(len(ours), len(theirs))
    if shared > _MOST_RIVALS or len(ours) == len(theirs) == 1:
        chosen[:shared] = np.arange(shared)
        distances[:shared] = np.linalg.norm(ours[:shared] - theirs[:shared], axis=1)
        return chosen, distances
    apart = np.array([np.linalg.norm(theirs - row, axis=1) for row in ours])
    for row in np.argsort(apart.min(1), kind="stable"):
        nearest = apart[row].argmin()
        if apart[row, nearest] <= _FARTHEST_PARTNER:
            chosen[row], distances[row] = nearest, apart[row, nearest]
            apart[:, nearest] = np.inf
    return chosen, distances


def _widest_gap(ranks: Array, partners: Array) -> float:
    """The largest difference in score that a row has crossed. One that dropped out has passed the last."""
    places = np.where(partners < 0, len(ranks) - 1, np.minimum(partners, len(ranks) - 1))
    with np.errstate(invalid="ignore"):
        return float(np.nan_to_num(np.abs(ranks - ranks[places])).max(initial=0))


def _filled(outputs: Tensors) -> int:
    """How many rows hold something. Those that pad the outputs to a fixed size repeat the last."""
    same_as_last = np.logical_and.reduce([(rows == rows[-1:]).all(1) for rows in outputs.values()])
    repeats = int(same_as_last.sum())
    return len(same_as_last) - (repeats if repeats > 1 else 0)


def _fit(want: Array, got: Array, axis: int) -> bool:
    return want.ndim == got.ndim and np.array_equal(np.delete(want.shape, axis), np.delete(got.shape, axis))


def _as_rows(array: Array, axis: int) -> Array:
    """View the array as a batch of rows of columns."""
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis + 1 :]))
