"""Quantisation. Accuracy is measured by the judge, on samples that lowcast did not see."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import lowcast
from benchmarks import judge
from benchmarks.common import ort_quantised
from lowcast.graph.load import load
from lowcast.graph.skeleton import to_proto
from lowcast.passes.apply import prepare
from lowcast.plan import Choice
from tests import cases
from tests.models import attention, cnn, graph, judged, mlp, normal, on_disk, op_types, rng, samples

TARGETS = ["generic", "ort-cpu", "tensorrt", "npu"]
STEPS = ["smoothing", "feedback", "bias-correction", "refinement"]


def quantised(model, draw, precision="int8", **options):
    """The result and its SQNR on unseen samples, having checked what every result promises."""
    result = lowcast.lower(model, precision=precision, data=[draw() for _ in range(16)], **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert lowcast.inspect(result.model, target=options.get("target", "generic")).violations == ()
    return result, judged(model, result.model, [draw() for _ in range(8)])


def uneven(*shape, axis=-1):
    """Draws whose channels differ a hundredfold in size and are off centre."""
    along = [size if index == axis % len(shape) else 1 for index, size in enumerate(shape)]
    sizes = np.geomspace(0.05, 5, shape[axis], dtype=np.float32).reshape(along)
    return lambda: {"x": (normal(*shape) + 1) * sizes}


def optimised_ops(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, "optimised.onnx"
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return op_types(onnx.load("optimised.onnx"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", [cnn, attention])
def test_each_target_gets_a_model_that_keeps_its_rules(case, target):
    model, draw = case()
    result, decibels = quantised(model, draw, target=target, widen=False)
    assert result.macs == {"int8": 1}
    assert decibels > 22
    assert result.snapshot.tensors.get("unbaked weights", 0) == 0
    assert (result.snapshot.in_float == {}) == (target == "npu")


LAYERS = {
    "matmul": ("MatMul(x, w)", (8, 32), (32, 24), -1),
    "gemm": ("Gemm<transB=1>(x, w, b)", (8, 32), (24, 32), -1),
    "scaled gemm": ("Gemm<alpha=0.5, beta=2.0, transA=1>(x, w, b)", (32, 8), (32, 24), 0),
    "conv": ("Conv<strides=[2,1], dilations=[1,2]>(x, w, b)", (2, 8, 9, 9), (24, 8, 3, 3), 1),
    "padded conv": ('Conv<auto_pad="SAME_UPPER", group=2>(x, w, b)', (2, 8, 9), (24, 4, 3), 1),
    "depthwise": ("Conv<group=24, pads=[1,1,1,1]>(x, w, b)", (2, 24, 6, 6), (24, 1, 3, 3), 1),
    "transposed": ("ConvTranspose<strides=[2], group=2>(x, w, b)", (2, 16, 9), (16, 12, 3), 1),
}


def layer_case(name):
    call, shape, weights, axis = LAYERS[name]
    dims, results = ",".join(map(str, shape)), ",".join(f"d{index}" for index in range(len(shape)))
    model = graph(f"(float[{dims}] x) => (float[{results}] y) {{ y = {call} }}", w=normal(*weights), b=normal(24))
    return model, uneven(*shape, axis=axis)


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_gains_from_the_methods(name):
    model, draw = layer_case(name)
    _, plain = quantised(model, draw, widen=False, calibration="minmax", skip=STEPS)
    result, full = quantised(model, draw, widen=False)
    assert result.macs == {"int8": 1}
    assert full > max(plain + 1, 30)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("precision", "least"), [("int16", 70), ("fp8", 24), ("int4", 18)])
def test_the_other_precisions(name, precision, least):
    assert quantised(*layer_case(name), precision, widen=False)[1] > least


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", [cnn, attention])
def test_smoothing_is_exact_and_renames_what_it_changes(case, target):
    model, draw = case()
    data = [draw() for _ in range(8)]
    plan = lowcast.lower(model, precision="int8", data=data, target=target, widen=False).plan
    plan = replace(plan, masks={})  # a smaller mask rightly changes the masked scores
    found = lowcast.compare(model, to_proto(prepare(load(model).model, plan)), data=data)
    assert plan.smoothing or case is attention
    assert min(each.sqnr_db for each in (*found.outputs, *found.tensors)) > 90


def test_smoothing_folds_into_the_layer_before():
    text = "(float[n,16] x) => (float[n,16] y) { a = Gemm(x, w, b)  r = Relu(a)  y = MatMul(r, v) }"
    gains = np.geomspace(0.01, 10, 16, dtype=np.float32)
    model = graph(text, w=normal(16, 16) * gains, b=gains, v=normal(16, 16) / gains[:, None])
    result, decibels = quantised(model, lambda: {"x": normal(16, 16)}, target="npu", widen=False)
    assert "y_MatMul" in result.plan.smoothing
    assert decibels > 30
    assert "Mul" not in op_types(result.model)


def test_feedback_helps_where_inputs_are_correlated():
    model, mixing = graph("(float[n,64] x) => (float[n,32] y) { y = MatMul(x, w) }", w=normal(64, 32)), normal(8, 64)

    def draw():
        return {"x": normal(32, 8) @ mixing + normal(32, 64, scale=0.1)}

    without = quantised(model, draw, "int4", widen=False, skip=["feedback"])[1]
    assert quantised(model, draw, "int4", widen=False)[1] > without + 6


@pytest.mark.parametrize("method", ["mse", "percentile", "kl"])
def test_calibration_methods_clip_a_rare_outlier(method):
    model = graph("(float[n,8] x) => (float[n,8] y) { a = MatMul(x, w)  y = Tanh(a) }", w=normal(8, 8, scale=0.3))
    data = samples(6, x=(8000, 8))
    data[0]["x"][0, 0] = 200
    options = {"precision": "int8", "data": data, "widen": False, "skip": STEPS}
    assert lowcast.lower(model, calibration="minmax", **options).plan.ranges["x"].high == 200
    assert 3 < lowcast.lower(model, calibration=method, **options).plan.ranges["x"].high <= 100


@pytest.mark.parametrize("target", TARGETS)
def test_a_dead_channel_keeps_its_bias(target):
    weights = normal(8, 4, 3, 3)
    weights[0], weights[1] = 0, 1e-9
    model = graph("(float[1,4,6,6] x) => (float[1,8,4,4] y) { y = Conv(x, w, b) }", w=weights, b=np.float32([9] * 8))
    result, decibels = quantised(model, lambda: {"x": normal(1, 4, 6, 6)}, target=target)
    assert decibels > 33
    np.testing.assert_allclose(judge.run(result.model, samples(1, x=(1, 4, 6, 6)))[0][0][0, :2], 9, atol=0.2)


def test_an_infinite_mask_still_masks_on_an_npu():
    text = "(float[8,8] x) => (float[8,8] y) { s = MatMul(x, w)  m = Add(s, causal)  y = Softmax(m) }"
    model = graph(text, w=normal(8, 8, scale=0.3), causal=np.triu(np.full((8, 8), -np.inf, np.float32), 1))
    assert quantised(model, lambda: {"x": normal(8, 8)}, target="npu", widen=False)[1] > 25


def test_a_mask_does_not_take_the_range():
    result, decibels = quantised(*cases.mask_constant(), target="npu", widen=False)
    assert result.plan.ranges["masked"].low > -40
    assert decibels > 22


@pytest.mark.parametrize("target", TARGETS)
def test_tables_and_layers_in_subgraphs(target):
    text = """(int64[n] ids, bool which) => (float[n,64] y) {
        a = Gather(table, ids)
        b = If(which) <then_branch = t () => (float[n,64] p) { p = MatMul(a, w) },
                       else_branch = e () => (float[n,64] q) { q = Tanh(a) }>
        y = Loop(twice, "", b) <body = l (int64 i, bool go, float[n,64] s) => (bool on, float[n,64] r) {
            on = Identity(go)  m = MatMul(s, v)  r = Relu(m) }> }"""
    model = graph(text, table=normal(500, 64), w=normal(64, 64, scale=0.1), v=normal(64, 64, scale=0.1), twice=2)

    def draw():
        return {"ids": rng.integers(0, 500, rng.integers(9, 30)), "which": np.array(rng.random() < 0.5)}

    result, decibels = quantised(model, draw, target=target, widen=False)
    assert result.macs == {"int8": 1}
    assert result.size < 0.3
    assert decibels > 25


def test_a_branch_that_no_sample_takes_stays_in_float():
    text = """(float[n,8] x, bool which) => (float[n,8] y) { y = If(which) <
        then_branch = t () => (float[n,8] p) { a = Relu(x)  p = MatMul(a, w) },
        else_branch = e () => (float[n,8] q) { q = Tanh(x) }> }"""
    model = graph(text, w=normal(8, 8))
    result, _ = quantised(model, lambda: {"x": normal(2, 8), "which": np.array(False)})
    assert result.plan.nodes["p_MatMul"].reason.startswith("no sample reaches it")


def sensitive_case():
    """One layer's input has a fine part that 8 bits cannot hold beside its coarse part."""
    text = """(float[n,16] x) => (float[n,64] y) {
        coarse = ReduceSum(x, last)  big = Mul(coarse, gain)  both = Add(x, big)
        fine = MatMul(both, difference)  t = Tanh(fine)  h = MatMul(t, w)  y = MatMul(h, v) }"""
    difference = np.eye(16, dtype=np.float32) - np.roll(np.eye(16, dtype=np.float32), 1, 0)
    model = graph(text, last=[1], gain=20.0, difference=difference, w=normal(16, 64), v=normal(64, 64))
    return model, lambda: {"x": normal(32, 16)}


