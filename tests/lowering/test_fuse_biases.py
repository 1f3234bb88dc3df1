"""Static layers that are written with their biases as ONNX Runtime's own op."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import lowcast
from lowcast.lowering import speed
from tests.models import graph, normal

FUSED = "MatMulIntegerToFloat"


def classifier():
    """One layer adds a whole matrix, and cannot fuse. The one without a bias gets one from bias correction."""
    text = """(float[b,4,32] x) => (float[b,8] logits) {
        p = MatMul(x, w1)  q = Add(b1, p)  r = Tanh(q)  s = MatMul(r, w2)  t = Add(s, table)
        u = MatMul(t, w3)  v = Tanh(u)  pooled = ReduceMean<axes=[1], keepdims=0>(v)
        z = MatMul(pooled, w4)  logits = Add(z, b4) }"""
    weights = {f"w{index}": normal(32, 32, scale=0.2) for index in (1, 2, 3)}
    return graph(text, **weights, w4=normal(32, 8), b1=normal(32), b4=normal(8), table=normal(4, 32))


@pytest.fixture
def lowered(monkeypatch):
    """Lower the classifier, given the share of time that fusing adds. Dynamic layers are slow."""
    model, data = classifier(), [{"x": normal(8, 4, 32)} for _ in range(8)]
    monkeypatch.setattr(speed, "_FEWEST_MACS", 0)

    def lowered(added, **options):
        def added_time(candidate, *_):
            return 1 if any(node.op_type == "MatMulInteger" for node in candidate.graph) else added

        monkeypatch.setattr(speed, "added_time", added_time)
        if "plan" not in options:
            options["precision"] = "int8"
        return lowcast.lower(model, data=data, target="ort-cpu", min_sqnr=10, **options)

    return lowered


def fused_count(result):
    return [node.op_type for node in result.model.graph.node].count(FUSED)


def test_fused_layers_give_the_same_results_and_count_as_int8(lowered, tmp_path):
    fused = lowered(-0.05, task="classification")
    plain = lowered(0, plan=replace(fused.plan, fuses_biases=False))
    assert (fused.verdict, fused_count(fused), fused_count(plain)) == ("pass", 3, 0)
    assert fused.macs == plain.macs == {"int8": 1}
    inputs = {"x": normal(8, 4, 32)}
    sessions = (onnxruntime.InferenceSession(each.model.SerializeToString()) for each in (fused, plain))
    np.testing.assert_allclose(*(session.run(None, inputs)[0] for session in sessions), atol=1e-4)

    fused.plan.save(tmp_path / "plan.json")
    assert lowered(0, plan=tmp_path / "plan.json").model == fused.model


@pytest.mark.parametrize(("added", "options"), [(0.01, {"task": "classification"}), (-0.05, {})])
def test_nothing_is_fused_without_both_a_gain_and_a_task(lowered, added, options):
    assert fused_count(lowered(added, **options)) == 0
