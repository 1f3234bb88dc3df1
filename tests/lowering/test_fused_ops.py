"""Fused and vendor ops, Einsum and the recurrent ops, in float16 and with integer weights."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest

import lowcast
from benchmarks import judge
from lowcast.graph.load import load
from lowcast.graph.skeleton import to_proto
from lowcast.passes.apply import prepare
from lowcast.runtime.backends.ort import OnnxRuntime
from lowcast.runtime.profile import count_macs
from tests.lowering.test_shared_weights import optimised
from tests.models import graph, judged, normal, op_types, rng
from tests.runtime.arithmetic.test_integers import saturates

MS = "com.microsoft"
ONES = np.ones(64, np.float32)


@dataclass
class Case:
    model: onnx.ModelProto
    draw: object
    macs: int
    """Of the node that gives y."""


def of_x(nodes, macs, shape=(2, 8, 64), rank=3, opset=17, **constants):
    """A case with the one input x and the one output y."""
    text = f"(float{list(shape)} x) => (float[{','.join('?' * rank)}] y) {{ {nodes} }}"
    return Case(graph(text, opset, **constants), lambda: {"x": normal(*shape)}, macs)


def weight(*shape):
    return normal(*shape, scale=0.1)


def fused_matmul():
    return of_x(f"y = {MS}.FusedMatMul<alpha=0.5, transB=1>(x, w)", 16 * 64 * 96, w=weight(96, 64))


def fused_matmul_of_columns():
    return of_x(f"y = {MS}.FusedMatMul<transA=1>(x, w)", 16 * 64 * 96, (2, 64, 8), w=weight(64, 96))


def fused_gemm():
    node = f'y = {MS}.FusedGemm<transB=1, activation="LeakyRelu", activation_alpha=0.3>(x, w, b)'
    return of_x(node, 16 * 64 * 96, (16, 64), 2, w=weight(96, 64), b=normal(96))


def fused_conv():
    node = f'y = {MS}.FusedConv<pads=[1,1,1,1], activation="Clip", activation_params=[-1.0, 2.0]>(x, w, b, x)'
    return of_x(node, 32 * 36 * 32 * 9, (1, 32, 6, 6), 4, w=weight(32, 32, 3, 3) / 2, b=normal(32))


def attention():
    node = f"y = {MS}.Attention<num_heads=4, qkv_hidden_sizes=[64,64,32], scale=0.2>(x, w, b, mask)"
    mask = (np.arange(8) < [[5], [8]]).astype(np.int32)
    return of_x(node, 16 * 64 * 160 + 2 * 16 * 32 * 8, w=weight(64, 160), b=weight(160), mask=mask)


def attention_with_a_past():
    text = f"""(float[2,3,64] x, float[2,2,4,5,16] past) => (float[2,3,64] y, float[2,2,4,8,16] present) {{
        y, present = {MS}.Attention<num_heads=4, unidirectional=1>(x, w, b, , past) }}"""
    model = graph(text, w=weight(64, 192), b=weight(192))
    return Case(model, lambda: {"x": normal(2, 3, 64), "past": normal(2, 2, 4, 5, 16)}, 6 * 64 * 192 + 2 * 6 * 64 * 8)


def attention_with_ends_and_starts():
    node = f"y = {MS}.Attention<num_heads=4>(x, w, b, mask)"
    mask = np.array([6, 8, 1, 0], np.int32)
    return of_x(node, 16 * 64 * 192 + 2 * 16 * 64 * 8, w=weight(64, 192), b=weight(192), mask=mask)


def embedding():
    text = f"""(int32[b,t] ids, int32[b,t] kinds, int32[b,t] mask)
        => (float[b,t,64] y, int32[b] lengths, float[b,t,64] sum) {{
        y, lengths, sum = {MS}.EmbedLayerNormalization(ids, kinds, words, places, segments, gain, shift, mask) }}"""
    tables = {"words": normal(256, 64), "places": normal(64, 64), "segments": normal(2, 64)}

    def draw():
        inputs = {"ids": rng.integers(0, 256, (2, 8)), "kinds": rng.integers(0, 2, (2, 8))}
        inputs["mask"] = np.arange(8) < [[5], [8]]
        return {name: array.astype(np.int32) for name, array in inputs.items()}

    return Case(graph(text, **tables, gain=ONES, shift=weight(64)), draw, 0)


def einsum_into_heads():
    return of_x('y = Einsum<equation="btd,hkd->bhtk">(x, w)', 16 * 64 * 96, rank=4, w=weight(4, 24, 64))


def einsum_out_of_heads():
    return of_x('y = Einsum<equation="hkd, ...hk">(w, x)', 16 * 64 * 96, (2, 8, 4, 16), w=weight(4, 16, 96))


def einsum_by_head():
    """Each head has a matrix of its own, so no one MatMul with a matrix does this."""
    return of_x('y = Einsum<equation="bhd,hdk->bhk">(x, w)', 16 * 64 * 16, w=weight(8, 64, 16))


def recurrent(op_type, gates):
    def case():
        node = f'y = {op_type}<hidden_size=48, direction="bidirectional">(x, w, r)'
        macs = 16 * 2 * gates * 48 * (64 + 48)
        return of_x(node, macs, (8, 2, 64), 4, w=weight(2, gates * 48, 64), r=weight(2, gates * 48, 48) / 2)

    case.__name__ = op_type
    return case


def group_query_attention():
    text = f"""(float[1,1,64] x, float[1,2,7,16] keys, float[1,2,7,16] values)
        => (float[1,1,64] y, float[1,2,8,16] new_keys, float[1,2,8,16] new_values) {{
        n = SimplifiedLayerNormalization<axis=-1, epsilon=1e-6>(x, gain)  packed = MatMul(n, w)
        y, new_keys, new_values = {MS}.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
            packed, , , keys, values, last, total, cos, sin) }}"""
    angles = np.outer(np.arange(64), np.geomspace(1, 1e-3, 8)).astype(np.float32)
    sizes = {"last": np.array([7], np.int32), "total": np.array(8, np.int32)}
    model = graph(text, gain=ONES, w=weight(64, 128), cos=np.cos(angles), sin=np.sin(angles), **sizes)
    return Case(
        model, lambda: {"x": normal(1, 1, 64), "keys": normal(1, 2, 7, 16), "values": normal(1, 2, 7, 16)}, 1024
    )


def multi_head_attention():
    nodes = f"""n, mean, spread, sum = {MS}.SkipLayerNormalization(x, x, gain, shift)  q = MatMul(n, w)
        g = {MS}.BiasGelu(q, shift)  k = {MS}.SkipSimplifiedLayerNormalization(g, sum, gain)
        turned = {MS}.RotaryEmbedding<num_heads=4>(k, zero, cos, sin)  v = {MS}.FastGelu(q)
        y = {MS}.MultiHeadAttention<num_heads=4>(q, turned, v)"""
    rotation = {"zero": [0], "cos": np.cos(normal(8, 8)), "sin": np.sin(normal(8, 8))}
    return of_x(nodes, 2 * 16 * 64 * 8, gain=ONES, shift=weight(64), w=weight(64, 64), **rotation)


def standard_attention():
    nodes = "q = MatMul(x, w)  y = Attention<q_num_heads=4, kv_num_heads=4, is_causal=1>(q, x, x)"
    return of_x(nodes, 2 * 16 * 64 * 8, opset=23, w=weight(64, 64))


def early_layer_norm():
    """ONNX Runtime's optimisers write this op into opsets that do not have it."""
    nodes = "n = LayerNormalization<axis=-1>(x, gain, shift)  y = MatMul(n, w)"
    return of_x(nodes, 16 * 64 * 96, opset=12, gain=ONES, shift=weight(64), w=weight(64, 96))


