from pathlib import Path

import numpy as np
import onnx
import pytest

import lowcast
from lowcast.extensions.plugins.projects import BOUNDS_CHECK
from lowcast.extensions.plugins.sources import check
from tests.models import graph, normal, on_disk

pytestmark = pytest.mark.usefixtures("cpu_only")


def test_sources_and_verification_need_no_vendor_headers(cli):
    path, _ = on_disk(graph("(float[n,t,8] x) => (float[n,t,8] y) { y = LogSoftmax<axis=1>(x) }"))
    code, printed = cli("plugin", path, "-o", "out", "--op", "LogSoftmax")
    assert code == 0 and "float[a, b, 8]" in printed and "1, 5, 33" in printed
    assert "onnxruntime-cpp" in printed and "no nvcc" in printed
    assert Path("out/tensorrt/tensorrt.cu").exists() and not list(Path("out").rglob("*.so"))


def test_identical_nodes_share_a_plugin_whatever_their_weights():
    text = "(float[n,8] x) => (float[n,4] y) { a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, w) }"
    result = lowcast.plugin(graph(text, u=normal(8, 8), v=normal(8, 8), w=normal(8, 4)), "out", ops="MatMul")
    assert [each.nodes for each in result.plugins] == [("a_MatMul", "b_MatMul"), ("y_MatMul",)]


def test_a_kernel_that_is_silently_wrong_is_not_delivered(monkeypatch):
    from lowcast.extensions.plugins.generate.definitions import DEFINITIONS

    model = graph("(float[n,8] x) => (bool[n,8] y) { y = IsInf<detect_negative=0>(x) }")
    assert lowcast.plugin(model, "right", ops="IsInf").verdict == "pass"
    right = DEFINITIONS["IsInf"]
    monkeypatch.setitem(DEFINITIONS, "IsInf", lambda attributes, x: right({}, x))  # as TVM's own does
    result = lowcast.plugin(model, "wrong", ops="IsInf")
    assert "fails verification: on hard values" in result.refused[0].why
    assert [file.name for file in Path("wrong").iterdir()] == ["report.json"]


def test_float16_sums_are_kept_in_float32():
    model = graph("(float16[n,5000] x) => (float16[n,5000] y) { y = CumSum(x, one) }", one=1)
    result = lowcast.plugin(model, "out", ops="CumSum", data={"x": np.ones((1, 5000), np.float16)})
    with np.load("out/check/trials/" + result.plugins[0].name + ".01.npz") as trial:
        assert trial["low0"].dtype == np.float16 and trial["low0"][0, -1] > 4990  # float16 alone stops at 2048


def test_a_baked_batch_is_opened_where_the_op_allows():
    text = "(float[1,4,6] x) => (float[1,24] y) { e = Erf(x)  y = Reshape(e, flat) }"
    result = lowcast.plugin(graph(text, flat=[1, 24]), "out", ops=["Erf", "Reshape"])
    assert [(each.inputs, each.batches) for each in result.plugins] == [
        (("float[a, 4, 6]",), (1, 5, 33)),
        (("float[1, 4, 6]",), ()),
    ]


def test_sizes_that_come_from_shapes_are_worked_out_inside():
    text = """(float[n,2,3,3] x) => (float[n,2,6,6] y) { s = Shape<end=2>(x)  sizes = Concat<axis=0>(s, six)
        y = Resize(x, , , sizes) }"""
    result = lowcast.plugin(graph(text, six=[6, 6]), "out", nodes="y_Resize")
    assert result.plugins[0].batches == (1, 5, 33) and len(onnx.load(result.model).graph.node) == 1


def test_axes_stay_open_behind_downsampling_and_without_names():
    text = """(float[n,2,h,w] x, float[n,?] a, float[n,?] b) => (float[n,2,i,j] y, float[n,k] z) {
        p = MaxPool<kernel_shape=[8,8], strides=[8,8]>(x)  y = Resize(p, , twice)  z = Concat<axis=1>(a, b) }"""
    result = lowcast.plugin(graph(text, twice=np.float32([1, 1, 2, 2])), "out", ops=["Resize", "Concat"])
    assert [each.inputs for each in result.plugins] == [("float[a, 2, b, c]",), ("float[a, b]", "float[a, c]")]


def test_a_size_too_short_for_the_op_is_refused_only_at_run_time():
    model = graph('(float[n,t] x) => (float[n,u] y) { y = Pad<mode="reflect">(x, pads) }', pads=[0, 3, 0, 1])
    assert lowcast.plugin(model, "out", ops="Pad", names={"Pad": "s"}).plugins[0].inputs == ("float[a, b]",)


