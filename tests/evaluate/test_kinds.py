"""Each kind of output is judged as that kind, and the failure is named."""

from pathlib import Path

import numpy as np
import pytest

import lowcast
from benchmarks import judge
from tests.evaluate import heads
from tests.evaluate.heads import followed_by, headed, zeroed_on
from tests.models import graph, normal, on_disk, rng

INT8 = {"min_cosine": 0.99}


def drawn(draw, count=8):
    return [draw() for _ in range(count)]


def noisy(array, decibels):
    return array + normal(*array.shape, scale=np.sqrt(np.mean(array**2)) * 10 ** (-decibels / 20))


def stored(want, got, **tolerance):
    return lowcast.compare({"y": want}, {"y": got}, **(tolerance or INT8))


def part_db(source, lowered, data, part):
    """The SQNR of a part of the first output, measured by none of lowcast's code."""
    sides = (
        [[part(outputs[0], sample)] for outputs, sample in zip(judge.run(each, data), data, strict=True)]
        for each in (source, lowered)
    )
    return judge.agreement(*sides)[0]


@pytest.mark.parametrize("depth", [0, 30])
def test_the_search_keeps_a_detectors_scores(depth):
    model, draw = heads.boxes_beside_scores()
    for _ in range(depth):  # so that sensitivity is measured in several blocks
        model = followed_by(model, "p", "new = Relu(old)")
    data = drawn(draw)
    unsearched = lowcast.lower(model, precision="int8", target="npu", data=data, widen=False)
    assert unsearched.verdict == "fail" and unsearched.sqnr_db > 40
    assert "y[:, 4:8] has 0.0 dB" in unsearched.failures[0]
    searched = lowcast.lower(model, precision="int8", target="npu", data=data)
    assert searched.verdict == "pass" and "float32" not in searched.macs
    assert part_db(model, searched.model, drawn(draw), lambda y, _: y[:, 4:]) > 20


@pytest.mark.parametrize("never", [-1e9, -1e4, -1e3, -np.inf])
def test_masked_logits_are_judged_without_their_mask(never):
    model, draw = heads.masked_logits(never)
    unrelated, _ = heads.masked_logits(never)
    data = drawn(draw)
    assert lowcast.compare(model, unrelated, data=data, **INT8).verdict == "fail"
    assert lowcast.lower(model, precision="int8", target="npu", data=data, widen=False).verdict == "fail"
    result = lowcast.lower(model, precision="int8", data=data)
    assert result.verdict == "pass"
    assert result.sqnr_db == pytest.approx(part_db(model, result.model, data, lambda y, x: y[x["allowed"]]), abs=2)


def test_the_search_keeps_masked_logits_from_sharing_a_scale_with_their_mask():
    model, draw = headed("y = Where(allowed, z, never)", "float[4,64] y", allowed=rng.random(64) < 0.8, never=-1e9)
    result = lowcast.lower(model, precision="int8", target="npu", data=drawn(draw))
    assert result.verdict == "pass" and result.macs["int8"] > 0.3
    assert part_db(model, result.model, drawn(draw), lambda y, _: y[:, judge.run(model, [draw()])[0][0][0] > -99]) > 20


@pytest.mark.parametrize(("becomes", "verdict"), [(-1e4, "pass"), (-np.inf, "pass"), (-5, "fail"), (np.nan, "fail")])
def test_a_mask_must_stay_a_mask(becomes, verdict):
    logits, masked = normal(8, 50), rng.random((8, 50)) < 0.3
    assert stored(logits - 1e9 * masked, np.where(masked, becomes, logits)).verdict == verdict


def test_large_values_that_vary_are_no_mask():
    want = normal(40, 8)
    want[:, 0] = rng.uniform(-9e5, -1e5, 40)
    assert stored(want, want * np.float32([0.5] + [1] * 7)).verdict == "fail"


