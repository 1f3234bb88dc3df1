import numpy as np
import onnx
import pytest

import lowcast
from benchmarks import judge
from tests import cases
from tests.models import graph, mlp, normal, on_disk, op_types, samples


def checked(result):
    """The cut is valid, and gives the whole model's values."""
    onnx.checker.check_model(result.model, full_check=True)
    assert result.samples
    for values in result.values():
        (got,) = judge.run(result.model, [{name: values[name] for name in result.inputs}])
        np.testing.assert_equal(got, [values[name] for name in result.outputs])
    return op_types(result.model)


def test_between_tensors_with_the_values_on_disk(cli):
    path, data = on_disk(mlp(), [{"h0": normal(rows, 16)} for rows in (2, 5)])
    assert cli("extract", path, "-o", "cut.onnx", "--from", "h1", "--to", "h2", "--data", data)[0] == 0
    assert op_types(onnx.load("cut.onnx")) == ["MatMul", "Tanh"]
    got = judge.run(onnx.load("cut.onnx"), [dict(np.load("cut.inputs/001.npz"))])
    np.testing.assert_array_equal(got[0][0], np.load("cut.outputs/001.npz")["h2"])


def test_around_nodes():
    result = lowcast.extract(mlp(), nodes=["h1_Tanh", "m1_MatMul"], data=samples(h0=(2, 16)))
    assert (checked(result), result.inputs, result.outputs) == (["Tanh", "MatMul"], ("m0",), ("m1",))


def test_a_captured_value_keeps_its_if_whole():
    model, draw = cases.branch_capture()
    result = lowcast.extract(model, from_tensors=["a"], data=[draw() for _ in range(6)])
    assert sorted(checked(result)) == ["If", "MatMul", "Tanh"]
    assert set(result.inputs) == {"a", "which"}


def test_a_tensor_inside_a_branch():
    data = [{"x": normal(2, 8), "which": np.array(which)} for which in (True, False, True)]
    result = lowcast.extract(cases.branch_capture()[0], to_tensors=["p"], data=data)
    assert (checked(result), result.samples) == (["Relu", "MatMul"], 2)


@pytest.mark.parametrize("data", [None, [{"x": normal(6), "shape": np.array([1, 6])}]], ids=["made up", "real"])
def test_where_inference_fails_and_annotations_are_stale(data):
    text = """(float[n] x, int64[k] shape) => (float[9,9,9] y) <float[7] r> {
        r = Reshape(x, shape)  t = Tanh(r)  y = Neg(t) }"""
    if data is None:
        assert "made-up inputs" in lowcast.extract(graph(text), from_tensors=["r"]).notes[0]
    else:
        assert checked(lowcast.extract(graph(text), from_tensors=["r"], data=data)) == ["Tanh", "Neg"]


def test_a_chain_of_ten_thousand_nodes():
    chain = " ".join(f"t{index + 1} = Neg(t{index})" for index in range(10_000))
    model = graph(f"(float[2] t0) => (float[2] t10000) {{ {chain} }}")
    assert len(checked(lowcast.extract(model, from_tensors=["t1"], data={"t0": normal(2)}))) == 9_999


@pytest.mark.parametrize(
    ("cut", "complaint"),
    [
        ({"to_tensors": ["h22"]}, "Did you mean 'h2'"),
        ({"from_tensors": ["h2"], "to_tensors": ["h1"]}, "depends on 'h2'"),
        ({}, "Say where to cut"),
    ],
)
def test_a_cut_that_cannot_be_made(cut, complaint):
    with pytest.raises(lowcast.InputError, match=complaint):
        lowcast.extract(mlp(), **cut)


def squeeze_if_single(name, source):
    """What PyTorch writes for `squeeze(2)`, but that the other branch keeps the rank down too."""
    return f"""{name}_sizes = Shape({source})  {name}_size = Gather({name}_sizes, two)
        {name}_single = Equal({name}_size, one)
        {name} = If({name}_single) <
            then_branch = a () => (float[n,8] {name}_s) {{ {name}_s = Squeeze({source}, two) }},
            else_branch = b () => (float[n,8] {name}_m) {{ {name}_m = ReduceMax<axes=[2], keepdims=0>({source}) }}>"""


def rate_switch(length=16):
    """An If picks a network by sample rate, and each network holds an If that only tests a size."""

    def network(name):
        return f"""{name} () => (float[n,8] {name}_y) {{ {name}_c = Conv(x, {name}_w)
            {squeeze_if_single(f"{name}_f", f"{name}_c")}  {name}_y = Tanh({name}_f) }}"""

    text = f"""(float[n,1,{length}] x, int64 rate) => (float[n,8] y) {{ is_wide = Equal(rate, high)
        z = If(is_wide) <then_branch = {network("wide")}, else_branch = {network("narrow")}>
        is_narrow = Not(is_wide)
        y = If(is_narrow) <then_branch = a () => (float[n,8] p) {{ p = Neg(z) }},
                           else_branch = b () => (float[n,8] q) {{ q = Abs(z) }}> }}"""
    model = graph(text, wide_w=normal(8, 1, 16), narrow_w=normal(8, 1, 16), one=[1], two=[2], high=16000)
    return model, [{"x": normal(2, 1, 16), "rate": np.array(rate)} for rate in (16000, 8000, 16000)]


@pytest.mark.parametrize(
    ("cut", "ops", "inputs"),
    [
        ({"to_tensors": ["wide_y"]}, ["Conv", "Squeeze", "Tanh"], ("x",)),
        ({"from_tensors": ["wide_c"], "to_tensors": ["wide_y"]}, ["Squeeze", "Tanh"], ("wide_c",)),
        ({"to_tensors": ["wide_y", "y"]}, ["Conv", "Squeeze", "Tanh", "Abs"], ("x",)),
    ],
)
def test_an_if_whose_condition_has_become_constant_is_folded(cut, ops, inputs):
    model, data = rate_switch()
    result = lowcast.extract(model, data=data, **cut)
    assert [each for each in checked(result) if each != "Identity"] == ops
    assert result.inputs == inputs and "wide_f_If" in result.notes[-1]
    assert "If" not in op_types(lowcast.extract(model, **cut).model)


def test_an_if_on_a_size_that_only_the_samples_fix_stays_with_a_remedy():
    model, data = rate_switch(length="t")
    result = lowcast.extract(model, to_tensors=["wide_y"], data=data)
    assert "If" in checked(result) and "--dim" in result.notes[-1]


def test_a_condition_that_is_made_an_input_is_not_folded():
    model, data = rate_switch()
    result = lowcast.extract(model, from_tensors=["wide_f_single"], to_tensors=["wide_y"], data=data)
    assert "If" in checked(result)