@pytest.mark.parametrize(("target", "wider"), [("generic", "int16"), ("tensorrt", "fp32"), ("ort-cpu", "fp32")])
def test_the_search_widens_one_layer_to_the_cheapest_type(target, wider):
    assert quantised(*sensitive_case(), target=target, widen=False)[0].verdict == "fail"
    result, decibels = quantised(*sensitive_case(), target=target)
    assert {name: choice.precision for name, choice in result.plan.nodes.items()} == {"fine_MatMul": wider}
    assert (result.verdict, decibels > 17) == ("pass", True)
    assert min(result.sensitivity, key=lambda each: each.sqnr_db).nodes == ("fine_MatMul",)
    assert result.curve[0].macs == pytest.approx(1)
    assert result.curve[-1].sqnr_db > result.curve[0].sqnr_db


def test_an_npu_widens_to_integers_only():
    result, decibels = quantised(*sensitive_case(), target="npu")
    assert (result.verdict, result.snapshot.in_float, decibels > 17) == ("pass", {}, True)


def test_ort_fuses_everything_and_leaves_a_float_layer_alone():
    model, draw = cnn()
    result, literal = quantised(model, draw, target="ort-cpu", keep_nodes=["c2_Conv"])
    ops, data = optimised_ops(result.model), [draw() for _ in range(8)]
    assert (ops.count("QLinearConv"), ops.count("QGemm"), ops.count("Conv") + ops.count("FusedConv")) == (2, 1, 1)
    assert judge.agreement(judge.run(model, data), judge.run(result.model, data, optimise=True))[0] > literal - 3


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_rest_in_float16(precision):
    model, draw = attention()
    result, decibels = quantised(model, draw, precision, rest="fp16", min_sqnr=12)
    assert (result.verdict, decibels > 12) == ("pass", True)
    assert lowcast.inspect(result.model).types["float16"] > 3


