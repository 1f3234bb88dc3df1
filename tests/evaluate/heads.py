"""Small models that end in each kind of output, and ways to damage what any model gives.

Each head returns a model and a function that draws a sample. Every model has a matrix op or two before its head, so
that lowering it adds ordinary noise.
"""

import copy

import numpy as np
import onnx
from onnx import numpy_helper

from tests.models import graph, normal, rng


def headed(head, outputs, rows=4, width=64, **constants):
    """A model whose head reads `z`, which has `width` columns."""
    text = f"(float[{rows},32] x) => ({outputs}) {{ m = MatMul(x, w)  h = Tanh(m)  z = MatMul(h, v)  {head} }}"
    model = graph(text, w=normal(32, 32, scale=0.18), v=normal(32, width, scale=0.25), **constants)
    return model, lambda: {"x": normal(rows if isinstance(rows, int) else rng.integers(3, 9), 32)}


def features():
    return headed("y = Identity(z)", "float[n,128] y", rows="n", width=128)


def probabilities():
    """Some classes are rare, and some never come up."""
    prior = np.linspace(0, -16, 64, dtype=np.float32)
    return headed("s = Add(z, prior)  y = Softmax(s)", "float[4,64] y", prior=prior)


def rectified():
    """Some units are nearly dead."""
    bias = np.linspace(1, -3, 64, dtype=np.float32)
    return headed("s = Add(z, bias)  y = Relu(s)", "float[4,64] y", bias=bias)


def scalar():
    return headed("y = Identity(z)", "float[1,1] y", rows=1, width=1)


def two_outputs():
    return headed("a, b = Split<axis=1>(z)", "float[4,32] a, float[4,32] b")


def scaled_columns():
    """Interleaved fields that no Concat shows."""
    return headed("y = Mul(z, gain)", "float[4,64] y", gain=np.tile(np.float32([300, 300, 300, 0.5]), 16))


def labels():
    head = "best = ArgMax<axis=1, keepdims=0>(z)  ids = Add(best, first)"
    return headed(head, "int64[16] ids", rows=16, width=10, first=100_000)


def thresholded():
    return headed("y = Greater(z, zero)", "bool[4,64] y", zero=0.0)


def top_five():
    return headed("values, ids = TopK(z, k)", "float[4,5] values, int64[4,5] ids", width=24, k=[5])


def boxes_beside_scores():
    text = """(float[1,3,16,16] x) => (float[1,8,64] y) {
        c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)  f = Relu(c)
        raw = Conv(f, wb)  unit = Sigmoid(raw)  pixels = Mul(unit, size)  boxes = Reshape(pixels, shape)
        logits = Conv(f, wc, prior)  p = Sigmoid(logits)  scores = Reshape(p, shape)
        y = Concat<axis=1>(boxes, scores) }"""
    weights = {"w": normal(16, 3, 3, 3, scale=0.2), "wb": normal(4, 16, 1, 1, scale=0.3)}
    weights |= {"wc": normal(4, 16, 1, 1, scale=0.6), "prior": np.full(4, -3, np.float32)}
    return graph(text, **weights, size=640.0, shape=[1, 4, 64]), lambda: {"x": normal(1, 3, 16, 16)}


def masked_logits(never=-1e9):
    text = """(float[8,40] x, bool[8,10] allowed) => (float[8,10] y) {
        logits = MatMul(x, w)  y = Where(allowed, logits, never) }"""
    model = graph(text, w=normal(40, 10, scale=0.2), never=never)
    return model, lambda: {"x": normal(8, 40), "allowed": rng.random((8, 10)) < 0.8}


def class_offset_nms():
    """Boxes are moved apart by class, so that one NonMaxSuppression serves 80 classes. They come in order of score."""
    text = """(float[24,16] x) => (float[k,5] y) {
        delta = MatMul(x, wb)  boxes = Add(delta, anchors)  logits = MatMul(x, wc)  p = Softmax(logits)
        best = ReduceMax<axes=[1]>(p)  label = ArgMax<axis=1>(p)  real = Cast<to=1>(label)
        offset = Mul(real, stride)  apart = Add(boxes, offset)  b3 = Unsqueeze(apart, zero)  s3 = Reshape(best, flat)
        picked = NonMaxSuppression(b3, s3, most, iou, floor)  rows = Gather<axis=1>(picked, two)
        table = Concat<axis=1>(boxes, best)  y = Gather(table, rows) }"""
    corner = np.repeat(rng.uniform(0, 500, (8, 2)), 3, axis=0)
    wc = normal(16, 80)
    constants = {"wb": normal(16, 4, scale=0.2), "anchors": np.hstack([corner, corner + 60]).astype(np.float32)}
    constants |= {"most": [20], "iou": 0.5, "floor": 0.25, "stride": 5000.0, "zero": [0], "flat": [1, 1, -1], "two": 2}

    def draw():
        direction = wc.T[np.repeat(rng.integers(0, 80, 8), 3)]
        return {"x": (direction * rng.uniform(0.05, 0.6, (24, 1))).astype(np.float32)}

    return graph(text, wc=wc, **constants), draw


def followed_by(model, tensor, text, **constants):
    """A copy of the model in which `text` makes the tensor, called `new` there, from what it was, called `old`."""
    model = copy.deepcopy(model)
    names = {"old": f"{tensor}_{len(model.graph.node)}", "new": tensor}
    place, writer = next((place, node) for place, node in enumerate(model.graph.node) if tensor in node.output)
    writer.output[list(writer.output).index(tensor)] = names["old"]
    for node in reversed(onnx.parser.parse_graph(f"g () => () {{ {text} }}").node):
        for ports in (node.input, node.output):
            ports[:] = [names.get(name, name) for name in ports]
        model.graph.node.insert(place + 1, node)
    for name, value in constants.items():
        array = np.array(value, np.float32) if isinstance(value, float) else np.asarray(value)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def zeroed_on(model, output, sample):
    """A copy of the model that gives zeros on one sample, which it knows by the sum of its input."""
    dtype = next(each for each in model.graph.output if each.name == output).type.tensor_type.elem_type
    text = f"""total = ReduceSum<keepdims=0>(x)  off = Sub(total, known)  distance = Abs(off)
        is_other = Greater(distance, near)  keep = Cast<to={dtype}>(is_other)  new = Mul(old, keep)"""
    return followed_by(model, output, text, known=float(sample["x"].sum()), near=1e-3)
