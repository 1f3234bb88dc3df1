"""A weight that several nodes read is stored once, in the file and in ONNX Runtime's optimised graph."""

import itertools
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import lowcast
from benchmarks import judge
from lowcast.graph.views import view_between
from lowcast.plan import Choice
from tests.models import graph, judged, normal, op_types, rng, samples


def tied_table():
    text = """(int64[b,t] ids) => (float[b,t,256] y) {
        e = Gather(table, ids)  m = MatMul(e, w)  h = Tanh(m)  head = Transpose(table)  y = MatMul(h, head) }"""
    model = graph(text, table=normal(256, 64), w=normal(64, 48, scale=0.1) @ normal(48, 64, scale=0.14))
    return model, lambda: {"ids": rng.integers(0, 256, (2, 12))}


def duplicated_table():
    text = """(int64[t] ids) => (float[t,256] y, int64[2] size) {
        e = Gather(table, ids)  h = Tanh(e)  y = MatMul(h, head)  size = Shape(table) }"""
    table = normal(256, 64)
    return graph(text, table=table, head=table.T.copy()), lambda: {"ids": rng.integers(0, 256, 24)}


def transposed_table():
    text = """(int64[t] ids) => (float[t,256] y) {
        table = Transpose(head)  e = Gather(table, ids)  h = Tanh(e)  y = MatMul(h, head) }"""
    return graph(text, head=normal(64, 256)), lambda: {"ids": rng.integers(0, 256, 24)}


def both_branches():
    text = """(float[t,128] x, bool[1] cached) => (float[t,128] y) {
        y = If(cached) <
          then_branch = later () => (float[t,128] y1) { k1 = MatMul(x, w)  h1 = Tanh(k1)  y1 = MatMul(h1, v) },
          else_branch = first () => (float[t,128] y0) {
            x0 = Mul(x, most)  k0 = MatMul(x0, w)  h0 = Relu(k0)  y0 = MatMul(h0, twin) }> }"""
    v = normal(128, 128, scale=0.1)
    model = graph(text, w=normal(128, 128, scale=0.1), v=v, most=0.9, twin=v)
    branch = model.graph.node[0].attribute[1].g
    branch.initializer.append(model.graph.initializer.pop())
    steps = itertools.count()
    return model, lambda: {"x": normal(24, 128), "cached": np.array([next(steps) % 3 > 0])}


def loop_and_outside():
    text = """(float[24,128] x) => (float[24,128] y) {
        m = MatMul(x, w)  first = Tanh(m)
        y = Loop(two, , first) <body = step (int64 i, bool go, float[24,128] h) => (bool on, float[24,128] next) {
            on = Identity(go)  same = Identity(w)  p = MatMul(h, same)  next = Tanh(p) }> }"""
    return graph(text, w=normal(128, 128, scale=0.08), two=2), lambda: {"x": normal(24, 128)}


def gemm_and_matmul():
    text = """(float[n,128] x) => (float[n,96] y) {
        a = Gemm<transB=1>(x, w, b)  t = Tanh(x)  turned = Transpose(w)  c = MatMul(t, turned)  y = Add(a, c) }"""
    return graph(text, w=normal(96, 128, scale=0.1), b=normal(96)), lambda: {"x": normal(24, 128)}


def autoencoder():
    """Its two layers have their output channels along different axes of the weight."""
    text = """(float[n,128] x) => (float[n,128] y) {
        m = MatMul(x, w)  h = Tanh(m)  back = Transpose(w)  y = MatMul(h, back) }"""
    return graph(text, w=normal(128, 96, scale=0.1)), lambda: {"x": normal(24, 128)}


def reshaped_for_a_conv():
    text = """(float[1,128,4,4] x, float[n,128] z) => (float[1,96,4,4] y, float[n,96] u) {
        kernel = Reshape(w, shape)  y = Conv(x, kernel)  u = Gemm<transB=1>(z, w) }"""
    model = graph(text, w=normal(96, 128, scale=0.1), shape=[96, 128, 1, 1])
    return model, lambda: {"x": normal(1, 128, 4, 4), "z": normal(16, 128)}


