"""The `rknn` target. Its toolkit is no dependency, so the last test needs RKNN_PYTHON to name a Python that has it."""

import os

import pytest

import lowcast
from benchmarks.targets import rknn_backend, small_transformer
from tests.models import graph, normal, rng


@pytest.fixture(scope="module")
def case():
    return small_transformer()


@pytest.fixture(scope="module")
def lowered(case):
    options = {"precision": "int8", "keep_ops": ["Softmax"], "widen": False, "skip": ["feedback", "refinement"]}
    return lowcast.lower(case.model, data=case.calibration[:8], target="rknn", **options)


def test_a_lowering_is_one_that_the_toolkit_reads(lowered):
    model = lowered.model
    assert (lowered.verdict, lowered.macs) == ("pass", {"int8": 1.0})
    assert lowcast.inspect(model, target="rknn").violations == ()
    assert model.opset_import[0].version <= 19
    norms = [node for node in model.graph.node if node.op_type == "LayerNormalization"]
    assert len(norms) == 4 and all({"axis", "epsilon"} <= {each.name for each in node.attribute} for node in norms)
    assert any("optimization_level=2" in note for note in lowered.notes)


def test_a_table_gets_one_scale_and_open_sizes_are_fixed():
    text = "(int64[n] tokens) => (float[n,8] y) { rows = Gather(table, tokens)  y = MatMul(rows, w) }"
    model = graph(text, table=normal(512, 8), w=normal(8, 8))
    data = [{"tokens": rng.integers(0, 512, 16)} for _ in range(4)]
    lowered = lowcast.lower(model, precision="int8", data=data, target="rknn").model
    shapes = {tensor.name: tuple(tensor.dims) for tensor in lowered.graph.initializer}
    assert [shapes[node.input[1]] for node in lowered.graph.node if shapes.get(node.input[0]) == (512, 8)] == [()]
    assert lowcast.inspect(lowered).inputs[0].shape == (16,)


def test_a_later_opset_than_the_toolkit_reads_is_reported():
    model = graph("(float[4] x) => (float[4] y) { y = Gelu(x) }", 20)
    assert "19" in lowcast.inspect(model, target="rknn").violations[0].problem


@pytest.mark.slow
@pytest.mark.skipif("RKNN_PYTHON" not in os.environ, reason="RKNN_PYTHON names no Python with rknn-toolkit2")
def test_the_simulator_gives_what_was_predicted(case, lowered):
    pair, data = (case.model, lowered.model), case.unseen[:2]
    predicted = lowcast.compare(*pair, data=data, target="rknn")
    real = lowcast.compare(*pair, data=data, backend=rknn_backend())
    assert real.sqnr_db == pytest.approx(predicted.sqnr_db, abs=2)
