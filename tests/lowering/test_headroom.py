"""Where a few samples carry the noise, the search leaves a wider margin if that costs little."""

import numpy as np
import pytest

import lowcast
from tests.models import graph, normal


@pytest.mark.parametrize(("loudness", "is_widened"), [([1] * 16, False), ([3.4] + [0.1] * 15, True)])
def test_the_same_noise_is_widened_away_only_if_one_sample_carries_it(loudness, is_widened):
    text = """(float[64,32] x, float[1,256] a, float[1,256] b) => (float[64,256] y) {
        a1 = Mul(a, high)  a2 = Mul(a, nearly_high)  coarse = Sub(a1, a2)
        b1 = Mul(b, low)  b2 = Mul(b, nearly_low)  fine = Sub(b1, b2)
        both = Add(coarse, fine)  m = MatMul(x, w)  y = Add(m, both) }"""
    model = graph(text, w=normal(32, 256, scale=0.18), high=300.0, nearly_high=299.75, low=20.0, nearly_low=19.75)
    data = [{"x": normal(64, 32), "a": normal(1, 256), "b": normal(1, 256) * np.float32(each)} for each in loudness]
    result = lowcast.lower(model, precision="fp16", target="generic", data=data, min_sqnr=41)
    assert result.verdict == "pass" and result.macs == {"float16": 1} and "coarse_Sub" in result.plan.kept
    assert ("fine_Sub" in result.plan.kept) == is_widened