@pytest.mark.parametrize(
    "options", [{"target": "npu"}, {"rest": "fp16"}, {"precision": "fp8"}, {"precision": "int4"}], ids=str
)
def test_a_replayed_plan_gives_the_same_bytes(options):
    model, draw = attention()
    data, options = [draw() for _ in range(8)], {"precision": "int8"} | options
    for name in ("first", "second"):
        lowcast.lower(model, f"{name}.onnx", data=data, **options)
    lowcast.lower(model, "again.onnx", plan="first.plan.json")
    assert Path("first.onnx").read_bytes() == Path("again.onnx").read_bytes() == Path("second.onnx").read_bytes()


def test_an_edited_plan_and_one_without_its_arrays():
    model = mlp()
    lowcast.lower(model, "out.onnx", precision="int8", data=samples(h0=(8, 16)))
    plan = json.loads(Path("out.plan.json").read_text())
    plan["nodes"] = {"m0_MatMul": {"precision": "int16"}, "m1_MatMul": {"precision": "fp32"}}
    Path("out.plan.json").write_text(json.dumps(plan))
    assert set(lowcast.lower(model, plan="out.plan.json").macs) == {"int8", "int16 x int8", "float32"}
    Path("out.plan.npz").unlink()
    with pytest.raises(lowcast.InputError, match="Keep the two together"):
        lowcast.lower(model, plan="out.plan.json")