def test_equal_boxes_may_swap_places():
    model, draw = heads.class_offset_nms()
    data = drawn(draw, 16)
    result = lowcast.lower(model, precision="fp16", data=data)
    assert result.verdict == "pass" and result.macs["float16"] > 0.9
    reversed_rows = followed_by(model, "y", "new = Slice(old, last, end, axis, last)", last=[-1], end=[-99], axis=[0])
    assert lowcast.compare(model, reversed_rows, data=data).verdict == "pass"
    without_last = followed_by(model, "y", "new = Slice(old, zero, last)", last=[-1])
    assert "the selection of y" in lowcast.compare(model, without_last, data=data, min_sqnr=40).failures[0]
    assert lowcast.compare(model, zeroed_on(model, "y", data[3]), data=data, **INT8).verdict == "fail"


def detections():
    """Boxes, scores and labels as three outputs, with a count."""
    model, draw = heads.class_offset_nms()
    text = """(float[24,16] x) => (float[k,4] b, float[k,1] s, int64[k,1] c, int64[1] n) {
        b = Gather(boxes, rows)  s = Gather(best, rows)  c = Gather(label, rows)  n = Shape(rows) }"""
    tail = graph(text).graph
    model.graph.node.extend(tail.node)
    del model.graph.output[:]
    model.graph.output.extend(tail.output)
    return model, draw


def test_outputs_of_one_selection_are_permuted_together():
    model, draw = detections()
    data = drawn(draw)

    def reversing(*names):
        changed = followed_by(model, "picked", "new = Identity(old)", last=[-1], end=[-99], axis=[0])
        for name in names:
            changed = followed_by(changed, name, "new = Slice(old, last, end, axis, last)")
        return lowcast.compare(model, changed, data=data, **INT8).verdict

    assert [reversing(*"bsc"), reversing(*"bs"), reversing("b")] == ["pass", "fail", "fail"]
    assert (
        lowcast.compare(model, followed_by(model, "n", "new = Add(old, one)", one=1), data=data, **INT8).verdict
        == "fail"
    )
    assert lowcast.lower(model, precision="fp16", data=data).macs == {"float16": 1}


def test_a_sort_may_reorder_only_near_ties():
    model, draw = headed("values, ids = TopK(z, k)", "int64[4,64] ids", k=[64])
    data = drawn(draw)
    assert lowcast.lower(model, precision="int8", data=data).macs == {"int8": 1}
    rotated = followed_by(model, "ids", "new = Gather<axis=1>(old, order)", order=np.roll(np.arange(64), 1))
    assert "not all were near ties" in lowcast.compare(model, rotated, data=data, **INT8).failures[0]


def test_large_ids_must_match_exactly():
    model = graph("(int64[50] x) => (int64[50] y) { y = Add(x, first) }", first=1_000_000)
    one_off = followed_by(model, "y", "new = Add(old, step)", step=np.eye(50, dtype=np.int64)[7])
    result = lowcast.compare(model, one_off, data={"x": np.arange(50)}, **INT8)
    assert (result.verdict, result.failures) == ("fail", ("In y, 1 of 50 values changed, and none may.",))
    assert stored(np.ones(999, bool), np.arange(999) > 0).verdict == "fail"


def test_a_label_may_flip_only_on_a_near_tie():
    model = graph(
        "(float[n,3] x) => (int64[n] y) { s = Add(x, bias)  y = ArgMax<axis=1, keepdims=0>(s) }",
        bias=np.zeros(3, np.float32),
    )
    nudged = followed_by(model, "s", "new = Add(old, nudge)", nudge=np.float32([0, 0.002, 0]))
    clear = np.tile(np.float32([2, 1, 0]), (500, 1))
    tie = {"x": np.vstack([clear, np.float32([2, 1.999, 0])])}
    assert judge.run(nudged, [tie])[0][0][-1] == 1
    assert lowcast.compare(model, nudged, data=tie, min_sqnr=40).verdict == "pass"
    wrong = followed_by(model, "y", "new = Add(old, step)", step=np.eye(501, dtype=np.int64)[7])
    assert "not all were near ties" in lowcast.compare(model, wrong, data=tie, min_sqnr=40).failures[0]


