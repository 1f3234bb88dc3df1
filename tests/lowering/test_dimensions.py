"""Wrong or reused dimension names change no decision, and stop no run."""

import numpy as np
import onnxruntime
import pytest

import lowcast
from tests.models import graph, normal, samples

TOWERS = "(float[n,8] a, float[n,8] b) => (float[n,8] y, float[n,8] z) { y = MatMul(a, w)  z = MatMul(b, w) }"
WRONG_OUTPUT = """(float[n,8] a, float[m,8] b) => (float[n,8] y, float[?,8] u, float[?,8] v) {
    y = Identity(b)  u = MatMul(a, w)  t = Relu(y)  v = MatMul(t, w) }"""
WRONG_IN_BRANCH = """(float[n,8] a, float[m,8] b) => (float[?,8] u, float[?,8] v) {
    y = If(yes) <then_branch = p () => (float[n,8] p) { p = Neg(b) },
                 else_branch = q () => (float[n,8] q) { q = Abs(b) }>
    u = MatMul(a, w)  v = MatMul(y, w) }"""


def names_of(model):
    return {each.name: each.type.tensor_type.shape.dim[0].dim_param for each in model.graph.input}


def assert_runs_at_any_sizes(source, lowered):
    theirs, ours = (onnxruntime.InferenceSession(each.SerializeToString()) for each in (source, lowered))
    for first, second in ((3, 5), (5, 3)):
        feed = {"a": normal(first, 8), "b": normal(second, 8)}
        for want, got in zip(theirs.run(None, feed), ours.run(None, feed), strict=True):
            assert np.linalg.norm(got - want) < 0.2 * np.linalg.norm(want)


@pytest.mark.parametrize("text", [TOWERS, WRONG_OUTPUT, WRONG_IN_BRANCH], ids=["inputs", "output", "branch"])
@pytest.mark.parametrize(("precision", "type_name"), [("fp16", "float16"), ("int8", "int8")])
def test_a_name_for_two_sizes_keeps_nothing_wide(text, precision, type_name):
    source = graph(text, 18, w=normal(8, 8), yes=True)
    result = lowcast.lower(source, precision=precision, data=samples(a=(3, 8), b=(5, 8)))
    assert (result.verdict, result.macs) == ("pass", {type_name: 1.0})
    assert_runs_at_any_sizes(source, result.model)


def test_the_new_names_are_reported_and_replayed(tmp_path):
    source = graph(TOWERS, 18, w=normal(8, 8))
    result = lowcast.lower(source, tmp_path / "out.onnx", precision="fp16", data=samples(a=(5, 8), b=(3, 8)))
    assert names_of(result.model) == {"a": "n", "b": "n_2"}
    assert any("'b' are now named 'n_2'" in note for note in result.notes)
    assert lowcast.lower(source, plan=result.plan_file).model == result.model


def test_without_data_a_name_goes_only_if_the_model_runs_against_it():
    source = graph(TOWERS, 18, w=normal(8, 8))
    assert_runs_at_any_sizes(source, lowcast.lower(source, precision="fp16").model)
    joined = graph("(float[n,8] a, float[n,8] b) => (float[n,8] y) { s = Add(a, b)  y = MatMul(s, w) }", w=normal(8, 8))
    assert names_of(lowcast.lower(joined, precision="fp16").model) == {"a": "n", "b": "n"}


def test_names_that_hold_on_every_sample_stay():
    result = lowcast.lower(graph(TOWERS, 18, w=normal(8, 8)), precision="fp16", data=samples(a=(3, 8), b=(3, 8)))
    assert names_of(result.model) == {"a": "n", "b": "n"}
    assert "dimensions" not in result.plan.to_dict()
