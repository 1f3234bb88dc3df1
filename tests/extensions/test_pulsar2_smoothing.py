"""What `enable_smooth_quant` does where its factors fold into no layer."""

from dataclasses import replace

import numpy as np
import pytest

import lowcast
from benchmarks import judge
from lowcast.graph.load import load
from lowcast.graph.skeleton import to_proto
from lowcast.passes.apply import prepare
from tests.extensions.test_pulsar2_layers import EVERYTHING, build, stored_as
from tests.models import graph, normal

OUTLIER = np.float32([300] + [1] * 15)
WIDE_MUL = {"layer_name": "y_Mul", "data_type": "U16"}


def dense_residual():
    """The layer writes one huge channel, which is scaled down again after the Add."""
    text = """(float[1,24,16] x) => (float[1,24,16] y) {
        p = MatMul(x, w)  f = Add(p, b)  r = Add(f, x)  y = Mul(r, down) }"""
    return graph(text, w=normal(16, 16, scale=0.25) * OUTLIER, b=normal(16), down=1 / OUTLIER), (1, 24, 16)


def conv_residual():
    """Its channels and its last axis are equally long, so factors along the wrong one would still broadcast."""
    text = "(float[1,16,4,16] x) => (float[1,16,4,16] y) { f = Conv(x, w)  r = Add(x, f)  y = Mul(r, down) }"
    weight = normal(16, 16, 1, 1, scale=0.25) * OUTLIER.reshape(-1, 1, 1, 1)
    return graph(text, w=weight, down=1 / OUTLIER.reshape(-1, 1, 1)), (1, 16, 4, 16)


@pytest.mark.parametrize("make", [dense_residual, conv_residual])
def test_a_residual_add_survives_a_huge_channel_and_stays_in_8_bits(make):
    model, shape = make()
    assert build(model, shape, WIDE_MUL).cosine < 0.95
    result = build(model, shape, WIDE_MUL, enable_smooth_quant=True)
    assert result.cosine > 0.99 and not result.lowered.snapshot.in_float
    assert [stored_as(result.model, "r_Add", index) for index in (0, 1)] == ["uint8", "uint8"]
    assert any("added a Mul in U16" in note for note in result.notes)
    assert any("The operands of 'r_Add' were smoothed" in note for note in result.notes)

    data = [{"x": normal(*shape)}]
    smoothed = to_proto(prepare(load(model).model, result.lowered.plan))
    np.testing.assert_allclose(judge.run(smoothed, data)[0][0], judge.run(model, data)[0][0], atol=1e-4)
    replayed = lowcast.lower("m.onnx", plan="out/compiled.plan.json", target="npu").model
    np.testing.assert_array_equal(judge.run(replayed, data)[0][0], judge.run(result.model, data)[0][0])


def test_a_norm_with_a_second_reader_is_smoothed_by_an_added_mul():
    text = """(float[1,24,16] x) => (float[1,24,16] y, float[1,24,16] z) {
        n = LayerNormalization(x, gain)  y = MatMul(n, w)  z = Neg(n) }"""
    model = graph(text, gain=OUTLIER, w=normal(16, 16) / OUTLIER[:, None])
    wide = {"op_types": ["LayerNormalization", "Neg"], "data_type": "U16"}
    assert build(model, (1, 24, 16), wide).cosine < 0.95
    result = build(model, (1, 24, 16), wide, enable_smooth_quant=True)
    assert result.cosine > 0.99 and stored_as(result.model, "y_MatMul") == "uint8"


def test_nothing_is_added_for_layers_in_16_bits():
    result = build(*dense_residual(), EVERYTHING | {"data_type": "U16"}, enable_smooth_quant=True)
    assert sum(node.op_type == "Mul" for node in result.model.graph.node) == 1


def test_a_plan_that_smooths_another_add_as_a_residual_is_refused():
    model, shape = dense_residual()
    plan = build(model, shape, WIDE_MUL, enable_smooth_quant=True).lowered.plan
    with pytest.raises(lowcast.InputError, match="'f_Add' as a residual Add"):
        prepare(load(model).model, replace(plan, smoothing={"f_Add": plan.smoothing["r_Add"]}))