def test_ids_among_floats_are_still_ids():
    head = "best = ArgMax<axis=1>(z)  id = Add(best, first)  real = Cast<to=1>(id)  y = Concat<axis=1>(z, real)"
    model, draw = headed(head, "float[4,65] y", first=1000)
    data = drawn(draw)
    assert lowcast.lower(model, precision="int8", data=data).macs == {"int8": 1}
    shifted = followed_by(model, "y", "new = Add(old, step)", step=np.eye(65, dtype=np.float32)[64])
    assert "the ids of y" in lowcast.compare(model, shifted, data=data, **INT8).failures[0]


def test_a_cosine_does_not_pass_the_wrong_scale():
    model, draw = heads.features()
    data = drawn(draw)
    lowered = lowcast.lower(model, precision="int8", data=data).model
    result = lowcast.compare(model, followed_by(lowered, "y", "new = Mul(old, ten)", ten=10.0), data=data)
    assert result.verdict == "fail" and result.cosine > 0.999
    assert result.failures[0] == "y is 10 times as large as the reference's."


def test_one_sample_in_a_hundred_is_named_by_every_command(cli):
    model, draw = heads.scaled_columns()
    data = drawn(draw, 100)
    lowered = lowcast.lower(model, precision="int8", data=data[:8]).model
    source, folder = on_disk(model, data)
    damaged, _ = on_disk(zeroed_on(lowered, "y", data[37]), stem="damaged")
    for words in (("compare", source, damaged), ("diagnose", damaged, "--reference", source, "-o", "found")):
        code, printed = cli(*words, "--data", folder, "--report", "page.html")
        assert code == 1 and "037.npz, y" in " ".join(printed.split())
        assert "is lost: it has 0.0 dB" in Path("page.html").read_text()


def test_one_row_of_a_stored_batch_is_named():
    want = normal(100, 16)
    got = noisy(want, 30)
    assert stored(want, got).verdict == "pass"
    got[37] = 0
    assert stored(want, got).failures[0].startswith("y[37] is lost")


def test_segments_are_found_on_an_open_axis():
    text = """(float[n,8] a, float[m,8] b) => (float[8,k] y) {
        loud = Mul(a, gain)  quiet = Neg(b)  both = Concat<axis=0>(loud, quiet)  y = Transpose(both) }"""
    model = graph(text, gain=500.0)
    data = [{"a": normal(rng.integers(2, 9), 8), "b": normal(rng.integers(2, 9), 8)} for _ in range(8)]
    damaged = followed_by(model, "quiet", "new = Abs(old)")
    assert "'quiet' in y" in lowcast.compare(model, damaged, data=data, min_sqnr=40).failures[0]


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("scales", [[100] * 11 + [1], [1, 30] * 6, np.geomspace(1e3, 1e-3, 12)])
def test_fields_are_found_on_any_axis(axis, scales):
    scales = np.expand_dims(np.float32(scales), [each for each in range(3) if each != axis])
    want = normal(12, 12, 12) * scales
    assert stored(want, want + normal(12, 12, 12, scale=0.05) * scales).verdict == "pass"
    assert stored(want, noisy(want, 35)).failures[0].startswith("By itself")


def quiet_but_no_field():
    logits = normal(64, 200) + np.linspace(0, -20, 200, dtype=np.float32)
    yield "rare classes", np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    yield "nearly dead units", np.maximum(normal(400, 64) + np.linspace(1, -3.5, 64, dtype=np.float32), 0)
    yield "a few strays", normal(50, 384) * np.where(np.arange(384) % 100 == 27, 1e-7, 1).astype(np.float32)
    yield "a logit near zero", normal(50, 6, scale=0.1) + np.float32([4, -3, 5, 0, -6, 3])


def test_what_is_quiet_by_chance_is_no_field():
    assert [what for what, want in quiet_but_no_field() if stored(want, noisy(want, 25)).verdict != "pass"] == []


