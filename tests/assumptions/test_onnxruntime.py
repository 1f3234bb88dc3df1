"""What the emulator relies on in ONNX Runtime."""

import numpy as np
import onnx
import pytest

from benchmarks import judge
from tests.models import graph


def test_float16_overflow_is_hidden_on_the_cpu():
    """The reason for an emulator."""
    model = graph("(float16[1] x) => (float16[1] y) { sq = Mul(x, x)  y = Div(sq, x) }")
    feed = [{"x": np.array([300], np.float16)}]
    if np.isinf(judge.run(model, feed)[0][0]):
        pytest.skip("this ONNX Runtime rounds between float16 nodes")
    assert np.isinf(judge.run(judge.strict(model), feed)[0][0])


@pytest.mark.parametrize(("narrow", "rounded"), [(onnx.TensorProto.FLOAT16, 257), (onnx.TensorProto.BFLOAT16, 256)])
def test_a_pair_of_casts_survives_with_optimisations_off(narrow, rounded):
    text = f"(float[1] x) => (float[1] y) {{ a = Abs(x)  b = Cast<to={narrow}>(a)  c = Cast<to=1>(b)  y = Neg(c) }}"
    assert judge.run(graph(text), [{"x": np.array([256.9], np.float32)}])[0][0] == -rounded
