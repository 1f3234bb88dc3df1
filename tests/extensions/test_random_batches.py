"""Random graphs whose batch wanders among the axes and is squeezed away. LOWCAST_TEST_ROUNDS sets how many to try."""

import os
import random

import numpy as np
import onnx
import pytest

import lowcast
from benchmarks import judge
from tests.models import graph

SEEDS = range(30 * int(os.environ.get("LOWCAST_TEST_ROUNDS", "1")))


class Builder:
    """Writes a chain of nodes, and knows which axis of the latest tensor is the batch 'b', time 't' or channel 'c'."""

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.draw.choice([12, 13, 17, 18])
        self.batch = self.draw.choice([1, 1, "n"])
        self.sizes = {"b": 1, "t": self.draw.choice([3, 5, 7]), "c": self.draw.choice([3, 4, 5])}
        self.lines, self.constants, self.inputs = [], {}, {}
        self.axes = self.draw.sample("btc", 3)
        self.value = self.new_input(self.axes)

    def shape(self, axes):
        return [self.sizes[each] for each in axes]

    def declared(self, axes):
        return f"float[{','.join(str(self.batch if each == 'b' else self.sizes[each]) for each in axes)}]"

    def new_input(self, axes):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = (self.declared(axes), self.shape(axes), axes.index("b"))
        return name

    def constant(self, contents):
        name = f"k{len(self.constants)}"
        self.constants[name] = contents
        return name

    def weights(self, *shape):
        return self.constant(self.numbers.normal(0, 0.5, shape).astype(np.float32))

    def node(self, op, *inputs):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {op}({', '.join(inputs)})")
        return name

    def then(self, op, *others):
        self.value = self.node(op, self.value, *others)

    def on_axis(self, op, value, axis):
        if self.opset < 13:
            return self.node(f"{op}<axes=[{axis}]>", value)
        return self.node(op, value, self.constant([axis]))

    def arrange(self, order):
        order = [each for each in order if each in self.axes]
        self.then(f"Transpose<perm={[self.axes.index(each) for each in order]}>")
        self.axes = order

    def pick(self):
        """An axis other than the batch, and its position."""
        label = self.draw.choice("tc")
        return label, self.axes.index(label)

    def transpose(self):
        self.arrange(self.draw.sample("btc", 3))

    def linear(self):
        self.arrange([*self.draw.sample("bt", 2), "c"])
        size = self.sizes["c"]
        self.then("Gemm" if "b" not in self.axes else "MatMul", self.weights(size, size))
        self.then("Tanh")

    def centre(self):
        self.then("Sub", self.on_axis("ReduceSum", self.value, self.pick()[1]))

    def running_sum(self):
        self.then("CumSum", self.constant(self.pick()[1]))

    def shuffle(self):
        label, axis = self.pick()
        self.then(f"Gather<axis={axis}>", self.constant(self.numbers.permutation(self.sizes[label])))

    def pad_and_slice(self):
        label, axis = self.pick()
        self.then("Pad", self.constant([int(each == label) for each in self.axes] * 2))
        self.then("Slice", self.constant([0]), self.constant([self.sizes[label]]), self.constant([axis]))

    def token(self):
        label, axis = self.pick()
        self.then(
            f"Concat<axis={axis}>", self.weights(*(1 if each == label else self.sizes[each] for each in self.axes))
        )
        self.sizes[label] += 1

    def attend(self):
        self.arrange("btc")
        keys = self.node(f"Transpose<perm={[0, 2, 1] if 'b' in self.axes else [1, 0]}>", self.value)
        scores = self.node(f"Softmax<axis={len(self.axes) - 1}>", self.node("MatMul", self.value, keys))
        self.value = self.node("MatMul", scores, self.value)

    def flatten_and_restore(self):
        self.arrange("btc")
        shape = self.node("Shape", self.value) if self.draw.random() < 0.5 else self.constant(self.shape(self.axes))
        self.then("Reshape", self.constant([-1, self.sizes["c"]]))
        self.then("Sin")
        self.then("Reshape", shape)

    def second_input(self):
        self.restore()
        axes = self.draw.sample("btc", 3)
        order = [axes.index(each) for each in self.axes]
        self.then("Add", self.node(f"Transpose<perm={order}>", self.new_input(axes)))

    def convolve(self):
        self.restore()
        self.arrange("bct")
        self.then("Conv<pads=[1,1]>", self.weights(self.sizes["c"], self.sizes["c"], 3))

    def recur(self):
        self.restore()
        self.arrange("tbc")
        size = self.sizes["c"]
        self.sizes["d"] = 1
        state = self.new_input(list("dbc"))
        weights = [self.weights(1, 3 * size, size) for _ in range(2)]
        self.then(f"GRU<hidden_size={size}>", *weights, "", "", state)
        self.value = self.on_axis("Squeeze", self.value, 1)

    def squeeze(self):
        self.restore()
        axis = self.axes.index("b")
        self.axes = [each for each in self.axes if each != "b"]
        way = self.draw.choice(["Squeeze", "Gather", "bare"] + (["Reshape"] if self.batch == 1 else []))
        if way == "Squeeze":
            self.value = self.on_axis("Squeeze", self.value, axis)
        elif way == "Gather":
            self.then(f"Gather<axis={axis}>", self.constant(0))
        elif way == "Reshape":
            self.then("Reshape", self.constant(self.shape(self.axes)))
        else:
            self.then("Squeeze")
        self.was_reshaped = way == "Reshape"

    def restore(self):
        if "b" in self.axes:
            return
        axis = self.draw.randrange(3)
        self.axes = [*self.axes[:axis], "b", *self.axes[axis:]]
        if self.was_reshaped or self.draw.random() < 0.3:
            self.then("Reshape", self.constant(self.shape(self.axes)))
        else:
            self.value = self.on_axis("Unsqueeze", self.value, axis)

    def mix_rows(self):
        """Add a node that does nothing at batch 1 and mixes the rows of any other, and return its name."""
        self.restore()
        axis = self.axes.index("b")
        if self.draw.random() < 0.5:
            self.then("CumSum", self.constant(axis))
            return f"{self.value}_CumSum"
        self.value = self.on_axis("ReduceSum", self.value, axis)
        return f"{self.value}_ReduceSum"

    def steps(self, count):
        plain = [self.transpose, self.linear, self.centre, self.running_sum, self.shuffle, self.pad_and_slice]
        layers = [self.token, self.attend, self.flatten_and_restore, self.second_input, self.convolve, self.recur]
        for _ in range(count):
            self.draw.choice([*plain, *layers, self.squeeze, self.squeeze, self.squeeze])()

    def model(self):
        self.restore()
        inputs = ", ".join(f"{declared} {name}" for name, (declared, _, _) in self.inputs.items())
        text = f"({inputs}) => ({self.declared(self.axes)} y) {{ {'  '.join(self.lines)}  y = Identity({self.value}) }}"
        model = graph(text, self.opset, **self.constants)
        onnx.checker.check_model(model, full_check=True)
        return model

    @property
    def batch_axes(self):
        return {name: axis for name, (_, _, axis) in self.inputs.items()}

    def sample(self):
        return {name: self.numbers.normal(size=shape).astype(np.float32) for name, (_, shape, _) in self.inputs.items()}


