"""Raising the opset never changes a result. ONNX Runtime on the source, at its own opset, is the reference."""

import numpy as np
import onnx
import onnxruntime
import pytest

import lowcast
from benchmarks import judge
from lowcast.graph.load import load
from lowcast.graph.opset import at_opset
from lowcast.graph.skeleton import to_proto
from tests.models import graph, normal, samples

IMAGE = "(float[n,4,10,15] x) => (float[?,?,?,?] y)"


def scales(height, width):
    return np.array([1, 1, height, width], np.float32)


def resize(mode, height, width):
    return graph(f'{IMAGE} {{ r = Resize<mode="{mode}">(x, s)  y = Neg(r) }}', 10, s=scales(height, width))


OLD_MODELS = {
    "nearest shrinking": lambda: resize("nearest", 0.6, 0.75),
    "nearest enlarging": lambda: resize("nearest", 1.7, 2.5),
    "nearest both ways": lambda: resize("nearest", 0.6, 1.7),
    "nearest by computed scales": lambda: graph(f"{IMAGE} {{ c = Abs(s)  y = Resize(x, c) }}", 10, s=scales(1.3, 0.7)),
    "linear shrinking": lambda: resize("linear", 0.6, 0.75),
    "linear enlarging": lambda: resize("linear", 2, 1.5),
    "linear Upsample 9": lambda: graph(
        f'{IMAGE} {{ u = Upsample<mode="linear">(x, s)  y = Neg(u) }}', 9, s=scales(2, 3)
    ),
    "nearest Upsample 9": lambda: graph(f"{IMAGE} {{ y = Upsample(x, s) }}", 9, s=scales(1.5, 2.5)),
    "linear Upsample 7": lambda: graph(f'{IMAGE} {{ y = Upsample<mode="linear", scales=[1.,1.,2.,2.]>(x) }}', 7),
    "Hardmax": lambda: graph(f"{IMAGE} {{ y = Hardmax(x) }}", 11),
    "Hardmax from an axis": lambda: graph(f"{IMAGE} {{ y = Hardmax<axis=-2>(x) }}", 11),
    "Softmax": lambda: graph(f"{IMAGE} {{ y = Softmax<axis=2>(x) }}", 11),
    "GroupNormalization": lambda: graph(
        f"{IMAGE} {{ y = GroupNormalization<num_groups=2>(x, g, b) }}", 18, g=normal(2), b=normal(2)
    ),
    "LayerNormalization before ONNX had it": lambda: graph(
        f"{IMAGE} {{ y = LayerNormalization<axis=-1>(x, g, b) }}", 12, g=normal(15), b=normal(15)
    ),
    "MeanVarianceNormalization": lambda: graph(f"{IMAGE} {{ y = MeanVarianceNormalization(x) }}", 9),
}


def run(model, feed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0]


@pytest.mark.parametrize("name", OLD_MODELS)
def test_raising_the_opset_keeps_the_result(name):
    source, feed = OLD_MODELS[name](), {"x": normal(2, 4, 10, 15)}
    for opset in (11, 13, 21):
        raised = to_proto(at_opset(load(source).model, opset))
        np.testing.assert_allclose(run(raised, feed), run(source, feed), atol=1e-5, err_msg=f"at opset {opset}")
    onnx.checker.check_model(raised, full_check=True)


def test_a_shrinking_resize_picks_the_same_pixels_in_int8():
    text = f"{IMAGE} {{ c = Conv(x, w)  y = Resize(c, s) }}"
    source, data = graph(text, 10, w=normal(4, 4, 1, 1), s=scales(0.6, 0.6)), samples(x=(1, 4, 10, 15))
    result = lowcast.lower(source, precision="int8", data=data)
    assert (result.verdict, result.macs) == ("pass", {"int8": 1.0})
    assert judge.agreement(judge.run(source, data), judge.run(result.model, data))[0] > 30


@pytest.mark.parametrize(
    ("opset", "norm", "size"),
    [(18, "GroupNormalization<num_groups=2>(c, g, b)", 2), (12, "LayerNormalization(c, g, b)", 15)],
)
def test_a_norm_that_changed_on_the_way_reaches_int16(opset, norm, size):
    source = graph(
        f"{IMAGE} {{ c = Conv(x, w)  y = {norm} }}", opset, w=normal(4, 4, 1, 1), g=normal(size), b=normal(size)
    )
    result = lowcast.lower(source, precision="int16", data=samples(x=(1, 4, 10, 15)))
    assert (result.verdict, result.macs) == ("pass", {"int16": 1.0})


@pytest.mark.parametrize("location", ["sub/../w.bin", "sub/../../w.bin"])
def test_weights_may_be_named_through_a_parent_that_stays_in_the_folder(tmp_path, location):
    weight = normal(32, 32)
    model = graph("(float[n,32] x) => (float[n,32] y) { y = MatMul(x, w) }", w=weight)
    (tmp_path / "model/sub").mkdir(parents=True)
    for folder in (tmp_path, tmp_path / "model"):
        (folder / "w.bin").write_bytes(weight.tobytes())
    stored = model.graph.initializer[0]
    stored.ClearField("raw_data")
    stored.data_location = onnx.TensorProto.EXTERNAL
    stored.external_data.add(key="location", value=location)
    path = tmp_path / "model/model.onnx"
    path.write_bytes(model.SerializeToString())
    if location == "sub/../w.bin":
        assert np.array_equal(load(path).model.graph.initializers["w"].const_value.numpy(), weight)
    else:
        with pytest.raises(lowcast.InputError, match="outside its own folder"):
            load(path)
