"""Decisions and selected rows may change on near ties, and nothing else may hide behind that."""

import numpy as np
import pytest

import lowcast
from tests.evaluate import heads
from tests.evaluate.heads import followed_by, headed
from tests.evaluate.test_kinds import INT8, detections, drawn, stored
from tests.models import graph, normal, rng


@pytest.fixture(autouse=True)
def only_verdicts(monkeypatch):
    """Finding where the damage starts would take most of the time."""
    monkeypatch.setattr("lowcast.api.compare.survey", lambda *_: lowcast.api.compare.Survey())


def verdict(model, candidate, data, **options):
    return lowcast.compare(model, candidate, data=data, **(options or INT8)).verdict


def passes_in_int8(model, data):
    lowered = lowcast.lower(model, precision="int8", data=data, widen=False)
    return lowered.verdict == "pass" and lowered.macs == {"int8": 1}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_without_a_partner_hides_no_nan(bad):
    model, draw = heads.class_offset_nms()
    text = "first = Slice(old, zero, one)  worse = Mul(first, bad)  new = Concat<axis=0>(old, worse)"
    assert verdict(model, followed_by(model, "y", text, one=[1], bad=bad), drawn(draw)) == "fail"


def test_one_confident_box_may_not_change_its_label():
    model, draw = detections()
    data = drawn(draw)
    text = "s0 = Shape(rows)  at = Slice(firsts, zero, s0)  new = Add(old, at)"
    relabelled = followed_by(model, "c", text, firsts=np.eye(24, dtype=np.int64)[:, :1])
    assert verdict(model, relabelled, data) == "fail"


def test_one_noisy_score_of_a_top_k_is_not_a_dropped_row():
    model, draw = headed("values, ids = TopK(z, k)", "float[4,10] values, int64[4,10] ids", k=[10])
    clipped = followed_by(model, "values", "new = Mul(old, gains)", gains=np.float32([0.95] + [1] * 9))
    assert verdict(model, clipped, drawn(draw)) == "pass"


def test_the_last_of_a_top_k_may_drop_out_only_for_a_close_rival():
    model = graph("(float[40] x) => (int64[20] ids) { s = Neg(x)  v, ids = TopK<largest=0>(s, k) }", k=[20])
    other = followed_by(model, "ids", "new = Add(old, step)", step=np.eye(20, dtype=np.int64)[19])
    scores = np.linspace(2, 1, 40, dtype=np.float32)
    assert verdict(model, other, {"x": scores}) == "pass"
    scores[20:] -= 3
    assert verdict(model, other, {"x": scores}) == "fail"


def test_names_and_flags_may_follow_a_selection():
    head = "values, ids = TopK(z, k)  y = Gather(names, ids)  top = ReduceMax(values)  sure = Greater(top, zero)"
    names = np.array([f"class {index}" for index in range(64)], object)
    model, draw = headed(head, "string[4,5] y, bool[1,1] sure", k=[5], names=names, zero=0.0)
    data = drawn(draw)
    assert passes_in_int8(model, data)
    assert verdict(model, followed_by(model, "ids", "new = Sub(old, one)", one=1), data) == "fail"


def test_decisions_are_followed_through_logic():
    head = "a = Greater(z, low)  b = Less(z, high)  y = And(a, b)"
    model, draw = headed(head, "bool[16,64] y", rows=16, low=0.0, high=2.0)
    data = drawn(draw)
    assert passes_in_int8(model, data)
    lost_row = followed_by(model, "y", "new = And(old, kept)", kept=np.arange(16)[:, None] != 3)
    assert verdict(model, lost_row, data) == "fail"


def test_a_prompt_beside_its_next_token_may_not_change():
    head = "token = ArgMax<axis=1>(z)  y = Concat<axis=1>(prompt, token)"
    model, draw = headed(head, "int64[4,21] y", prompt=rng.integers(0, 999, (4, 20)))
    data = drawn(draw)
    assert passes_in_int8(model, data)
    one_off = followed_by(model, "y", "new = Add(old, step)", step=np.eye(21, dtype=np.int64)[3])
    assert verdict(model, one_off, data) == "fail"


