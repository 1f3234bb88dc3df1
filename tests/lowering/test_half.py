"""Lowering to 16 bits. Accuracy is measured by the judge, on samples that lowcast did not see."""

import numpy as np
import onnx
import pytest

import lowcast
from benchmarks import judge
from tests import cases, conformance
from tests.models import graph, judged, mlp, normal, op_types, result_types, rng, samples


def lowered(model, draw, least=50, **options):
    """Lowers, and checks what every float16 result promises."""
    result = lowcast.lower(model, precision="fp16", data=[draw() for _ in range(8)], **options)
    unseen = [draw() for _ in range(8)]
    onnx.checker.check_model(result.model, full_check=True)
    assert result.verdict == "pass"
    assert judged(model, result.model, unseen) >= least
    assert judge.agreement(judge.run(model, unseen), judge.run(result.model, unseen, optimise=True))[0] >= least
    return result


def x_of(*shape, scale=1.0):
    return lambda: {"x": normal(*shape, scale=scale)}


@pytest.mark.parametrize("case", [cases.hard_cast, cases.square_overflow, cases.mask_constant, cases.branch_capture])
def test_cases_that_break_other_converters(case):
    types = result_types(lowered(*case()).model)
    assert [dtype for name, dtype in types.items() if name.endswith("_MatMul")] == ["float16"]


@pytest.mark.parametrize("case", [cases.hard_cast, cases.square_overflow, cases.mask_constant, cases.branch_capture])
def test_structure_alone_saves_them_too(case):
    model, draw = case()
    result = lowcast.lower(model, precision="fp16")
    assert (result.verdict, result.sqnr_db) == ("unverified", None)
    assert judged(model, result.model, [draw() for _ in range(8)]) >= 50


@pytest.mark.parametrize(("x_scale", "w_scale"), [(100, 1000), (1e6, 1e-3), (1, 1e-8), (1e-7, 1e6)])
def test_a_matmul_out_of_range_is_rescaled_not_abandoned(x_scale, w_scale):
    model = graph("(float[n,32] x) => (float[n,32] y) { y = MatMul(x, w) }", w=normal(32, 32, scale=w_scale))
    result = lowered(model, x_of(4, 32, scale=x_scale))
    assert result.macs == {"float16": 1}
    assert result.plan.rescales["y_MatMul"].reason


def test_a_rescaled_conv_scales_its_bias():
    text = "(float[1,4,8,8] x) => (float[1,4,6,6] y) { y = Conv(x, w, b) }"
    model = graph(text, w=normal(4, 4, 3, 3, scale=2e4), b=normal(4, scale=1e5))
    assert lowered(model, x_of(1, 4, 8, 8)).macs == {"float16": 1}


def test_an_epsilon_is_kept_though_no_sample_needs_it():
    text = """(float[n,16] x) => (float[n,16] y) {
        h = MatMul(x, w)  size = Abs(h)  safe = Add(size, eps)  y = Div(h, safe) }"""
    result = lowered(graph(text, w=normal(16, 16), eps=1e-12), x_of(4, 16), least=20, min_sqnr=20)
    assert "1e-12" in result.plan.nodes["safe_Add"].reason
    assert np.isfinite(judge.run(judge.strict(result.model), [{"x": np.zeros((1, 16), np.float32)}])[0][0]).all()


@pytest.mark.parametrize("before", ["Conv(x, w)", "ConvTranspose(x, w)", "Relu(x)"])
def test_batch_norm_with_a_huge_variance_is_folded(before):
    text = f"(float[1,4,6,6] x) => (float[1,4,h,w] y) {{ c = {before}  y = BatchNormalization(c, g, b, m, v) }}"
    variance = np.float32([1e6, 1e7, 2e5, 1e5])
    model = graph(text, w=normal(4, 4, 3, 3), g=normal(4, scale=300), b=normal(4), m=normal(4), v=variance)
    assert lowered(model, x_of(1, 4, 6, 6)).plan.kept == set()


