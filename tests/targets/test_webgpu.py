"""The `webgpu` target against the provider itself. A software Vulkan driver is enough."""

import sys

import numpy as np
import onnx
import pytest

import lowcast
from lowcast.runtime.choose import choose_runtime
from tests.models import graph, mlp, normal, result_types, run_reproducer, samples


@pytest.fixture(scope="module")
def webgpu():
    try:
        return choose_runtime("webgpu")
    except lowcast.RunError as error:
        pytest.skip(str(error))


def short_and_long_sums():
    text = """(float[4,16] x) => (float[4,16] y) {
        short = MatMul(x, up)  active = Relu(short)  y = MatMul(active, down) }"""
    return graph(text, up=normal(16, 2048, scale=0.25), down=normal(2048, 16, scale=0.03)), samples(x=(4, 16))


def test_the_search_widens_the_long_sum_and_says_when_webgpu_is_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    model, data = short_and_long_sums()
    result = lowcast.lower(model, precision="fp16", data=data, target="webgpu", min_sqnr=52)
    types = result_types(result.model)
    assert (result.verdict, types["short_MatMul"], types["y_MatMul"]) == ("pass", "float16", "float32")
    assert result.runtime is None
    assert any("pip install 'lowcast[webgpu]'" in note for note in result.notes)


def test_the_target_predicts_the_providers_sums(webgpu):
    model, data = short_and_long_sums()
    half = lowcast.lower(model, precision="fp16", data=data, target="generic")
    predicted = lowcast.compare(model, half.model, data=data, target="webgpu")
    real = lowcast.compare(model, half.model, data=data, backend="webgpu")
    assert predicted.sqnr_db < half.sqnr_db - 10
    assert real.sqnr_db > predicted.sqnr_db - 2  # a GPU may have kernels with shorter sums


def test_the_provider_has_the_last_word_and_names_what_it_leaves_to_the_cpu(webgpu):
    text = "(float[4,4] x) => (float[4,4] y) { m = MatMul(x, w)  e = Det(m)  y = Add(m, e) }"
    model = graph(text, w=normal(4, 4, scale=0.25))
    result = lowcast.lower(model, precision="fp16", data=samples(4, x=(4, 4)), target="webgpu")
    assert (result.verdict, result.runtime.backend) == ("pass", "webgpu")
    assert 40 < result.runtime.sqnr_db < 80
    assert result.runtime.fallback["e_Det"] == "Det" and "m_MatMul" not in result.runtime.fallback


def test_the_provider_leaves_to_the_cpu_what_the_target_says(webgpu):
    text = """(float[4,4] x) => (float[4,4] y) { r = Relu(x)  q, scale, zero = DynamicQuantizeLinear(r)
        sums = MatMulInteger(q, w, zero)  y = Cast<to=1>(sums) }"""
    model = graph(text, w=np.ones((4, 4), np.uint8))
    predicted = {each.name for each in lowcast.inspect(model, target="webgpu").violations}
    real = lowcast.compare(model, model, data=samples(1, x=(4, 4)), backend="webgpu").runtime.fallback
    assert predicted == set(real) == {"q_DynamicQuantizeLinear", "sums_MatMulInteger"}


@pytest.mark.slow
def test_four_bit_weights_run_with_float16_activations(webgpu):
    options = {"precision": "int4", "rest": "fp16", "target": "webgpu", "min_sqnr": 10}
    result = lowcast.lower(mlp(2, 64), data=samples(4, h0=(4, 64)), **options)
    assert (result.verdict, result.runtime.fallback) == ("pass", {})
    assert result.runtime.sqnr_db == pytest.approx(result.sqnr_db, abs=2)
    types = {tensor.name: tensor.data_type for tensor in result.model.graph.initializer}
    scales = [node.input[2] for node in result.model.graph.node if node.op_type == "MatMulNBits"]
    assert [types[name] for name in scales] == [onnx.TensorProto.FLOAT16] * 2


@pytest.mark.slow
def test_diagnose_names_a_sum_that_overflows_on_the_way(webgpu):
    text = "(float16[16,1024] x) => (float16[16,64] y) { r = Relu(x)  m = MatMul(r, w)  y = Neg(m) }"
    model = graph(text, w=np.repeat(np.float16([16, -16]), 512)[:, None].repeat(64, 1))
    data = [{"x": np.full((16, 1024), 16, np.float16)}]
    if np.isfinite(next(lowcast.run(model, data, backend="webgpu").outputs())["y"]).all():
        pytest.skip("this device's kernel does not overflow")
    result = lowcast.diagnose(model, data, "found", backend="webgpu")
    assert [fault.nodes for fault in result.faults] == [("m_MatMul",)]
    assert run_reproducer(result.reproducers[0])[0] == 1
