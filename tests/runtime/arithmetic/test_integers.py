"""Integer emulation against ONNX Runtime's own kernels: as this CPU has them, and with VNNI hidden where it can be."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import quantize_dynamic

import lowcast
from benchmarks.common import ort_quantised, without_vnni
from lowcast.graph.load import load
from lowcast.runtime.backends.hosted import HostedOrt
from tests import cases, obvious
from tests.models import cnn, graph, on_disk, op_types
from tests.qdq_patterns import ENDINGS, along, patterns, quantised_by_hand

TYPES = {np.uint8: "uint8", np.int8: "int8"}


def saturates(backend):
    model = graph("(uint8[1,2] x) => (int32[1,1] y) { y = MatMulInteger(x, w) }", w=np.int8([[127], [127]]))
    return backend.open(load(model).model)({"x": np.uint8([[255, 255]])})["y"] == 32767


@pytest.fixture(scope="module", params=["as it is", "without VNNI"])
def runtime(request, tmp_path_factory):
    """A function that checks a model bit for bit, under whichever type these kernels turn out to have."""
    backend = HostedOrt(60)
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "without VNNI":
            if (environment := without_vnni(tmp_path_factory.mktemp("shim"))) == os.environ:
                pytest.skip("this CPU has no VNNI to hide, or cannot hide it")
            patch.setenv("LD_PRELOAD", environment["LD_PRELOAD"])
        clips = saturates(backend)

    def check(model, sample):
        emulated = lowcast.run(model, sample, compute_type="int8-saturating" if clips else "int8")
        np.testing.assert_array_equal(next(emulated.outputs())["y"], backend.open(load(model).model)(sample)["y"])

    return check


def integers(random, dtype, *shape):
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def operands(random, pair, symmetric):
    scales = {name: np.float32(random.uniform(0.002, 0.02)) for name in ("xs", "ws")} | {"ys": np.float32(0.11)}
    zeros = {"xz": integers(random, pair[0]), "wz": integers(random, pair[1]), "yz": integers(random, pair[0])}
    return scales | zeros | ({"wz": pair[1](0)} if symmetric else {})


pairs = st.sampled_from([(np.uint8, np.int8), (np.uint8, np.int8), (np.uint8, np.uint8), (np.int8, np.int8)])
seeds = st.integers(0, 2**32 - 1)


@settings(max_examples=80)
@given(seeds, pairs, st.booleans(), st.booleans(), st.booleans(), st.sampled_from([1, 2, 7, 64, 301, 1500]))
def test_matmul(runtime, seed, pair, linear, symmetric, constant, length):
    random = np.random.default_rng(seed)
    rows, columns = random.integers(1, 20, 2)
    x, w = integers(random, pair[0], 2, rows, length), integers(random, pair[1], length, columns)
    call = "QLinearMatMul(x, xs, xz, w, ws, wz, ys, yz)" if linear else "MatMulInteger(x, w, xz, wz)"
    fed = "" if constant else f", {TYPES[pair[1]]}[k,n] w"
    text = f"({TYPES[pair[0]]}[b,m,k] x{fed}) => ({TYPES[pair[0]] if linear else 'int32'}[b,m,n] y) {{ y = {call} }}"
    model = graph(text, **operands(random, pair, symmetric), **({"w": w} if constant else {}))
    runtime(model, {"x": x} | ({} if constant else {"w": w}))


@settings(max_examples=120)
@given(seeds, pairs, st.booleans(), st.booleans(), st.sampled_from([1, 2, 16]), st.sampled_from([1, 2, 3, 8, 64]))
def test_conv(runtime, seed, pair, linear, symmetric, groups, channels):
    random = np.random.default_rng(seed)
    outputs, kernel = groups * random.choice([1, 2, 16]), random.integers(1, 4, 2)
    x, w = integers(random, pair[0], 2, groups * channels, 6, 7), integers(random, pair[1], outputs, channels, *kernel)
    geometry = (
        f"<group={groups}, pads={random.integers(0, 2, 4).tolist()}, strides={random.integers(1, 3, 2).tolist()}>"
    )
    call = (
        f"QLinearConv{geometry}(x, xs, xz, w, ws, wz, ys, yz, b)" if linear else f"ConvInteger{geometry}(x, w, xz, wz)"
    )
    text = f"({TYPES[pair[0]]}[n,c,h,w] x) => ({TYPES[pair[0]] if linear else 'int32'}[n,m,p,q] y) {{ y = {call} }}"
    constants = operands(random, pair, symmetric) | {"b": random.integers(-9999, 9999, outputs).astype(np.int32)}
    constants["ws"] = random.uniform(0.002, 0.02, outputs).astype(np.float32)
    runtime(graph(text, w=w, **constants), {"x": x})


@settings(max_examples=20)
@given(seeds, st.sampled_from([np.uint8, np.int8]), st.sampled_from([1, 4]), st.sampled_from([1, 3, 8]))
def test_conv_integer_with_signed_data(runtime, seed, weight_type, groups, channels):
    random = np.random.default_rng(seed)
    x, w = integers(random, np.int8, 1, groups * channels, 5, 5), integers(random, weight_type, 4, channels, 3, 3)
    text = (
        f"(int8[n,c,h,w] x) => (int32[n,m,p,q] y) {{ y = ConvInteger<group={groups}, pads=[1,0,1,0]>(x, w, xz, wz) }}"
    )
    runtime(graph(text, w=w, **operands(random, (np.int8, weight_type), symmetric=False)), {"x": x})


def test_a_qdq_conv_as_the_runtime_fuses_it(runtime):
    model, draw = cases.saturating_conv()
    runtime(model, draw())


@pytest.mark.slow
def test_x86_avx2_saturates_just_the_layers_that_the_runtime_fuses(tmp_path):
    backend = HostedOrt(60)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_PRELOAD", without_vnni(tmp_path).get("LD_PRELOAD", ""))
        if not saturates(backend):
            pytest.skip("this CPU does not saturate, and cannot hide its VNNI")
    for layer, *rest in patterns(120, ["int32"], ENDINGS):
        # The first pair of products is clipped by 15, and the others bring the exact sum back to within the grid.
        model = quantised_by_hand(layer, *rest, column=[127, 127, -127, 0, -127, 0, 0, 0])
        channel_axis = {"Conv": 1, "ConvTranspose": 1, "Gemm<transA=1>": 0}.get(layer[0], -1)
        sample = {"x": along(np.float32([12, 12, 12, 0, 10, 0, 0, 0]), layer[1], channel_axis)}
        emulated = next(lowcast.run(model, sample, target="x86-avx2").outputs())["y"]
        real = backend.open(load(model).model)(sample)["y"]
        np.testing.assert_allclose(emulated, real, atol=0.1, err_msg=str((layer[:2], *rest)))


def test_saturation_matches_the_obvious_way():
    random = np.random.default_rng(0)
    a, b = integers(random, np.uint8, 5, 33), integers(random, np.int8, 33, 4)
    clipped = lowcast.matmul(a, b, compute_type="int8-saturating")
    np.testing.assert_array_equal(clipped, obvious.matmul(a, b, "int8-saturating"))
    assert (clipped != lowcast.matmul(a, b)).any()


@pytest.mark.parametrize("constant", [True, False], ids=["constant weights", "fed weights"])
@pytest.mark.parametrize(
    ("kind", "call", "expected"),
    [
        ("int32", "MatMulInteger(x, w)", 255 * 127 * 16),
        ("int32", "MatMulInteger(x, w, , three)", 255 * 124 * 16),
        ("uint8", "QLinearMatMul(x, one, zero, w, one, three, step, zero)", 124),
        ("uint8", "QLinearConv(pixels, one, zero, kernel, one, three, step, zero)", 124),
        ("float", "com.microsoft.MatMulIntegerToFloat(x, w, one, one)", 255 * 127 * 16),
        ("float", "com.microsoft.DynamicQuantizeMatMul(floats, w, one)", 255 * 127 * 16),
        ("float", "com.microsoft.QGemm(x, one, zero, w, one, three)", 255 * 124 * 16),
    ],
)
def test_integer_ops_are_exact_on_a_cpu_that_saturates(kind, call, expected, constant):
    weights, sample = {"w": np.full((16, 16), 127, np.int8)}, {"x": np.full((1, 16), 255, np.uint8)}
    text = f"""(uint8[1,16] x {"" if constant else ", int8[16,16] w"}) => ({kind}[16] y) {{
        floats = Cast<to=1>(x)  pixels = Unsqueeze(x, last)  kernel = Unsqueeze(w, last)
        z = {call}  y = Squeeze(z) }}"""
    scalars = {"one": 1.0, "step": 255.0 * 16, "zero": np.uint8(0), "three": np.int8(3), "last": [2, 3]}
    model = graph(text, **scalars, **(weights if constant else {}))
    (outputs,) = lowcast.run(model, sample if constant else sample | weights).outputs()
    assert outputs["y"].tolist() == [expected] * 16


def test_quantised_attention_over_one_token_gives_its_value_exactly():
    text = """(uint8[1,1,16] x) => (float[1,1,16] y) { y = com.microsoft.QAttention<num_heads=2>(x, w, b, s, s) }"""
    model = graph(text, w=np.full((16, 48), 127, np.int8), b=np.zeros(48, np.float32), s=2.0**-8)
    (outputs,) = lowcast.run(model, np.full((1, 1, 16), 255, np.uint8)).outputs()
    np.testing.assert_allclose(outputs["y"], 255 * 127 * 16 / 2**16, rtol=1e-6)


def test_a_dynamically_quantised_lstm_stays_near_its_source():
    text = "(float[3,1,64] x) => (float[3,1,1,8] y) { y = LSTM<hidden_size=8>(x, w, r) }"
    source = graph(text, w=np.full((1, 32, 64), 0.01, np.float32), r=np.full((1, 32, 8), 0.01, np.float32))
    onnx.save(source, "source.onnx")
    quantize_dynamic("source.onnx", "int8.onnx")
    assert op_types(onnx.load("int8.onnx")) == ["DynamicQuantizeLSTM"]
    assert lowcast.compare(source, "int8.onnx", data=np.ones((3, 1, 64), np.float32)).sqnr_db > 40


@pytest.mark.parametrize(
    ("ties", "expected"),
    [
        ("even", [-2, 0, 0, 2]),
        ("away", [-2, -1, 1, 2]),
        ("up", [-1, 0, 1, 2]),
        ("down", [-2, -1, 0, 1]),
        ("zero", [-1, 0, 0, 1]),
    ],
)
def test_tie_rules(ties, expected):
    Path("t.toml").write_text(f'version = 1\n[compute_types.mine]\noperands = "int8"\nties = "{ties}"\n')
    text = """(int8[1,1] x) => (int8[1,4] y) {
        a = DequantizeLinear(x, one, z)  b = DequantizeLinear(w, one, z)
        c = MatMul(a, b)  y = QuantizeLinear(c, two, z) }"""
    model = graph(text, one=1.0, two=2.0, z=np.int8(0), w=np.int8([[-3, -1, 1, 3]]))
    assert next(lowcast.run(model, np.int8([[1]]), target="t.toml", compute_type="mine").outputs())["y"].tolist() == [
        expected
    ]


def test_compare_shows_saturation_that_lower_avoids():
    model, draw = cnn()
    data = [{"x": np.abs(draw()["x"]).clip(2)} for _ in range(8)]
    on_disk(model, data)[1].rename("calib")
    theirs = ort_quantised(Path(), Path("theirs.onnx"))
    literal, clipped = (
        lowcast.compare(model, theirs, data=data, target=t, min_sqnr=30) for t in ("generic", "x86-avx2")
    )
    assert clipped.sqnr_db < literal.sqnr_db - 6
    assert lowcast.lower(model, precision="int8", data=data, target="x86-avx2").sqnr_db > clipped.sqnr_db
