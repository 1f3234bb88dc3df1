from pathlib import Path

import numpy as np
import onnx
import pytest

import lowcast
from benchmarks import judge
from tests import cases
from tests.models import graph, normal, on_disk, op_types


def drawing(model, length=7):
    def draw():
        ports = {port.name: port.type.tensor_type for port in model.graph.input}
        return {name: normal(*(d.dim_value or length for d in port.shape.dim)) for name, port in ports.items()}

    return draw


def assert_rows_kept(source, result, draw, count):
    """`count` of the source's batches, run as one, by none of lowcast's code."""
    data = [draw() for _ in range(count)]
    joined = {name: np.concatenate([each[name] for each in data]) for name in data[0]}
    onnx.checker.check_model(result, full_check=True)
    got, want = judge.run(result, [joined])[0], judge.run(source, data)
    for index, array in enumerate(got):
        np.testing.assert_allclose(array, np.concatenate([each[index] for each in want]), atol=1e-5)


def baked():
    w, heads = normal(8, 8), {"split": [5, 2, 4], "join": [5, 8], "back": [5, 1, 8]}
    return {
        "flatten": graph("(float[1,3,4] x) => (float[1,12] y) { y = Reshape(x, s) }", s=[1, -1]),
        "merged with heads, then with time": graph(
            """(float[1,5,8] x) => (float[1,5,8] y) { t = Transpose<perm=[1,0,2]>(x)  s = Reshape(t, split)
            h = Transpose<perm=[1,0,2]>(s)  k = Transpose<perm=[1,2,0]>(s)  a = MatMul(h, k)  p = Softmax(a)
            m = MatMul(p, h)  r = Transpose<perm=[1,0,2]>(m)  j = Reshape(r, join)  g = Gemm(j, w)
            b = Reshape(g, back)  y = Transpose<perm=[1,0,2]>(b) }""",
            w=w,
            **heads,
        ),
        "a class token": graph(
            "(float[1,3,4] x) => (float[1,4,4] y) { y = Concat<axis=1>(token, x) }", token=normal(1, 1, 4)
        ),
        "sizes of a Resize": graph(
            "(float[1,2,3,3] x) => (float[1,2,6,6] y) { y = Resize(x, , , sizes) }", sizes=[1, 2, 6, 6]
        ),
        "the end of a Slice": graph(
            "(float[1,6] x) => (float[1,3] y) { y = Slice(x, starts, ends) }", starts=[0, 1], ends=[1, 4]
        ),
        "a recurrent state": graph(
            """(float[1,5,8] x) => (float[1,2] y) { t = Transpose<perm=[1,0,2]>(x)
            all, last = RNN<hidden_size=2>(t, w, r, , , start)  y = Squeeze(last, zero) }""",
            w=normal(1, 2, 8),
            r=normal(1, 2, 2),
            start=normal(1, 1, 2),
            zero=[0],
        ),
        "indices of row 0": graph("(float[1,6] x) => (float[1,2] y) { y = GatherND(x, at) }", at=[[[0, 4], [0, 1]]]),
        "flat indices": graph(
            "(float[1,6] x) => (float[1,2] y) { f = Reshape(x, flat)  y = Gather(f, at) }", flat=[-1], at=[[4, 1]]
        ),
        "a computed shape with an open length": graph(
            """(float[1,t,8] x) => (float[1,t,2,4] y) { s = Shape<start=1, end=2>(x)
            c = Concat<axis=0>(one, s, rest)  y = Reshape(x, c) }""",
            one=[1],
            rest=[2, 4],
        ),
        "a wildcard for an open length": graph(
            """(float[1,t,8] x) => (float[1,t,8] y) { f = Reshape(x, rows)  m = MatMul(f, w)  y = Reshape(m, back) }""",
            rows=[-1, 8],
            w=w,
            back=[1, -1, 8],
        ),
        "a doubt that a later node settles": graph(
            """(float[1,4] x) => (float[1,4] y) { r = Reshape(x, s)  m = ReduceSum(r, zero)  y = Reshape(m, t) }""",
            s=[1, 1, 4],
            zero=[0],
            t=[1, 4],
        ),
        "a sequence": graph(
            """(float[1,6] x) => (float[1,1] y) { s = SplitToSequence<axis=1>(x)  a = SequenceAt(s, two)
            y = Reshape(a, t) }""",
            two=2,
            t=[1, 1],
        ),
        "row 0, and its axis put back": graph(
            "(float[1,6] x) => (float[1,6] y) { f = Gather(x, zero)  t = Tanh(f)  y = Unsqueeze(t, axes) }",
            zero=0,
            axes=[0],
        ),
        "a state of two rows that is expanded": graph(
            "(float[2,6] x) => (float[2,6] y) { s = Shape(x)  e = Expand(state, s)  y = Add(x, e) }",
            state=np.ones((2, 6), np.float32),
        ),
        "a batch of four": graph(
            """(float[4,6] x) => (float[4,3,3] y) { r = Reshape(x, s)  y = Concat<axis=2>(r, zeros) }""",
            s=[4, 3, 2],
            zeros=np.zeros((4, 3, 1), np.float32),
        ),
    }


