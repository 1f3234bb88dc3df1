"""No damaged model passes, and every undamaged lowering does. The damage is done to the lowered model, so it must be
seen through that model's own noise and under its own tolerance.
"""

import copy

import numpy as np
import pytest

import lowcast
from benchmarks import judge
from tests import models
from tests.evaluate import heads
from tests.evaluate.heads import followed_by, zeroed_on

HEADS = [
    heads.features,
    heads.probabilities,
    heads.rectified,
    heads.scalar,
    heads.two_outputs,
    heads.scaled_columns,
    heads.labels,
    heads.thresholded,
    heads.top_five,
    heads.boxes_beside_scores,
    heads.masked_logits,
]


def damages_to_numbers(model, name, answers, data):
    """Yield a name and a damaged model for each way to damage an output of floats."""
    real = [np.where(answer > -1e4, answer, 0) for answer in answers]
    lines = np.concatenate([np.moveaxis(each, 1, -1).reshape(-1, each.shape[1]) for each in real])
    live = np.flatnonzero(((lines != 0).mean(0) > 0.4) & (np.abs(lines).max(0) > 0.3))
    channel = models.rng.choice(live)
    shape = (-1, *[1] * (real[0].ndim - 2))
    for what, factor in (("a dead channel", 0), ("a flipped channel", -1), ("a channel too large", 4)):
        gain = np.ones(lines.shape[1], np.float32)
        gain[channel] = factor
        yield what, followed_by(model, name, "new = Mul(old, factors)", factors=gain.reshape(shape))
    for factor in (0.5, 1.2, 10.0):
        yield f"{factor} times the scale", followed_by(model, name, "new = Mul(old, factor)", factor=factor)
    louder_half = np.argsort([np.square(each).mean() for each in real])[len(real) // 2 :]
    yield "a lost sample", zeroed_on(model, name, data[models.rng.choice(louder_half)])
    if lines.shape[1] > 1:
        order = np.roll(np.arange(lines.shape[1]), 1)
        yield "shifted channels", followed_by(model, name, "new = Gather<axis=1>(old, order)", order=order)


def damages(model, answers, data):
    for place, output in enumerate(model.graph.output):
        arrays = [answer[place] for answer in answers]
        if arrays[0].dtype == np.float32:
            yield from damages_to_numbers(model, output.name, arrays, data)
        elif arrays[0].dtype == bool:
            yield "an inverted mask", followed_by(model, output.name, "new = Not(old)")
        else:
            yield "shifted ids", followed_by(model, output.name, "new = Add(old, step)", step=1)
            yield "lost ids", zeroed_on(model, output.name, data[models.rng.integers(len(data))])
    if [output.name for output in model.graph.output] == ["a", "b"]:
        swapped = copy.deepcopy(model)
        for node in swapped.graph.node:
            for ports in (node.input, node.output):
                ports[:] = [{"a": "b", "b": "a"}.get(name, name) for name in ports]
        yield "swapped outputs", swapped


def check(head, precision, target="generic", count=40):
    source, draw = head()
    lowering = lowcast.lower(source, precision=precision, target=target, data=[draw() for _ in range(16)])
    assert lowering.verdict == "pass", lowering.failures
    assert "float32" not in lowering.macs  # no false alarm made the search give anything up
    lowered, unseen = lowering.model, [draw() for _ in range(count)]
    undamaged = lowcast.compare(source, lowered, data=unseen)
    assert undamaged.verdict == "pass", undamaged.failures
    tried = dict(enumerate(damages(lowered, judge.run(source, unseen), unseen)))
    passed = [what for what, model in tried.values() if lowcast.compare(source, model, data=unseen).verdict != "fail"]
    assert tried and passed == []


@pytest.fixture(autouse=True)
def only_verdicts(monkeypatch):
    """Finding where the damage starts would take most of the time."""
    monkeypatch.setattr("lowcast.api.compare.survey", lambda *_: lowcast.api.compare.Survey())


@pytest.mark.parametrize("head", HEADS)
def test_no_damage_to_an_int8_model_passes(head):
    check(head, "int8")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("head", HEADS)
def test_no_damage_to_a_16_bit_model_passes(head, precision):
    check(head, precision)
