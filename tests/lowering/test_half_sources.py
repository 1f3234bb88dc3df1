"""A source in 16-bit floats, throughout or only inside, can be quantised and keeps the types of its ports."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import lowcast
from benchmarks import judge
from tests.models import graph, normal, result_types, samples

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
LAYERS = "h = MatMul({x}, w)  r = Relu(h)  {y} = MatMul(r, v)"


def source_in(half, layout):
    to = int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(TYPES[half])))
    weights = {"w": normal(128, 128, scale=0.1), "v": normal(128, 64, scale=0.1)}
    weights = {name: array.astype(TYPES[half]) for name, array in weights.items()}
    if layout == "throughout":
        return graph(f"({half}[n,128] x) => ({half}[n,64] y) {{ {LAYERS.format(x='x', y='y')} }}", **weights)
    if layout == "inside":
        body = f"a = Cast<to={to}>(x)  {LAYERS.format(x='a', y='b')}  y = Cast<to=1>(b)"
    else:
        body = "p = Cast<to=1>(w)  q = Cast<to=1>(v)  h = MatMul(x, p)  r = Relu(h)  y = MatMul(r, q)"
    return graph(f"(float[n,128] x) => (float[n,64] y) {{ {body} }}", **weights)


def ports(model):
    return [(each.name, each.type) for each in (*model.graph.input, *model.graph.output)]


@pytest.mark.parametrize("half", TYPES)
@pytest.mark.parametrize("layout", ["throughout", "inside", "weights"])
@pytest.mark.parametrize(("precision", "size"), [("int8", 0.65), ("int4", 0.4)])
def test_it_is_quantised_and_keeps_its_ports(half, layout, precision, size):
    source = source_in(half, layout)
    result = lowcast.lower(source, precision=precision, data=samples(x=(64, 128)), min_cosine=0.98)
    assert (result.verdict, result.plan.kept) == ("pass", set())
    assert result.size < size
    assert ports(result.model) == ports(source)
    assert lowcast.lower(source, plan=result.plan).model == result.model


def test_onnxruntime_agrees_and_the_plan_file_replays(tmp_path):
    source = source_in("float16", "throughout")
    data = [{"x": normal(16, 128).astype(np.float16)} for _ in range(8)]
    result = lowcast.lower(source, tmp_path / "out.onnx", precision="int8", data=data)
    assert result.macs == {"int8": 1.0}
    assert judge.agreement(judge.run(source, data), judge.run(result.model, data))[0] > 30
    assert lowcast.lower(source, plan=result.plan_file).model == result.model


@pytest.mark.parametrize("rest", [None, "fp16"])
def test_a_weight_that_is_not_quantised_takes_no_more_room(rest):
    source = source_in("float16", "throughout")
    result = lowcast.lower(source, precision="int8", data=samples(x=(16, 128)), keep_nodes=["h_MatMul"], rest=rest)
    stored = {tuple(each.dims): each.data_type for each in result.model.graph.initializer}
    assert stored[128, 128] == onnx.TensorProto.FLOAT16
    assert not any("no effect" in note for note in result.notes)
    assert result_types(result.model)["h_MatMul"] == "float32"  # as it is pinned
    assert ports(result.model) == ports(source)
    assert any("--rest" in note for note in result.notes) == (rest is None)


def test_branches_masks_and_outputs_that_are_read_again():
    text = """(float16[n,32] x, bool[n,32] seen, bool fast) => (float16[n,32] y, float16[n,32] z, float16[n,32] x) {
        y = If(fast) <then_branch = p () => (float16[n,32] p) { p = MatMul(x, w) },
                      else_branch = q () => (float16[n,32] q) { t = Tanh(x)  q = MatMul(t, w) }>
        m = Where(seen, y, never)  s = Softmax(m)  z = MatMul(s, w) }"""
    source = graph(text, w=normal(32, 32, scale=0.2).astype(np.float16), never=np.float16(-65504))
    data = [{"x": normal(8, 32), "seen": normal(8, 32) < 1, "fast": np.array(index % 2 == 0)} for index in range(8)]
    result = lowcast.lower(source, precision="int8", data=data)
    assert (result.verdict, result.macs) == ("pass", {"int8": 1.0})
    assert ports(result.model) == ports(source)


def test_a_custom_op_keeps_its_16_bit_operands():
    text = "(float16[n,64] x) => (float16[n,64] y) { h = MatMul(x, w)  c = local.Mine(h, x)  y = MatMul(c, w) }"
    result = lowcast.lower(graph(text, w=normal(64, 64).astype(np.float16)), precision="int4")
    types = judge.element_types(result.model)
    mine = next(node for node in result.model.graph.node if node.op_type == "Mine")
    assert {types[name] for name in (*mine.input, *mine.output)} == {onnx.TensorProto.FLOAT16}
    assert result.size < 0.7


def test_asking_for_16_bits_again_names_the_way_on():
    with pytest.raises(lowcast.InputError, match=r"nothing to lower to fp16.*int8"):
        lowcast.lower(source_in("float16", "throughout"), precision="fp16")
