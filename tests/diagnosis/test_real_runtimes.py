"""Faults that real runtimes have. Each test first checks, without lowcast, that the fault is there."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import lowcast
from benchmarks import judge
from benchmarks.common import without_vnni
from lowcast.diagnosis.case import Case
from lowcast.graph.load import load
from lowcast.runtime.backends.hosted import HostedOrt
from tests import cases
from tests.models import attention, buried, graph, mlp, normal, on_disk, op_types, rng, run_reproducer, samples

either_depth = pytest.mark.parametrize("depth", [0, 120], ids=["bare", "buried"])


def prepared(case, depth):
    model, draw = case()
    names = [port.name for port in model.graph.input]
    model = buried(model, depth) if depth else model
    data = [{port.name: draw()[name] for name, port in zip(names, model.graph.input, strict=True)} for _ in range(4)]
    return model, data


def require_difference(model, data, backend="ort"):
    results = (next(iter(each.values())) for each in lowcast.run(model, data, backend=backend).outputs())
    if all(np.allclose(got, want, atol=1e-3) for got, (want,) in zip(results, judge.run(model, data), strict=True)):
        pytest.skip(f"{backend} does not have this fault here")


def reproduced():
    code, printed = run_reproducer("out/repro")
    assert (code, "are wrong" in printed) == (1, True)
    return op_types(onnx.load("out/repro/model.onnx"))


@either_depth
def test_two_optimisers_that_must_both_be_off(depth):
    model, data = prepared(cases.norm_lookalike, depth)
    require_difference(model, data)
    result = lowcast.diagnose(model, data, "out")
    assert (result.stage, result.passes) == ("pass", ("LayerNormFusionL1", "SimplifiedLayerNormFusion"))
    assert reproduced() == ["Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul"]
    scope = {"ort": onnxruntime, "model": model.SerializeToString()}
    exec(result.faults[0].workaround, scope)
    np.testing.assert_allclose(scope["session"].run(None, data[0]), judge.run(model, data)[0], atol=1e-4)


@either_depth
def test_a_lost_sign(cli, depth):
    model, data = prepared(cases.lost_sign, depth)
    require_difference(model, data)
    path, folder = on_disk(model, data)
    assert cli("diagnose", path, "--data", folder, "-o", "out")[0] == 1
    report = json.loads(Path("out/report.json").read_text())
    assert (report["schema"], report["verdict"], report["stage"]) == (1, "fail", "pass")
    assert (report["passes"], report["cause"]) == (["QDQPropagationTransformer"], "clipping")
    assert report["nodes"] == ["real_DequantizeLinear", "y_Reshape"]
    assert reproduced() == ["DequantizeLinear", "Reshape"]


@either_depth
def test_saturation_without_vnni(monkeypatch, depth):
    if library := without_vnni(Path()).get("LD_PRELOAD"):
        monkeypatch.setenv("LD_PRELOAD", library)
    model, data = prepared(cases.saturating_conv, depth)
    require_difference(model, data)
    result = lowcast.diagnose(model, data, "out")
    assert (result.passes, result.cause) == (("QDQSelectorActionTransformer",), "saturation")
    assert result.faults[0].kernels == ("QLinearConv",)
    assert sorted(reproduced()) == ["Conv", "DequantizeLinear", "DequantizeLinear", "QuantizeLinear"]


@either_depth
def test_one_step_at_a_tie_is_no_fault(depth):
    assert lowcast.diagnose(*prepared(cases.harmless_ties, depth)).verdict == "pass"


@either_depth
def test_int64_in_32_bits(depth):
    model, data = prepared(cases.narrow_int64, depth)
    require_difference(model, data, "openvino")
    result = lowcast.diagnose(model, data, "out", backend="openvino")
    assert (result.stage, result.nodes, result.cause) == ("kernel", ("y_Cast",), "overflow")
    assert reproduced() == ["Cast"]


def test_an_inner_rule_is_named():
    text = """(float[1,1,4,4] x) => (float[1,1,4,4] y) {
        padded = Pad(x, pads)  y = MaxPool<kernel_shape=[3,3]>(padded) }"""
    model, data = graph(text, pads=[0, 0, 1, 1, 0, 0, 1, 1]), [{"x": -np.abs(normal(1, 1, 4, 4))}]
    require_difference(model, data)
    assert lowcast.diagnose(model, data).passes == ("Pad_Fusion",)


@pytest.mark.parametrize("backend", ["ort", "openvino"])
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_no_false_alarm(backend, precision):
    model = mlp(depth=6, width=256)
    model = lowcast.lower(model, precision=precision).model if precision else model
    result = lowcast.diagnose(model, samples(h0=(8, 256)), backend=backend)
    assert (result.verdict, result.stage, result.nodes) == ("pass", None, ())


def test_a_provider_that_is_missing_is_no_fallback(cli):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime has CUDA")
    path, folder = on_disk(mlp(), samples(h0=(2, 16)))
    assert cli("diagnose", path, "--data", folder, "-o", "out", "--backend", "ort:cuda")[0] == 3
    assert json.loads(Path("out/report.json").read_text())["verdict"] == "error"


@pytest.mark.parametrize(
    ("call", "gates"),
    [("LSTM<clip=0.5, ", 4), ('LSTM<direction="reverse", ', 4), ("GRU<", 3), ('RNN<activations=["Relu"], ', 1)],
)
def test_no_false_alarm_on_recurrent_ops(call, gates):
    text = f"(float[5,2,3] x) => (float[5,1,2,4] y) {{ y = {call}hidden_size=4>(x, w, r, b, lengths) }}"
    weights = {"w": normal(1, 4 * gates, 3), "r": normal(1, 4 * gates, 4, scale=0.3), "b": normal(1, 8 * gates)}
    result = lowcast.diagnose(graph(text, lengths=np.int32([5, 3]), **weights), samples(2, x=(5, 2, 3)))
    assert (result.verdict, result.notes) == ("pass", ())


@pytest.mark.parametrize("target", ["generic", "ort-cpu", "npu"])
def test_no_false_alarm_on_integer_kernels(target):
    model, draw = attention()
    data = [draw() for _ in range(4)]
    result = lowcast.diagnose(lowcast.lower(model, precision="int8", data=data, target=target).model, data)
    assert result.verdict == "pass" or (result.cause == "saturation" and target != "ort-cpu")


def test_cutting_out_an_integer_product_brings_in_no_other_kernel():
    """ONNX Runtime gives a MatMul with only its weights packed to MatMulNBits, which rounds in its own way."""
    text = """(uint8[4,64] x) => (uint8[4,32] y) { a = DequantizeLinear(x, step, middle)
        b = DequantizeLinear<axis=1>(w, scales, zeros)  c = MatMul(a, b)  y = QuantizeLinear(c, step, middle) }"""
    weights = {"w": rng.integers(-60, 60, (64, 32), np.int8), "scales": np.full(32, 0.002, np.float32)}
    model = load(graph(text, step=0.05, middle=np.uint8(128), zeros=np.zeros(32, np.int8), **weights)).model
    case = Case(model, {"x": rng.integers(0, 256, (4, 64), np.uint8)})
    assert case.part([model.graph.node("c_MatMul")]).on(HostedOrt(60)) is None
