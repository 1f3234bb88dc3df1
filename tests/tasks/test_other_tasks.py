"""Embedding, CTC and detection, on models that hand on their input, so that each right figure can be worked out."""

import numpy as np
import pytest

import lowcast
from lowcast.evaluate.outcomes import Estimate, Ratio
from tests import models
from tests.models import graph, normal
from tests.tasks import folders


def pair(shape):
    """The source gives its input, and the candidate gives that plus an error, which is an input too."""
    ports = f"(float[{shape}] x, float[{shape}] error) => (float[{shape}] y)"
    return graph(f"{ports} {{ y = Identity(x) }}"), graph(f"{ports} {{ y = Add(x, error) }}")


def as_data(sources, candidates):
    return [{"x": x, "error": y - x} for x, y in zip(sources, candidates, strict=True)]


def test_an_embedding_keeps_its_neighbours():
    centres = normal(2, 16, scale=5)
    vectors = [centres[index % 2][None] + normal(1, 16, scale=0.1) for index in range(20)]
    moved = [vectors[1], *vectors[1:]]  # the first now lies in the other cluster
    labels = ["even", "odd"] * 10
    task = lowcast.compare(*pair("1,16"), data=as_data(vectors, moved), task="embedding", labels=labels).task
    assert (task.source, task.candidate, task.agreement) == pytest.approx((1, 0.95, 0.95))
    assert [each.sample for each in task.changed] == ["sample 0"]


def frames(text):
    return np.eye(5, dtype=np.float32)[["-ab|c".index(letter) for letter in text]][None] * 9


def test_ctc_collapses_repeats_and_counts_words():
    source, candidate = pair("1,t,5")
    files = {"vocab.json": {letter: index for index, letter in enumerate("-ab|c")}}
    folder = folders.write("ctc", files | {"model.onnx": source, "config.json": {"architectures": ["ToyForCTC"]}})
    data = as_data([frames("aa-a|bb"), frames("c-|ab--")], [frames("a--a||b"), frames("c-|a---")])
    task = lowcast.compare(folder, candidate, data=data, labels=["AA, b", "c c"]).task
    assert (task.name, task.metric) == ("ctc", "word error rate")
    assert (task.source, task.candidate, task.agreement) == (0.25, 0.25, 0.75)
    assert [(each.source, each.candidate) for each in task.changed] == [("c ab", "c a")]


CORNERS = np.float32([[10, 10, 30, 30], [40, 40, 60, 60], [11, 10, 31, 30], *[[0, 0, 5, 5]] * 9])
CENTRED = np.hstack([(CORNERS[:, :2] + CORNERS[:, 2:]) / 2, CORNERS[:, 2:] - CORNERS[:, :2]])


def class_scores(second):
    """Two objects, of classes 0 and 1. The third box is the first one again, and weaker."""
    scores = np.full((12, 2), 0.01, np.float32)
    scores[[0, 1, 2], [0, 1, 0]] = 0.9, second, 0.5
    return scores


def detr(scores):
    scores = scores * (np.arange(12) != 2)[:, None] + 1e-4  # it gives no object twice
    logits = np.log(np.hstack([scores, 1 - scores.sum(1, keepdims=True)]), dtype=np.float32)
    return {"logits": logits[None], "boxes": CENTRED[None] / 64}


LAYOUTS = {
    "yolov8": lambda scores: {"out": np.hstack([CENTRED, scores]).T[None]},
    "yolov5": lambda scores: {"out": np.hstack([CENTRED, np.ones((12, 1), np.float32), scores])[None]},
    "selected": lambda s: {"out": np.float32(np.column_stack([CORNERS, s.max(1), s.argmax(1)]))[:2]},
    "separate": lambda scores: {"boxes": CORNERS, "scores": scores.max(1), "classes": np.float32(scores.argmax(1))},
    "detr": detr,
}


def detector(outputs):
    shapes = ", ".join(f"float{list(array.shape)} {name}" for name, array in outputs.items())
    nodes = " ".join(f"{name} = Identity(fixed_{name})" for name in outputs)
    constants = {f"fixed_{name}": array for name, array in outputs.items()}
    return graph(f"(float[1,3,64,64] image) => ({shapes}) {{ {nodes} }}", **constants)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_detector_is_judged_by_its_boxes(layout):
    source, drifted, blind = (detector(LAYOUTS[layout](class_scores(score))) for score in (0.26, 0.24, 0.02))
    truth = {"bbox": [[10, 10, 20, 20], [40, 40, 20, 20]], "category": [0, 1]}
    given = {"data": {"image": normal(1, 3, 64, 64)}, "task": "detection", "labels": [truth], "min_agreement": 0.9}
    assert lowcast.compare(source, drifted, **given).verdict == "pass"
    result = lowcast.compare(source, blind, **given)
    assert result.verdict == "fail"
    assert (result.task.source, result.task.candidate, result.task.agreement) == pytest.approx((1, 2 / 3, 0.5))


def test_intervals_hold_the_truth_where_errors_come_in_clusters():
    """One sentence in ten loses half of its words."""
    held = []
    for _ in range(300):
        estimate = Estimate.of(Ratio(10 * (models.rng.random() < 0.1), 20) for _ in range(100))
        held.append(estimate.interval_of_share.low <= 0.05 <= estimate.interval_of_share.high)
    assert 0.9 <= np.mean(held) <= 0.99
