"""Faults planted in a backend behind `cmd:`."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import lowcast
from lowcast.runtime.backends.command import Command
from tests import cases
from tests.models import graph, mlp, normal, op_types, run_reproducer, samples


@pytest.mark.parametrize("kind", ["tail", "channel", "float16"])
def test_a_wrong_kernel_is_named_and_its_reproducer_shrunk(faulty, kind):
    backend = faulty({"node": "m7_MatMul", "kind": kind})
    result = lowcast.diagnose(mlp(12, 64), samples(2, h0=(32, 64)), "out", backend=backend)
    assert (result.stage, result.nodes) == ("kernel", ("m7_MatMul",))
    assert result.launches <= 6
    assert op_types(onnx.load("out/repro/model.onnx")) == ["MatMul"]
    assert np.load("out/repro/inputs.npz")["h7"].size <= 16
    assert run_reproducer("out/repro")[0] == 1
    faulty()
    assert run_reproducer("out/repro") == (0, "The outputs are as expected.\n")


def test_a_few_wrong_elements_on_a_late_sample(faulty):
    model = graph("(float[n] x) => (float[n] y) { a = Abs(x)  y = Add(a, big) }", big=100.0)
    data = samples(5, x=(4000,))
    data[4]["x"][17] = 9
    assert (
        lowcast.compare(model, model, data=data, backend=faulty({"node": "a_Abs", "kind": "clamp", "limit": 8})).sqnr_db
        > 50
    )
    result = lowcast.diagnose(model, data, backend=faulty({"node": "a_Abs", "kind": "clamp", "limit": 8}))
    assert (result.nodes, result.faults[0].sample) == (("a_Abs",), "sample 4")


def test_a_fault_that_exposing_hides(faulty):
    backend = faulty({"node": "h9_Tanh", "kind": "tail", "fused_with": "m8_MatMul"})
    result = lowcast.diagnose(mlp(40), samples(2, h0=(4, 16)), backend=backend)
    assert result.nodes == ("m8_MatMul", "h9_Tanh")
    assert result.launches <= 12


def test_two_at_once_of_which_one_is_fused(faulty):
    backend = faulty(
        {"node": "m2_MatMul", "kind": "tail"}, {"node": "h6_Tanh", "kind": "tail", "fused_with": "m5_MatMul"}
    )
    result = lowcast.diagnose(mlp(8), samples(2, h0=(4, 16)), "out", backend=backend)
    assert {fault.nodes for fault in result.faults} == {("m2_MatMul",), ("m5_MatMul", "h6_Tanh")}
    assert [run_reproducer(folder)[0] for folder in result.reproducers] == [1, 1]


def test_a_quantiser_that_truncates_is_more_than_ties(faulty):
    text = "(float[n] x) => (float[n] y) { t = Tanh(x)  q = QuantizeLinear(t, s, z)  y = DequantizeLinear(q, s, z) }"
    backend = faulty({"node": "q_QuantizeLinear", "kind": "truncate"})
    result = lowcast.diagnose(graph(text, s=0.01, z=np.int8(0)), samples(1, x=(256,)), "out", backend=backend)
    assert (result.nodes, result.cause) == (("q_QuantizeLinear",), "coarse rounding")
    assert run_reproducer("out/repro")[0] == 1


def test_a_fault_inside_a_branch(faulty):
    model, _ = cases.branch_capture()
    data = [{"x": normal(2, 8), "which": np.array(which)} for which in (False, True)]
    assert lowcast.diagnose(model, data, backend=faulty({"node": "p_MatMul", "kind": "tail"})).nodes == ("p_MatMul",)


@pytest.mark.parametrize("kind", ["crash", "hang"])
def test_a_crash_or_hang_is_localised(faulty, kind):
    backend = faulty({"node": "m2_MatMul", "kind": kind})
    result = lowcast.diagnose(mlp(4), samples(h0=(4, 4 * 4)), backend=backend, timeout=4 if kind == "hang" else 60)
    assert (result.stage, result.nodes, result.cause) == ("kernel", ("m2_MatMul",), kind)


def test_a_refusal_to_load_is_localised():
    model = lowcast.lower(mlp(4), precision="bf16", keep_nodes=["m[013]_*", "h*"]).model
    result = lowcast.diagnose(model, samples(h0=(4, 16)))
    if result.verdict == "pass":
        pytest.skip("this ONNX Runtime has a bfloat16 MatMul")
    assert (result.nodes, result.cause) == (("m2_MatMul",), "refusal to load")


def test_a_backend_that_runs_nothing_blames_no_node():
    backend = f"cmd:{sys.executable} -c 'exit(\"no licence\")' {{model}} {{inputs}} {{outputs}}"
    with pytest.raises(lowcast.RunError, match=r"even a single Relu.*no licence"):
        lowcast.diagnose(mlp(), samples(h0=(4, 16)), backend=backend)


def test_an_interrupted_diagnosis_does_not_launch_again(faulty, monkeypatch):
    model, data, backend = mlp(), samples(2, h0=(4, 16)), faulty({"node": "m1_MatMul", "kind": "tail"})
    whole = lowcast.diagnose(model, data, backend=backend).launches
    call = Command._call

    def interrupt_the_third(self, words):
        if self.launches == 3:
            raise KeyboardInterrupt
        call(self, words)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Command, "_call", interrupt_the_third)
        lowcast.diagnose(model, data, "out", backend=backend)
    assert lowcast.diagnose(model, data, "out", backend=backend).launches == whole - 2
    assert sorted(path.name for path in Path("out").iterdir()) == ["report.json", "repro"]


@pytest.mark.parametrize("lowest", [-1e4, -1e9, -3.4e38])
def test_a_mask_hides_no_fault(faulty, lowest):
    text = "(float[n,8] x, float[n,8] hidden) => (float[n,8] y) { m = Mul(hidden, low)  s = Add(x, m)  y = Softmax(s) }"
    data = {"x": normal(6, 8), "hidden": np.float32([[1, 0, 0, 0, 0, 0, 0, 0]] * 6)}
    result = lowcast.diagnose(graph(text, low=lowest), data, backend=faulty({"node": "s_Add", "kind": "tail"}))
    assert result.nodes == ("s_Add",)


def test_a_fused_fault_behind_an_attention_mask(faulty):
    text = """(float[n,8] x, int64[n,8] keep) => (float[n,8] y) {
        flags = Cast<to=1>(keep)  hidden = Sub(one, flags)  mask = Mul(hidden, low)  s = Add(x, mask)  p = Softmax(s)
        m = MatMul(p, w)  y = Tanh(m) }"""
    model, data = graph(text, one=1.0, low=-3.4e38, w=normal(8, 8)), {"x": normal(4, 8), "keep": np.tri(4, 8, 3, int)}
    backend = faulty({"node": "y_Tanh", "kind": "tail", "fused_with": "m_MatMul"})
    assert lowcast.diagnose(model, data, backend=backend).nodes == ("m_MatMul", "y_Tanh")
