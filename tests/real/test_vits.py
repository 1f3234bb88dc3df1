import pytest

import lowcast


def test_a_plugin_from_the_middle_of_a_speech_model(vits):
    pytest.importorskip("tvm", reason="the extra 'plugin' is not installed")
    model, sample = vits
    result = lowcast.plugin(model, "out", ops="CumSum", data=sample)
    assert result.verdict == "pass" and all(each.batches == (1, 5, 33) for each in result.plugins)
    assert sum(len(each.nodes) for each in result.plugins) > len(result.plugins)
    assert result.cuda_status in ("compiled, not run", "verified") or "no nvcc" in result.cuda_status
    assert result.sqnr_db > 60 if result.onnxruntime_status == "built" else "not found" in result.onnxruntime_status
