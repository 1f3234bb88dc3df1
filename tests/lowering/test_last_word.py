"""The runtime has the last word. Faults are planted in a stand-in for it, as real ones vary with the machine."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import lowcast
from benchmarks import judge
from benchmarks.common import without_vnni
from lowcast.graph import walk
from lowcast.report.pages.parts import speed_in_words
from lowcast.runtime import timing
from lowcast.runtime.backends.ort import OnnxRuntime
from lowcast.support.errors import RunError
from tests.models import graph, mlp, normal, on_disk, samples


@pytest.fixture
def data():
    return samples(12, h0=(4, 16))


@pytest.fixture
def plant(monkeypatch):
    """Make default sessions wrong, or refuse to open, for every model of which `affects` holds."""

    def plant(affects, *, refuse=False):
        def faulty(self, model, real=OnnxRuntime.open):
            run = real(self, model)
            if not affects(model):
                return run
            if refuse:
                raise RunError("No kernel for that.")
            return lambda inputs: {name: np.roll(array, 1) for name, array in run(inputs).items()}

        monkeypatch.setattr(OnnxRuntime, "open", faulty)

    return plant


def middle_layer_is_lowered(model):
    weights = model.graph.node("m1_MatMul").inputs[1]
    return weights.const_value is None or weights.dtype.name != "FLOAT"


def has_signed_activations(model):
    quantisers = [node for node in walk.nodes(model.graph) if node.op_type == "QuantizeLinear"]
    return any(node.outputs[0].dtype.name == "INT8" for node in quantisers)


def test_the_report_gives_what_a_default_session_does(cli, data):
    model, folder = on_disk(mlp(), data[:4])
    code, printed = cli("lower", model, "-o", "out.onnx", "--precision", "int8", "--data", folder, "--report", "r.json")
    runtime = json.loads(Path("r.json").read_text())["runtime"]
    assert code == 0 and runtime["backend"] == "ort" and runtime["speedup"] > 0
    got = judge.run(onnx.load("out.onnx"), data[:4], optimise=True)
    assert runtime["sqnr_db"] == pytest.approx(judge.agreement(judge.run(onnx.load(model), data[:4]), got)[0], abs=0.1)
    assert speed_in_words(runtime["speedup"]) in printed


def test_an_explicit_generic_target_is_judged_by_the_emulator_alone(plant, data):
    plant(lambda model: True)
    result = lowcast.lower(mlp(), precision="int8", data=data, target="generic")
    assert (result.verdict, result.runtime) == ("pass", None)


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize("options", [{}, {"target": "ort-cpu"}, {"widen": False}])
def test_wrong_numbers_in_the_runtime_never_pass(plant, data, precision, options):
    plant(lambda model: True)
    result = lowcast.lower(mlp(width=32), precision=precision, data=samples(4, h0=(4, 32)), min_sqnr=10, **options)
    assert result.verdict == "fail" and result.sqnr_db > 10 > result.runtime.sqnr_db
    assert "last word" in result.notes[0]


def test_a_replayed_plan_is_checked_too(plant, data):
    model = mlp()
    plan = lowcast.lower(model, precision="int8", data=data).plan
    plant(lambda model: True)
    assert lowcast.lower(model, plan=plan, data=data).verdict == "fail"


@pytest.mark.parametrize("refuse", [False, True])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_search_widens_the_node_that_the_runtime_gets_wrong(plant, data, precision, refuse):
    plant(middle_layer_is_lowered, refuse=refuse)
    result = lowcast.lower(mlp(), precision=precision, data=data, target="ort-cpu")
    assert result.verdict == "pass" and result.held_back
    assert {node for node in result.plan.kept if "MatMul" in node} == {"m1_MatMul"}
    assert "ort" in result.plan.nodes["m1_MatMul"].reason


def test_with_no_target_the_runtimes_own_scheme_is_tried_before_widening(plant, data):
    plant(has_signed_activations)
    result = lowcast.lower(mlp(), precision="int8", data=data)
    assert result.verdict == "pass" and not result.plan.kept and result.plan.scheme.is_unsigned
    assert any("lowered for ort-cpu instead" in note for note in result.notes)


@pytest.mark.slow
def test_with_no_target_real_saturation_is_found_and_avoided(tmp_path):
    """Large inputs times large weights overflow the 16 bits that an AVX2 kernel has for each pair of products."""
    weights = np.sign(normal(1, 16)) * np.ones((16, 1), np.float32)
    source = graph("(float[n,16] x) => (float[n,16] y) { y = MatMul(x, w) }", w=weights)
    model, folder = on_disk(source, [{"x": 5 + normal(4, 16, scale=0.1)} for _ in range(4)])
    words = ["lower", model, "-o", "out.onnx", "--precision", "int8", "--data", folder, "--skip", "smoothing"]
    script = "import lowcast; print(lowcast.probe('ort').compute_types['int8'].saturation)"
    environment = without_vnni(tmp_path)
    if subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() != "True":
        pytest.skip("this CPU does not saturate, and cannot hide its VNNI")
    printed = subprocess.check_output([sys.executable, "-m", "lowcast", *words], env=environment, text=True)
    assert printed.startswith("PASS") and "100% int8" in printed
    assert lowcast.Plan.load("out.plan.json").scheme.weight_bits == 7


def test_the_runtime_cannot_pass_what_overflows_float16():
    model = graph("(float[2] x) => (float[2] y) { square = Mul(x, x)  y = Div(square, x) }")
    forced = {"force_ops": ["Mul", "Div"], "data": {"x": np.float32([300, 400])}}
    assert lowcast.lower(model, precision="fp16", **forced).verdict == "fail"


def test_a_runtime_that_refuses_the_source_too_leaves_the_result_unverified(plant, data):
    plant(lambda model: True, refuse=True)
    result = lowcast.lower(mlp(), precision="fp16", data=data)
    assert result.verdict == "unverified" and any("refuses the source too" in note for note in result.notes)


def test_a_precision_that_onnxruntime_lacks_is_only_noted(plant, data):
    plant(lambda model: True, refuse=True)
    result = lowcast.lower(mlp(), precision="bf16", data=data)
    assert result.verdict == "pass" and any("Not checked in ort" in note for note in result.notes)


def test_a_runtime_that_is_not_installed_is_named(monkeypatch, data):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    Path("gpu.toml").write_text('version = 1\nbackend = "ort:cuda"')
    result = lowcast.lower(mlp(), precision="fp16", data=data, target="gpu.toml")
    assert (result.verdict, result.runtime) == ("pass", None)
    assert "Only the emulator checked this, and not ort:cuda" in result.notes[0]


def test_a_target_cannot_name_a_command(data):
    Path("board.toml").write_text('version = 1\nbackend = "cmd:true {model} {inputs} {outputs}"')
    with pytest.raises(lowcast.InputError, match="cannot name a command"):
        lowcast.lower(mlp(), precision="fp16", data=data, target="board.toml")


def test_compare_reports_the_runtime_only_on_a_real_backend(data):
    model = mlp()
    assert lowcast.compare(model, model, data=data).runtime is None
    result = lowcast.compare(model, model, data=data, backend="ort")
    assert (result.runtime.backend, result.runtime.sqnr_db) == ("ort", result.sqnr_db) and result.runtime.speedup > 0


def test_a_stall_does_not_count_in_the_speedup(monkeypatch):
    now = [0.0]

    class Stalling:
        def open(self, seconds):
            stalls = iter([0.2])
            return lambda inputs: now.append(now[-1] + seconds + next(stalls, 0))

    class OneCall:
        labels = ("only",)

        def calls(self, index):
            return [{}]

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[-1])
    assert timing.measure_speedup(Stalling(), 0.01, 0.04, OneCall()) == pytest.approx(0.25)
    assert "SLOWER" in speed_in_words(0.25)