@pytest.mark.parametrize("batch", [5, "dynamic"])
def test_the_batch_is_followed_where_it_moves(cli, batch):
    model, draw = cases.baked_batch()
    path, data = on_disk(model, [draw()])
    code, printed = cli("rebatch", path, "-o", "out.onnx", "--batch", batch, "--data", data)
    assert code == 0, printed
    result = onnx.load("out.onnx")
    assert not result.graph.value_info
    for port in (*result.graph.input, *result.graph.output):
        first = port.type.tensor_type.shape.dim[0]
        assert (first.dim_value or first.dim_param) == (5 if batch == 5 else "batch")
    assert_rows_kept(model, result, draw, 5)


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize("name", baked())
def test_each_way_of_baking_a_batch_is_undone(name, fixed):
    model = baked()[name]
    old = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    result = lowcast.rebatch(model, batch=6 * old if fixed else "dynamic")
    assert result.verdict == "pass", result.cause
    assert len(result.batches) == 2
    for length in (7, 3):
        assert_rows_kept(model, result.model, drawing(model, length), 6)


def test_a_fixed_size_adds_no_shape_arithmetic():
    model = baked()["merged with heads, then with time"]
    assert op_types(lowcast.rebatch(model, batch=3).model) == op_types(model)


@pytest.mark.parametrize(
    ("body", "node"),
    [
        ("m = ReduceMean<axes=[0]>(x)  y = Sub(x, m)", "m_ReduceMean"),
        ("r = Relu(x)  y = Softmax<axis=0>(r)", "y_Softmax"),
        ("y = CumSum(x, zero)", "y_CumSum"),
        ("t = Transpose(x)  g = MatMul(t, x)  y = MatMul(x, g)", "g_MatMul"),
        ("q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)", "q_DynamicQuantizeLinear"),
        ("s = Sign(x)  n = Min(s, x)  d = Sub(n, n)  y = CumSum(d, zero)", "y_CumSum"),  # on rows that are equal
        ("m = ReduceMax<keepdims=0>(x)  y = Div(x, m)", "m_ReduceMax"),
    ],
)
@pytest.mark.parametrize("old", [1, 4])
def test_a_node_that_mixes_rows_is_named(cli, body, node, old):
    path, data = on_disk(
        graph(f"(float[{old},6] x) => (float[{old},6] y) {{ {body} }}", zero=0), [{"x": normal(old, 6)}]
    )
    code, printed = cli("rebatch", path, "-o", "out.onnx", "--batch", 5, "--data", data)
    assert code == 1 and f"'{node}' mixes the rows" in printed
    assert not Path("out.onnx").exists()


def test_a_squeezed_batch_comes_back():
    model = graph("(float[1,4] x) => (float[4] y) { s = Squeeze(x, zero)  y = Relu(s) }", zero=[0])
    result = lowcast.rebatch(model, batch=3)
    assert result.output_shapes == {"y": "[3, 4]"} and "gains the batch" in result.notes[-1]