def packed():
    text = f"""(int64[8] ids) => (float[8,64] y) {{
        x = {MS}.GatherBlockQuantized<bits=4, block_size=32, gather_axis=0, quantize_axis=1>(table, ids, steps)
        y = {MS}.MatMulNBits<K=64, N=64, bits=4, block_size=32>(x, w, scales) }}"""
    codes = {"table": rng.integers(0, 256, (50, 32), np.uint8), "w": rng.integers(0, 256, (64, 2, 16), np.uint8)}
    scales = {name: 0.03 + weight(*shape) / 50 for name, shape in (("steps", (50, 2)), ("scales", (128,)))}
    return Case(graph(text, **codes, **scales), lambda: {"ids": rng.integers(0, 50, 8)}, 8 * 64 * 64)


TAKEN_APART = [
    fused_matmul,
    fused_matmul_of_columns,
    fused_gemm,
    fused_conv,
    attention,
    attention_with_a_past,
    embedding,
    einsum_into_heads,
    einsum_out_of_heads,
]
WEIGHTS_ONLY = [
    attention_with_ends_and_starts,
    einsum_by_head,
    recurrent("LSTM", 4),
    recurrent("GRU", 3),
    recurrent("RNN", 1),
]
AROUND_A_MATMUL = [group_query_attention, multi_head_attention, standard_attention, early_layer_norm]
ALL = [*TAKEN_APART, *WEIGHTS_ONLY, *AROUND_A_MATMUL, packed]


def lowered(case, precision, target="generic", **options):
    data = [case.draw() for _ in range(8)]
    result = lowcast.lower(case.model, precision=precision, target=target, data=data, widen=False, **options)
    assert lowcast.lower(case.model, plan=result.plan, target=target).model == result.model
    return result


