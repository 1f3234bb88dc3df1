import numpy as np
import onnx
import onnxruntime

import lowcast
from benchmarks import judge
from tests.models import judged


def test_float16(minilm):
    model, tuning, unseen = minilm
    result = lowcast.lower(model, "out.onnx", precision="fp16", data=tuning)
    assert (result.verdict, result.macs) == ("pass", {"float16": 1})
    assert result.size < 0.53
    assert judged(onnx.load(model), onnx.load("out.onnx"), unseen) > 45


def test_no_false_alarm(minilm):
    model, _, unseen = minilm
    assert lowcast.diagnose(model, unseen[:3]).verdict == "pass"


def test_int8(minilm):
    model, tuning, unseen = minilm
    result = lowcast.lower(model, "out.onnx", precision="int8", data=tuning, widen=False)
    assert (result.macs, result.size < 0.3) == ({"int8": 1}, True)
    assert judged(onnx.load(model), onnx.load("out.onnx"), unseen) > 17


def test_a_batch_that_onnx_runtime_folded_in_is_opened_again(minilm):
    model, _, unseen = minilm
    rows = {name: array[:, :9] for name, array in unseen[0].items()}
    lowcast.rebatch(model, "fixed.onnx", dims={"batch_size": 1, "sequence_length": 9})
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = "baked.onnx"
    onnxruntime.InferenceSession("fixed.onnx", options)
    result = lowcast.rebatch("baked.onnx", batch="dynamic")
    assert result.rewritten
    np.testing.assert_allclose(*(judge.run(each, [rows])[0][0] for each in (result.model, onnx.load(model))), atol=1e-4)
