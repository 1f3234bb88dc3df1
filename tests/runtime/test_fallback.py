"""A provider never leaves nodes to the CPU in silence. The wheel's Azure provider serves, since it takes no node."""

from pathlib import Path

import onnxruntime
import pytest

import lowcast
from lowcast.runtime.backends.fallback import Fallback
from tests.models import mlp, samples
from tests.tasks import folders

needs_azure = pytest.mark.skipif(
    "AzureExecutionProvider" not in onnxruntime.get_available_providers(), reason="needs a provider that takes no node"
)


@needs_azure
@pytest.mark.parametrize("command", ["compare", "run", "diagnose", "lower"])
def test_a_provider_that_takes_no_node_passes_nothing(command):
    model, data = mlp(1), samples(2, h0=(2, 16))
    Path("t.toml").write_text('version = 1\nbackend = "ort:azure"')
    result = {
        "compare": lambda: lowcast.compare(model, model, data=data, backend="ort:azure"),
        "run": lambda: lowcast.run(model, data, backend="ort:azure"),
        "diagnose": lambda: lowcast.diagnose(model, data, backend="ort:azure"),
        "lower": lambda: lowcast.lower(model, precision="fp16", data=data, target="t.toml"),
    }[command]()
    assert result.verdict == "unverified"
    assert any("took no node" in note and "'m0_MatMul' (MatMul)" in note for note in result.notes)
    if command in ("compare", "lower"):
        assert result.runtime.fallback["h1_Tanh"] == "Tanh"


@needs_azure
def test_the_fallback_of_an_encoder_is_named_too():
    speech = folders.speech_model(parts=False)
    result = lowcast.compare(speech, speech, data=folders.clips(count=1), backend="ort:azure")
    assert result.verdict == "unverified"
    assert "last_hidden_state_Tanh" in result.runtime.fallback and "If" in result.runtime.fallback.values()


def test_one_graph_that_is_left_to_the_cpu_leaves_the_model_unchecked():
    encoder = Fallback("ort:cuda", {"product": "MatMul"}, is_total=True)
    assert Fallback.of_graphs([encoder, Fallback("ort:cuda")]) == encoder


def test_the_cpu_provider_has_no_fallback():
    model = mlp(1)
    result = lowcast.compare(model, model, data=samples(2, h0=(2, 16)), backend="ort")
    assert (result.verdict, result.runtime.fallback, result.notes) == ("pass", {}, ())


def test_a_partial_fallback_is_named_by_node():
    assigned = [
        {"provider": "CUDAExecutionProvider", "name": "product", "op": "MatMul"},
        {"provider": "CPUExecutionProvider", "name": "best", "op": "TopK"},
    ]
    fallback = Fallback.of("ort:cuda", assigned)
    assert not fallback.is_total and fallback.notes == ["ort:cuda left 1 of the nodes to the CPU: 'best' (TopK)."]


def test_the_refused_op_is_named_before_the_pairs_around_it():
    pairs = {f"pair{index}": "DequantizeLinear" for index in range(8)}
    assert "CPU: 'choice' (If), " in Fallback("qnn", pairs | {"choice": "If"}).notes[0]
