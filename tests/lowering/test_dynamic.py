"""Dynamic int8: as lowcast writes it, and as other tools do."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import lowcast
from tests.models import attention, graph, judged, mlp, normal, op_types, optimised, result_types, samples


def with_gemm():
    text = """(float[n,32] x) => (float[n,8] y) { a = Gemm<transB=1>(x, w, b)  r = Relu(a)  y = Gemm(r, v) }"""
    return graph(text, w=normal(16, 32), b=normal(16), v=normal(16, 8)), lambda: {"x": normal(4, 32)}


def in_a_branch():
    text = """(float[n,32] x, bool go) => (float[n,32] y) { m = MatMul(x, w)
        y = If(go) <then_branch = a () => (float[n,32] p) { p = MatMul(m, v) },
                    else_branch = b () => (float[n,32] q) { t = MatMul(x, u)  q = Tanh(t) }> }"""
    model = graph(text, **{name: normal(32, 32, scale=0.2) for name in "wvu"})
    return model, lambda: {"x": normal(4, 32), "go": np.array(normal(1)[0] > 0)}


@pytest.mark.parametrize(("make", "layers"), [(attention, 4), (with_gemm, 2), (in_a_branch, 3)])
def test_it_needs_no_data_and_the_runtime_fuses_every_layer(make, layers):
    model, draw = make()
    result = lowcast.lower(model, precision="int8-dynamic")
    assert result.verdict == "unverified" and judged(model, result.model, [draw() for _ in range(8)]) > 25
    kernels = Counter(op_types(optimised(result.model)))
    assert kernels["DynamicQuantizeMatMul"] + kernels["MatMulIntegerToFloat"] == layers
    assert not kernels["MatMulInteger"] and not kernels["DequantizeLinear"]


def test_the_bias_fuses_too_and_the_emulator_predicts_the_runtime():
    model, draw = with_gemm()
    result = lowcast.lower(model, precision="int8-dynamic", data=[draw() for _ in range(8)], target="ort-cpu")
    assert op_types(optimised(result.model)) == ["DynamicQuantizeMatMul", "Relu", "DynamicQuantizeMatMul"]
    assert result.verdict == "pass" and result.macs == {"int8": 1.0}
    assert result.runtime.sqnr_db == pytest.approx(result.sqnr_db, abs=0.1)


def test_the_search_takes_it_where_no_fixed_range_serves():
    """The first layer's input varies in size from sample to sample, and a norm then hides that from the second."""
    text = """(float[n,64] x) => (float[n,64] y) {
        first = MatMul(x, w)  unit = LpNormalization(first)  y = MatMul(unit, v) }"""
    model = graph(text, w=normal(64, 64), v=normal(64, 64))
    data = [{"x": normal(16, 64, scale=10.0 ** (index % 3))} for index in range(12)]
    result = lowcast.lower(model, "out.onnx", precision="int8", data=data, target="ort-cpu", min_sqnr=27)
    assert result.verdict == "pass" and result.macs == {"int8": 1.0}
    assert {node: choice.precision for node, choice in result.plan.nodes.items()} == {"first_MatMul": "int8-dynamic"}
    assert lowcast.lower(model, plan="out.plan.json").model == result.model
    elsewhere = lowcast.lower(model, precision="int8", data=data, target="tensorrt", min_sqnr=27)
    assert "DynamicQuantizeLinear" not in op_types(elsewhere.model)


def test_a_target_without_it_refuses():
    with pytest.raises(lowcast.InputError, match="has no int8-dynamic"):
        lowcast.lower(mlp(), precision="int8-dynamic", target="generic")


def test_float16_for_the_rest_leaves_the_integer_sums_in_float32():
    model = mlp(2, 256)
    result = lowcast.lower(model, precision="int8-dynamic", rest="fp16", target="ort-cpu")
    assert result_types(result.model)["m0_MatMul_Cast"] == "float32"
    assert judged(model, result.model, samples(2, h0=(4, 256))) > 25


@pytest.mark.parametrize("form", ["as written", "as the runtime saves it"])
@pytest.mark.parametrize(("make", "layers"), [(with_gemm, 2), (in_a_branch, 3)])
def test_another_tools_dynamic_model_is_read(make, layers, form):
    model, draw = make()
    onnx.save(model, "source.onnx")
    quantize_dynamic("source.onnx", "theirs.onnx", per_channel=True, extra_options={"EnableSubgraph": True})
    theirs = onnx.load("theirs.onnx") if form == "as written" else optimised(onnx.load("theirs.onnx"))
    compared = lowcast.compare(model, theirs, data=[draw() for _ in range(8)])
    assert compared.verdict == "pass" and compared.tolerance.min_cosine == 0.99 and compared.sqnr_db > 30
    inspected = lowcast.inspect(theirs)
    assert inspected.macs == {"int8": 1.0}
    assert inspected.snapshot.ops["quantised"] == inspected.snapshot.tensors["int8 weights"] == layers


def test_weights_in_blocks_are_the_rung_after_it():
    """Rows differ in size within one sample, so only a scale for each block of a row serves the first layer."""
    text = """(float[n,64] x) => (float[n,64] y) {
        first = MatMul(x, w)  unit = LpNormalization(first)  y = MatMul(unit, v) }"""
    model = graph(text, w=normal(64, 64), v=normal(64, 64))
    data = [{"x": normal(16, 64) * np.geomspace(1, 300, 16, dtype=np.float32)[:, None]} for _ in range(8)]
    result = lowcast.lower(model, precision="int8", data=data, target="ort-cpu", min_sqnr=27)
    assert result.verdict == "pass" and result.plan.nodes["first_MatMul"].precision == "int8-b32"
    assert "MatMulNBits" in op_types(result.model)
    assert "MatMulNBits" not in op_types(lowcast.lower(model, precision="int8", data=data, min_sqnr=27).model)