def in_the_runtime(case, result, unsigned_weights=False):
    """The SQNR in a session that fuses what it can. With unsigned weights, its integer kernels cannot saturate."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(unsigned_weights)))
    session = onnxruntime.InferenceSession(result.model.SerializeToString(), options, ["CPUExecutionProvider"])
    data = [case.draw() for _ in range(3)]
    return judge.agreement(judge.run(case.model, data), [session.run(None, feed) for feed in data])[0]


def float32_elements(model):
    """The size of the largest float32 constant."""
    floats = [tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
    return max((np.prod(tensor.dims) for tensor in floats), default=0)


@pytest.mark.parametrize("build", ALL)
def test_float16(build):
    case = build()
    result = lowered(case, "fp16")
    assert not result.plan.kept
    assert float32_elements(result.model) == 0
    assert 55 < result.sqnr_db < 80
    assert in_the_runtime(case, result) > 55


@pytest.mark.parametrize("build", ALL)
def test_multiply_adds(build):
    case = build()
    counted = count_macs(load(case.model).model, OnnxRuntime(), case.draw())
    found = sum(count for name, count in counted.items() if name.startswith("y_"))
    assert found == pytest.approx(case.macs)


@pytest.mark.parametrize("build", [*TAKEN_APART, *WEIGHTS_ONLY, *AROUND_A_MATMUL])
def test_int8_weights(build):
    case = build()
    result = lowered(case, "int8")
    assert float32_elements(result.model) <= 512
    # The generic target's weights use all 8 bits, which the fused kernels of a CPU without VNNI cannot take.
    assert in_the_runtime(case, result, unsigned_weights=saturates(OnnxRuntime()).item()) > 28
    if build in WEIGHTS_ONLY:
        assert result.macs == {"float32 x int8": 1}
    elif build in TAKEN_APART and build is not embedding:
        assert result.macs["int8"] > 0.9


@pytest.mark.parametrize(
    ("build", "kernel", "types"),
    [(WEIGHTS_ONLY[2], "DynamicQuantizeLSTM", "int8"), (WEIGHTS_ONLY[3], "GRU", "float32 x int8")],
)
def test_onnx_runtime_does_not_widen_recurrent_weights_on_every_run(build, kernel, types):
    case = build()
    result = lowered(case, "int8", "ort-cpu")
    assert op_types(optimised(result.model)) == [kernel]
    assert result.macs == {types: 1}
    assert float32_elements(result.model) <= 512
    assert in_the_runtime(case, result) > 28


@pytest.mark.parametrize("build", [attention, einsum_by_head, WEIGHTS_ONLY[2]])
def test_int4_weights(build):
    case = build()
    result = lowered(case, "int4")
    assert result.model.ByteSize() < 0.25 * case.model.ByteSize()
    assert judged(case.model, result.model, [case.draw()]) > 14


@pytest.mark.parametrize("build", TAKEN_APART)
def test_taking_an_op_apart_leaves_its_result(build):
    case = build()
    plan = lowcast.Plan("int8", opset=17, unfused=(case.model.graph.node[0].name,))
    prepared = to_proto(prepare(load(case.model).model, plan))
    assert case.model.graph.node[0].op_type not in op_types(prepared)
    data = [case.draw()]
    for before, after in zip(*judge.run(case.model, data), *judge.run(prepared, data), strict=True):
        np.testing.assert_allclose(after, before, atol=1e-5)


@pytest.mark.parametrize("build", [attention, WEIGHTS_ONLY[2]])
def test_a_kept_op_stays_as_it_is(build):
    case = build()
    result = lowered(case, "int8", keep_ops=[case.model.graph.node[0].op_type])
    assert op_types(result.model) == op_types(case.model)
    assert float32_elements(result.model) == float32_elements(case.model)


def test_a_target_without_floats_takes_an_op_with_absent_inputs():
    assert lowered(group_query_attention(), "int8", "npu").sqnr_db > 20


def test_a_forced_op_is_lowered_and_its_packed_weights_are_untouched():
    case = packed()
    result = lowered(case, "fp16", force_ops=["MatMulNBits"])
    after = {tensor.name: tensor for tensor in result.model.graph.initializer}
    assert after["w"].raw_data == case.model.graph.initializer[1].raw_data
    assert after["scales"].data_type == onnx.TensorProto.FLOAT16
    assert result.macs == {"float16 x int4": 1}


def test_a_pin_that_cannot_be_obeyed_is_refused():
    case = multi_head_attention()
    with pytest.raises(lowcast.InputError, match="cannot be forced"):
        lowered(case, "int8", force_nodes=["y_MultiHeadAttention"])
    assert any("y_MultiHeadAttention" in note for note in lowered(case, "int8", force_ops=["MultiHeadAttention"]).notes)


def test_a_fused_op_that_would_overflow_stays_in_float32():
    nodes = f"big = {MS}.FusedMatMul<alpha=1e5>(x, w)  n = SimplifiedLayerNormalization(big, gain)  y = MatMul(n, v)"
    case = of_x(nodes, 0, w=weight(64, 64), v=weight(64, 64), gain=ONES)
    result = lowered(case, "fp16")
    assert result.plan.kept == {"big_FusedMatMul", "n_SimplifiedLayerNormalization"}
    assert result.sqnr_db > 55


def test_a_mask_is_softened_for_a_fused_attention():
    nodes = f"bias = Where(hidden, lowest, zero)  y = {MS}.MultiHeadAttention<num_heads=4>(x, x, x, , , bias)"
    case = of_x(nodes, 0, hidden=np.triu(np.ones((1, 1, 8, 8), bool), 1), lowest=-3e38, zero=0.0)
    result = lowered(case, "fp16")
    assert list(result.plan.masks) == ["lowest"]
    assert result.macs == {"float16": 1}
