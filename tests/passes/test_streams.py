"""A residual stream with huge channels is smoothed exactly, and then fits integers."""

import numpy as np
import onnx
import pytest

import lowcast
from lowcast.graph.load import load
from lowcast.graph.skeleton import to_proto
from lowcast.passes.apply import prepare
from lowcast.plan import Plan, StreamSmoothing
from tests.models import graph, judged, normal, samples


def pre_norm(norm="RMSNormalization", tail="y = Identity(n3)", massive=0.0):
    """Three blocks. The first writes `massive` into one channel of the rows whose first feature is large."""
    blocks = " ".join(
        f"n{i} = {norm}<epsilon=1e-3>(h{i}, gain)  u{i} = MatMul(n{i}, up{i})  r{i} = Relu(u{i}) "
        f"d{i} = MatMul(r{i}, down{i})  h{i + 1} = Add(h{i}, d{i})"
        for i in range(3)
    )
    text = f"(float[1,24,64] h0) => (float[1,24,64] y) {{ {blocks}  n3 = {norm}(h3, gain)  {tail} }}"
    weights = {f"{part}{i}": normal(64, 64, scale=0.1) for part in ("up", "down") for i in range(3)}
    weights["up0"][:, 0] = np.eye(64)[0]
    weights["down0"][0, 5] = massive
    gain = np.where(np.arange(64) == 5, 0.01, 1).astype(np.float32)
    return graph(text, opset=23, gain=gain, **weights)


def one_loud_row():
    data = samples(8, h0=(1, 24, 64))
    for sample in data:
        sample["h0"][0, :, 0] = [4] + [-1] * 23
    return data


@pytest.mark.parametrize("norm", ["RMSNormalization", "LayerNormalization"])
@pytest.mark.parametrize("tail", ["y = Identity(n3)", "y = Mul(n3, h2)"])
def test_smoothing_leaves_the_outputs(norm, tail):
    source, factor = pre_norm(norm, tail), np.geomspace(1, 30, 64, dtype=np.float32)
    smoothed = prepare(load(source).model, Plan("int8", streams={"h1_Add": StreamSmoothing(factor)}))
    assert sum("Normalization" in node.op_type for node in smoothed.graph) == 7
    assert judged(source, to_proto(smoothed), [{"h0": normal(1, 24, 64, scale=0.05)}]) > 58


def test_a_stream_with_a_huge_channel_fits_integers_once_it_is_smoothed(tmp_path):
    source, data = pre_norm(massive=3000), one_loud_row()
    options = {"precision": "int16", "target": "npu", "data": data, "widen": False}
    result = lowcast.lower(source, tmp_path / "out.onnx", **options)
    assert np.argmax(result.plan.streams["h1_Add"].factor) == 5 and not result.snapshot.in_float
    assert judged(source, result.model, data) > lowcast.lower(source, skip=["smoothing"], **options).sqnr_db + 12
    assert lowcast.lower(source, plan=result.plan_file, target="npu").model == onnx.load(tmp_path / "out.onnx")


def test_an_ordinary_stream_is_left_alone():
    assert not lowcast.lower(pre_norm(), precision="int8", target="npu", data=one_loud_row(), widen=False).plan.streams


def test_the_search_widens_every_node_before_it_leaves_one_in_float():
    model = graph("(float[8,64] x) => (float[8,64] y) { t = Tanh(x)  y = Sin(t) }")
    result = lowcast.lower(model, precision="int8", target="npu", data=samples(x=(8, 64)), min_sqnr=70)
    assert result.verdict == "pass" and {choice.precision for choice in result.plan.nodes.values()} == {"int16"}
