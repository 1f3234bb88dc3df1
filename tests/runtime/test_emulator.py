from pathlib import Path

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import lowcast
from benchmarks import judge
from tests import conformance
from tests.models import graph, mlp, normal, rng, samples


def emulate(model, sample, **options):
    return next(lowcast.run(model, [sample], **options).outputs())


def half(*numbers):
    return np.array(numbers, np.float16)


OVERFLOWS = {
    "plain": "{ sq = Mul(x, x)  y = Div(sq, x) }",
    "if": """{ yes = Constant<value=bool {1}>()  y = If(yes) <
        then_branch = t () => (float16[1] a) { sq = Mul(x, x)  a = Div(sq, x) },
        else_branch = e () => (float16[1] b) { b = Identity(x) }> }""",
    "loop": """{ once = Constant<value=int64 {1}>()  y = Loop(once, "", x) <
        body = b (int64 i, bool go, float16[1] s) => (bool on, float16[1] r) {
            on = Identity(go)  sq = Mul(s, s)  r = Div(sq, s) }> }""",
    "scan": """{ y = Scan(x) <num_scan_inputs=1,
        body = b (float16 s) => (float16 r) { sq = Mul(s, s)  r = Div(sq, s) }> }""",
    "function": """{ y = local.there_and_back(x) }
        <domain: "local", opset_import: ["": 17]> there_and_back (a) => (b) { sq = Mul(a, a)  b = Div(sq, a) }""",
}


@pytest.mark.parametrize("body", OVERFLOWS.values(), ids=OVERFLOWS)
def test_float16_really_overflows(body):
    model = graph(f"(float16[1] x) => (float16[1] y) {body}")
    assert emulate(model, {"x": half(300)})["y"] == np.inf
    assert emulate(model, {"x": half(16)})["y"] == 16


@pytest.mark.parametrize(
    ("code", "oracle", "saturates"),
    [
        (TensorProto.FLOAT16, gfloat.formats.format_info_binary16, False),
        (TensorProto.BFLOAT16, gfloat.formats.format_info_bfloat16, False),
        (TensorProto.FLOAT8E4M3FN, gfloat.formats.format_info_ocp_e4m3, True),
        (TensorProto.FLOAT8E5M2, gfloat.formats.format_info_ocp_e5m2, True),
    ],
)
def test_rounding_matches_gfloat(code, oracle, saturates):
    model = graph(f"(float[n] x) => (float[n] y) {{ a = Cast<to={code}>(x)  b = Identity(a)  y = Cast<to=1>(b) }}", 21)
    spread = normal(4000) * np.exp2(rng.integers(-30, 20, 4000))
    ties = (np.arange(2**oracle.precision) + 0.5) * 2.0 ** rng.integers(-12, 3, 2**oracle.precision)
    x = np.concatenate([spread, ties]).astype(np.float32)
    expected = gfloat.round_ndarray(oracle, x.astype(np.float64), sat=saturates)
    np.testing.assert_array_equal(emulate(model, {"x": x})["y"], expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_chain_of_ops_matches_onnx_reference_bit_for_bit(dtype):
    name = np.dtype(dtype).name
    text = f"({name}[n] x) => ({name}[n] y) {{ a = Mul(x, w)  b = Add(a, x)  c = Div(b, w)  y = Sub(c, a) }}"
    model, x = graph(text, w=normal(500).astype(dtype)), normal(500).astype(dtype)
    expected = ReferenceEvaluator(model).run(None, {"x": x})[0]
    np.testing.assert_array_equal(emulate(model, {"x": x})["y"], expected.astype(np.float32))


def test_a_network_follows_onnx_reference_far_more_closely_than_float32_does():
    source, (sample,) = mlp(), samples(1, h0=(64, 16))
    lowered = lowcast.lower(source, precision="fp16").model
    expected = ReferenceEvaluator(lowered).run(None, sample)[0]
    emulated, unrounded = (np.abs(emulate(model, sample)["h3"] - expected).mean() for model in (lowered, source))
    assert emulated < unrounded / 10


def test_conformance_cases_with_narrow_types():
    """Every case that has a 16-bit or 8-bit float, unless ONNX Runtime lacks the op or the opset."""
    wrong, ran = [], 0
    for name, (model, inputs, outputs, _) in conformance.cases().items():
        narrow = {a.dtype for a in (*inputs.values(), *outputs.values()) if "float" in a.dtype.name and a.itemsize < 4}
        if not narrow or "expanded" in name or any(np.isnan(a).any() for a in inputs.values() if a.dtype.kind != "O"):
            continue
        if name.endswith(("INT4", "INT2")):  # these cast values that are out of range, which ONNX leaves undefined
            continue
        try:
            got = emulate(model, inputs)
        except lowcast.RunError:
            continue
        ran += 1
        # The expected values round inside an op, where the emulator does not.
        step = 2**-6 if np.dtype(ml_dtypes.bfloat16) in narrow else 2**-9
        wrong += [name for key, want in outputs.items() if not conformance.close(got[key], want, step, step)]
    assert wrong == []
    assert ran > 40


def test_quantisers_are_taken_literally():
    text = "(float[3] x) => (float[3] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"
    got = emulate(graph(text, s=0.5, z=np.int8(0)), {"x": np.array([0.25, 0.75, 100], np.float32)})
    assert got["y"].tolist() == [0, 1, 63.5]


def test_a_target_can_flush_subnormals():
    Path("flush.toml").write_text("version = 1\nflush_subnormals = true\n")
    model = graph("(float16[1] x) => (float16[1] y) { y = Mul(x, x) }")
    assert emulate(model, {"x": half(2**-8)})["y"] == 2**-16
    assert emulate(model, {"x": half(2**-8)}, target="flush.toml")["y"] == 0


@pytest.mark.parametrize("draw", ["RandomNormalLike(x)", "RandomUniformLike(x)", "Bernoulli(p)", "Dropout(x, r, t)"])
def test_random_ops_draw_alike_on_both_sides(draw):
    text = f"(float[n,16] x) => (float[n,16] y) {{ p = Sigmoid(x)  noise = {draw}  y = MatMul(noise, w) }}"
    model, data = graph(text, w=normal(16, 16), r=0.5, t=True), samples(x=(8, 16))
    assert lowcast.compare(model, model, data=data).sqnr_db == np.inf
    assert emulate(model, data[0])["y"].std() > 0.5


def test_it_agrees_with_the_judge():
    source, data = mlp(), samples(h0=(8, 16))
    lowered = lowcast.lower(source, precision="fp16").model
    expected = judge.run(judge.strict(lowered), data)
    for got, (want,) in zip(lowcast.run(lowered, data).outputs(), expected, strict=True):
        np.testing.assert_array_equal(got["h3"], want)
