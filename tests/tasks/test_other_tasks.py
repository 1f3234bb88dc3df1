"""Embedding, CTC and detection, on models that hand on their input, so that each right figure can be worked out."""

from pathlib import Path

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


@pytest.mark.parametrize(("mode", "kept"), [("cls_token", True), ("lasttoken", False)])
def test_tokens_are_pooled_as_the_folder_says(mode, kept):
    source, candidate = pair("1,3,16")
    folder = folders.write("st", {"model.onnx": source, "1_Pooling/config.json": {f"pooling_mode_{mode}": True}})
    tokens = [normal(1, 3, 16) for _ in range(20)]
    last_negated = [each * np.float32([[1], [1], [-1]]) for each in tokens]
    task = lowcast.compare(folder, candidate, data=as_data(tokens, last_negated), task="embedding").task
    assert task.agreement == int(kept)


def test_a_sentence_transformers_folder_keeps_its_later_layers():
    text = "(int64[b,t] input_ids) => (float[b,t,8] last_hidden_state) { last_hidden_state = Gather(table, input_ids) }"
    files = {
        "onnx/model.onnx": graph(text, table=normal(64, 8)),
        "config.json": {"architectures": ["ToyForMaskedLM"]},
        "tokenizer.json": folders.tokenizer(),
        "modules.json": [{"path": ""}, {"path": "2_Dense"}],
        "2_Dense/model.safetensors": "needed",
        "model.safetensors": "the graph's weights again",
    }
    Path("text.txt").write_text("\n".join(folders.sentence(4) for _ in range(8)))
    result = lowcast.lower(folders.write("st", files), "out", precision="fp16", data="text.txt")
    assert result.task.name == "embedding"
    assert list(Path("out").rglob("*.safetensors")) == [Path("out/2_Dense/model.safetensors")]


@pytest.mark.parametrize("shape", [(1, 1, 40, 40), (1, 1, 40, 48), (1, 40, 48, 1)])
def test_a_mask_is_judged_where_it_says_yes(shape):
    """The object covers 20 pixels of some 2,000, and the candidate finds 5 of them."""
    source, candidate = np.full((2, np.prod(shape)), -4, np.float32)
    source[:20], candidate[:5] = 4, 4
    data = as_data([source.reshape(shape)], [candidate.reshape(shape)])
    given = {"data": data, "task": "classification", "labels": [(source > 0).astype(int)], "min_agreement": 0.9}
    result = lowcast.compare(*pair(",".join(map(str, shape))), **given)
    assert (result.verdict, result.task.agreement, result.task.source, result.task.candidate) == ("fail", 0.25, 1, 0.25)


@pytest.mark.parametrize("axis", [1, 3])
def test_a_map_of_classes_is_read_in_either_layout(axis):
    source = normal(1, 40, 48, 3)
    candidate = source.copy()
    candidate[:, :10] *= -1
    source, candidate = (np.moveaxis(each, 3, axis) for each in (source, candidate))
    sides = pair(",".join(map(str, source.shape)))
    task = lowcast.compare(*sides, data=as_data([source], [candidate]), task="classification").task
    assert (task.answers, task.agreement) == (40 * 48, 0.75)


def test_a_model_of_several_labels_that_gives_none_keeps_no_answer():
    source, candidate = pair("1,50")
    config = {
        "architectures": ["ToyForSequenceClassification"],
        "problem_type": "multi_label_classification",
        "id2label": {index: f"topic {index}" for index in range(50)},
    }
    folder = folders.write("topics", {"model.onnx": source, "config.json": config})
    logits = list(np.eye(50, dtype=np.float32)[:4, None] * 8 - 4)
    result = lowcast.compare(
        folder, candidate, data=as_data(logits, [np.full_like(logits[0], -4)] * 4), min_agreement=0.95
    )
    assert (result.verdict, result.task.agreement) == ("fail", 0)
    assert (result.task.changed[1].source, result.task.changed[1].candidate) == ("topic 1", "nothing")


def test_a_regression_is_not_judged_by_its_sign():
    source, candidate = pair("1,1")
    config = {"architectures": ["ToyForSequenceClassification"], "problem_type": "regression"}
    folder = folders.write("stars", {"model.onnx": source, "config.json": config})
    stars = list(np.float32([1, 2, 4, 5]).reshape(4, 1, 1))
    given = {"data": as_data(stars, stars[::-1]), "min_agreement": 0.99}
    with pytest.raises(lowcast.InputError, match="Give --task"):
        lowcast.compare(folder, candidate, **given)
    notes = lowcast.compare(folder, candidate, task="classification", **given).notes
    assert any("answers '1' on every sample" in note for note in notes)


def test_a_drop_against_labels_that_the_source_misses_is_doubted():
    logits = list(np.eye(3, dtype=np.float32)[:, None])
    given = {"data": as_data(logits, logits), "task": "classification", "max_drop": 0.01}
    for labels, is_doubted in (([1, 2, 0], True), ([0, 1, 2], False)):
        notes = lowcast.compare(*pair("1,3"), labels=labels, **given).notes
        assert any("own accuracy is 0.0%" in note for note in notes) == is_doubted


def test_an_output_that_the_task_does_not_read_is_named():
    ports = "(float[1,3] x) => (float[1,3] logits, float[1,3] age)"
    source, candidate = (graph(f"{ports} {{ logits = Identity(x)  age = {op}(x) }}") for op in ("Identity", "Neg"))
    given = {"data": models.samples(4, x=(1, 3)), "task": "classification", "min_agreement": 0.9}
    assert any("does not read 'age' (-6.0 dB)" in note for note in lowcast.compare(source, candidate, **given).notes)
    assert lowcast.compare(source, candidate, min_sqnr=20, **given).verdict == "fail"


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


def test_a_detector_may_select_another_number_of_boxes():
    text = """(float[1,12,4] corners, float[1,1,12] all_scores) => (float[n,4] boxes, float[n] scores) {
        kept = NonMaxSuppression(corners, all_scores, most, overlap, least)  rows = Gather<axis=1>(kept, two)
        table = Squeeze(corners, first)  boxes = Gather(table, rows)
        line = Squeeze(all_scores, both)  scores = Gather(line, rows) }"""
    constants = {"most": [12], "overlap": 0.5, "two": np.int64(2), "first": [0], "both": [0, 1]}
    source, stricter, blind = (graph(text, least=least, **constants) for least in (0.001, 0.1, 0.95))
    data = {"corners": CORNERS[None], "all_scores": class_scores(0.6).max(1)[None, None]}
    results = [
        lowcast.compare(source, each, data=data, task="detection", min_agreement=0.9) for each in (stricter, blind)
    ]
    assert [(each.verdict, each.task.agreement) for each in results] == [("pass", 1), ("fail", 0)]


def test_intervals_hold_the_truth_where_errors_come_in_clusters():
    """One sentence in ten loses half of its words."""
    held = []
    for _ in range(300):
        estimate = Estimate.of(Ratio(10 * (models.rng.random() < 0.1), 20) for _ in range(100))
        held.append(estimate.interval_of_share.low <= 0.05 <= estimate.interval_of_share.high)
    assert 0.9 <= np.mean(held) <= 0.99