def test_inputs_may_have_the_batch_elsewhere_or_not_at_all():
    text = """(float[1,4] x, float[2,1,4] state, float[1,4] gain) => (float[2,1,4] y) {
        g = Mul(x, gain)  y = Add(state, g) }"""
    result = lowcast.rebatch(graph(text), batch=3, batch_axes={"gain": None})
    assert result.input_shapes == {"x": "[3, 4]", "state": "[2, 3, 4]", "gain": "[1, 4]"}
    assert result.output_shapes == {"y": "[2, 3, 4]"}


def test_named_dimensions_are_fixed(cli):
    path, _ = on_disk(graph("(float[n,t,4] x) => (float[n,t,4] y) { y = Relu(x) }"))
    assert lowcast.rebatch(path, dims={"t": 9}).output_shapes == {"y": "[n, 9, 4]"}
    assert lowcast.rebatch(path, batch=2).output_shapes == {"y": "[2, t, 4]"}
    assert lowcast.rebatch(path, batch=2, dims={"t": 9}).input_shapes == {"x": "[2, 9, 4]"}
    for words, remedy in [
        (["--dim", "tt=3"], "Did you mean 't'"),
        (["--batch", "0"], "whole number"),
        (["--batch", "many"], "'dynamic'"),
        (["--batch", "2", "--batch-axis", "x=7"], "no axis 7"),
        ([], "Give --batch"),
    ]:
        code, printed = cli("rebatch", path, "-o", "out.onnx", *words)
        assert code == 2 and remedy in printed


def time_first_gru(batch=1, steps=7):
    text = f"""(float[{steps},{batch},6] x, float[1,{batch},5] state) => (float[{steps},{batch},5] y) {{
        all = GRU<hidden_size=5>(x, w, r, , , state)  y = Squeeze(all, one) }}"""
    return graph(text, w=normal(1, 15, 6), r=normal(1, 15, 5), one=[1])


@pytest.mark.parametrize(("batch", "steps"), [(1, 7), (1, 1), (1, "t"), (4, 7), ("n", 7), ("n", "t")])
def test_a_time_first_gru_has_its_batch_found(batch, steps):
    result = lowcast.rebatch(time_first_gru(batch, steps), batch=3)
    assert result.input_shapes == {"x": f"[{steps}, 3, 6]", "state": "[1, 3, 5]"}, result.cause
    assert result.output_shapes == {"y": f"[{steps}, 3, 5]"}


def test_axes_that_are_equally_likely_are_listed(cli):
    path, _ = on_disk(graph("(float[7,1,6] x) => (float[7,1,2] y) { y = MatMul(x, w) }", w=normal(6, 2)))
    code, printed = cli("rebatch", path, "-o", "out.onnx", "--batch", 3)
    assert code == 2 and "--batch-axis x=0 or --batch-axis x=1." in " ".join(printed.split())
    assert lowcast.rebatch(path, batch=3, batch_axes={"x": 1}).output_shapes == {"y": "[7, 3, 2]"}


def test_a_conv_settles_which_axis_is_the_batch():
    model = graph("(float[4,1,6] x) => (float[4,1,4] y) { y = Conv(x, w) }", w=normal(1, 1, 3))
    assert lowcast.rebatch(model, batch=3).input_shapes == {"x": "[3, 1, 6]"}


@pytest.mark.parametrize(
    ("rest", "body"),
    [
        ("1, 8, 8", "y = Tanh(x)"),
        ("8, 8, 1", "y = Tanh(x)"),
        ("1", "y = Tanh(x)"),
        ("1, 8, 8", "flat = Flatten(x)  p = Softmax(flat)  s = Shape(x)  y = Reshape(p, s)"),
    ],
)
def test_a_single_channel_or_column_is_no_rival_to_a_fixed_batch(rest, body):
    result = lowcast.rebatch(graph(f"(float[4,{rest}] x) => (float[4,{rest}] y) {{ {body} }}"), batch=3)
    assert result.input_shapes == {"x": f"[3, {rest}]"}, result.cause


