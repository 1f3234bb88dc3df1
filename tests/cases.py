"""Small graphs on which other tools go wrong. Each returns a model and a function that draws a sample."""

import numpy as np

from tests.models import graph, normal, rng

# Lowering to float16


def hard_cast():
    """A Cast to float32 written into the model meets a Concat. Right: loads, 50 dB or more, MatMul in float16."""
    text = """(float[n,8] x, int64[n,8] ids) => (float[n,4] y) {
        wide = Cast<to=1>(ids)  both = Concat<axis=1>(x, wide)  y = MatMul(both, w) }"""
    return graph(text, w=normal(16, 4)), lambda: {"x": normal(3, 8), "ids": rng.integers(0, 9, (3, 8))}


def square_overflow():
    """Squares pass 65504. Right: 50 dB or more under true rounding, MatMul in float16."""
    text = """(float[n,32] x) => (float[n,32] y) {
        h = MatMul(x, w)  sq = Mul(h, h)  ms = ReduceMean<axes=[-1]>(sq)  rms = Sqrt(ms)  y = Div(h, rms) }"""
    return graph(text, w=normal(32, 32, scale=60)), lambda: {"x": normal(4, 32)}


def mask_constant():
    """The mask constant has no float16 value, and 0 * -inf is NaN. Right: finite, 50 dB or more, MatMul in float16."""
    text = """(float[n,16] x, float[n,16] hidden) => (float[n,16] y) {
        scores = MatMul(x, w)  bias = Mul(hidden, lowest)  masked = Add(scores, bias)  y = Softmax(masked) }"""
    model = graph(text, w=normal(16, 16, scale=0.3), lowest=-3.4e38)
    return model, lambda: {"x": normal(4, 16), "hidden": (rng.random((4, 16)) < 0.3).astype(np.float32)}


def branch_capture():
    """Branches read an outer value. Right: lowers to 50 dB or more; cutting at `a` keeps the If whole."""
    text = """(float[n,8] x, bool which) => (float[n,8] y) {
        a = Relu(x)
        y = If(which) <then_branch = t () => (float[n,8] p) { p = MatMul(a, w) },
                       else_branch = e () => (float[n,8] q) { q = Tanh(a) }> }"""
    return graph(text, w=normal(8, 8)), lambda: {"x": normal(2, 8), "which": np.array(rng.random() < 0.5)}


# Runtimes that answer wrongly


def norm_lookalike():
    """Looks like LayerNorm, but keepdims=0 broadcasts along the other axis.

    ONNX Runtime: stage `pass`; LayerNormFusionL1 and SimplifiedLayerNormFusion must both be off.
    OpenVINO gives the same wrong answer, so one runtime is no oracle for another.
    """
    text = """(float[4,4] x) => (float[4,4] y) {
        mean = ReduceMean<axes=[-1], keepdims=0>(x)  c = Sub(x, mean)  sq = Pow(c, two)
        var = ReduceMean<axes=[-1], keepdims=0>(sq)  safe = Add(var, eps)  std = Sqrt(safe)
        unit = Div(c, std)  scaled = Mul(unit, gain)  y = Add(scaled, shift) }"""
    return graph(text, two=2.0, eps=1e-5, gain=normal(4), shift=normal(4)), lambda: {"x": normal(4, 4)}


def lost_sign():
    """Negative values come back as 0. ONNX Runtime: stage `pass`, QDQPropagationTransformer."""
    text = "(int8[4] x) => (float[2,2] y) { real = DequantizeLinear(x, scale)  y = Reshape(real, shape) }"
    return graph(text, 19, scale=0.05, shape=[2, 2]), lambda: {"x": rng.integers(-120, 60, 4).astype(np.int8)}


def saturating_conv():
    """Without VNNI, pairs of uint8 x int8 products clip at 16 bits.

    ONNX Runtime: QDQSelectorActionTransformer brings in QLinearConv; the cause is that kernel's saturation.
    """
    text = """(uint8[1,4,2,2] x) => (float[1,2,2,2] y) {
        xf = DequantizeLinear(x, s, zu)  wf = DequantizeLinear(w, s, zs)  c = Conv(xf, wf)
        q = QuantizeLinear(c, so, zu)  y = DequantizeLinear(q, so, zu) }"""
    model = graph(text, 21, s=1 / 128, so=0.05, zu=np.uint8(0), zs=np.int8(0), w=np.full((2, 4, 1, 1), 127, np.int8))
    return model, lambda: {"x": rng.integers(200, 256, (1, 4, 2, 2)).astype(np.uint8)}


def harmless_ties():
    """The fused integer Add breaks ties the other way. Right: one step at a tie is rounding, so it passes."""
    text = """(uint8[64] a, uint8[64] b) => (float[64] y) {
        af = DequantizeLinear(a, s, z)  bf = DequantizeLinear(b, s, z)  c = Add(af, bf)
        q = QuantizeLinear(c, so, z)  y = DequantizeLinear(q, so, z) }"""
    model = graph(text, 21, s=0.08, so=0.16, z=np.uint8(1))
    return model, lambda: {k: rng.integers(0, 64, 64).astype(np.uint8) for k in "ab"}


def narrow_int64():
    """OpenVINO holds int64 in 32 bits. Right: stage `kernel`, the Cast."""
    text = "(float[4] x) => (int64[4] y) { size = Abs(x)  y = Cast<to=7>(size) }"
    return graph(text, 18), lambda: {"x": normal(4, scale=2e10)}


# Changing the batch size


def baked_batch():
    """Batch 1 is baked into a Reshape and a stale annotation, and moves to axis 1 on the way."""
    text = """(float[1,4,6] x, int64[1,8,1] at) => (float[1,8,3] y) <float[8,1,3] time_major> {
        rows = Reshape(x, shape)  time_major = Transpose<perm=[1,0,2]>(rows)  t = Tanh(time_major)
        back = Transpose<perm=[1,0,2]>(t)  peak = ReduceMax<axes=[2]>(rows)
        y = ScatterElements<axis=2>(back, at, peak) }"""
    return graph(text, shape=[1, 8, 3]), lambda: {"x": normal(1, 4, 6), "at": rng.integers(0, 3, (1, 8, 1))}
