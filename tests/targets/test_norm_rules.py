"""`inspect` names the Cast that ONNX Runtime would fuse into a spelled-out float16 norm."""

import numpy as np
import onnxruntime
import pytest

import lowcast
from tests.models import graph, normal

WIDE_RESIDUAL = "sum = Add(x, x)  h = Cast<to=10>(sum)"
NARROW_RESIDUAL = "narrow = Cast<to=10>(x)  h = Add(narrow, narrow)"


def half_norm(before=WIDE_RESIDUAL, after="y = Add(scaled, bias)", opset=17):
    text = f"""(float[1,4,32] x) => (float16[1,4,32] y) {{ {before}
        mean = ReduceMean<axes=[-1]>(h)  c = Sub(h, mean)  p = Pow(c, two)  v = ReduceMean<axes=[-1]>(p)
        e = Add(v, eps)  s = Sqrt(e)  unit = Div(c, s)  scaled = Mul(unit, gain)  {after} }}"""
    constants = {"two": 2, "eps": 1e-3, "gain": normal(32), "bias": normal(32)}
    return graph(text, opset, **{name: np.asarray(each, np.float16) for name, each in constants.items()})


def is_refused(model):
    try:
        onnxruntime.InferenceSession(model.SerializeToString())
    except onnxruntime.capi.onnxruntime_pybind11_state.Fail:
        return True
    return False


@pytest.mark.parametrize(("target", "flagged"), [("ort-cpu", ["h_Cast"]), ("webgpu", ["h_Cast"]), ("tensorrt", [])])
def test_a_float32_residual_before_a_float16_norm(target, flagged):
    if not is_refused(half_norm()):
        pytest.skip("this ONNX Runtime loads such a model")
    assert [each.name for each in lowcast.inspect(half_norm(), target=target).violations] == flagged


@pytest.mark.parametrize(
    "changes",
    [
        {"before": NARROW_RESIDUAL},
        {"after": "y = Neg(scaled)"},
        {"after": "normed = Add(scaled, bias)  y = Add(normed, h)"},
        {"opset": 13},
    ],
)
def test_a_norm_that_loads_is_not_flagged(changes):
    model = half_norm(**changes)
    assert not is_refused(model)
    assert lowcast.inspect(model, target="ort-cpu").violations == ()
