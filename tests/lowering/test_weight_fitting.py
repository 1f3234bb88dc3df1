"""Each method of fitting weights in blocks gains on unseen inputs, and none costs where it has nothing to gain."""

import numpy as np
import pytest

import lowcast
from lowcast.formats.blocks import as_codes, round_to_nearest
from lowcast.formats.format import Format
from lowcast.lowering.weights import sweep
from tests.models import graph, judged, mlp, normal, samples

METHODS = ["scale-search", "feedback", "refitting"]


def residual_stack(depth=4, width=64):
    blocks = " ".join(
        f"u{i} = MatMul(h{i}, up{i})  a{i} = Tanh(u{i})  d{i} = MatMul(a{i}, down{i})  h{i + 1} = Add(h{i}, d{i})"
        for i in range(depth)
    )
    text = f"(float[n,16] x) => (float[n,{width}] h{depth}) {{ h0 = MatMul(x, spread)  {blocks} }}"
    weights = {f"up{i}": normal(width, 2 * width, scale=width**-0.5) for i in range(depth)}
    weights |= {f"down{i}": normal(2 * width, width, scale=width**-0.5) for i in range(depth)}
    return graph(text, spread=normal(16, width, scale=0.2), **weights)


def unseen_db(model, data, unseen, **options):
    return judged(model, lowcast.lower(model, precision="int4", data=data, widen=False, **options).model, unseen)


@pytest.mark.parametrize("target", ["ort-cpu", "generic"])
def test_each_method_gains(target):
    model, data, unseen = residual_stack(), samples(x=(256, 16)), samples(x=(256, 16))
    figures = [unseen_db(model, data, unseen, target=target, skip=METHODS[count:]) for count in range(4)]
    assert (np.diff(figures) > [0.2, 3, 1]).all(), figures


def test_a_few_rows_without_structure_do_no_harm():
    model, data, unseen = mlp(3, 128), samples(h0=(8, 128)), samples(h0=(128, 128))
    assert unseen_db(model, data, unseen) > unseen_db(model, None, unseen) - 0.3


def test_weights_that_branches_share_are_fitted_too():
    text = """(float[n,16] x, bool[1] cached) => (float[n,64] y) { h = MatMul(x, spread)
        y = If(cached) <
          then_branch = later () => (float[n,64] y1) { y1 = MatMul(h, w) },
          else_branch = first () => (float[n,64] y0) { k = MatMul(h, w)  y0 = Neg(k) }> }"""
    model = graph(text, spread=normal(16, 64), w=normal(64, 64))
    data, unseen = ([{"x": normal(64, 16), "cached": np.array([i % 2 == 0])} for i in range(8)] for _ in range(2))
    assert unseen_db(model, data, unseen) > unseen_db(model, data, unseen, skip=["feedback"]) + 6


def test_an_interrupted_fit_goes_on_where_it_stopped(monkeypatch):
    model, options = residual_stack(3), {"precision": "int4", "data": samples(x=(64, 16)), "widen": False}
    whole = lowcast.lower(model, **options).model
    fit_stage, stages = sweep.Sweep._fit_stage, []

    def counted(self, streams, stage, so_far):
        stages.append(stage.data.name)
        if len(stages) == 4:
            raise KeyboardInterrupt
        return fit_stage(self, streams, stage, so_far)

    monkeypatch.setattr(sweep.Sweep, "_fit_stage", counted)
    with pytest.raises(KeyboardInterrupt):
        lowcast.lower(model, "out.onnx", **options)
    assert lowcast.lower(model, "out.onnx", **options).model == whole
    assert stages == ["h0", "a0", "h1", "a1", "a1", "h2", "a2"]


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("weights", [Format("int4", "block", 32), Format("int8", "block", 64)], ids=lambda f: f.type)
def test_scales_are_exact_in_a_byte_and_in_float16(weights, signed):
    matrix = normal(200, 24) * np.geomspace(0.02, 50, 24, dtype=np.float32)
    matrix[:, 3] = 0
    rounded = round_to_nearest(matrix, weights, signed=signed, search=weights.bits == 4)
    codes, units = as_codes(rounded.scales)
    assert np.array_equal(codes * units, rounded.scales)
    assert np.array_equal(np.delete(rounded.scales, 3, 1).astype(np.float16), np.delete(rounded.scales, 3, 1))
    assert (rounded.scales < 0).any() == signed
    assert (np.square(rounded.dequantised() - matrix).sum(0) <= 1.6 * weights.noise * np.square(matrix).sum(0)).all()
