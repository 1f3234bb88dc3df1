"""Every name, key, pin and pattern that matches nothing, or has no effect, gets a line that says so."""

from pathlib import Path

import pytest

import lowcast
from tests.models import graph, mlp, normal, on_disk, samples


def target(*ops):
    Path("t.toml").write_text(f"version = 1\nfloat32_ops = {list(ops)}")
    return "t.toml"


def idle(result):
    return [note for note in result.notes if "no effect" in note or "is ignored" in note]


@pytest.mark.parametrize(
    "line",
    [
        "lower model.onnx -o out.onnx --precision fp16",
        "lower model.onnx -o out.onnx --precision int8",
        "compare model.onnx model.onnx",
        "run model.onnx -o out",
        "inspect model.onnx",
        "diagnose model.onnx --reference model.onnx --backend emulator -o out",
    ],
)
def test_a_misspelt_op_in_a_target(cli, line):
    _, data = on_disk(mlp(), samples(h0=(4, 16)))
    code, said = cli(*line.split(), "--data", data, "--target", target("Tahn"))
    assert code == 0 and "lists 'Tahn' in float32_ops" in said and "Did you mean 'Tanh'?" in " ".join(said.split())


def test_settings_that_work_get_no_note():
    settings = {"keep_ops": ["Tanh"], "force_nodes": ["m0_*"], "compute_type": "float32"}
    assert not idle(lowcast.lower(mlp(), precision="fp16", target=target("Tanh", "Softmax"), **settings))


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ({"keep_ops": ["Tan"]}, "no Tan node, so that pin has no effect. Did you mean 'Tanh'?"),
        ({"keep_ops": ["Tanh"], "force_nodes": ["*Tanh"]}, "each such node has a pin of its own"),
        ({"keep_nodes": ["twice*"]}, "'twice*' has no effect: no node that it matches computes in float32"),
        ({"force_ops": ["Add"]}, "'Add' has no effect: no node that it matches computes in float32"),
        ({"force_ops": ["Tanh"], "target": "t.toml"}, "Forcing 'y_Tanh' has no effect: the target has no 16-bit Tanh"),
        ({"compute_type": "int8=int8"}, "No matrix op has int8 inputs"),
        ({"node_compute_types": {"m_MatMul": "float16", "*": "float32"}}, "for 'm_MatMul' has no effect"),
    ],
)
def test_a_setting_without_effect(settings, line):
    target("Tanh")
    text = """(float[n,16] x, int64[n] k) => (float[n,16] y, int64[n] twice) {
        m = MatMul(x, w)  y = Tanh(m)  twice = Add(k, k) }"""
    (note,) = idle(lowcast.lower(graph(text, w=normal(16, 16)), precision="fp16", **settings))
    assert line in note


def test_a_forced_node_that_the_target_does_not_quantise():
    settings = {"force_nodes": ["m0_MatMul"], "target": target("MatMul"), "data": samples(h0=(4, 16))}
    (note,) = idle(lowcast.lower(mlp(), precision="int8", **settings))
    assert note.startswith("Forcing 'm0_MatMul' has no effect")


def test_a_misspelt_input_type(monkeypatch):
    with pytest.raises(lowcast.InputError, match="Did you mean 'float32'"):
        lowcast.inspect(mlp(), compute_type="flaot32=tf32")
    monkeypatch.setenv("LOWCAST_COMPUTE_TYPE", "flaot32=tf32")
    (note,) = idle(lowcast.inspect(mlp()))
    assert "Did you mean 'float32'" in note


def test_a_pattern_that_matches_no_submodule():
    class Module:
        def named_modules(self):
            return [("", self), ("encoder", self)]

        def register_forward_hook(self, hook):
            return self

        def remove(self):
            pass

    with pytest.warns(UserWarning, match="Did you mean 'encoder'"), lowcast.Checkpoints("c").watch(Module(), "encodr"):
        pass
