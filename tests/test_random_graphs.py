"""Properties of lowering and cutting that hold for any valid graph. LOWCAST_TEST_ROUNDS sets how many to try."""

import os
import random
from pathlib import Path

import numpy as np
import onnx
import pytest

import lowcast
from benchmarks import judge
from tests.models import graph, judged

SEEDS = range(24 * int(os.environ.get("LOWCAST_TEST_ROUNDS", "1")))
SQUARE = "float[n,8]"
# Each step makes {y} from earlier values {a} and {b}, all of one shape. {w} is a matrix, {v} a vector, {k} a number.
STEPS = [
    *(f"{{y}} = {op}({{a}})" for op in ("Relu", "Tanh", "Sigmoid", "Neg", "Erf", "Identity", "Softmax<axis=1>")),
    *(f"{{y}} = {op}({{a}}, {other})" for op in ("Add", "Sub", "Mul", "Max") for other in ("{b}", "{v}")),
    *["{y} = MatMul({a}, {w})", "{y} = Gemm<transB=1>({a}, {w}, {v})"] * 3,
    "{y} = Mul({a}, {k})",
    "{y} = Sum({a}, {b}, {a})",
    "{y}c = Constant<value=float {{0.5}}>()  {y} = Mul({a}, {y}c)",
    "{y}s = Mul({a}, {a})  {y}e = Add({y}s, tiny)  {y} = Sqrt({y}e)",
    "{y}t = Transpose({b})  {y}s = MatMul({a}, {y}t)  {y}p = Softmax<axis=1>({y}s)  {y} = MatMul({y}p, {b})",
    "{y}l, {y}r = Split<axis=1{halves}>({a})  {y} = Concat<axis=1>({y}r, {y}l)",
    "{y}g = Greater({a}, {k})  {y} = Where({y}g, {a}, {k})",
    "{y}d = Cast<to=11>({a})  {y}n = Neg({y}d)  {y} = Cast<to=1>({y}n)",
    "{y}s = Shape({b})  {y}o = ConstantOfShape<value=float[1] {{2}}>({y}s)  {y} = Div({a}, {y}o)",
    "{y} = Gather<axis=1>({a}, order)",
    "{y}i = Reshape({a}, image)  {y}c = Conv<pads=[1,1,1,1]>({y}i, kernel)  "
    "{y}n = BatchNormalization({y}c, two, two, two, two)  {y} = Flatten({y}n)",
    "{y} = If(flag) <then_branch = t () => (float[n,8] {y}t) {{ {y}t = MatMul({a}, {w}) }}, "
    "else_branch = e () => (float[n,8] {y}e) {{ {y}e = Identity({b}) }}>",
    "{y} = Loop(twice, true, {a}) <body = l (int64 {y}i, bool {y}c, float[n,8] {y}s) => (bool {y}d, float[n,8] {y}o) "
    "{{ {y}d = Identity({y}c)  {y}m = MatMul({y}s, {w})  {y}o = Add({y}m, {b}) }}>",
]


def random_case(seed):
    """A model with shared weights, dead nodes, outputs that are read and control flow; its samples; more draws."""
    draw, numbers = random.Random(seed), np.random.default_rng(seed)

    def floats(*shape, scale=1.0):
        return numbers.normal(0, scale, shape).astype(np.float32)

    opset, values, lines = draw.choice([11, 13, 15, 17, 18, 21]), ["x", "z"], ["h = MatMul(x, w0)"]
    values.append("h")
    for index in range(draw.randint(2, 12)):
        names = {"a": draw.choice(values[-2:]), "b": draw.choice(values), "y": f"y{index}_"}
        names |= {kind: f"{kind}{draw.randrange(2)}" for kind in "wvk"}
        lines.append(draw.choice(STEPS).format(**names, halves=", num_outputs=2" * (opset >= 18)))
        values.append(names["y"])
    outputs = ", ".join(f"{SQUARE} {name}" for name in dict.fromkeys([values[-1], draw.choice(values[2:])]))
    constants = {f"w{i}": floats(8, 8, scale=0.35) for i in (0, 1)} | {f"v{i}": floats(8) for i in (0, 1)}
    constants |= {"k0": 0.25, "k1": draw.choice([-3.0, 1e-3, 4e4]), "tiny": 1e-12, "order": numbers.permutation(8)}
    constants |= {"image": [-1, 2, 2, 2], "kernel": floats(2, 2, 3, 3), "two": np.float32([1, 2])}
    text = f"({SQUARE} x, {SQUARE} z, bool flag) => ({outputs}) {{ {' '.join(lines)} }}"
    model = graph(text, opset, twice=np.int64(2), true=np.True_, **constants)
    onnx.checker.check_model(model, full_check=True)
    data = [{"x": floats(3 + i % 2, 8), "z": floats(3 + i % 2, 8), "flag": np.array(i % 3 > 0)} for i in range(6)]
    if not all(output.any() for outputs in judge.run(model, data) for output in outputs):
        return random_case(seed + 10**6)  # zeros have no signal-to-noise ratio
    return model, data, draw


def ports(model):
    return [(each.name, each.type.tensor_type.elem_type) for each in (*model.graph.input, *model.graph.output)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_lowered_graph_is_valid_replays_and_is_judged_truly(seed):
    model, data, _ = random_case(seed)
    precision = ["fp16", "bf16", "int8", "fp16", "int16", "int8", "fp8", "int4"][seed % 8]
    target = "npu" if seed % 16 == 4 else "ort-cpu" if seed % 16 == 5 else "generic"
    result = lowcast.lower(model, "first.onnx", precision=precision, data=data, target=target)
    onnx.checker.check_model("first.onnx", full_check=True)
    assert ports(result.model) == ports(model)
    lowcast.lower(model, "again.onnx", plan="first.plan.json", target=target)
    assert Path("first.onnx").read_bytes() == Path("again.onnx").read_bytes()
    measured, independent = lowcast.compare(model, "first.onnx", data=data).sqnr_db, judged(model, result.model, data)
    assert min(measured, 90) == pytest.approx(min(independent, 90), abs=1.5)
    if result.verdict == "pass" and precision in ("fp16", "bf16"):
        assert independent > result.tolerance.min_sqnr - 1.5


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cut_gives_the_values_that_the_whole_graph_has_there(seed):
    model, data, draw = random_case(seed)
    nodes = [node for node in model.graph.node if node.op_type != "Constant"]
    start = draw.randrange(len(nodes))
    chosen = nodes[start : start + draw.randint(1, 5)]
    cut = {"nodes": [node.name for node in chosen]} if seed % 2 else {"to_tensors": [chosen[-1].output[0]]}
    result = lowcast.extract(model, "part.onnx", data=data, **cut)
    onnx.checker.check_model(part := onnx.load("part.onnx"), full_check=True)
    del model.graph.output[:]
    model.graph.output.extend([*part.graph.output, *part.graph.input])
    names = [each.name for each in model.graph.output]
    for index, values in enumerate(judge.run(model, data)):
        whole = dict(zip(names, values, strict=True))
        fed = dict(np.load(result.inputs_folder / f"{index:03}.npz"))
        np.testing.assert_equal(fed, {name: whole[name] for name in result.inputs})
        np.testing.assert_equal(judge.run(part, [fed])[0], [whole[name] for name in result.outputs])