def test_positions_stay_wide():
    text = """(float[n,8] x, int64[n,1] at) => (float[n,8] y) {
        p = Cast<to=1>(at)  angle = Mul(p, rate)  wave = Sin(angle)  h = MatMul(x, w)  y = Add(h, wave) }"""
    model = graph(text, w=normal(8, 8), rate=rng.random(8).astype(np.float32))
    far = [{"x": normal(4, 8), "at": rng.integers(3000, 9000, (4, 1))}]
    result = lowered(model, lambda: {"x": normal(4, 8), "at": rng.integers(0, 4, (4, 1))})
    assert judged(model, result.model, far) >= 50


def test_what_feeds_a_ceil_stays_wide():
    text = """(float[n,8] x) => (float[n,8] steps, float[n,64] y) {
        d = MatMul(x, small)  e = Exp(d)  steps = Ceil(e)  y = MatMul(x, large) }"""
    result = lowered(graph(text, small=normal(8, 8), large=normal(8, 64)), x_of(16, 8))
    assert result.plan.kept >= {"d_MatMul", "e_Exp", "steps_Ceil"}
    assert "y_MatMul" not in result.plan.kept


def test_long_sums_stay_wide():
    text = "(float[n,8] x) => (float[1,1] y) { h = MatMul(x, w)  a = Abs(h)  y = ReduceMean(a) }"
    assert "8,000 terms" in lowered(graph(text, w=normal(8, 8)), x_of(1000, 8)).plan.nodes["y_ReduceMean"].reason


def test_inputs_that_must_be_float32_and_a_shared_constant():
    text = """(float[1,4,4,4] x) => (float[1,4,8,8] y) {
        c = Conv(x, w)  m = Mul(c, scales)  y = Resize(m, "", scales) }"""
    model = graph(text, w=normal(4, 4, 1, 1), scales=np.float32([1, 1, 2, 2]))
    assert result_types(lowered(model, x_of(1, 4, 4, 4)).model)["y_Resize"] == "float16"


def test_unnamed_nodes_and_weights_in_constant_nodes():
    weights = ", ".join(map(str, normal(16)))
    model = graph(
        f"(float[n,4] x) => (float[n,4] y) {{ w = Constant<value=float[4,4] {{{weights}}}>() y = MatMul(x, w) }}"
    )
    for node in model.graph.node:
        node.name = ""
    assert op_types(lowered(model, x_of(4, 4)).model) == ["Cast", "MatMul", "Cast"]


def test_no_cast_lies_inside_a_float32_island():
    text = """(float[n,16] x) => (float[n,16] y) {
        h = MatMul(x, w)  a = Exp(h)  t = Transpose(a)  u = Transpose(t)  b = Log(u)  y = MatMul(b, w) }"""
    result = lowered(graph(text, w=normal(16, 16, scale=0.3)), x_of(4, 16), keep_ops=["Exp", "Log"])
    assert " ".join(op_types(result.model)) == "Cast MatMul Cast Exp Transpose Transpose Log Cast MatMul Cast"


def test_the_search_widens_only_the_sensitive_layer():
    text = """(float[n,32] x) => (float[n,32] y) {
        big = Add(x, offset)  back = Sub(big, offset)  a = MatMul(back, w)  t = Tanh(a)  y = MatMul(t, w) }"""
    result = lowered(graph(text, w=normal(32, 32, scale=0.2), offset=2000.0), x_of(8, 32))
    assert result.macs == {"float16": 1}
    assert {"big_Add", "back_Sub"} <= result.plan.kept
    assert (result.held_back, result.samples) == (True, 2)


def test_a_users_metric_steers_the_search():
    def closeness(want, got):
        return -float(np.abs(want["h3"] - got["h3"]).max())

    data = samples(4, h0=(8, 16))
    loose = lowcast.lower(mlp(), precision="fp16", data=data, metric=closeness, min_metric=-1)
    tight = lowcast.lower(mlp(), precision="fp16", data=data, metric=closeness, min_metric=loose.metric * 0.7)
    assert (loose.verdict, tight.verdict) == ("pass", "pass")
    assert not loose.plan.kept
    assert tight.plan.kept


