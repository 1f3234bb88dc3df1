from pathlib import Path

import numpy as np
import pytest

import lowcast
from tests import cases
from tests.models import graph, judged, mlp, normal, samples


def plainly_converted(model):
    return lowcast.lower(model, plan=lowcast.Plan("fp16")).model


def test_it_names_the_first_overflow_and_separates_inherited_error():
    model, draw = cases.square_overflow()
    result = lowcast.compare(model, plainly_converted(model), data=[draw() for _ in range(4)])
    assert (result.verdict, result.origin.node, result.origin.cause) == ("fail", "sq_Mul", "overflow")
    last = next(each for each in result.tensors if each.node == "y_Div")
    assert last.own_sqnr_db > 60
    assert last.sqnr_db < 10


@pytest.mark.parametrize(
    ("body", "node", "cause"),
    [
        ("a = Add(x, big)  b = Sub(a, big)  y = Tanh(b)", "a_Add", "coarse rounding"),
        ("a = Mul(x, tiny)  b = Mul(a, tiny)  c = Mul(b, big)  y = Mul(c, big)", "b_Mul", "underflow"),
    ],
)
def test_other_causes(body, node, cause):
    model = graph(f"(float[n] x) => (float[n] y) {{ {body} }}", big=3000.0, tiny=1e-4)
    origin = lowcast.compare(model, plainly_converted(model), data=samples(x=(64,))).origin
    assert (origin.node, origin.cause) == (node, cause)


def test_figures_agree_with_the_judge():
    model, data = mlp(), samples(h0=(8, 16))
    candidate = plainly_converted(model)
    result = lowcast.compare(model, candidate, data=data)
    assert (result.verdict, result.origin) == ("pass", None)
    assert result.sqnr_db == pytest.approx(judged(model, candidate, data), abs=0.1)
    assert result.outputs[0].top1 > 0.9


def test_nan_is_never_within_tolerance():
    text = "(float[n] x) => (float[n] y) {{ y = {}(x) }}"
    result = lowcast.compare(graph(text.format("Abs")), graph(text.format("Sqrt")), data={"x": normal(9)}, min_sqnr=-99)
    assert result.verdict == "fail"
    assert result.outputs[0].nans > 0


def test_without_data_nothing_is_verified():
    model = mlp()
    assert lowcast.compare(model, model).verdict == "unverified"


def test_damage_inside_a_branch_is_found():
    text = """(float[n] x, bool which) => (float[n] y) { y = If(which) <
        then_branch = t () => (float[n] a) { sq = Mul(x, x)  a = Sqrt(sq) },
        else_branch = e () => (float[n] b) { b = Abs(x) }> }"""
    model, sample = graph(text), {"x": normal(8, scale=1000), "which": np.array(True)}
    assert lowcast.compare(model, plainly_converted(model), data=sample).origin.node == "sq_Mul"


def test_what_a_relu_cuts_off_is_no_error():
    model = graph("(float[n,8] x) => (float[n,8] y) { m = MatMul(x, w)  y = Relu(m) }", w=normal(8, 8))
    data = samples(x=(32, 8))
    quantised = lowcast.lower(model, precision="int8", target="npu", data=data).model
    assert min(each.sqnr_db for each in lowcast.compare(model, quantised, data=data).tensors) > 25


@pytest.mark.parametrize(("name", "target"), [("fp16", "generic"), ("fp16", "nvidia"), ("int8", "x86-avx2")])
def test_a_lowered_model_agrees_with_itself_exactly(name, target):
    stored = Path(__file__).parents[1] / "released" / "v1"
    model = stored / f"{name}.onnx"
    result = lowcast.compare(model, model, data=stored / "sample.npz", target=target)
    assert (result.verdict, result.sqnr_db) == ("pass", np.inf)
    assert {each.sqnr_db for each in result.tensors} == {np.inf}


def test_a_compute_type_that_is_asked_for_is_still_measured():
    model = plainly_converted(mlp(width=64))
    assert lowcast.compare(model, model, data=samples(1, h0=(8, 64)), compute_type="float16-narrow").sqnr_db < 70
