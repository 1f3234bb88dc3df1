"""The rubric: what kind each output is, learnt once from the reference, and the comparison that follows from it.

A comparison first puts selected rows into the reference's order. It then counts the changes among discrete values,
takes those and the masks out, and measures the numbers that remain: as a whole, and in each segment and field.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from lowcast.data.spool import Spool
from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.kinds.clue_store import ClueStore
from lowcast.evaluate.kinds.clues import Clues, Selected, Traced
from lowcast.evaluate.kinds.comparison import Comparison
from lowcast.evaluate.kinds.discrete import Changes, count_changes, differs, gaps_to_labels, is_discrete
from lowcast.evaluate.kinds.lineage import Lineage
from lowcast.evaluate.kinds.numbers import Numbers, Seen
from lowcast.evaluate.kinds.parts import PartAgreement
from lowcast.evaluate.kinds.selections import Follower, Selection, match_rows, selection_among
from lowcast.formats.arrays import Array, Tensors, is_numeric

Answers = Spool | Sequence[Tensors]


class Rubric:
    def __init__(self, answers: Answers, lineage: Lineage | None = None) -> None:
        """Learn from the reference's answers, and from its graph if there is one."""
        lineage = lineage or Lineage()
        self._decided = lineage.decided
        self._clues = ClueStore(lineage.samples)
        shapes: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        discrete, numeric = set(lineage.discrete), set()
        for answer in answers:
            for name, array in answer.items():
                shapes[name].append(array.shape)
                if is_discrete(array.dtype) and name not in lineage.quantities:
                    discrete.add(name)
                elif is_numeric(array):
                    numeric.add(name)
        self._discrete = frozenset(discrete)
        self._selections = self._find_selections(answers, shapes, lineage.followers)
        self._selected_axes = {name: axis for each in self._selections.values() for name, axis in each.axes.items()}
        self._numbers = {
            name: Numbers.learnt(name, partial(self._all_seen, answers, name), self._selected_axes.get(name))
            for name in sorted(numeric - discrete)
        }

    def compare(self, index: int, expected: Tensors, got: Tensors) -> Comparison:
        """Compare a candidate's outputs with the reference's, which are `expected` on the sample of that index."""
        traced = self._clues[index]
        got, changes = self._in_order(expected, got, traced)
        outputs: dict[str, Agreement] = {}
        parts: dict[str, PartAgreement] = {}
        for name, want in expected.items():
            found = self._compare_output(name, want, got[name], traced.clues_to(name, want))
            outputs |= found.outputs
            parts |= found.parts
            changes |= found.changes
        return Comparison(outputs, parts, changes)

    def _compare_output(self, name: str, want: Array, got: Array, clues: Clues) -> Comparison:
        if want.shape == got.shape and name in self._discrete:
            return Comparison({name: Agreement.between(want, got)}, {}, {name: self._changes(name, want, got, clues)})
        if want.shape != got.shape or not is_numeric(got) or not self._knows(name, want):
            return Comparison.of_numbers({name: Agreement.between(want, got)})
        ids = _ids_among(want, clues)
        if ids is None:
            return self._numbers[name].compare(self._seen(name, want, clues), got)
        found = self._numbers[name].compare(self._seen(name, want, clues), np.where(ids & np.isfinite(got), 0, got))
        changes = {f"the ids of {name}": self._changes(name, want, got, clues, ids)}
        return Comparison(found.outputs, found.parts, {**found.changes, **changes})

    def _knows(self, name: str, want: Array) -> bool:
        return name in self._numbers and self._numbers[name].fits(want)

    def _changes(self, name: str, want: Array, got: Array, clues: Clues, among: Array | None = None) -> Changes:
        changed = differs(want, got)
        gaps = clues.gaps if clues.scores is None else gaps_to_labels(clues.scores, got)
        if among is not None:
            want, changed = want[among], changed[among]
            gaps = None if gaps is None else gaps[among]
        return count_changes(want, changed, may_tie=name in self._decided, gaps=gaps)

    def _in_order(self, expected: Tensors, got: Tensors, traced: Traced) -> tuple[Tensors, dict[str, Changes]]:
        """Return the candidate's outputs with each selection's rows in the reference's order, and the changes."""
        got, changes = dict(got), {}
        for node, selection in self._selections.items():
            if not selection.axes.keys() <= expected.keys():
                continue
            ids = {name: self._ids(name, expected[name], traced) for name in selection.axes}
            matched = match_rows(selection, expected, got, ids, traced.selectors.get(node, Selected()))
            if matched is None:
                continue
            got |= matched.aligned
            changes[f"the selection of {', '.join(selection.axes)}"] = matched.changes
            for name in expected.keys() & selection.counts:
                if _moved_by_at_most(expected[name], got[name], matched.changes.changed):
                    got[name] = expected[name]  # it has moved only as far as rows came or went
        return got, changes

    def _ids(self, name: str, want: Array, traced: Traced) -> Array:
        ids = _ids_among(want, traced.clues_to(name, want))
        return np.broadcast_to(name in self._discrete, want.shape) if ids is None else ids

    def _seen(self, name: str, want: Array, clues: Clues) -> Seen:
        ids = _ids_among(want, clues)
        segments = {key: part for key, part in clues.segments.items() if part.axis != self._selected_axes.get(name)}
        return Seen(want if ids is None else np.where(ids, 0, want), segments)

    def _all_seen(self, answers: Answers, name: str) -> Iterator[Seen]:
        for index in range(len(answers)):
            array = answers.tensor(index, name) if isinstance(answers, Spool) else answers[index].get(name)
            if array is not None:
                yield self._seen(name, array, self._clues[index].clues_to(name, array))

    def _find_selections(
        self, answers: Answers, shapes: Mapping[str, list[tuple[int, ...]]], followers: Mapping[str, Follower]
    ) -> dict[str, Selection]:
        selections = {}
        for node in dict.fromkeys(each.selector for each in followers.values()):
            following = {name: each for name, each in followers.items() if each.selector == node and name in shapes}
            selected = [self._clues[index].selectors.get(node, Selected()) for index in range(len(answers))]
            selection = selection_among(following, shapes, [each.shape for each in selected], self._discrete)
            if selection.axes:
                selections[node] = selection
        return selections


def compare_alone(expected: Tensors, got: Tensors) -> Comparison:
    """Compare two sets of tensors by what their values show, with no graph and no other sample at hand."""
    return Rubric([expected]).compare(0, expected, got)


def _moved_by_at_most(want: Array, got: Array, rows: int) -> bool:
    """Whether both could be counts of rows, and differ by no more than that many."""
    if want.shape != got.shape or not {want.dtype.kind, got.dtype.kind} <= set("iu"):
        return False
    return bool(np.abs(got.astype(np.int64) - want.astype(np.int64)).sum() <= rows)


def _ids_among(want: Array, clues: Clues) -> Array | None:
    """Mark the ids in an output of floats, if it has any. Ids that were scaled to fractions are numbers again."""
    if clues.ids is None or not np.array_equal(want[clues.ids], np.rint(want[clues.ids])):
        return None
    return clues.ids