@pytest.mark.parametrize("shape", ["1,4,4,1", "n,4,4,1", "4,1,4,4", "1,1,6", "1,1"])
def test_a_batch_that_is_mixed_does_not_move_to_another_axis_of_size_1(shape):
    result = lowcast.rebatch(graph(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Softmax<axis=0>(x) }}"), batch=3)
    assert result.verdict == "fail" and result.node == "y_Softmax"


@pytest.mark.parametrize(("shape", "batched"), [("t,1,6", "[t, 3, 6]"), ("7,1", "[7, 3]")])
def test_a_first_axis_that_is_taken_for_a_length_gets_a_note(shape, batched):
    result = lowcast.rebatch(graph(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Softmax<axis=0>(x) }}"), batch=3)
    assert result.input_shapes == {"x": batched}
    assert "first axis was taken for a length" in result.notes[-1] and "'y_Softmax' mixes" in result.notes[-1]


def test_an_unlikely_axis_that_works_is_offered_and_not_taken():
    result = lowcast.rebatch(graph("(float[1,6] x) => (float[1,6] y) { y = CumSum(x, zero) }", zero=0), batch=3)
    assert result.node == "y_CumSum" and "give --batch-axis x=1" in result.cause


def test_an_open_batch_may_have_another_name_in_each_input():
    model = graph("(float[a,4] x, float[b,4] z) => (float[a,8] y) { y = Concat<axis=1>(x, z) }")
    assert lowcast.rebatch(model, batch=3).input_shapes == {"x": "[3, 4]", "z": "[3, 4]"}


def test_a_loop_over_images_that_was_unrolled_at_batch_1_serves_every_row():
    text = """(float[n,12,5] x) => (float[n,3,5] y) {
        count = Shape<end=1>(x)  shape = Concat<axis=0>(count, tail)  blank = ConstantOfShape(shape)
        image = Gather(x, zero)  score = Gather<axis=1>(image, four)  top, at = TopK(score, three)
        kept = Gather(image, at)  row = Unsqueeze(kept, axis)  y = ScatterND(blank, first, row) }"""
    model = graph(text, tail=[3, 5], zero=0, four=4, three=[3], axis=[0], first=[[0]])
    assert_rows_kept(model, lowcast.rebatch(model, batch="dynamic").model, lambda: {"x": normal(1, 12, 5)}, 4)


@pytest.mark.parametrize(
    ("old", "rest", "cause"),
    [
        ("n", "high = Greater(t, half)  y = Compress<axis=0>(t, high)", "drops the batch axis"),
        (4, "y = Neg(t)", "drops the others"),
    ],
)
def test_the_node_that_drops_rows_is_named_and_not_one_after_it(old, rest, cause):
    text = f"(float[{old},12] x) => (float[k] y) {{ image = Gather(x, zero)  t = Tanh(image)  {rest} }}"
    result = lowcast.rebatch(graph(text, zero=0, half=0.5), batch="dynamic")
    assert result.node == "image_Gather" and cause in result.cause


@pytest.mark.parametrize(
    "body",
    [
        "r = Flatten<axis=0>(s)",
        "r = Tile(s, twice)",
        "m = ReduceMax<keepdims=0>(s)  e = Expand(m, twice)  r = Mul(e, m)",
        "v = ReduceMax<axes=[0], keepdims=0>(s)  u = MatMul(s, v)  w = MatMul(u, s)  d = MatMul(w, v)  r = Mul(s, d)",
        "at = ArgMax(s)  r = GatherElements(s, at)",
        "v = ReduceMax<axes=[0], keepdims=0>(s)  top, at = TopK(v, one)  r = Gather<axis=1>(s, at)",
        "a, b = Split<axis=1>(s)  r = Sub(a, b)",
        "n = Size(s)  f = Cast<to=1>(n)  r = Div(s, f)",
        "r = Slice(s, one, three)",
    ],
)
def test_ops_carry_a_batch_that_was_squeezed_away(body):
    text = f"(float[1,3,4] x) => (float[1,p,q] y) {{ s = Squeeze(x, zero)  {body}  y = Unsqueeze(r, zero) }}"
    model = graph(text, zero=[0], one=[1], three=[3], twice=[2, 2])
    result = lowcast.rebatch(model, batch="dynamic")
    assert result.verdict == "pass", result.cause
    assert_rows_kept(model, result.model, drawing(model), 4)


