"""Read a detector's outputs as boxes. The layout follows from the source's shapes and values.

queries   [1, Q, 4] centred boxes from 0 to 1, beside [1, Q, C] logits, as DETR and its kin give
separate  [N, 4] corners, beside [N] or [N, C] scores and perhaps [N] classes
selected  one [N, 5] or [N, 6] of corners, score and class, after non-maximum suppression
anchors   one [1, 4 + C, N] as in YOLOv8, or [1, N, 5 + C] as in YOLOv5, of centred boxes and scores
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lowcast.data.spool import Spool
from lowcast.evaluate.tasks.distributions import log_softmax, sigmoid
from lowcast.formats.arrays import Array, Tensors, is_float
from lowcast.support.errors import InputError

_SUPPRESSED = 0.45  # intersection over union with a better box of the same class
_MOST_CANDIDATES = 3000
_LARGEST_SHARE = 2.0  # a coordinate beyond this is in pixels


@dataclass(frozen=True)
class Boxes:
    corners: Array
    """Left, top, right and bottom, as shares of the image's width and height."""
    scores: Array
    classes: Array

    def __len__(self) -> int:
        return len(self.scores)

    def only(self, rows: Array) -> "Boxes":
        return Boxes(self.corners[rows], self.scores[rows], self.classes[rows])

    def above(self, score: float) -> "Boxes":
        return self.only(self.scores >= score)


def overlaps(first: Array, second: Array) -> Array:
    """The intersection over union of each pair of boxes."""
    low = np.maximum(first[:, None, :2], second[:, :2])
    high = np.minimum(first[:, None, 2:], second[:, 2:])
    shared = np.maximum(high - low, 0).prod(-1)
    areas = [np.abs(each[:, 2:] - each[:, :2]).prod(-1) for each in (first, second)]
    return np.asarray(shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-30))


@dataclass(frozen=True)
class BoxReader:
    layout: Literal["queries", "separate", "selected", "anchors"]
    boxes: str
    scores: str = ""
    classes: str = ""
    """The names of the outputs."""
    has_background: bool = False
    """Whether the last class of a query's logits stands for no object."""
    fields_first: bool = False
    extents: Sequence[tuple[int, int]] = ()
    """The width and the height of each sample's input, if boxes are in pixels."""

    @classmethod
    def found_in(cls, answers: Spool, extents: Sequence[tuple[int, int]]) -> "BoxReader":
        fullest = max(answers, key=lambda answer: sum(array.size for array in answer.values()))
        floats = {name: array for name, array in fullest.items() if is_float(array.dtype) and array.size}
        boxes = next((name for name, array in floats.items() if array.ndim > 1 and array.shape[-1] == 4), None)
        if boxes is not None and len(floats) > 1:
            return cls._of_several(fullest, boxes, extents)
        for name, array in floats.items():
            if array.ndim in (2, 3) and (reader := cls._of_one(name, _table(array), extents)) is not None:
                return reader
        raise _unknown_layout(fullest)

    @classmethod
    def _of_several(cls, answer: Tensors, boxes: str, extents: Sequence[tuple[int, int]]) -> "BoxReader":
        count = answer[boxes].size // 4
        beside = {name: array for name, array in answer.items() if name != boxes and array.size % count == 0}
        classes = next((name for name, array in beside.items() if array.size == count and _is_whole(array)), "")
        scores = next((name for name, array in beside.items() if name != classes and is_float(array.dtype)), None)
        if scores is None:
            raise _unknown_layout(answer)
        extents = extents if answer[boxes].max() > _LARGEST_SHARE else ()
        if answer[scores].min() >= 0 or answer[scores].size == count:
            return cls("separate", boxes, scores, classes, extents=extents)
        is_background = answer[scores].reshape(count, -1).argmax(-1) == answer[scores].shape[-1] - 1
        return cls("queries", boxes, scores, has_background=bool(is_background.mean() > 0.25), extents=extents)

    @classmethod
    def _of_one(cls, name: str, table: Array, extents: Sequence[tuple[int, int]]) -> "BoxReader | None":
        def are_shares(columns: Array) -> bool:
            return bool(columns.size and columns.min() >= 0 and columns.max() <= 1.001)

        extents = extents if table.max(initial=0) > _LARGEST_SHARE else ()
        has_corners = table.shape[1] in (5, 6) and bool((table[:, 2:4] >= table[:, :2]).all())
        if has_corners and are_shares(table[:, 4]) and _is_whole(table[:, 5:]):
            return cls("selected", name, extents=extents)
        fields_first = len(table) < table.shape[1]
        if are_shares((table.T if fields_first else table)[:, 4:]):
            return cls("anchors", name, fields_first=fields_first, extents=extents)
        return None

    def read(self, answer: Tensors, index: int, least_score: float) -> Boxes:
        """The boxes of one sample that reach the score, without those that a better one suppresses."""
        found = self._all_boxes(answer).above(least_score)
        if self.extents:
            found = Boxes(found.corners / np.tile(self.extents[index], 2), found.scores, found.classes)
        return _suppress(found) if self.layout in ("anchors", "separate") else found

    def _all_boxes(self, answer: Tensors) -> Boxes:
        table = _table(answer[self.boxes])
        if self.layout == "selected":
            classes = table[:, 5] if table.shape[1] > 5 else np.zeros(len(table))
            return Boxes(table[:, :4], table[:, 4], np.rint(classes).astype(np.int64))
        if self.layout == "anchors":
            table = table.T if self.fields_first else table
            has_objectness = not self.fields_first and table.shape[1] > 5
            return _best_classes(_corners(table), table[:, 5:] * table[:, 4:5] if has_objectness else table[:, 4:])
        if not len(table):
            return Boxes(table, np.zeros(0), np.zeros(0, np.int64))
        scores = answer[self.scores].astype(np.float32).reshape(len(table), -1)
        if self.layout == "queries":
            shares = np.exp(log_softmax(scores))[:, :-1] if self.has_background else sigmoid(scores)
            return _best_classes(_corners(table), shares)
        if self.classes:
            return Boxes(table, scores.max(-1), np.rint(answer[self.classes].ravel()).astype(np.int64))
        return _best_classes(table, scores)


def _table(array: Array) -> Array:
    """Join the rows of a batch."""
    return array.astype(np.float32).reshape(-1, array.shape[-1])


def _is_whole(array: Array) -> bool:
    return bool((array == np.rint(array)).all())


def _corners(centred: Array) -> Array:
    centres, sides = centred[:, :2], centred[:, 2:4]
    return np.hstack([centres - sides / 2, centres + sides / 2])


def _best_classes(corners: Array, scores: Array) -> Boxes:
    return Boxes(corners, scores.max(-1), scores.argmax(-1))


def _suppress(boxes: Boxes) -> Boxes:
    boxes = boxes.only(np.argsort(-boxes.scores, kind="stable")[:_MOST_CANDIDATES])
    rivals = (overlaps(boxes.corners, boxes.corners) > _SUPPRESSED) & (boxes.classes[:, None] == boxes.classes)
    kept = np.ones(len(boxes), bool)
    for row in range(len(boxes)):
        if kept[row]:
            kept[row + 1 :] &= ~rivals[row, row + 1 :]
    return boxes.only(kept)


def _unknown_layout(answer: Tensors) -> InputError:
    shapes = ", ".join(f"'{name}' {list(array.shape)}" for name, array in answer.items())
    return InputError(
        f"The outputs {shapes} are in no layout of boxes that lowcast knows. Leave out --task to judge them as "
        "tensors, or give your own --metric."
    )