def rebatch(builder, model, batch):
    """Rebatch without help, or else with the right axes, which the request for them must have listed."""
    try:
        return lowcast.rebatch(model, batch=batch)
    except lowcast.InputError as error:
        question = str(error)
    assert f"--batch-axis x0={builder.batch_axes['x0']}" in question
    return lowcast.rebatch(model, batch=batch, batch_axes=builder.batch_axes)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_row_is_the_sources_wherever_the_batch_goes(seed):
    builder = Builder(seed)
    builder.steps(builder.draw.randint(2, 7))
    model = builder.model()
    result = rebatch(builder, model, 4 if seed % 2 else "dynamic")
    assert result.verdict == "pass", result.cause
    assert_rows_kept(builder, model, result)


def assert_rows_kept(builder, model, result):
    onnx.checker.check_model(result.model, full_check=True)
    data = [builder.sample() for _ in range(4)]
    joined = {name: np.concatenate([each[name] for each in data], axis) for name, axis in builder.batch_axes.items()}
    wanted = np.concatenate([each[0] for each in judge.run(model, data)], builder.axes.index("b"))
    np.testing.assert_allclose(judge.run(result.model, [joined])[0][0], wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_node_that_mixes_rows_is_named_wherever_the_batch_goes(seed):
    builder = Builder(seed + 10**6)
    builder.steps(builder.draw.randint(0, 4))
    culprit = builder.mix_rows()
    builder.steps(builder.draw.randint(0, 3))
    model = builder.model()
    result = rebatch(builder, model, "dynamic")
    if result.verdict == "pass" and "open axis was taken for a length" in " ".join(result.notes):
        # Mixing along an open axis behind a fixed one is also what attention does at a fixed batch.
        assert culprit in " ".join(result.notes)
        result = lowcast.rebatch(model, batch="dynamic", batch_axes=builder.batch_axes)
    if result.verdict == "pass":  # a Reshape or an Unsqueeze can lead the batch around the node
        assert_rows_kept(builder, model, result)
    else:
        assert result.node == culprit, result.cause
