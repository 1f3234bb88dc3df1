"""What the ONNX Runtime targets say of fusion, held against that runtime's optimised graphs over generated patterns."""

import numpy as np
import pytest

import lowcast
from lowcast.graph.load import load
from lowcast.graph.qdq_fusion import Obstacle, obstacle_to_fusion
from tests.models import graph, normal, op_types, optimised, samples
from tests.qdq_patterns import ENDINGS, LAYERS, layer_text, model_of, patterns, quantised_by_hand

INTEGER_KERNELS = {"QLinearConv", "QLinearMatMul", "QGemm", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"}
FLOAT_KERNELS = {"Conv", "FusedConv", "ConvTranspose", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}


def test_the_rules_say_what_the_runtime_fuses():
    wrong, seen = [], set()
    for pattern in patterns(250, ["int32", "int32 at another scale"], ENDINGS):
        model = quantised_by_hand(*pattern)
        (node,) = [node for node in load(model).model.graph if node.op_type in FLOAT_KERNELS]
        obstacle = obstacle_to_fusion(node)
        seen.add(obstacle)
        if (obstacle is None) != bool(INTEGER_KERNELS & set(op_types(optimised(model)))):
            wrong.append((pattern[0][:2], *pattern[1:], obstacle))
    assert not wrong
    assert seen == {None, *Obstacle}


@pytest.mark.slow
@pytest.mark.parametrize("pattern", patterns(60, [], ["output", "read", "read twice"]), ids=str)
def test_what_lower_counts_as_int8_is_what_the_runtime_fuses(pattern):
    (call, shape, weight_shape, _), bias, clamp, ending = pattern
    constants = {"w": normal(*weight_shape), "v": normal(*weight_shape)}
    if bias is not None:
        constants["b"] = normal(*bias) if bias else 0.3
    text = layer_text(call, bias is not None, clamp, constants).replace("(d,", "(x,")
    second = "Conv" if "Conv" in call else "MatMul"
    text += {"output": "y = Sin(r)", "read": f"y = {second}(r, v)", "read twice": f"k = {second}(r, v)  y = Mul(k, r)"}[
        ending
    ]
    data = samples(2, x=[4 if size == "n" else size for size in shape])
    result = lowcast.lower(model_of(text, shape, constants), precision="int8", data=data, target="ort-cpu", widen=False)
    in_float = FLOAT_KERNELS.intersection(op_types(optimised(result.model)))
    assert in_float == ({"ConvTranspose"} if call == "ConvTranspose" else set())
    assert ("float32" in result.macs) == bool(in_float) and result.runtime.sqnr_db > 15
    assert not lowcast.inspect(result.model, target="ort-cpu").violations


@pytest.mark.parametrize(
    ("layer", "bias", "clamp", "ending"),
    [(1, None, "none", "rounded"), (2, (4, 8), "none", "rounded"), (0, "int32", "narrower", "rounded")],
)
def test_inspect_names_a_layer_that_will_not_fuse(layer, bias, clamp, ending):
    model = quantised_by_hand(LAYERS[layer], bias, clamp, ending)
    found = lowcast.inspect(model, target="ort-cpu")
    assert ["will not fuse" in each.problem for each in found.violations] == [True]
    assert found.macs == {"float32": 1.0} and lowcast.inspect(model).macs == {"int8": 1.0}


@pytest.mark.parametrize("target", ["ort-cpu", "x86-avx2"])
@pytest.mark.parametrize(("weight", "breaks"), [(127, True), (-65, True), (64, False)])
@pytest.mark.parametrize("call", ["QLinearMatMul(x, s, z, w, s, zw, s, z)", "MatMulInteger(x, w)"])
def test_the_seven_bit_rule_covers_integer_ops(call, weight, breaks, target):
    constants = {"s": 0.1, "z": np.uint8(0), "zw": np.int8(0), "w": np.full((8, 8), weight, np.int8)}
    violations = lowcast.inspect(
        graph(f"(uint8[1,8] x) => (y) {{ y = {call} }}", **constants), target=target
    ).violations
    assert any("can saturate" in each.problem for each in violations) == breaks


@pytest.mark.parametrize("target", ["ort-cpu", "x86-avx2"])
def test_float16_is_not_rounded_between_nodes_there_but_lower_still_guards_against_overflow(target):
    half = graph("(float16[1] x) => (float16[1] y) { square = Mul(x, x)  y = Sqrt(square) }")
    assert next(lowcast.run(half, np.float16([1000]), target=target).outputs())["y"] == 1000
    source = graph("(float[1] x) => (float[1] y) { square = Mul(x, x)  y = Sqrt(square) }")
    forced = lowcast.lower(source, precision="fp16", data=np.float32([1000]), target=target, force_ops=["Mul", "Sqrt"])
    assert forced.verdict == "fail"