def scales(model):
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    return {constants[node.input[1]].tobytes() for node in model.graph.node if node.op_type == "DequantizeLinear"}


@pytest.fixture
def by_ort():
    model, draw = cnn()
    on_disk(model, [draw() for _ in range(8)])[1].rename("calib")
    return onnx.load(ort_quantised(Path(), Path("by_ort.onnx"))), draw


def test_ort_s_model_breaks_other_targets_rules(by_ort):
    def problems(target):
        return " ".join(each.problem for each in lowcast.inspect(by_ort[0], target=target).violations)

    assert problems("generic") == ""
    assert "saturate" in problems("ort-cpu")
    assert "only signed" in problems("tensorrt")
    assert "bias in float" in problems("tensorrt")
    assert "computes in float" in problems("npu")


def test_a_quantised_model_is_completed_and_keeps_its_scales(by_ort):
    model, draw = by_ort
    result, decibels = quantised(model, draw, target="npu")
    assert scales(model) <= scales(result.model)
    assert (result.snapshot.in_float, decibels > 25) == ({}, True)


def test_without_data_it_lists_what_is_left_in_float(by_ort):
    model, draw = by_ort
    result = lowcast.lower(model, precision="int8", target="npu")
    assert result.verdict == "unverified"
    assert "Gemm" in result.snapshot.in_float
    assert judged(model, result.model, [draw() for _ in range(4)]) > 60


def test_a_model_from_quantisation_aware_training_is_baked():
    text = """(float[n,16] x) => (float[n,8] y) {
        xq = QuantizeLinear(x, s)  xf = DequantizeLinear(xq, s)  wq = QuantizeLinear<axis=0>(w, ws, wz)
        wf = DequantizeLinear<axis=0>(wq, ws, wz)  y = Gemm<transB=1>(xf, wf, b) }"""
    model = graph(text, s=0.02, w=normal(8, 16), ws=np.float32([0.03] * 8), wz=np.zeros(8, np.int8), b=normal(8))
    result = lowcast.lower(model, precision="int8")
    assert result.snapshot.tensors == {
        "uint8 activations": 1,
        "int8 weights": 1,
        "int32 weights": 1,
        "float activations": 1,
    }
    assert all(len(node.input) == 3 for node in result.model.graph.node)
    assert judged(model, result.model, samples(x=(4, 16))) > 70


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"data": None}, "needs samples"),
        ({"calibration": "entropy"}, "one of mse"),
        ({"precision": "fp16", "rest": "fp16"}, "for quantised models"),
        ({"precision": "fp8", "target": "npu"}, "has no fp8"),
        ({"force_nodes": ["h1_Tanh"]}, "does not quantise"),
    ],
)
def test_options_that_do_not_fit(options, complaint):
    with pytest.raises(lowcast.InputError, match=complaint):
        lowcast.lower(mlp(), **{"precision": "int8", "data": samples(h0=(2, 16))} | options)


def linear_layers(rows="32", between="Relu(a)"):
    text = f"""(float[{rows},64] x) => (float[{rows},64] y) {{
        m = MatMul(x, w)  a = Add(m, b)  r = {between}  n = MatMul(r, v)  y = Add(n, b) }}"""
    return graph(text, w=normal(64, 64), v=normal(64, 64), b=normal(64)), lambda: {"x": normal(32, 64) + 1}


def test_a_corrected_bias_adds_no_float_op_on_an_npu():
    result, _ = quantised(*linear_layers(), target="npu")
    assert any(each.correction.any() for each in result.plan.weights.values())
    assert op_types(result.model).count("Add") == 2


