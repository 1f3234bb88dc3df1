"""Weights in blocks: how they are written for each target, and what the emulator makes of them."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import lowcast
from benchmarks import judge
from tests.models import graph, judged, mlp, normal, op_types, result_types, rng, samples


def packed_nodes(model):
    nodes = [node for each in judge.graphs(model.graph) for node in each.node if node.domain]
    return {node.name: {each.name: each.i for each in node.attribute} for node in nodes}


def in_session(model, data, level="ORT_ENABLE_ALL"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return np.concatenate([session.run(None, sample)[0].ravel() for sample in data])


def decibels(want, got):
    return 10 * np.log10(np.square(want).sum() / np.square(want - got).sum())


def tied(width=128):
    text = """(int64[b,t] ids) => (float[b,t,512] y) {
        e = Gather(table, ids)  m = MatMul(e, w)  h = Tanh(m)  head = Transpose(table)  y = MatMul(h, head) }"""
    model = graph(text, table=normal(512, width), w=normal(width, width, scale=width**-0.5))
    return model, [{"ids": rng.integers(0, 512, (2, 24))} for _ in range(8)]


@pytest.mark.parametrize(
    ("options", "is_packed"),
    [({}, True), ({"target": "ort-cpu"}, True), ({"target": "generic"}, False), ({"target": "tensorrt"}, False)],
    ids=str,
)
def test_the_target_says_which_op_holds_the_weights(options, is_packed):
    model = mlp(2, 128)
    lowered = lowcast.lower(model, precision="int4", **options).model
    assert op_types(lowered).count("MatMulNBits" if is_packed else "DequantizeLinear") == 2
    assert judged(model, lowered, samples(2, h0=(8, 128))) > 16


@pytest.mark.parametrize("level", ["ORT_ENABLE_ALL", "ORT_DISABLE_ALL"])
def test_scales_take_a_byte_and_work_whether_or_not_the_session_folds_them(level):
    model, data = mlp(2, 256), samples(2, h0=(8, 256))
    lowered = lowcast.lower(model, precision="int4", target="ort-cpu").model
    assert lowered.ByteSize() * 8 / (2 * 256 * 256) < 4.5
    assert decibels(in_session(model, data), in_session(lowered, data, level)) > 18


@pytest.mark.parametrize(
    ("call", "x", "w"),
    [
        ("MatMul(x, w)", (80,), (80, 7)),
        ("Gemm(x, w, c)", (5, 64), (64, 7)),
        ("Gemm<transB=1, alpha=0.5, beta=3.0>(x, w, c)", (5, 200), (7, 200)),
        ("Gemm<transA=1>(x, w)", (96, 5), (96, 7)),
    ],
)
def test_every_form_of_a_product_is_packed(call, x, w):
    result = "[7]" if len(x) == 1 else "[5,7]"
    model = graph(f"(float{list(x)} x) => (float{result} y) {{ y = {call} }}", w=normal(*w), c=normal(7, scale=4))
    data = samples(x=x)
    lowered = lowcast.lower(model, precision="int4", data=data, widen=False).model
    assert "MatMulNBits" in op_types(lowered)
    assert decibels(in_session(model, data), in_session(lowered, data)) > 18


@pytest.mark.parametrize("width", [128, 80])
def test_a_tied_table_is_stored_once_and_starts_in_eight_bits(width):
    model, data = tied(width)
    result = lowcast.lower(model, "out.onnx", precision="int4", data=data, widen=False)
    bits = {name: each["bits"] for name, each in packed_nodes(result.model).items()}
    assert bits == {"e_Gather": 8, "m_MatMul": 4, "y_MatMul": 8}
    assert (result.snapshot.tensors["int8 weights"], result.snapshot.ops["weights only"]) == (1, 3)
    assert result.model.ByteSize() < 1.75 * 512 * width
    assert abs(decibels(in_session(model, data), in_session(result.model, data)) - result.sqnr_db) < 1
    assert lowcast.lower(model, plan="out.plan.json").model == result.model


def test_the_search_widens_to_eight_bits_before_float():
    model, data = mlp(3, 128), samples(16, h0=(16, 128))
    result = lowcast.lower(model, precision="int4", data=data, target="ort-cpu", min_sqnr=22)
    assert result.verdict == "pass"
    assert result.macs.keys() == {"float32 x int4", "float32 x int8"}


@pytest.mark.parametrize("target", ["webgpu", "ort-cpu", "tensorrt"])
def test_the_rest_gives_the_layers_float16_activations_and_scales(target):
    model, data = tied()
    result = lowcast.lower(model, "out.onnx", precision="int4", rest="fp16", data=data, target=target, widen=False)
    assert all("int" in kind and "float32" not in kind for kind in result.macs)
    assert all(each.data_type != onnx.TensorProto.FLOAT for each in result.model.graph.initializer)
    assert result_types(result.model)["h_Tanh"] == "float16"
    assert judged(model, result.model, data) > 13
    assert lowcast.lower(model, plan="out.plan.json", target=target).model == result.model


def outliers():
    """One input in each block is huge and meets weights of zero, so only rounding the inputs to int8 is hurt by it."""
    weight, gain = normal(64, 32), np.ones(64, np.float32)
    weight[::32], gain[::32] = 0, 300
    model = graph("(float[n,64] x) => (float[n,32] y) { y = MatMul(x, w) }", w=weight)
    return model, [{"x": normal(16, 64) * gain} for _ in range(4)]


@pytest.mark.parametrize("written_for", ["ort-cpu", "generic"])
def test_the_emulator_rounds_inputs_as_a_default_session_does(written_for):
    model, data = outliers()
    lowered = lowcast.lower(model, precision="int4", target=written_for).model
    real = decibels(in_session(model, data), in_session(lowered, data))
    if real > 15:
        pytest.skip("ONNX Runtime has no int8 kernel for MatMulNBits on this processor")
    assert lowcast.compare(model, lowered, data=data, target="ort-cpu").sqnr_db == pytest.approx(real, abs=0.1)


def test_a_layer_that_rounded_inputs_would_ruin_stays_in_float():
    model, data = outliers()
    assert lowcast.lower(model, precision="int4", target="ort-cpu", data=data, widen=False).verdict == "fail"
    assert lowcast.lower(model, precision="int4", target="generic", data=data, widen=False).verdict == "pass"


def awkward_layers():
    text = """(float[n,64,4,4] x) => (float[n,7] y) {
        c = Conv(x, k)  g = GlobalAveragePool(c)  f = Flatten(g)  whole = MatMul(f, w)  y = MatMul(whole, v) }"""
    return graph(text, k=normal(128, 64, 1, 1), w=normal(128, 80), v=normal(80, 7))


def test_tensorrt_gets_only_the_blocks_that_it_takes():
    model = awkward_layers()
    result = lowcast.lower(model, "out.onnx", precision="int4", target="tensorrt")
    nodes = [node for node in result.model.graph.node if node.op_type == "DequantizeLinear"]
    assert [each.i for node in nodes for each in node.attribute if each.name == "block_size"] == [64]
    assert any("'c_Conv'" in note and "'y_MatMul'" in note and "int8" in note for note in result.notes)
    assert not lowcast.inspect(result.model, target="tensorrt").violations
    assert json.loads(Path("out.plan.json").read_text())["formats"]["int4"]["weights"]["block"] == 64
    assert lowcast.lower(model, plan="out.plan.json", target="tensorrt").model == result.model


def test_inspect_finds_the_blocks_that_tensorrt_refuses():
    lowered = lowcast.lower(awkward_layers(), precision="int4", target="generic").model
    found = str(lowcast.inspect(lowered, target="tensorrt").violations)
    assert "blocks of 32" in found and "80 inputs leave a short last block" in found and "a convolution" in found
