"""A target's rules about ops: a lowering stays within them, and `inspect` holds any file to them."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import lowcast
from lowcast.plan import Choice
from tests.models import attention, graph, judged, normal, op_types, samples


@pytest.fixture(autouse=True)
def _without_the_simulator(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)


def problems(model, target="qnn"):
    return {(each.name, each.problem) for each in lowcast.inspect(model, target=target).violations}


def nodes_with(text, model):
    return {node for node, problem in problems(model) if text in problem}


def lowered(model, data, target="qnn", precision="int8", **options):
    return lowcast.lower(model, precision=precision, target=target, data=data, **{"widen": False} | options)


def grid_after(model, node_name):
    result = next(node.output[0] for node in model.graph.node if node.name == node_name)
    quantiser = next(node for node in model.graph.node if node.op_type == "QuantizeLinear" and node.input[0] == result)
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    return constants[quantiser.input[1]], constants[quantiser.input[2]]


def padded_attention():
    model, _ = attention()
    hidden = (np.arange(12) >= [[6], [99]]).reshape(2, 1, 1, -1)
    return model, [{"x": normal(2, 12, 32), "hidden": hidden} for _ in range(4)]


def test_any_mix_of_widths_gets_conversions():
    model, data = padded_attention()
    plan = lowered(model, data).plan
    names = [node.name for node in model.graph.node if node.op_type in ("MatMul", "Add", "Div", "Softmax")]
    random = np.random.default_rng(0)
    for _ in range(5):
        wide = {name: Choice("int16") for name in names if random.random() < 0.5}
        mixed = lowcast.lower(model, plan=replace(plan, nodes={**plan.nodes, **wide}), target="qnn").model
        assert not problems(mixed)
        assert judged(model, mixed, data) > 28


def test_inspect_finds_what_another_target_may_write():
    model, data = padded_attention()
    plan = lowered(model, data, "npu").plan
    wide = dict.fromkeys(("q1_Add", "s_MatMul"), Choice("int16"))
    mixed = lowcast.lower(model, plan=replace(plan, nodes=wide), target="npu").model
    assert not problems(mixed, "npu")
    assert "q0_MatMul" in nodes_with("reads uint8 and writes uint16", mixed)
    assert nodes_with("of uint16 and uint16 activations", mixed) == {"s_MatMul"}
    assert nodes_with("8-bit norms", mixed) == {"n_LayerNormalization"}
    assert len(nodes_with("open sizes", mixed)) == 2


def test_tables_norms_and_fixed_grids():
    text = """(int64[1,6] ids) => (float[1,6,64] y) {
        e = Gather(table, ids)  n = LayerNormalization(e, gain)  t = Tanh(n)  s = Sigmoid(n)  y = Mul(t, s) }"""
    table = normal(100, 64)
    table[99] *= 3  # which no sample looks up
    model = graph(text, table=table, gain=normal(64))
    data = [{"ids": np.arange(6)[None] + 6 * index} for index in range(4)]
    ours, theirs = (lowered(model, data, target, "int16").model for target in ("qnn", "npu"))
    assert {node for node, _ in problems(theirs)} == {"e_Gather", "n_LayerNormalization", "t_Tanh", "s_Sigmoid"}
    assert not problems(ours)
    assert grid_after(ours, "s_Sigmoid") == (2.0**-16, 0) and grid_after(ours, "t_Tanh") == (2.0**-15, 32768)
    assert judged(model, ours, [{"ids": np.full((1, 6), 99)}]) > 55


@pytest.mark.parametrize(("rows", "expected"), [(16, "fp32"), (17, "int16")])
def test_a_limit_holds_only_where_its_conditions_do(rows, expected):
    text = f"""(float[1,{rows},64] x) => (float[1,{rows},64] y) {{
        n = LayerNormalization(x, gain, gain)  m = MatMul(n, w)  y = MatMul(m, w2) }}"""
    model, data = graph(text, gain=normal(64), w=normal(64, 64), w2=normal(64, 64)), samples(4, x=(1, rows, 64))
    result = lowered(model, data, precision="int16")
    assert (result.plan.precision_of("m_MatMul"), result.plan.precision_of("y_MatMul")) == (expected, "int16")
    assert not problems(result.model)
    elsewhere = lowered(model, data, "npu", "int16").model
    assert nodes_with("scrambles", elsewhere) == ({"m_MatMul"} if rows == 16 else set())


def test_shapes_come_from_the_samples_and_what_follows_from_them_is_folded(tmp_path):
    text = """(float[b,t,8] x) => (float[b,t,8] y) {
        s = Shape<start=1, end=2>(x)  n = Squeeze(s)  r = Range(zero, n, one)  f = Cast<to=1>(r)  w = Sin(f)
        p = Unsqueeze(w, last)  y = Add(x, p) }"""
    model, data = graph(text, zero=0, one=1, last=[-1]), samples(4, x=(1, 5, 8))
    result = lowcast.lower(model, tmp_path / "out.onnx", precision="int8", target="qnn", data=data)
    assert set(op_types(result.model)) == {"QuantizeLinear", "DequantizeLinear", "Add"}
    assert [size.dim_value for size in result.model.graph.output[0].type.tensor_type.shape.dim] == [1, 5, 8]
    assert any("'x' [1, 5, 8]" in note for note in result.notes)
    assert lowcast.lower(model, plan=result.plan_file, target="qnn").model == onnx.load(tmp_path / "out.onnx")
    with pytest.raises(lowcast.InputError, match=r"differ among the samples: \[1, 5, 8\] and \[1, 6, 8\]"):
        lowered(model, data + samples(1, x=(1, 6, 8)))
    with pytest.raises(lowcast.InputError, match="Give --data"):
        lowered(model, None, precision="fp16")


def test_a_shape_that_depends_on_the_data_is_not_folded():
    text = """(float[6] x) => (float[6] y) {
        above = Greater(x, zero)  at = NonZero(above)  n = Size(at)  f = Cast<to=1>(n)  y = Add(x, f) }"""
    assert not lowered(graph(text, zero=0.0), samples(4, x=(6,)), precision="fp16").plan.constants


@pytest.mark.parametrize("target", ["qnn", "rknn"])
@pytest.mark.parametrize(("source", "expected"), [("x", {"y_If", "at_NonZero"}), ("known", set())])
def test_a_branch_or_a_size_that_the_data_decides_breaks_a_static_target(target, source, expected):
    text = f"""(float[6] x) => (float[6] z) {{
        at = NonZero({source})  n = Size(at)  many = Greater(n, two)
        y = If(many)<then_branch = a () => (float[6] p) {{ p = Relu(x) }},
                     else_branch = b () => (float[6] q) {{ q = Tanh(x) }}>
        z = Add(y, known) }}"""
    model = graph(text, known=normal(6), two=np.int64(2))
    assert {node for node, problem in problems(model, target) if "needs" in problem} == expected
    result = lowered(model, samples(4, x=(6,)), target, "fp16")
    assert any("of the target's rules" in note for note in result.notes) == bool(expected)
    assert result.verdict == ("fail" if expected and target == "rknn" else "pass")
    assert not problems(model, "webgpu")


@pytest.mark.parametrize(
    "mask",
    [
        "f = Cast<to=1>(hidden)  m = Mul(f, huge)  a = Add(s, m)",
        "f = Cast<to=1>(hidden)  m = Mul(f, huge)  b = Add(m, bias)  a = Add(s, b)",
        "m = Where(hidden, endless, zero)  b = Add(s, m)  a = Mul(b, eighth)",
        "f = Cast<to=1>(hidden)  m = Mul(f, positive)  a = Sub(s, m)",
    ],
)
def test_a_mask_is_cut_to_the_scores_and_works_though_no_sample_had_it(mask):
    constants = {"huge": -3e38, "positive": 1e4, "endless": -np.inf, "zero": 0.0, "eighth": 0.125, "bias": normal(12)}
    constants = {name: value for name, value in constants.items() if name in mask}
    text = f"""(float[9,12] x, bool[12] hidden) => (float[9,12] y) {{
        s = Mul(x, eight)  {mask}  y = Softmax<axis=-1>(a) }}"""
    model = graph(text, eight=8.0, **constants)
    data = [{"x": normal(9, 12), "hidden": np.zeros(12, bool)} for _ in range(4)]
    result = lowered(model, data, "npu", "int16")
    (entry,) = result.plan.masks.values()
    assert 40 < entry.magnitude < 300
    assert judged(model, result.model, [{"x": data[0]["x"], "hidden": np.arange(12) > 2}]) > 50


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('fuse = ["Gelo"]', "cannot fuse 'Gelo'"),
        ('[[limits]]\nops = ["Conv"]\nreason = "no"\nprecisions = ["int9"]', "unknown precision 'int9'"),
        ('[[limits]]\nops = ["Convv"]\nreason = "no"', "'Convv'"),
        ("[quantisation]\nsame_width = true", "placement"),
        ('[quantisation]\nfixed_grids = [{op = "Tanh", type = "uint8", scale = 1, zero = 300}]', "must fit uint8"),
    ],
)
def test_a_mistaken_rule_is_refused(lines, message):
    Path("mine.toml").write_text(f"version = 1\n{lines}\n")
    with pytest.raises(lowcast.InputError, match=message):
        lowcast.inspect(attention()[0], target="mine.toml")
