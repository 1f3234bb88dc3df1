"""The projects that `plugin` writes, built and run with whatever this machine has."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import lowcast
from lowcast.extensions.plugins import projects
from lowcast.extensions.plugins.toolchain import NVCC_FLAGS
from tests.extensions.plugins import ops
from tests.models import graph


@pytest.fixture(scope="module")
def made(tools, tmp_path_factory):
    source = ops.model()
    for node in source.graph.node:
        if node.name not in ops.GROUP:
            node.name = f'/块 "{node.op_type}"*/\\\n??/'
    onnx.save(source, (folder := tmp_path_factory.mktemp("模型 a")) / "source.onnx")
    np.savez(folder / "data.npz", **ops.sample(2))
    arguments = {"ops": ops.SINGLES, "nodes": ops.GROUP, "names": {"CumSum": "Running"}, "data": folder / "data.npz"}
    return lowcast.plugin(folder / "source.onnx", folder / "out", **arguments)


@pytest.fixture(scope="module")
def library(made, tools):
    if tools.onnxruntime is None:
        pytest.skip("ONNX Runtime's headers were not found; set ONNXRUNTIME_ROOT")
    assert made.onnxruntime_status == "built"
    return made.onnxruntime_library


def session(model, library=None):
    options = onnxruntime.SessionOptions()
    if library is not None:
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def test_each_op_is_verified_with_the_batch_open(made):
    assert made.verdict == "pass", made.refused
    assert sorted(each.ops for each in made.plugins) == sorted([("Mul", "Softmax", "ReduceSum"), *zip(ops.SINGLES)])
    assert all(each.batches == (1, 5, 33) for each in made.plugins)
    swapped = onnx.load(made.model)
    onnx.checker.check_model(swapped, full_check=True)
    assert all(node.domain.startswith("lowcast.") for node in swapped.graph.node)
    assert "Running" in {node.op_type for node in swapped.graph.node}
    assert json.loads((made.output / "report.json").read_text())["verdict"] == "pass"
    assert all(file.read_text().isascii() and "tvm" not in file.read_text() for file in made.output.glob("*/*.h"))


@pytest.mark.parametrize("batch", [1, 5, 33])
def test_the_library_matches_onnx_runtimes_own_kernels(made, library, batch):
    sample = ops.sample(batch)
    got = session(onnx.load(made.model), library).run(None, sample)
    for mine, theirs in zip(got, session(ops.model()).run(None, sample), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5, strict=True)


def test_the_report_times_each_plugin_beside_its_original(made, library):
    report = json.loads((made.output / "report.json").read_text())
    for each in report["plugins"]:
        is_slower = each["milliseconds"] > 1.1 * each["original_milliseconds"] > 0
        assert is_slower == any(note.startswith(f"{each['name']} is slower") for note in report["notes"])


def test_the_same_library_serves_float16(made, library):
    swapped = onnx.load(made.model)
    for info in (*swapped.graph.input, *swapped.graph.output):
        if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT and info.name != "hot":
            info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    (gains,) = swapped.graph.initializer
    gains.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(gains).astype(np.float16), gains.name))
    halves = {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in ops.sample(3).items()}
    wide = {name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in halves.items()}
    for mine, theirs in zip(
        session(swapped, library).run(None, halves), session(ops.model()).run(None, wide), strict=True
    ):
        np.testing.assert_allclose(mine, theirs, rtol=2e-3, atol=1e-4)


def test_what_a_plugin_cannot_serve_is_an_error(made, library):
    swapped = onnx.load(made.model)
    for info in swapped.graph.input:
        info.type.tensor_type.ClearField("shape")
    run, sample = session(swapped, library).run, ops.sample(2)
    for change, message in [
        ({"ids": np.zeros((2, 8), np.int64)}, "has an axis of 8, not 7"),
        ({"news": sample["news"][:1]}, "has an axis of 1, not 2"),
        ({"ids": np.zeros(7, np.int64)}, "has rank 1, not 2"),
        ({"along": sample["along"] + 1000}, "out of range"),
    ]:
        with pytest.raises(Exception, match=message):
            run(None, sample | change)


def test_other_commands_load_the_library(made, library, cli):
    source, data = made.output.parent / "source.onnx", made.output.parent / "data.npz"
    for backend in ("emulator", "ort"):
        code, printed = cli("compare", source, made.model, "--data", data, "--library", library, "--backend", backend)
        assert code == 0, printed
    code, printed = cli("diagnose", made.model, "--data", data, "-o", "found", "--library", library)
    assert code == 0, printed
    code, printed = cli("run", made.model, "--data", data, "-o", "found", "--library", source)
    assert code == 2 and "Cannot load the custom ops" in printed


def test_a_swapped_model_can_take_a_second_library(library, tools, monkeypatch):
    monkeypatch.setattr(type(tools), "find", lambda *_: replace(tools, nvcc=None))
    model = graph("(float[n,4] x) => (float[n,4] y) { y = Exp(x) }")
    with lowcast.custom_ops(library):
        assert lowcast.plugin(model, "second", ops="Exp").sqnr_db > 100


def test_the_check_project_stands_alone(made):
    done = subprocess.run(["make", "cpu", f"PYTHON={sys.executable}"], cwd=made.output / "check", capture_output=True)
    assert done.returncode == 0 and done.stdout.count(b'"wrong": null') == sum(each.trials for each in made.plugins)


def test_the_cuda_kernels_compile(made, tools):
    if tools.nvcc is None:
        pytest.skip("there is no nvcc")
    assert made.cuda_status in ("compiled, not run", "verified")


@pytest.mark.gpu
def test_the_cuda_kernels_are_right(made):
    if made.verdict == "pass" and made.cuda_status != "verified":
        pytest.skip("there is no GPU")
    assert not made.refused


def test_tensorrt_creates_each_plugin_through_its_registry(made, tools):
    if tools.nvcc is None or tools.tensorrt is None:
        pytest.skip("nvcc or TensorRT's headers were not found; set TENSORRT_ROOT")
    assert made.tensorrt_status == "built"
    trt = pytest.importorskip("tensorrt_lean_bindings")
    registry = trt.get_plugin_registry()
    assert registry.load_library(str(made.tensorrt_library))
    for each in made.plugins:
        created = registry.get_creator(each.name, "1", "").create_plugin(
            "a", trt.PluginFieldCollection(), trt.TensorRTPhase.BUILD
        )
        assert created.get_capability_interface(trt.PluginCapabilityType.CORE).plugin_name == each.name


@pytest.mark.gpu
def test_the_tensorrt_wrapper_enqueues_the_right_kernels(made, tools):
    if made.cuda_status != "verified" or tools.tensorrt is None:
        pytest.skip("there is no GPU, or TensorRT's headers were not found")
    source, folder = Path(__file__).with_name("through_tensorrt.cu"), made.output / "check"
    library = projects.Library("wrapped.so", str(source), (*NVCC_FLAGS, "-I../tensorrt"), for_gpu=True)
    assert library.build(folder, tools, tools.tensorrt) is None
    assert projects.run_trials(folder, library, sorted(folder.glob("trials/*.npz"))).wrong == {}
