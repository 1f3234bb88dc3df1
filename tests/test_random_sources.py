"""Properties of graphs with shared weights, nested branches and old opsets. LOWCAST_TEST_ROUNDS tries more."""

import itertools
import os
import random

import numpy as np
import onnx
import pytest

import lowcast
from benchmarks import judge
from lowcast.graph.load import load
from lowcast.graph.skeleton import to_proto
from lowcast.passes.apply import prepare
from tests.models import graph

SEEDS = range(12 * int(os.environ.get("LOWCAST_TEST_ROUNDS", "1")))
WIDTH = 64
ROWS = f"float[n,{WIDTH}]"
# Each step makes {y} from {a}, both of one shape. {w} is one of two square matrices, which all steps share.
READING_WEIGHTS = [
    "{y} = MatMul({a}, {w})",
    "{y} = Gemm({a}, {w}, bias)",
    "{y} = Gemm<transB=1, alpha=0.5>({a}, {w}, bias)",
    "{y}t = Transpose({w})  {y} = MatMul({a}, {y}t)",
    "{y}i = Identity({w})  {y} = MatMul({a}, {y}i)",
    "{y}g = Gather({w}, ids)  {y} = Add({a}, {y}g)",
]
CHANGED_BY_OPSETS = [
    "{y}i = Reshape({a}, image)  {y}s = Softmax<axis=1>({y}i)  {y}f = Flatten({y}s)  {y} = Add({y}f, {a})",
    "{y}i = Reshape({a}, image)  {y}h = Hardmax<axis=2>({y}i)  {y}f = Flatten({y}h)  {y} = Add({y}f, {a})",
    "{y}i = Reshape({a}, image)  {y}n = BatchNormalization({y}i, four, four, four, four)  {y} = Flatten({y}n)",
]
RESIZING = "{y}i = Reshape({a}, image)  {y}u = Resize({y}i, up)  {y}d = Resize({y}u, down)  {y} = Flatten({y}d)"
BY_OPSET = {
    9: [
        "{y} = Clip<min=-0.5, max=1.0>({a})",
        '{y}i = Reshape({a}, image)  {y}u = Upsample<mode="linear">({y}i, twice)  '
        "{y}p = MaxPool<kernel_shape=[2,2], strides=[2,2]>({y}u)  {y} = Flatten({y}p)",
    ],
    10: [RESIZING, RESIZING.replace("Resize", 'Resize<mode="linear">')],
    11: ["{y}u = Unsqueeze<axes=[1]>({a})  {y} = ReduceSum<axes=[1], keepdims=0>({y}u)"],
    12: ["{y} = LayerNormalization({a}, bias, bias)"],
    17: ["{y}m = ReduceMean<axes=[1]>({a})  {y} = Sub({a}, {y}m)"],
}


class Builder:
    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.opset = list(BY_OPSET)[seed % len(BY_OPSET)]
        self.names = (f"v{index}_" for index in itertools.count())

    def chain(self, value, depth):
        """Return the text of a few steps from the value, and their result. One reads a weight, one may branch."""
        kinds = [READING_WEIGHTS, CHANGED_BY_OPSETS + BY_OPSET[self.opset] * 2]
        lines = []
        for steps in self.draw.sample(kinds, 2):
            result = next(self.names)
            lines.append(self.draw.choice(steps).format(a=value, y=result, w=f"w{self.draw.randrange(2)}"))
            value = result
        if depth == 0 or (depth == 1 and self.draw.random() < 0.7):
            result = next(self.names)
            branches = []
            for role in ("then", "else"):
                text, last = self.chain(value, depth + 1)
                branches.append(f"{role}_branch = {result}{role} () => ({ROWS} {last}) {{ {text} }}")
            lines.append(f"{result} = If(flag{depth}) <{', '.join(branches)}>")
            value = result
        return "  ".join(lines), value


def random_source(seed):
    """Return a model, and samples that take every branch."""
    builder, numbers = Builder(seed), np.random.default_rng(seed)

    def floats(*shape, scale=1.0):
        return numbers.normal(0, scale, shape).astype(np.float32)

    text, result = builder.chain("x", 0)
    constants = {f"w{index}": floats(WIDTH, WIDTH, scale=WIDTH**-0.5) for index in range(2)}
    constants |= {"bias": floats(WIDTH), "image": [-1, 4, 4, 4], "four": np.float32([0.5, 1, 2, 3])}
    for name, scales in {"up": (1.75, 1.5), "down": (0.6, 0.7), "twice": (2, 2)}.items():
        constants[name] = np.float32([1, 1, *scales])
    ports = f"({ROWS} x, int64[n] ids, bool flag0, bool flag1) => ({ROWS} {result})"
    data = [
        {"x": floats(16, WIDTH), "ids": numbers.integers(0, WIDTH, 16), "flag0": np.array(a), "flag1": np.array(b)}
        for a, b in itertools.product((False, True), repeat=2)
    ]
    return graph(f"{ports} {{ {text} }}", builder.opset, **constants), data


def matrices_stored(model):
    sizes = [np.prod(tensor.dims) for each in judge.graphs(model.graph) for tensor in each.initializer]
    return sum(size >= WIDTH * WIDTH for size in sizes)


@pytest.mark.parametrize("seed", SEEDS)
def test_preparing_changes_nothing_and_no_weight_is_stored_twice(seed):
    source, data = random_source(seed)
    precision = ("int8", "int4", "fp16", "int16")[seed % 4]
    result = lowcast.lower(source, precision=precision, data=data, widen=False, target="generic")
    assert not any("by itself" in note or "No sample" in note for note in result.notes)

    prepared = to_proto(prepare(load(source).model, result.plan))
    assert judge.agreement(judge.run(source, data), judge.run(prepared, data))[0] > 90
    read = {name for each in judge.graphs(source.graph) for node in each.node for name in node.input}
    assert matrices_stored(result.model) == len(read & {"w0", "w1"})
    if source.opset_import[0].version != 12:  # where ONNX has no LayerNormalization yet
        onnx.checker.check_model(result.model, full_check=True)
