"""Detection: the answer is a set of boxes with classes. Two boxes are the same if they overlap enough.

boxes.py reads the usual layouts of a detector's outputs.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lowcast.evaluate.outcomes import Outcome, Ratio
from lowcast.evaluate.tasks.boxes import Boxes, BoxReader, overlaps
from lowcast.evaluate.tasks.classification import ClassNames
from lowcast.formats.arrays import Tensors
from lowcast.support.errors import InputError

_SAME_BOX = 0.5  # intersection over union
_CONFIDENT = 0.25
_NEARLY_CONFIDENT = 0.2
"""A box whose score only drifts across the threshold has not changed, so its partner may be this weak."""
_ANY_CLASS_COUNT = 100_000


@dataclass(frozen=True)
class Detection:
    name: ClassVar[str] = "detection"
    loss_is_share: ClassVar[bool] = True
    metric: ClassVar[str] = "F1 at IoU 0.5"
    reader: BoxReader
    class_names: Sequence[str]
    labels: Sequence[Boxes | None]

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.reader.boxes, self.reader.scores, self.reader.classes

    def metric_of(self, loss: float) -> float:
        return 1 - loss

    def judge(self, index: int, source: Tensors, candidate: Tensors) -> Outcome:
        want = self.reader.read(source, index, _NEARLY_CONFIDENT)
        got = self.reader.read(candidate, index, _NEARLY_CONFIDENT)
        sure_want, sure_got = want.above(_CONFIDENT), got.above(_CONFIDENT)
        lost = len(sure_want) - _count_matches(sure_want, got)
        added = len(sure_got) - _count_matches(sure_got, want)
        label = self.labels[index]
        return Outcome(
            changed=Ratio(lost + added, len(sure_want) + added),
            source_loss=_mistakes(sure_want, label),
            candidate_loss=_mistakes(sure_got, label),
            source_answer=self._spell(sure_want),
            candidate_answer=self._spell(sure_got),
            label="" if label is None else self._spell(label),
        )

    def _spell(self, boxes: Boxes) -> str:
        counts = Counter(boxes.classes.tolist()).most_common()
        names = {each: self.class_names[each] for each, _ in counts if 0 <= each < len(self.class_names)}
        return ", ".join(f"{count} {names.get(each, f'of class {each}')}" for each, count in counts) or "nothing"


def labelled_boxes(objects: Any, size: tuple[int, int], class_names: Sequence[str], sample: str) -> Boxes:
    """Read a label as Hugging Face's image folders write it. `size` is the image file's width and height."""
    try:
        assert isinstance(objects, Mapping)
        corners = np.array(objects["bbox"], np.float32).reshape(-1, 4)
        categories = objects.get("category", objects.get("categories"))
        assert len(categories) == len(corners)
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f'The label of {sample} is no set of boxes. In metadata.jsonl, give "objects": {{"bbox": [[x, y, width, '
            'height], ...], "category": [...]}, in pixels.'
        ) from error
    corners[:, 2:] += corners[:, :2]
    known = ClassNames(class_names, len(class_names) or _ANY_CLASS_COUNT)
    classes = np.array([known.index_of(each, sample) for each in categories], np.int64)
    return Boxes(corners / np.tile(size, 2), np.ones(len(corners), np.float32), classes)


def _count_matches(wanted: Boxes, offered: Boxes) -> int:
    """Give each wanted box, best first, the free box of its class that overlaps it most."""
    overlap = overlaps(wanted.corners, offered.corners) * (wanted.classes[:, None] == offered.classes)
    matches = 0
    for row in np.argsort(-wanted.scores, kind="stable"):
        if len(offered) and overlap[row].max() >= _SAME_BOX:
            overlap[:, overlap[row].argmax()] = 0
            matches += 1
    return matches


def _mistakes(found: Boxes, label: Boxes | None) -> Ratio:
    """Pooled over samples, this is one less the F1 score."""
    if label is None:
        return Ratio()
    boxes = len(found) + len(label)
    return Ratio(boxes - 2 * _count_matches(found, label), boxes)