@pytest.mark.parametrize("rows", ["32", "n"])
def test_ort_runs_a_matmul_with_a_bias_in_integers(rows):
    ops = optimised_ops(quantised(*linear_layers(rows), target="ort-cpu")[0].model)
    assert not {"Gemm", "FusedGemm", "MatMul"} & set(ops)


def test_float8_survives_a_default_session():
    assert quantised(*linear_layers(), "fp8")[0].notes == ()


@pytest.mark.parametrize("target", TARGETS)
def test_gemm_with_factors_and_a_row_for_a_bias(target):
    text = "(float[n,16] x) => (float[n,8] y) { y = Gemm<alpha=0.5, beta=3.0>(x, w, b) }"
    model = graph(text, w=normal(16, 8), b=normal(1, 8))
    assert quantised(model, lambda: {"x": normal(9, 16)}, target=target)[1] > 30


def test_trained_scales_behind_a_transpose_are_kept():
    text = """(float[n,16] x) => (float[n,8] y) {
        xq = QuantizeLinear(x, s, z)  xf = DequantizeLinear(xq, s, z)  wq = QuantizeLinear<axis=0>(w, ws, wz)
        wf = DequantizeLinear<axis=0>(wq, ws, wz)  t = Transpose(wf)  y = MatMul(xf, t) }"""
    steps = np.geomspace(1e-4, 0.1, 8, dtype=np.float32)
    model = graph(text, s=0.03, z=np.int8(0), w=normal(8, 16) * steps[:, None] * 40, ws=steps, wz=np.zeros(8, np.int8))
    assert quantised(model, lambda: {"x": normal(4, 16)})[1] > 100


def test_a_quantised_concat_is_aligned_for_an_npu():
    text = """(uint8[4] a, uint8[4] b) => (float[9] y) {
        af = DequantizeLinear(a, s, z)  bf = DequantizeLinear(b, t, z)  c = Concat<axis=0>(af, bf, token)
        q = QuantizeLinear(c, t, z)  y = DequantizeLinear(q, t, z) }"""
    model = graph(text, s=0.01, t=0.03, z=np.uint8(0), token=np.float32([2]))
    assert quantised(model, lambda: {k: rng.integers(0, 256, 4).astype(np.uint8) for k in "ab"}, target="npu")[1] > 100


def test_a_result_that_breaks_its_targets_rules_says_so(by_ort):
    assert "only signed" in lowcast.lower(by_ort[0], precision="int8", target="tensorrt").notes[-1]


def test_refinement_is_dropped_where_it_helps_only_the_samples_it_was_chosen_on():
    model, draw = attention()
    data = [draw() for _ in range(8)]
    plans = [lowcast.lower(model, precision="int8", data=data, widen=False, skip=s).plan for s in ([], ["refinement"])]
    tuning = data[:3] + data[4:7]
    refined, plain = (lowcast.lower(model, plan=plan, data=tuning).sqnr_db for plan in plans)
    assert refined >= plain


@pytest.mark.parametrize(("precision", "kind"), [("fp32", "float16"), ("bf16", "bfloat16"), ("int4", "float16 x int4")])
def test_one_layer_of_a_plan_with_a_rest_can_be_given_another_precision(precision, kind):
    model, data = mlp(8, 32), samples(2, h0=(4, 32))
    plan = lowcast.lower(model, precision="int8", rest="fp16", data=data, widen=False, skip=STEPS).plan
    edited = replace(plan, nodes={"m3_MatMul": Choice(precision)})
    assert lowcast.lower(model, plan=edited).macs == {"int8": 7 / 8, kind: 1 / 8}


def test_a_node_that_cannot_be_quantised_refuses_such_a_precision():
    model = mlp(8, 32)
    plan = lowcast.lower(model, precision="fp16").plan
    with pytest.raises(lowcast.InputError, match="'h3_Tanh' in int4, which that node cannot take"):
        lowcast.lower(model, plan=replace(plan, nodes={"h3_Tanh": Choice("int4")}))


def test_a_pass_that_lowers_no_matrix_op_says_so():
    model, draw = cases.branch_capture()
    result = lowcast.lower(model, precision="bf16", data=[draw() for _ in range(8)], min_sqnr=55)
    assert result.verdict == "pass" and result.macs == {"float32": 1.0}
    assert any("every matrix op widened from bf16" in note for note in result.notes)
