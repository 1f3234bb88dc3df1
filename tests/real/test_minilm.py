import onnx

import lowcast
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
