"""Match the rows that a TopK, a NonMaxSuppression or a threshold selects, since near ties add, drop and reorder them.

All outputs that follow one selection are permuted together, so a box must stay with its score and its label. A row
without a partner counts as a change. A threshold reorders nothing, so its rows must keep their order.
"""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lowcast.evaluate.kinds.clues import Selected
from lowcast.evaluate.kinds.discrete import Changes
from lowcast.evaluate.kinds.pairing import Rows, can_align, pair_rows
from lowcast.formats.arrays import Array, Tensors, is_float

Shape = tuple[int, ...]

_MANY_ROWS = 32


@dataclass(frozen=True)
class Follower:
    """How an output comes after a selection."""

    selector: str
    """The name of the node."""
    directly: bool
    """Whether no matrix op lies between, as one does in a detector's second stage."""
    may_be_padded: bool
    """Whether the number of rows varies, so that the model may pad them to a fixed one."""
    in_order: bool = False
    """Whether the selector only drops rows, as NonZero and Compress do."""


@dataclass(frozen=True)
class Selection:
    axes: Mapping[str, int]
    """For each output that follows it, the axis of the selected rows. The axes before that are a batch."""
    counts: tuple[str, ...] = ()
    """The outputs that only say how many rows there are."""
    in_order: bool = False
    """Whether the rows must keep their order. They then have no batch, and any other axes are columns."""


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
    in_order = any(follower.in_order for follower in followers.values())
    axes = {}
    for name, follower in followers.items():
        axis = _axis_where(operator.eq, shapes[name], selected, batched=not in_order)
        if axis is not None and (follower.directly or _is_unmistakable(axis, shapes[name])):
            axes[name] = axis
    direct = {name: follower for name, follower in followers.items() if follower.directly}
    if not axes and not in_order:
        axes = _axes_after_resizing(direct, shapes, selected)
    return Selection(axes, tuple(name for name in direct if name in discrete and name not in axes), in_order)


def _axes_after_resizing(
    followers: Mapping[str, Follower], shapes: Mapping[str, Sequence[Shape]], selected: Sequence[Shape | None]
) -> dict[str, int]:
    """The selected axes where rows were dropped or padded since. Of rival sizes, the largest is taken."""
    axes = {}
    for name, follower in followers.items():
        if follower.may_be_padded:
            axis = next(iter(_long_axes(shapes[name])), None)
        else:
            axis = _axis_where(operator.le, shapes[name], selected, batched=True)
        if axis is not None:
            axes[name] = axis
    sizes = {name: [shape[axis] for shape in shapes[name]] for name, axis in axes.items()}
    longest = max(sizes.values(), key=sum, default=None)
    return {name: axis for name, axis in axes.items() if sizes[name] == longest}


def _axis_where(
    holds: Callable[[int, int], bool], shapes: Sequence[Shape], selected: Sequence[Shape | None], *, batched: bool
) -> int | None:
    """The first axis whose size compares so with the selection's. If `batched`, its batch must come before it."""

    def fits(axis: int, shape: Shape, own: Shape | None) -> bool:
        if own is None or not holds(shape[axis], own[-1]):
            return False
        return not batched or math.prod(shape[:axis]) == math.prod(own[:-1])

    return next((axis for axis in _long_axes(shapes) if all(map(partial(fits, axis), shapes, selected))), None)


def _long_axes(shapes: Sequence[Shape]) -> list[int]:
    return [axis for axis in range(min(map(len, shapes))) if any(shape[axis] != 1 for shape in shapes)]


def _is_unmistakable(axis: int, shapes: Sequence[Shape]) -> bool:
    """Whether an axis cannot have the selection's size by chance: it varies, or it is long and not the last."""
    sizes = {shape[axis] for shape in shapes}
    return len(sizes) > 1 or (min(sizes) >= _MANY_ROWS and axis < len(shapes[0]) - 1)


def match_rows(
    selection: Selection, expected: Tensors, got: Tensors, ids: Mapping[str, Array], selected: Selected
) -> Matched | None:
    """Pair the candidate's rows with the reference's. `ids` marks each output's discrete elements.

    The result is None if shapes differ in more than the count of rows, or if a row has a NaN or a new infinity, which
    must not vanish as a row without a partner.
    """
    if not all(_fit(expected[name], got[name], axis) for name, axis in selection.axes.items()):
        return None
    if any(_is_broken(expected[name], got[name]) for name in selection.axes):
        return None
    if not selection.in_order:
        return _matched(selection, expected, got, ids, selected)
    if not all(can_align(expected[name].shape[axis], got[name].shape[axis]) for name, axis in selection.axes.items()):
        return None

    def swapped(tensors: Mapping[str, Array]) -> Tensors:
        return {name: tensors[name].swapaxes(0, axis) for name, axis in selection.axes.items()}

    rows_first = replace(selection, axes=dict.fromkeys(selection.axes, 0))
    matched = _matched(rows_first, swapped(expected), swapped(got), swapped(ids), selected)
    return None if matched is None else replace(matched, aligned=swapped(matched.aligned))


def _matched(
    selection: Selection, expected: Tensors, got: Tensors, ids: Mapping[str, Array], selected: Selected
) -> Matched | None:
    ours = {name: _as_rows(expected[name], axis) for name, axis in selection.axes.items()}
    theirs = {name: _as_rows(got[name], axis) for name, axis in selection.axes.items()}
    if len({rows.shape[:2] for rows in ours.values()}) > 1 or len({rows.shape[:2] for rows in theirs.values()}) > 1:
        return None
    id_columns = {name: np.asarray(_as_rows(ids[name], axis).any((0, 1))) for name, axis in selection.axes.items()}
    batch, our_count, _ = next(iter(ours.values())).shape
    their_count = next(iter(theirs.values())).shape[1]

    def of_item(scores: Array | None, item: int) -> Array | None:
        if scores is None or scores.size != batch * our_count:
            return None
        return np.asarray(scores.reshape(batch, our_count)[item])

    aligned = {name: rows.astype(np.result_type(rows, theirs[name])) for name, rows in ours.items()}
    changes = Changes("rows", 0, 0, may_tie=True)
    for item in range(batch):
        want, have = ({name: rows[item] for name, rows in side.items()} for side in (ours, theirs))
        margins = of_item(selected.margins, item)
        our_rows, their_rows = Rows.of(want, want, id_columns), Rows.of(have, want, id_columns)
        partners = pair_rows(our_rows, their_rows, margins, in_order=selection.in_order)
        paired = partners >= 0
        for name, rows in have.items():
            aligned[name][item, paired] = rows[partners[paired]]
        changed = max(our_count, their_count) - int(paired.sum())
        gap = None if margins is None else _widest_gap(margins, of_item(selected.ranks, item), partners)
        changes += Changes("rows", max(_filled(want), _filled(have), changed), changed, True, gap)
    return Matched({name: rows.reshape(expected[name].shape) for name, rows in aligned.items()}, changes)


def _widest_gap(margins: Array, ranks: Array | None, partners: Array) -> float:
    """The largest difference in score that a row has crossed, to drop out or to take another rank."""
    crossed = np.zeros(len(partners))
    if ranks is not None:
        with np.errstate(invalid="ignore"):
            crossed = np.abs(ranks - ranks[np.clip(partners, 0, len(ranks) - 1)])
    return float(np.nan_to_num(np.where(partners < 0, margins, crossed)).max(initial=0))


def _is_broken(want: Array, got: Array) -> bool:
    if not is_float(got.dtype):
        return False
    return bool(np.isnan(got).any() or (np.isinf(got).any() and not np.isinf(want).any()))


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