CASES = [
    tied_table,
    duplicated_table,
    transposed_table,
    both_branches,
    loop_and_outside,
    gemm_and_matmul,
    autoencoder,
    reshaped_for_a_conv,
]


def large_weights(model):
    """The element type of each constant that is as large as the cases' shared weights."""
    tensors = [tensor for each in judge.graphs(model.graph) for tensor in each.initializer]
    large = [tensor for tensor in tensors if np.prod(tensor.dims) >= 96 * 128]
    return sorted(onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in large)


def optimised(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, "optimised.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load("optimised.onnx")


def lowered(case, precision="int8", target="generic", **options):
    """The result and its SQNR on unseen samples."""
    model, draw = case()
    data = [draw() for _ in range(8)]
    result = lowcast.lower(model, precision=precision, target=target, data=data, widen=False, **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert lowcast.lower(model, plan=result.plan, target=target).model == result.model
    assert not any(node.metadata_props for each in judge.graphs(result.model.graph) for node in each.node)
    return result, judged(model, result.model, [draw() for _ in range(3)])


def distinct_weights(case):
    return 2 if case is both_branches else 1


@pytest.mark.parametrize("case", CASES)
def test_one_integer_copy(case):
    result, decibels = lowered(case, target="ort-cpu")
    assert large_weights(result.model) == ["INT8"] * distinct_weights(case)
    assert result.macs == {"int8": 1}
    assert decibels > 27
    assert lowcast.inspect(result.model, target="ort-cpu").violations == ()


@pytest.mark.parametrize("case", CASES)
def test_one_float16_copy(case):
    result, decibels = lowered(case, "fp16")
    assert large_weights(result.model) == ["FLOAT16"] * distinct_weights(case)
    assert decibels > 55


@pytest.mark.parametrize("case", [tied_table, transposed_table, both_branches])
def test_the_runtime_keeps_one_copy_and_multiplies_integers(case):
    loaded = optimised(lowered(case, target="ort-cpu")[0].model)
    assert large_weights(loaded) == ["INT8"] * distinct_weights(case)
    assert "MatMulIntegerToFloat" in op_types(loaded)
    assert not {"MatMul", "FusedMatMul", "Gemm"} & set(op_types(loaded))


@pytest.mark.parametrize(
    ("precision", "target", "stored", "least_db"),
    [("int8", "npu", "INT8", 25), ("int8", "tensorrt", "INT8", 25), ("fp8", "generic", "FLOAT8E4M3FN", 20)],
)
def test_a_table_takes_the_format_of_its_head(precision, target, stored, least_db):
    result, decibels = lowered(tied_table, precision, target=target)
    assert large_weights(result.model) == [stored]
    assert decibels > least_db
    assert lowcast.inspect(result.model, target=target).violations == ()


def test_a_tied_table_in_four_bits():
    result, decibels = lowered(tied_table, "int4")
    assert large_weights(result.model) == ["INT4"]
    assert decibels > 14


@pytest.mark.parametrize(
    ("case", "kept"), [(tied_table, "y_MatMul"), (tied_table, "e_Gather"), (loop_and_outside, "m_MatMul")]
)
def test_a_reader_in_float_leaves_only_the_float_copy(case, kept):
    result, decibels = lowered(case, keep_nodes=[kept])
    assert large_weights(result.model) == ["FLOAT"]
    assert result.macs["int8"] > 0
    assert decibels > lowered(case)[1] - 1


def test_a_lookup_beside_a_float_head_is_reported_as_float():
    result, _ = lowered(tied_table, keep_nodes=["y_MatMul"], force_nodes=["e_Gather"], rest="fp16")
    assert "e_Gather" in result.plan.kept
    assert any(note.startswith("Forcing 'e_Gather' has no effect: it shares") for note in result.notes)


def test_a_layer_beside_a_float_reader_is_named():
    result, _ = lowered(tied_table, keep_nodes=["e_Gather"])
    assert any("shares the weights of 'y_MatMul'" in note for note in result.notes)


def with_uneven_channels(case, scale=1.0):
    """The case, with input channels that differ a hundredfold in size and are off centre."""

    def uneven():
        model, draw = case()
        sizes = np.geomspace(0.02, 2, 128, dtype=np.float32) * np.float32(scale)
        return model, lambda: (sample := draw()) | {"x": (sample["x"] + 5) * sizes}

    return uneven


def test_layers_that_share_a_weight_are_smoothed_and_rounded_together():
    case = with_uneven_channels(both_branches)
    result, decibels = lowered(case)
    plan = result.plan
    assert large_weights(result.model) == ["INT8", "INT8"]
    assert np.ptp(plan.smoothing["k0_MatMul"].factor) > 0.5
    assert np.array_equal(plan.smoothing["k0_MatMul"].factor, plan.smoothing["k1_MatMul"].factor)
    assert np.array_equal(plan.weights["y0_MatMul"].values, plan.weights["y1_MatMul"].values)
    assert decibels > lowered(case, skip=["smoothing", "feedback"])[1] + 4


def test_a_small_input_is_not_drowned_by_a_large_one():
    result, _ = lowered(with_uneven_channels(loop_and_outside, scale=100))
    assert large_weights(result.model) == ["INT8"]
    narrow, wide = sorted(each.high - each.low for each in result.plan.ranges.values())
    assert wide > 10 * narrow


def test_the_input_of_a_weight_that_cannot_change_is_only_shifted():
    result, _ = lowered(with_uneven_channels(autoencoder))
    entry = result.plan.smoothing["m_MatMul"]
    assert large_weights(result.model) == ["INT8"]
    assert entry.shift.any()
    assert (entry.factor == 1).all()


def test_different_norms_are_not_folded_into_a_shared_weight():
    def case():
        text = """(float[1,128,4,4] x) => (float[1,96,4,4] y, float[1,96,4,4] z) {
            a = Conv(x, w)  y = BatchNormalization(a, ones, ones, ones, ones)
            t = Tanh(x)  b = Conv(t, w)  z = BatchNormalization(b, gain, ones, ones, ones) }"""
        constants = {"w": normal(96, 128, 1, 1), "ones": np.ones(96, np.float32), "gain": normal(96)}
        return graph(text, **constants), lambda: {"x": normal(1, 128, 4, 4)}

    assert large_weights(lowered(case)[0].model) == ["INT8"]


def test_rescaling_one_reader_leaves_the_weight_shared():
    def case():
        text = """(float[n,128] x) => (float[n,96] y, float[n,96] z) {
            y = MatMul(x, w)  big = Mul(x, gain)  z = MatMul(big, w) }"""
        return graph(text, w=normal(128, 96, scale=10), gain=1e3), lambda: {"x": normal(8, 128)}

    result, decibels = lowered(case, "fp16")
    assert list(result.plan.rescales) == ["z_MatMul"]
    assert large_weights(result.model) == ["FLOAT16"]
    assert decibels > 55


def test_a_weight_that_is_cut_up_and_cast_is_quantised():
    def case():
        text = """(float[n,128] x) => (float[n,192] y) {
            wide = Cast<to=1>(w)  top = Slice(wide, zero, half, one)  bottom = Slice(wide, half, all, one)
            swapped = Concat<axis=1>(bottom, top)  y = MatMul(x, swapped) }"""
        constants = {"w": normal(128, 192).astype(np.float16), "zero": [0], "half": [96], "all": [192], "one": [1]}
        return graph(text, **constants), lambda: {"x": normal(8, 128)}

    result, decibels = lowered(case)
    assert large_weights(result.model) == ["INT8"]
    assert decibels > 30


def test_a_table_that_is_read_by_columns_is_quantised():
    """That is how a float16 result holds a tied table."""
    half = lowered(tied_table, "fp16")[0].model
    result, decibels = lowered(lambda: (half, tied_table()[1]))
    assert large_weights(result.model) == ["INT8"]
    assert decibels > 30


def test_a_pinned_transpose_is_not_folded():
    result, _ = lowered(tied_table, "fp16", keep_nodes=["head_Transpose"])
    assert "head_Transpose" in [node.name for node in result.model.graph.node]


def test_a_lookup_of_no_rows():
    result, _ = lowered(tied_table, "fp16")
    (outputs,) = judge.run(result.model, [{"ids": np.zeros((2, 0), np.int64)}])
    assert [each.shape for each in outputs] == [(2, 0, 256)]


def test_views_are_found_by_contents():
    source = normal(4, 1, 6, 8)
    for order in itertools.permutations(range(4)):
        for copy in (source.transpose(order), source.transpose(order).reshape(-1, 16)):
            view = view_between(source, copy.copy())
            assert np.array_equal(view.apply(source), copy)
            assert np.array_equal(view.inverse().apply(copy), source)
    nearly = source.copy()
    nearly[0, 0, 0, 1] += 1
    assert view_between(source, nearly) is None


@pytest.mark.parametrize(("precision", "widened"), [("int8", {"k1_MatMul": Choice("int16")}), ("int4", {})])
def test_the_runtime_loads_branches_that_multiply_floats_by_an_outer_weight(precision, widened):
    model, draw = both_branches()
    plan = lowcast.lower(model, precision=precision, target="generic", data=[draw(), draw()], widen=False).plan
    result = lowcast.lower(model, plan=replace(plan, nodes=widened), target="generic")
    assert large_weights(result.model) == [precision.upper()] * 2
    onnxruntime.InferenceSession(result.model.SerializeToString())
    assert judged(model, result.model, [draw() for _ in range(3)]) > 14
    assert lowcast.inspect(result.model).violations == ()


@pytest.mark.parametrize("target", ["ort-cpu", "npu"])
def test_a_dead_channel_grows_alike_for_every_reader(target):
    def case():
        text = """(int64[t] ids) => (float[t,256] y, float[t,256] z) {
            e = Gather(w, ids)  y = Gemm<transB=1>(e, w, b)  h = Tanh(e)  z = Gemm<transB=1>(h, w, c) }"""
        w = normal(256, 64, scale=0.2)
        w[3] *= 1e-8
        model = graph(text, w=w, b=np.full(256, 1, np.float32), c=np.full(256, -2, np.float32))
        return model, lambda: {"ids": rng.integers(0, 256, 24)}

    result, decibels = lowered(case, target=target)
    assert large_weights(result.model) == ["INT8"]
    assert decibels > 30


def test_the_search_counts_the_size_that_a_light_reader_would_lose():
    """Widening either `light` or `own` is enough. `light` has far fewer multiply-adds, but shares most of the bytes."""
    text = """(float[64,128] x, float[1,128] row, float[64,32] z) => (float[64,256] y) {
        heavy = MatMul(x, w)  faint = Mul(heavy, little)  light = MatMul(row, w)  own = MatMul(z, v)
        y = Sum(faint, light, own) }"""
    model = graph(text, w=normal(128, 256, scale=128**-0.5), v=normal(32, 256, scale=32**-0.5), little=0.01)
    data = samples(16, x=(64, 128), row=(1, 128), z=(64, 32))
    options = {"precision": "int8", "target": "tensorrt", "data": data, "calibration": "minmax"}
    start = lowcast.lower(model, **options)
    result = lowcast.lower(model, min_sqnr=start.sqnr_db + 1, **options)
    assert result.verdict == "pass"
    assert result.plan.kept == {"own_MatMul"}
    assert large_weights(result.model) == ["INT8"]


def test_a_lookup_that_a_float_head_keeps_in_float_is_named():
    result, _ = lowered(tied_table, keep_nodes=["y_MatMul"])
    assert any("shares the weights of 'e_Gather'" in note for note in result.notes)
