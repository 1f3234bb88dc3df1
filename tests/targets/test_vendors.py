"""The targets for NVIDIA's and Kunlun's hardware say what their vendors' documents and sources say."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import lowcast
from lowcast.targets import load_target
from tests.models import graph, mlp, normal, result_types, samples
from tests.tasks import folders

PAIR = "(float[2,4] x) => (float[2,4] y) { q = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(q, scale, zero) }"
WEIGHTS = "(float[2,4] x) => (float[2,4] y) { w = DequantizeLinear(stored, scale)  y = MatMul(x, w) }"


def problems(model, target):
    return [each.problem for each in lowcast.inspect(model, target=target).violations]


def compute_types(model, target):
    return {each.node: each.compute_type for each in lowcast.inspect(model, target=target).compute_types}


def conv_and_matmul(element="float", dtype=np.float32):
    text = f"({element}[1,8,4,4] x) => ({element}[1,8,4,4] y) {{ c = Conv(x, k)  y = MatMul(c, w) }}"
    return graph(text, 22, k=normal(8, 8, 1, 1).astype(dtype), w=normal(4, 4).astype(dtype))


@pytest.mark.parametrize(
    ("node", "result", "shape"),
    [
        ("QLinearMatMul(x, scale, zero, w, scale, zero, scale, zero)", "int8", (4, 4)),
        ("QLinearConv(x, scale, zero, w, scale, zero, scale, zero)", "int8", (4, 4, 1, 1)),
        ("MatMulInteger(x, w)", "int32", (4, 4)),
        ("ConvInteger(x, w)", "int32", (4, 4, 1, 1)),
    ],
)
def test_tensorrt_has_no_integer_ops(node, result, shape):
    text = f"(int8[1,4,4,4] x) => ({result}[1,4,4,4] y) {{ y = {node} }}"
    model = graph(text, scale=0.1, zero=np.int8(0), w=np.ones(shape, np.int8))
    assert problems(model, "tensorrt") == [f"the target has no kernel for {node.partition('(')[0]} at opset 17"]
    assert problems(model, "generic") == []


@pytest.mark.parametrize("target", ["tensorrt", "rknn"])
def test_onnxruntimes_packed_weights_are_not_for_other_compilers(target):
    packed = lowcast.lower(mlp(1, 64), precision="int4", target="ort-cpu").model
    assert any("no kernel for MatMulNBits" in problem for problem in problems(packed, target))


@pytest.mark.parametrize(
    ("stored", "as_weights", "as_activations"),
    [
        ("int8", True, True),
        ("float8_e4m3fn", True, True),
        ("int4", True, False),
        ("float8_e5m2", False, False),
        ("float8_e4m3fnuz", False, False),
    ],
)
def test_the_types_that_tensorrt_reads(stored, as_weights, as_activations):
    dtype = getattr(ml_dtypes, stored, stored)
    weights = graph(WEIGHTS, 21, stored=np.ones((4, 4), dtype), scale=0.1)
    activations = graph(PAIR, 21, scale=0.1, zero=np.zeros((), dtype))
    assert (not problems(weights, "tensorrt"), not problems(activations, "tensorrt")) == (as_weights, as_activations)
    assert problems(weights, "generic") == problems(activations, "generic") == []


@pytest.mark.parametrize("target", ["tensorrt", "nvidia", "ort-cuda"])
@pytest.mark.parametrize(("override", "expected"), [(None, "tf32"), ("1", "tf32"), ("0", "float32")])
def test_tf32_is_on_until_it_is_overridden(target, override, expected, monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    if override is not None:
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    model = mlp(1)
    assert compute_types(model, target) == {"m0_MatMul": expected}
    sqnr = lowcast.compare(model, model, data=samples(2, h0=(4, 16)), target=target).sqnr_db
    assert (sqnr < 80) == (expected == "tf32")


def test_a_layer_kept_in_float32_is_scored_in_tf32_for_tensorrt(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    text = "(float[n,16] x) => (float[n,16] y, float[n,16] z) { y = MatMul(x, w)  z = Relu(x) }"
    options = {"precision": "fp16", "data": samples(x=(4, 16)), "keep_ops": ["MatMul"]}
    result = lowcast.lower(graph(text, w=normal(16, 16)), target="tensorrt", **options)
    assert 60 < result.outputs[0].sqnr_db < 80


@pytest.mark.parametrize(
    ("layer", "shape", "obstacle"),
    [
        ("Conv", (32, 32, 3, 3), None),
        ("Conv", (8, 32, 3, 3), "under 16 channels"),
        ("Conv", (32, 32, 7, 7), "over 32 taps"),
        ("Conv<group=2>", (32, 16, 3, 3), "with groups"),
        ("ConvTranspose", (32, 32, 3, 3), "ConvTranspose"),
    ],
)
def test_tensorrt_gets_fp8_only_in_convolutions_that_gain_by_it(layer, shape, obstacle):
    text = f"(float[1,32,8,8] x) => (float[1,c,h,w] y) {{ first = Conv(x, k0)  y = {layer}(first, k) }}"
    model = graph(text, k0=normal(32, 32, 1, 1), k=normal(*shape))
    options = {"precision": "fp8", "data": samples(2, x=(1, 32, 8, 8)), "widen": False, "skip": ["feedback"]}
    result = lowcast.lower(model, target="tensorrt", **options)
    reasons = [choice.reason for choice in result.plan.nodes.values() if choice.precision == "fp32"]
    broken = problems(lowcast.lower(model, target="nvidia", **options).model, "tensorrt")
    assert problems(result.model, "tensorrt") == []
    if obstacle is None:
        assert reasons == broken == []
    else:
        assert len(reasons) == len(broken) == 1 and obstacle in reasons[0] and obstacle in broken[0]


@pytest.mark.parametrize("target", ["webgpu", "ort-cuda"])
def test_a_target_without_int8_arithmetic_may_still_read_int8_weights(target):
    assert problems(graph(WEIGHTS, 21, stored=np.ones((4, 4), np.int8), scale=0.1), target) == []
    assert problems(graph(PAIR, 21, scale=0.1, zero=np.int8(0)), target) != []


@pytest.mark.parametrize("target", ["nvidia", "tensorrt"])
def test_fp8_comes_with_a_word_on_ampere(target):
    def warns(result):
        return any("Ada" in note and "A100" in note for note in result.notes)

    options = {"data": samples(h0=(4, 32)), "target": target, "widen": False}
    fp8 = lowcast.lower(mlp(1, 32), precision="fp8", **options)
    assert warns(fp8) and warns(lowcast.inspect(fp8.model, target=target))
    assert not warns(lowcast.lower(mlp(1, 32), precision="int8", **options))


@pytest.mark.parametrize(("target", "expected"), [("nvidia", 2.4), ("tensorrt", 2.4), ("generic", 2.0)])
def test_a_bias_is_rounded_only_where_the_target_holds_it_in_int32(target, expected):
    text = """(float[1,1] x) => (float[1,1] y) { q = QuantizeLinear(x, one, zero)  d = DequantizeLinear(q, one, zero)
        w = DequantizeLinear(stored, one, zero)  y = Gemm(d, w, bias) }"""
    model = graph(text, one=1.0, zero=np.int8(0), stored=np.int8([[2]]), bias=np.float32([0.4]))
    result = lowcast.run(model, [{"x": np.float32([[1]])}], target=target, compute_type="int8")
    assert next(result.outputs())["y"].item() == pytest.approx(expected)


def test_a_bfloat16_convolution_stays_in_tf32_on_kunlun(monkeypatch):
    monkeypatch.setenv("XPU_PADDLE_FC_FLOAT", "1")
    model = conv_and_matmul("bfloat16", ml_dtypes.bfloat16)
    assert compute_types(model, "kunlun-xpu") == {"c_Conv": "tf32-truncated", "y_MatMul": "float32"}


@pytest.mark.parametrize(
    ("variables", "conv", "matmul"),
    [
        (["CONV_INT16"], "int16", "tf32-truncated"),
        (["CONV_FLOAT", "FC_INT16"], "float32", "int16"),
        (["CONV_FLOAT16", "FC_FLOAT"], "tf32-truncated", "float32"),
        (["FC_INT32"], "int31", "int31"),
    ],
)
def test_kunluns_convolutions_read_their_own_variables_first(variables, conv, matmul, monkeypatch):
    model, data = conv_and_matmul(), samples(2, x=(1, 8, 4, 4))
    expected = {"c_Conv": conv, "y_MatMul": matmul}
    by_node = lowcast.compare(model, model, data=data, target="kunlun-xpu", node_compute_types=expected)
    for variable in variables:
        monkeypatch.setenv(f"XPU_PADDLE_{variable}", "1")
    assert compute_types(model, "kunlun-xpu") == expected
    assert lowcast.compare(model, model, data=data, target="kunlun-xpu").sqnr_db == by_node.sqnr_db


@pytest.mark.parametrize("variable", ["XPU_PADDLE_FC_BFLOAT16_XTE", "XPU_PADDLE_FC_FLOAT16"])
def test_kunluns_switches_that_are_not_emulated_are_named(variable, monkeypatch):
    def is_named():
        notes = lowcast.inspect(conv_and_matmul("float16", np.float16), target="kunlun-xpu").notes
        return any(variable in note and "not emulated" in note for note in notes)

    assert not is_named()
    monkeypatch.setenv(variable, "1")
    assert is_named()


def test_ort_cuda_leaves_no_node_on_the_cpu_unannounced():
    text = "(float[n,16] x) => (float[n,16] y) { m = MatMul(x, w)  a = Atan(m)  y = MatMul(a, w) }"
    model = graph(text, w=normal(16, 16, scale=0.25))
    result = lowcast.lower(model, precision="fp16", data=samples(x=(4, 16)), target="ort-cuda")
    types = result_types(result.model)
    assert (types["m_MatMul"], types["a_Atan"], types["y_MatMul"]) == ("float16", "float32", "float16")
    assert any(note.startswith("'a_Atan' will fall back to the CPU") for note in result.notes)


@pytest.mark.parametrize(("opset", "expected"), [(11, "float32"), (12, "float16")])
def test_ort_cuda_has_a_float16_clip_from_opset_12(opset, expected):
    text = "(float[n,16] x) => (float[n,16] y) { m = MatMul(x, w)  c = Clip(m, low, high)  y = MatMul(c, w) }"
    model = graph(text, opset, w=normal(16, 16, scale=0.25), low=0.0, high=6.0)
    lowered = lowcast.lower(model, precision="fp16", target="ort-cuda").model
    assert result_types(lowered)["c_Clip"] == expected
    assert problems(lowered, "ort-cuda") == []
    for_anything = lowcast.lower(model, precision="fp16", target="generic").model
    assert len(problems(for_anything, "ort-cuda")) == (expected == "float32")


@pytest.mark.parametrize(("pool", "conv_type"), [("MaxPool", "float32"), ("AveragePool", "bfloat16")])
def test_ort_cuda_is_not_raised_to_an_opset_that_loses_a_kernel(pool, conv_type):
    """A bfloat16 Conv needs opset 22, from which on the provider has no MaxPool."""
    text = f"""(float[1,4,4,4] x) => (float[1,4,3,3] y) {{
        c = Conv(x, k)  p = {pool}<kernel_shape=[2,2]>(c)  y = MatMul(p, w) }}"""
    lowered = lowcast.lower(
        graph(text, k=normal(4, 4, 1, 1), w=normal(3, 3)), precision="bf16", target="ort-cuda"
    ).model
    assert result_types(lowered)["c_Conv"] == conv_type
    assert problems(lowered, "ort-cuda") == []


def test_ort_cuda_lists_the_gaps_in_the_providers_own_registry():
    onnxruntime = pytest.importorskip("onnxruntime")
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers() or onnxruntime.__version__ != "1.32.0":
        pytest.skip("the list is that of onnxruntime-gpu 1.32.0")
    registry = onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    kernels = [each for each in registry if each.provider == "CUDAExecutionProvider" and not each.domain]
    target = load_target("ort-cuda")
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain or schema.deprecated or not 7 <= schema.since_version <= 22 or schema.name == "Constant":
            continue
        version = schema.since_version
        ranges = [(each, *each.version_range) for each in kernels if each.op_name == schema.name]
        found = [each for each, first, last in ranges if first == version or first < version <= last < 2**30]
        may_be_inlined = schema.has_function or schema.has_context_dependent_function
        allows_half = any("tensor(float16)" in rule.allowed_type_strs for rule in schema.type_constraints)
        if allows_half and (found or not may_be_inlined):
            has_half = any("(float16)" in str(each.type_constraints) for each in found)
            assert target.has_kernel(schema.name, version, onnx.TensorProto.FLOAT16) == has_half, schema.name


def test_float32_gives_no_shelter_on_a_target_without_it():
    Path("t.toml").write_text("version = 1\nfloat32_is_float16 = true\n")
    model = graph("(float[4] x) => (float[4] y) { square = Mul(x, x)  y = Div(square, x) }")
    small, large = [{"x": np.float32([1.1, 2.2, 3.3, 4.4])}], [{"x": np.float32([1, 2, 3, 300])}]
    assert 60 < lowcast.compare(model, model, data=small, target="t.toml").sqnr_db < 80
    assert np.isinf(next(lowcast.run(model, large, target="t.toml").outputs())["y"][3])
    assert lowcast.lower(model, precision="fp16", data=large, target="t.toml").verdict == "fail"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('[missing_kernels]\nfloat16 = ["Clip from 7"]', "perhaps with opsets"),
        ('[missing_kernels]\nfloat16 = ["Clip 11-7"]', "covers no opset"),
        ('[reads]\nweights = ["int5"]', "no type that Q/DQ nodes store"),
        ('[caveats.precisions]\nfp9 = "No."', "unknown precision 'fp9'"),
        ('[op_inputs.Relu.float32]\ncompute_types = ["tf32"]', "must name one of Conv"),
        ('[op_inputs.Conv.bfloat16]\ncompute_types = ["int16"]', r"\[op_inputs.Conv.bfloat16\] cannot have"),
    ],
)
def test_a_bad_rule_is_explained(text, complaint):
    Path("t.toml").write_text(f"version = 1\n{text}\n")
    with pytest.raises(lowcast.InputError, match=complaint):
        load_target("t.toml")


def test_a_rule_that_only_the_encoder_breaks_is_noted():
    folder = Path(folders.speech_model())
    encoder = onnx.load(folder / "encoder_model.onnx")
    encoder.graph.node[-1].op_type = "Atan"
    onnx.save(encoder, folder / "encoder_model.onnx")
    notes = lowcast.lower(folder, precision="fp16", target="ort-cuda").notes
    assert any(note.startswith("In the encoder") and "no kernel for Atan" in note for note in notes)


def test_a_misspelt_op_among_the_missing_kernels_gets_a_note():
    Path("t.toml").write_text('version = 1\n[missing_kernels]\nany_type = ["Tanhh"]\n')
    assert any("Did you mean 'Tanh'" in note for note in lowcast.inspect(mlp(1), target="t.toml").notes)


@pytest.mark.parametrize("backend", ["openvino", "ort"])
def test_a_backend_that_hides_overflow_is_called_out(backend):
    pytest.importorskip("openvino")
    model = graph("(float[4] x) => (float[4] y) { square = Mul(x, x)  y = Sqrt(square) }")
    plain = lowcast.lower(model, plan=lowcast.Plan("fp16"), target="generic").model

    def compared(value):
        return lowcast.compare(model, plain, data=[{"x": np.full(4, value, np.float32)}], backend=backend)

    overflowing = compared(1000)
    if overflowing.verdict == "fail":
        pytest.skip(f"{backend} computes in float16 on this CPU")
    assert any("says nothing of overflow" in note for note in overflowing.notes)
    assert not any("overflow" in note for note in compared(10).notes)