def test_a_tolerance_out_of_reach_fails_and_says_why():
    result = lowcast.lower(mlp(), precision="fp16", data=samples(h0=(4, 16)), min_sqnr=150)
    assert result.verdict == "fail"
    assert "reaches 150 dB" in result.notes[0]


def test_pins_work_both_ways_and_nodes_win():
    model, draw = cases.square_overflow()
    forced = lowcast.lower(model, precision="fp16", data=[draw()], force_ops=["Mul"], widen=False)
    assert forced.verdict == "fail"
    pinned = lowcast.lower(mlp(), precision="fp16", keep_ops=["MatMul"], force_nodes=["m1_*"])
    assert [result_types(pinned.model)[f"m{i}_MatMul"] for i in range(3)] == ["float32", "float16", "float32"]


def test_inputs_and_outputs_are_lowered_only_on_request():
    assert "Cast" not in op_types(lowcast.lower(mlp(), precision="fp16", lower_io=True).model)
    kept = lowcast.lower(mlp(), precision="fp16").model.graph
    assert {port.type.tensor_type.elem_type for port in (*kept.input, *kept.output)} == {onnx.TensorProto.FLOAT}


def test_bfloat16_raises_the_opset_for_conv():
    model = graph("(float[1,4,6,6] x) => (float[1,4,4,4] y) { y = Conv(x, w) }", 11, w=normal(4, 4, 3, 3))
    result = lowcast.lower(model, precision="bf16", data=samples(x=(1, 4, 6, 6)), min_sqnr=40)
    onnx.checker.check_model(result.model, full_check=True)
    assert (result.verdict, result.macs, result.model.opset_import[0].version) == ("pass", {"bfloat16": 1}, 22)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_every_op_lowers_to_a_valid_model(precision):
    invalid = []
    for name, (model, *_) in conformance.one_per_op().items():
        if name != "test_scan_sum" and "cast" not in name:  # Scan at opset 8, and nothing to lower
            try:
                onnx.checker.check_model(lowcast.lower(model, precision=precision).model, full_check=True)
            except (lowcast.LowcastError, onnx.checker.ValidationError) as error:
                invalid.append(f"{name}: {error}")
    assert invalid == []


def test_a_sample_that_was_tuned_on_can_fail_the_verdict():
    model, data = graph("(float[n] x) => (float[n] y) { y = Mul(x, x) }"), samples(x=(8,))
    data[0]["x"] *= 1000
    assert lowcast.lower(model, precision="fp16", data=data, force_ops=["Mul"], widen=False).verdict == "fail"


@pytest.mark.parametrize("body", ["s = Mul(h, big)  t = Mul(s, small)  y = Softmax(t)", "s = Sub(h, big)  y = Neg(s)"])
def test_a_large_factor_is_no_mask(body):
    model = graph(
        f"(float[n,8] x) => (float[n,8] y) {{ h = MatMul(x, w)  {body} }}", w=normal(8, 8), big=1e5, small=1e-5
    )
    assert not lowcast.lower(model, precision="fp16").plan.masks


def test_a_wholly_masked_row_in_a_held_back_sample_keeps_the_mask():
    model, draw = cases.mask_constant()
    data = [draw() for _ in range(8)]
    data[3]["hidden"][0] = 1
    result = lowcast.lower(model, precision="fp16", data=data)
    assert (result.verdict, dict(result.plan.masks), result.macs) == ("pass", {}, {"float16": 1})


def test_a_branch_that_no_sample_takes_is_reported():
    data = {"x": normal(2, 8), "which": np.array(False)}
    assert "(node 'p_MatMul')" in lowcast.lower(cases.branch_capture()[0], precision="fp16", data=data).notes[0]


def test_a_constant_that_is_forced_to_overflow_is_reported():
    assert "became infinite" in lowcast.lower(cases.mask_constant()[0], plan=lowcast.Plan("fp16")).notes[0]
