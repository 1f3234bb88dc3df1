from pathlib import Path

import onnx
import onnx_ir as ir
import pytest

import lowcast
from tests.models import graph, judged, mlp, samples


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (mlp().SerializeToString()[:500], "cut short"),
        (graph("(float x) => (float y) { a = Add(x, y)  y = Neg(a) }").SerializeToString(), "cycle"),
        (graph("(float x) => (float y) { y = Add(x, lost) }").SerializeToString(), "nothing produces 'lost'"),
        (graph("(float x, float16 h) => (float y) { y = Add(x, h) }").SerializeToString(), "not a valid model"),
    ],
    ids=["empty", "lfs", "truncated", "cycle", "dangling", "mixed types"],
)
def test_a_bad_model_names_the_file_and_the_cause(contents, complaint):
    Path("m.onnx").write_bytes(contents)
    with pytest.raises(lowcast.InputError, match=f"m.onnx.*{complaint}"):
        lowcast.inspect("m.onnx")


def test_external_data_is_read_and_missed():
    onnx.save(mlp(width=32), "m.onnx", save_as_external_data=True, location="weights")
    assert lowcast.lower("m.onnx", "out.onnx", precision="fp16", data=samples(h0=(2, 32))).verdict == "pass"
    Path("weights").unlink()
    with pytest.raises(lowcast.InputError, match="weights, which is missing"):
        lowcast.inspect("m.onnx")


def test_weights_go_beside_a_model_that_protobuf_cannot_hold(monkeypatch):
    monkeypatch.setattr("lowcast.graph.save.INLINE_LIMIT", 100)
    model = mlp(width=64)
    lowcast.lower(model, "out.onnx", precision="fp16")
    assert Path("out.onnx").stat().st_size < 2000 < Path("out.onnx.data").stat().st_size
    assert judged(model, onnx.load("out.onnx"), samples(h0=(2, 64))) > 50


def test_models_in_memory_are_left_as_they_were():
    proto = mlp()
    model = ir.from_proto(proto)
    before = proto.SerializeToString(), ir.to_proto(model).SerializeToString()
    for source in (proto, model):
        lowcast.lower(source, precision="bf16", data=samples(h0=(2, 16)))
    assert (proto.SerializeToString(), ir.to_proto(model).SerializeToString()) == before
