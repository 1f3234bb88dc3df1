"""Calibration's methods for inputs that one plain 8-bit grid serves badly, and what it spends on many samples."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lowcast
from benchmarks import judge
from lowcast.formats.grids import Grid
from lowcast.lowering.calibration import calibrate
from lowcast.lowering.calibration.channels import Channels
from lowcast.lowering.calibration.gptq import _cholesky
from lowcast.lowering.calibration.lattice import lattice_fit
from lowcast.plan import Choice
from tests.lowering.test_integer import LAYERS, layer_case, quantised
from tests.models import graph, judged, mlp, normal, op_types, rng, samples


def channels_of(*arrays):
    channels = Channels()
    for array in arrays:
        channels.add(array.astype(np.float32))
    return channels


def pixels(*shape, darkest=0, brightest=255):
    levels = rng.integers(darkest, brightest + 1, (*shape, 3))
    return ((levels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.3, 0.5]).astype(np.float32)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("darkest", "brightest"), [(0, 255), (30, 200), (1, 255)])
def test_normalised_pixels_are_rounded_without_error(symmetric, darkest, brightest):
    first, second, unseen = (pixels(2000, darkest=darkest, brightest=brightest) for _ in range(3))
    fit = lattice_fit(channels_of(first, second), symmetric=symmetric)
    grid = Grid.covering(fit.low, fit.high, np.int8, symmetric=symmetric)
    rounded = grid.dequantise(grid.quantise((unseen - fit.shift) / fit.factor))
    np.testing.assert_allclose(rounded * fit.factor + fit.shift, unseen, atol=1e-4)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: normal(2000, 3),
        lambda: pixels(2000, brightest=1023),
        lambda: pixels(2000, brightest=3),
        lambda: pixels(2000) ** 3,
        lambda: pixels(2000) * [1, 1, 0],
    ],
)
def test_other_values_have_no_lattice(draw):
    assert lattice_fit(channels_of(draw(), draw()), symmetric=False) is None


def test_a_patch_embedding_reads_its_image_exactly():
    weights = np.sign(normal(8, 3, 4, 4))  # which 8 bits hold exactly too
    model = graph("(float[1,3,32,32] x) => (float[1,8,8,8] y) { y = Conv<strides=[4,4]>(x, w) }", w=weights)

    def draw():
        return {"x": (rng.integers(0, 256, (1, 3, 32, 32)) / 127.5 - 1).astype(np.float32)}

    assert quantised(model, draw, skip=["smoothing"])[1] < 55
    assert quantised(model, draw)[1] > 80


def test_what_becomes_a_key_is_not_clipped():
    text = """(float[t,16] x, float[t,16] z) => (float[t,t] y) {
        q = MatMul(z, w)  k = MatMul(x, v)  t = Transpose(k)  y = MatMul(q, t) }"""
    model = graph(text, w=normal(16, 16), v=normal(16, 16))
    data = [dict.fromkeys("xz", rng.laplace(size=(600, 16)).astype(np.float32)) for _ in range(16)]
    options = {"precision": "int8", "widen": False, "skip": ["smoothing", "refinement"]}
    ranges = lowcast.lower(model, data=data, **options).plan.ranges
    assert ranges["x"].high - ranges["x"].low > 1.15 * (ranges["z"].high - ranges["z"].low)


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_reads_a_split_input(name):
    model, draw = layer_case(name)
    data = [draw() for _ in range(4)]
    plan = lowcast.lower(model, precision="int8", data=data, widen=False, skip=["smoothing", "refinement"]).plan
    coarse = replace(plan.ranges["x"], low=-400.0, high=400.0)
    one, two = (
        lowcast.lower(model, plan=replace(plan, ranges={"x": replace(coarse, split=split)})).model
        for split in (False, True)
    )
    assert judged(model, one, data) < 20
    assert judged(model, two, data) > 35


def fine_detail(width=128):
    """A small first layer needs a fine part of its input, which 8 bits cannot hold beside the coarse part."""
    text = f"""(float[n,16] x) => (float[n,{width}] y) {{
        sum = ReduceSum(x, last)  big = Mul(sum, gain)  both = Add(x, big)
        fine = MatMul(both, difference)  t = Tanh(fine)  h = MatMul(t, w)  y = MatMul(h, v) }}"""
    difference = np.eye(16, dtype=np.float32) - np.roll(np.eye(16, dtype=np.float32), 1, 0)
    model = graph(text, last=[1], gain=20.0, difference=difference, w=normal(16, width), v=normal(width, width))
    return model, lambda: {"x": normal(32, 16)}


@pytest.mark.parametrize("options", [{}, {"target": "tensorrt"}, {"rest": "fp16"}], ids=str)
def test_a_cheap_and_noisy_layer_is_split(options):
    model, draw = fine_detail()
    result, decibels = quantised(model, draw, widen=False, **options)
    assert decibels > quantised(model, draw, widen=False, skip=["splitting"], **options)[1] + 10
    assert judge.mac_shares(result.model, draw()) == {"int8": 1}
    assert (
        "Refinement split 1 activation into two 8-bit parts, which adds up to 1.4% to the multiply-adds."
        in result.notes
    )


def test_a_costly_layer_is_left_to_the_search():
    result, _ = quantised(*fine_detail(width=32), widen=False)
    assert (result.verdict, op_types(result.model).count("MatMul")) == ("fail", 3)


def test_a_split_is_replayed_and_goes_when_its_layer_is_widened():
    model, draw = fine_detail()
    plan = lowcast.lower(model, "first.onnx", precision="int8", data=[draw() for _ in range(8)]).plan
    again = lowcast.lower(model, "again.onnx", plan="first.plan.json")
    assert Path("first.onnx").read_bytes() == Path("again.onnx").read_bytes()
    assert op_types(again.model).count("MatMul") == 4
    widened = lowcast.lower(model, plan=replace(plan, nodes={"fine_MatMul": Choice("int16")}))
    assert op_types(widened.model).count("MatMul") == 3


def test_small_probabilities_beside_a_large_one_are_kept():
    text = """(float[8,400] s, float[400,2] v) => (float[8,400] y) {
        p = Softmax<axis=-1>(s)  mixed = MatMul(p, v)  h = MatMul(mixed, w)  y = MatMul(h, u) }"""
    model = graph(text, w=normal(2, 64), u=normal(64, 400))

    def draw():
        scores = normal(8, 400, scale=0.3)
        scores[:, 0] = 6.5  # so that each of the others is under half a step
        return {"s": scores, "v": normal(400, 2) + normal(1, 2, scale=3)}

    assert quantised(model, draw, widen=False, skip=["splitting"])[1] < 15
    assert quantised(model, draw, widen=False)[1] > 30


def test_a_heavy_model_is_calibrated_on_samples_from_all_over_the_data(monkeypatch):
    data = [{"h0": each["h0"] + index} for index, each in enumerate(samples(80, h0=(4, 16)))]
    options = {"precision": "int8", "data": data, "widen": False, "skip": ["smoothing", "refinement"]}
    assert not any("calibration read" in note for note in lowcast.lower(mlp(), **options).notes)
    monkeypatch.setattr(calibrate, "_MOST_MACS", 1)
    result = lowcast.lower(mlp(), **options)
    assert any("calibration read 32 of the samples" in note for note in result.notes)
    assert result.plan.ranges["h0"].most > 75


@pytest.mark.parametrize("size", [1, 64, 150])
def test_the_factor_by_panels_is_cholesky_s(size):
    rows = normal(2, 3 * size, size)
    matrices = rows.swapaxes(1, 2) @ rows
    np.testing.assert_allclose(_cholesky(matrices), np.linalg.cholesky(matrices), atol=1e-3)


def test_dynamic_int8_is_smoothed_too():
    sizes = np.geomspace(0.01, 10, 32, dtype=np.float32)
    model = graph("(float[n,32] x) => (float[n,24] y) { y = MatMul(x, w) }", w=normal(32, 24) / sizes[:, None])

    def decibels(**options):
        data = [{"x": normal(16, 32) * sizes} for _ in range(12)]
        result = lowcast.lower(model, precision="int8-dynamic", data=data[:8], widen=False, **options)
        return judged(model, result.model, data[8:])

    assert decibels() > decibels(skip=["smoothing"]) + 10


def test_a_layer_whose_input_is_split_gives_up_the_smoothing_that_costs_its_weights():
    text = """(float[n,32] x) => (float[n,192] y) {
        a = MatMul(x, w)  n = LpNormalization(a)  h = MatMul(n, v)  y = MatMul(h, u) }"""
    model = graph(text, w=normal(32, 32), v=normal(32, 192), u=normal(192, 192))

    def draw():
        x = normal(64, 32)
        x[0, 0] = 3000  # one massive activation, in one token
        return {"x": x}

    unsplit, before = quantised(model, draw, widen=False, skip=["splitting"])
    split, after = quantised(model, draw, widen=False)
    assert split.plan.smoothing["a_MatMul"].factor.max() < unsplit.plan.smoothing["a_MatMul"].factor.max() / 2
    assert after > before + 6


@pytest.mark.parametrize("rows", [2, 6])
def test_no_shift_is_fitted_to_a_handful_of_rows(rows):
    model = graph("(float[n,128] x) => (float[n,128] y) { y = MatMul(x, w) }", w=normal(128, 128, scale=0.1))
    result = lowcast.lower(model, precision="int8", data=samples(rows, x=(1, 128)), widen=False)
    assert judged(model, result.model, samples(1, x=(200, 128))) > 25