@pytest.mark.parametrize(
    ("ending", "outputs", "axis"),
    [
        ("y = Compress<axis=0>(z, keep)", "float[n,6] y", 0),
        ("y = Compress(best, keep)", "float[n] y", 0),
        ("y = NonZero(keep)", "int64[1,n] y", 1),
        ("each = Greater(z, bar)  y = NonZero(each)", "int64[2,n] y", 1),
        (
            "label = ArgMax<axis=1>(z)  at = NonZero(keep)  y = Gather(z, at)  c = Gather(label, at)",
            "float[1,n,6] y, int64[1,n,1] c",
            1,
        ),
    ],
)
def test_rows_near_a_threshold_may_come_and_go(ending, outputs, axis):
    head = f"best = ReduceMax<axes=[1], keepdims=0>(z)  keep = Greater(best, bar)  {ending}"
    model, draw = headed(head, outputs, rows=200, width=6, bar=1.0)
    data = drawn(draw)
    assert passes_in_int8(model, data)
    backwards = followed_by(model, "y", "new = Slice(old, last, end, axis, last)", last=[-1], end=[-999], axis=[axis])
    assert verdict(model, backwards, data) == "fail"
    blind_to_the_best = followed_by(model, "z", "far = Greater(old, top)  new = Where(far, low, old)", top=2.2, low=0.0)
    assert verdict(model, blind_to_the_best, data) == "fail"


def test_a_comparison_of_labels_is_not_one_of_scores():
    head = "best = ArgMax<axis=1, keepdims=0>(z)  spoken = Greater(best, blank)  y = Compress(best, spoken)"
    model, draw = headed(head, "int64[n] y, bool[200] spoken", rows=200, width=4, blank=0)
    data = drawn(draw)
    result = lowcast.lower(model, precision="int8", data=data, widen=False)
    assert result.verdict == "pass" and any("In spoken" in note for note in result.notes)
    backwards = followed_by(model, "y", "new = Slice(old, last, end, axis, last)", last=[-1], end=[-999], axis=[0])
    assert verdict(model, backwards, data) == "fail"


def test_rows_that_given_flags_keep_must_all_stay():
    model = graph("(float[99] x, bool[99] keep) => (float[n] y) { y = Compress(x, keep) }")
    shorter = followed_by(model, "y", "new = Slice(old, start, last)", start=[0], last=[-1])
    assert verdict(model, shorter, {"x": normal(99), "keep": np.ones(99, bool)}) == "fail"


def test_a_label_may_flip_on_a_near_tie_in_a_model_with_state():
    text = """(float[64,8] x, float[64,8] state) => (int64[64,1] y, float[64,8] next) {
        next = Add(x, state)  s = Identity(next)  y = ArgMax<axis=1>(s) }"""
    model = graph(text)
    steps = [{"x": normal(64, 8), "state": np.zeros((64, 8), np.float32)} for _ in range(8)]
    options = {**INT8, "state": {"state": "next"}}
    nudged = followed_by(model, "s", "new = Add(old, nudge)", nudge=normal(64, 8, scale=0.05))
    result = lowcast.compare(model, nudged, data=steps, **options)
    assert result.verdict == "pass" and any("decisions changed" in note for note in result.notes)
    assert verdict(model, followed_by(model, "y", "new = Add(old, one)", one=1), steps, **options) == "fail"


def test_a_bound_on_the_task_excuses_no_wrong_ids():
    model, draw = headed("y = Softmax(z)  ids = Shape(z)", "float[4,8] y, int64[2] ids", width=8)
    options = {"task": "classification", "min_agreement": 0.9}
    data = drawn(draw)
    assert verdict(model, model, data, **options) == "pass"
    assert verdict(model, followed_by(model, "ids", "new = Add(old, one)", one=1), data, **options) == "fail"


def test_a_lost_output_that_the_task_does_not_read_is_named():
    model, draw = headed("y = Softmax(z)  e = Identity(h)", "float[4,8] y, float[4,32] e", width=8)
    lost = followed_by(model, "e", "new = Sub(old, old)")
    result = lowcast.compare(model, lost, data=drawn(draw), task="classification", min_agreement=0.9)
    assert any(note.startswith("The output 'e' has only") for note in result.notes)


@pytest.mark.parametrize(("mask", "is_added"), [(-100, False), (-1000, True)])
def test_a_mild_mask_hides_no_logits(mask, is_added):
    logits, masked = normal(200, 50, scale=4), rng.random((200, 50)) < 0.5

    def with_mask(values):
        return np.where(masked, mask + values if is_added else mask, values).astype(np.float32)

    assert stored(with_mask(logits), with_mask(logits + normal(200, 50, scale=0.1))).verdict == "pass"
    assert stored(with_mask(logits), with_mask(0 * logits)).verdict == "fail"


def test_a_real_value_that_looks_like_a_mask_is_still_measured():
    want = normal(40, 4)
    want[:, 0] = normal(40, scale=0.1) - 122
    assert stored(want, want * np.float32([3, 1, 1, 1])).verdict == "fail"
