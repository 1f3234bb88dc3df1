"""Small models take the paths of large ones, with the thresholds lowered."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import lowcast
from benchmarks import judge
from benchmarks.scale import write_model
from lowcast.graph.load import load
from lowcast.graph.save import save
from tests.models import attention, graph, judged, mlp, normal

MEASURED = """
import lowcast.graph.save, lowcast.graph.tensors
from benchmarks.common import _peak_mb
from lowcast import lower
lowcast.graph.save.INLINE_LIMIT = lowcast.graph.tensors.LARGE = 0
before = _peak_mb()
assert lower("m/model.onnx", "out.onnx", precision="fp16", data="m/calib").verdict == "pass"
print(_peak_mb() - before)
"""


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr("lowcast.graph.tensors.LARGE", 0)
    monkeypatch.setattr("lowcast.graph.save.INLINE_LIMIT", 0)


def is_external(path):
    weights = onnx.load(path, load_external_data=False).graph.initializer
    return any(each.external_data for each in weights) and all(len(each.raw_data) <= 4096 for each in weights)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_lowering_takes_less_than_twice_the_weights():
    size = (write_model(Path("m"), blocks=6, width=2048, samples=2, rows=2) / "model.onnx.data").stat().st_size
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    grown = subprocess.check_output([sys.executable, "-c", MEASURED], env=os.environ | {"PYTHONPATH": paths})
    assert size < float(grown) * 2**20 < 2 * size


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "int4"])
def test_every_command_keeps_weights_outside(all_are_large, cli, precision):
    folder = write_model(Path("m"), blocks=2, width=128, samples=4)
    source, data = folder / "model.onnx", ("--data", folder / "calib")
    for words in (
        ("lower", source, "-o", "low.onnx", "--precision", precision, *data),
        ("compare", source, "low.onnx", *data),
        ("inspect", "low.onnx"),
        ("run", "low.onnx", "-o", "outputs", *data),
        ("extract", "low.onnx", "-o", "part.onnx", "--to", "h0", *data),
        ("diagnose", source, "-o", "diagnosis", *data),
    ):
        assert cli(*words)[0] == 0, words
    for path in ("low.onnx", "part.onnx"):
        onnx.checker.check_model(path, full_check=True)
        assert is_external(path)
    if precision == "fp16":
        assert judged(onnx.load(source), onnx.load("low.onnx"), [dict(np.load(folder / "calib/000.npz"))]) > 50


def test_rebatch_keeps_weights_outside(all_are_large):
    folder = write_model(Path("m"), blocks=2, width=128, samples=1)
    assert lowcast.rebatch(folder / "model.onnx", "three.onnx", batch=3).verdict == "pass"
    assert is_external("three.onnx")


def test_a_pipeline_is_checked_without_serialising_weights(all_are_large, monkeypatch):
    def check_model(model, check=onnx.checker.check_model, **options):
        assert not isinstance(model, onnx.ModelProto) or model.ByteSize() < 128 * 128, "protobuf would refuse 2 GB"
        check(model, **options)

    def sees_the_file(model: ir.Model):
        assert isinstance(model.graph.initializers["u0"].const_value.raw, np.ndarray)

    def harmless(model):
        return model

    def bends(model: ir.Model):
        model.graph.node("bent1_Tanh").op_type = "Softsign"

    def shuffles(model: ir.Model):
        model.graph.append(model.graph[0])

    monkeypatch.setattr(onnx.checker, "check_model", check_model)
    folder = write_model(Path("m"), blocks=2, width=128, samples=2)
    for bad, cause in ((bends, "different result"), (shuffles, "invalid model")):
        passes = [sees_the_file, sees_the_file, harmless, bad]
        result = lowcast.diagnose(folder / "model.onnx", folder / "calib", passes=passes, mode="pass")
        assert (result.passes, result.cause) == ((bad.__name__,), cause)


def in_a_branch():
    text = """(float[n,32] x, bool go) => (float[n,32] y) { m = MatMul(x, w)
        y = If(go) <then_branch = a () => (float[n,32] p) { t = MatMul(m, w)  p = MatMul(t, v) },
                    else_branch = b () => (float[n,32] q) { q = Neg(m) }> }"""
    model = graph(text, w=normal(32, 32, scale=0.2))
    branch = next(each for each in judge.graphs(model.graph) if each.name == "a")
    branch.initializer.append(onnx.numpy_helper.from_array(normal(32, 32, scale=0.2), "v"))
    return model, lambda: {"x": normal(2, 32), "go": np.array(True)}


@pytest.mark.parametrize("make", [attention, in_a_branch])
def test_sparing_memory_changes_no_number(make, request):
    model, draw = make()
    data, lowered = [draw()], lowcast.lower(model, precision="fp16").model
    usual = next(lowcast.run(lowered, data).outputs())["y"]
    request.getfixturevalue("all_are_large")
    np.testing.assert_array_equal(next(lowcast.run(lowered, data).outputs())["y"], usual)


def test_large_weights_are_flushed_too(all_are_large):
    Path("flush.toml").write_text("version = 1\nflush_subnormals = true")
    model = graph("(float16[1,32] x) => (float16[1,32] y) { y = MatMul(x, w) }", w=np.full((32, 32), 2e-5, np.float16))
    data = {"x": np.ones((1, 32), np.float16)}
    kept, flushed = (next(lowcast.run(model, data, target=each).outputs())["y"] for each in ("generic", "flush.toml"))
    assert kept.all() and not flushed.any()


def test_no_moment_of_a_save_pairs_a_model_with_other_weights(all_are_large, monkeypatch):
    monkeypatch.setattr("sys.executable", "")  # so that the renames happen in this process, where they can be watched
    old, new, path, seen = load(mlp(2, 32)).model, load(mlp(1, 48)).model, Path("m.onnx"), set()

    def pair():
        return path.exists() and (path.read_bytes(), Path("m.onnx.data").read_bytes())

    def watched(step):
        return lambda *given, **named: (step(*given, **named), seen.add(pair()))[0]

    save(old, path)
    before = pair()
    for name in ("replace", "rename", "unlink", "fsync"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    save(new, path)
    assert seen - {False} == {before, pair()} and before != pair()


def test_a_full_disk_leaves_the_old_pair(all_are_large, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    lowcast.lower(mlp(2, 32), "m.onnx", precision="fp16")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(lowcast.RunError, match="No space"):
        lowcast.lower(mlp(1, 48), "m.onnx", precision="fp16")
    assert {file: file.read_bytes() for file in Path().iterdir()} == before