def test_a_reshape_that_does_not_fit_the_open_sizes_is_refused_at_run_time(tools):
    model = graph("(float[n,4] x) => (float[4] y) { e = Exp(x)  y = Reshape(e, flat) }", flat=[4])
    (made,) = lowcast.plugin(model, "out", nodes=["e_Exp", "y_Reshape"], data={"x": normal(1, 4)}).plugins
    assert BOUNDS_CHECK.build(Path("out/check"), tools) is None
    library = np.ctypeslib.load_library(BOUNDS_CHECK.name, "out/check")
    with pytest.raises(RuntimeError, match="cannot run"):
        check.run(library, made.name, False, [normal(2, 4), normal(4)])


def test_a_group_is_one_launch_where_it_can_be():
    text = "(float[n,8] x) => (float[8,n] y) { a = Exp(x)  b = Add(a, x)  y = Transpose(b) }"
    assert lowcast.plugin(graph(text), "out", nodes=["a_Exp", "b_Add", "y_Transpose"]).plugins[0].launches == 1


def test_an_op_that_tvm_lacks_comes_from_its_onnx_definition():
    assert (
        lowcast.plugin(graph("(float[n,8] x) => (float[n,8] y) { y = Celu(x) }"), "out", ops="Celu").verdict == "pass"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ports", "node", "constants"),
    [
        ("float[n,t,5] x", "y, at = TopK<axis=1, largest=0>(x, k)", {"k": [3]}),
        ("float[n,t,1] x", "y = STFT(x, hop, window)", {"hop": 4, "window": np.hanning(20).astype(np.float32)}),
        ("float[n,t,2] x", "y = DFT<inverse=1>(x)", {}),
        ("float[n,2,5,5] x", "y = Det(x)", {}),
        ("float[n,3,h,w] x", "y = CenterCropPad<axes=[2,3]>(x, size)", {"size": [5, 40]}),
        (
            "float[n,8,12] x",
            "y = Col2Im<strides=[2,1], pads=[0,0,1,0]>(x, image, block)",
            {"image": [5, 5], "block": [2, 2]},
        ),
        (
            "float[n,4,6,6] x, float[n,16,3,5] offsets",
            "y = DeformConv<group=2, offset_group=2, strides=[2,1]>(x, w, offsets, bias)",
            {"w": normal(6, 2, 2, 2), "bias": normal(6)},
        ),
        (
            "uint8[n,4,h,7] x",
            'sums = ConvInteger<group=2, auto_pad="SAME_LOWER", strides=[2,1]>(x, w, zero)  y = Cast<to=1>(sums)',
            {"w": np.arange(48, dtype=np.uint8).reshape(4, 2, 3, 2), "zero": np.uint8(3)},
        ),
    ],
)
def test_lowcasts_own_definitions_take_open_sizes_and_attributes(ports, node, constants):
    model = graph(f"({ports}) => (float[?] y) {{ {node} }}", opset=19, **constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    result = lowcast.plugin(model, "out", nodes=[each.name for each in model.graph.node])
    assert not result.refused and result.plugins[0].batches == (1, 5, 33)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("(float[n,4] x) => (int64[2,k] y) { y = NonZero(x) }", "to its own runtime"),
        ("(float[4] x, int64[1] s) => (float[k] y) { y = Tile(x, s) }", "known only at run time"),
        ("(float[n,4] x) => (float[n,4] y) { y = RandomNormalLike(x) }", "random"),
    ],
)
def test_what_cannot_be_a_plugin_says_why(cli, text, why):
    model = graph(text)
    code, printed = cli("plugin", on_disk(model)[0], "-o", "out", "--op", model.graph.node[0].op_type)
    assert code == 1 and why in " ".join(printed.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "--node NAME or --op TYPE"),
        (["--op", "Rellu"], "Did you mean 'Relu'"),
        (["--node", "a_Relu", "y_Add"], "not closed"),
        (["--op", "Relu", "--name", 'Relu=a"b'], "cannot name a plugin"),
        (["--op", "Relu", "--name", "Exp=Mine"], "not among the chosen"),
        (["--op", "Relu", "Exp", "--name", "Relu=Mine", "Exp=Mine"], "cannot share the name"),
    ],
)
def test_a_wrong_choice_is_refused(cli, words, message):
    path, _ = on_disk(graph("(float[n,4] x) => (float[n,4] y) { a = Relu(x)  b = Exp(a)  y = Add(a, b) }"))
    code, printed = cli("plugin", path, "-o", "out", *words)
    assert code == 2 and message in printed and not Path("out").exists()