def test_heads_of_one_token_are_not_taken_for_the_batch():
    text = """(float[1,1,8] x) => (float[1,1,8] y) { h = Reshape(x, split)  k = Transpose<perm=[0,2,1]>(h)
        a = MatMul(h, k)  m = MatMul(a, h)  y = Reshape(m, join) }"""
    model = graph(text, split=[2, 1, 4], join=[1, 1, 8])
    assert_rows_kept(model, lowcast.rebatch(model, batch="dynamic").model, drawing(model), 4)


def choice_by_size(batch, axis):
    text = f"""(float[{batch},t] x) => (float[{batch},t] y) {{ s = Shape(x)  d = Gather(s, axis)  c = Equal(d, one)
        y = If(c) <then_branch = a () => (p) {{ p = Neg(x) }}, else_branch = b () => (q) {{ q = Tanh(x) }}> }}"""
    return graph(text, axis=axis, one=1)


@pytest.mark.parametrize("batch", [None, 2])
@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize(("length", "branch"), [(1, "Neg"), (6, "Tanh")])
def test_fixing_a_dimension_folds_the_ifs_that_test_it(batch, has_data, length, branch):
    data = [{"x": normal(1, 4)}] if has_data else None
    result = lowcast.rebatch(choice_by_size("n", axis=1), batch=batch, dims={"t": length}, data=data)
    assert op_types(result.model) == [branch, "Identity"]


@pytest.mark.parametrize("old", [1, "n"])
def test_every_row_takes_the_branch_that_the_source_takes_at_its_batch(old):
    model = choice_by_size(old, axis=0)
    result = lowcast.rebatch(model, batch="dynamic")
    assert_rows_kept(model, result.model, lambda: {"x": normal(1, 7)}, 3)


@pytest.mark.parametrize("batch", [None, 2])
def test_a_branch_that_cannot_load_at_the_fixed_size_is_folded_away(batch):
    text = """(float[n,t] x) => (float[n] y) { s = Shape(x)  d = Gather(s, one)  c = Equal(d, one)
        y = If(c) <then_branch = a () => (p) { p = Squeeze(x, one) },
                   else_branch = b () => (q) { q = ReduceSum<keepdims=0>(x, one) }> }"""
    result = lowcast.rebatch(graph(text, one=[1]), batch=batch, dims={"t": 6})
    assert op_types(result.model) == ["ReduceSum", "Identity"]


def test_inputs_have_their_batch_on_the_same_axis_if_they_can():
    text = "(float[1,1,4] x, float[9,1,4] memory) => (float[9,1,4] y) { r = Reshape(x, flat)  y = Add(r, memory) }"
    result = lowcast.rebatch(graph(text, flat=[1, 4]), batch=3)
    assert result.input_shapes == {"x": "[1, 3, 4]", "memory": "[9, 3, 4]"}


def test_an_input_that_only_broadcasts_is_shared():
    model = graph("(float[1,3,4,5] x, float[3,1,1] mean) => (float[1,3,4,5] y) { y = Sub(x, mean) }")
    assert lowcast.rebatch(model, batch=2).input_shapes == {"x": "[2, 3, 4, 5]", "mean": "[3, 1, 1]"}


def test_a_loop_carries_the_batch():
    text = """(float[1,4] x) => (float[1,4] y) { y = Loop(twice, , x) <
        body = l (int64 i, bool go, float[1,4] s) => (bool on, float[1,4] t) {
            on = Identity(go)  t = MatMul(s, w) }> }"""
    model = graph(text, twice=2, w=normal(4, 4))
    assert_rows_kept(model, lowcast.rebatch(model, batch=3).model, drawing(model), 3)
