import onnx

import lowcast
from tests.models import judged


def test_float16(minilm):
    model, tuning, unseen = minilm
    result = lowcast.lower(model, "out.onnx", precision="fp16", data=tuning)
    assert (result.verdict, result.macs) == ("pass", {"float16": 1})
    assert result.size < 0.53
    assert judged(onnx.load(model), onnx.load("out.onnx"), unseen) > 45