def test_a_quiet_sample_is_not_a_lost_one():
    model, draw = heads.features()
    data = drawn(draw, 16)
    data[5]["x"] *= 1e-3
    result = lowcast.lower(model, precision="int8", data=data, widen=False)
    assert part_db(model, result.model, data[5:6], lambda y, _: y) < 3
    assert lowcast.compare(model, result.model, data=data).verdict == "pass"


def test_a_sample_may_have_no_detections():
    model, draw = detections()
    data = [*drawn(draw), {"x": np.zeros((24, 16), np.float32)}]
    assert judge.run(model, data[-1:])[0][0].shape == (0, 4)
    assert lowcast.lower(model, precision="fp16", data=data).macs == {"float16": 1}
    ignoring_input = followed_by(model, "logits", "new = Mul(old, nought)", nought=0.0)
    assert lowcast.compare(model, ignoring_input, data=data, **INT8).verdict == "fail"
    assert lowcast.compare(ignoring_input, model, data=data, **INT8).verdict == "fail"


def test_padded_detections_are_a_set_too():
    model, draw = heads.class_offset_nms()
    padding = "long = Concat<axis=0>(old, blank)  new = Slice(long, zero, hundred)"
    padded = followed_by(model, "y", padding, blank=np.zeros((100, 5), np.float32), hundred=[100])
    data = drawn(draw)
    reordered = followed_by(padded, "rows", "new = Slice(old, last, end, zero, last)", last=[-1], end=[-99])
    assert lowcast.compare(padded, reordered, data=data).verdict == "pass"
    halved = followed_by(padded, "rows", "new = Slice(old, zero, hundred, zero, step)", step=[2])
    assert lowcast.compare(padded, halved, data=data, **INT8).verdict == "fail"


def test_a_top_k_that_only_steers_does_not_make_an_output_a_set():
    head = "top, at = TopK(z, k)  gate = ReduceMean<axes=[1]>(top)  y = Mul(z, gate)"
    model, draw = headed(head, "float[4,64] y", k=[4])
    swapped = followed_by(model, "y", "new = Gather(old, order)", order=[1, 0, 2, 3])
    assert lowcast.compare(model, swapped, data=drawn(draw), **INT8).verdict == "fail"


def test_a_rare_flag_does_not_hide_in_the_background():
    model, draw = headed("high = Greater(z, two)  y = And(high, high)", "bool[16,64] y", rows=16, two=2.0)
    data = drawn(draw)
    assert 0 < np.mean(judge.run(model, data)) < 0.03
    assert lowcast.lower(model, precision="int8", data=data).macs == {"int8": 1}
    blind = followed_by(model, "y", "new = Xor(old, old)")
    assert lowcast.compare(model, blind, data=data, **INT8).verdict == "fail"


def test_narrow_integers_are_ids_unless_they_come_from_real_numbers():
    ids = graph("(int16[50] x) => (int16[50] y) { y = Add(x, first) }", first=np.int16(9000))
    pixels = graph("(float[50] x) => (uint8[50] y) { s = Mul(x, gain)  y = Cast<to=2>(s) }", gain=2.0)
    for model, given, dtype, verdict in ((ids, np.int16, np.int16, "fail"), (pixels, np.float32, np.uint8, "pass")):
        one_off = followed_by(model, "y", "new = Add(old, step)", step=np.eye(50, dtype=dtype)[7])
        assert lowcast.compare(model, one_off, data=np.arange(50, 100, dtype=given), **INT8).verdict == verdict


def test_noise_may_push_an_element_under_a_relu():
    before = normal(2000)
    assert stored(np.maximum(before, 0), np.maximum(noisy(before, 22), 0)).verdict == "pass"


def test_sensitivity_sees_a_shared_scale_however_far_away_the_concat_is():
    model, draw = heads.boxes_beside_scores()
    for _ in range(40):
        model = followed_by(model, "scores", "new = Reshape(old, shape)")
    result = lowcast.lower(model, precision="int8", target="npu", data=drawn(draw))
    guilty = [group.nodes for group in result.sensitivity if group.sqnr_db < 3]
    assert result.verdict == "pass" and ("pixels_Mul",) in guilty
