"""Small models for tests, written in ONNX's text syntax."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper

from benchmarks import judge

rng = np.random.default_rng(0)
"""Reset before each test."""


def normal(*shape, scale=1.0):
    return rng.normal(0, scale, shape).astype(np.float32)


def graph(text, opset=17, **constants):
    """A model whose nodes are named RESULT_OP."""
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text}")
    nodes = [node for each in judge.graphs(model.graph) for node in each.node]
    for index in (2, 1):
        if all(node.domain != model.opset_import[index].domain for node in nodes):
            del model.opset_import[index]
    for name, value in constants.items():
        array = np.array(value, np.float32) if isinstance(value, float) else np.asarray(value)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    for node in nodes:
        node.name = f"{node.output[0]}_{node.op_type}"
    return model


def mlp(depth=3, width=16):
    layers = " ".join(f"m{i} = MatMul(h{i}, w{i})  h{i + 1} = Tanh(m{i})" for i in range(depth))
    text = f"(float[n,{width}] h0) => (float[n,{width}] h{depth}) {{ {layers} }}"
    return graph(text, **{f"w{i}": normal(width, width, scale=width**-0.5) for i in range(depth)})


def samples(count=8, **shapes):
    return [{name: normal(*shape) for name, shape in shapes.items()} for _ in range(count)]


def on_disk(model, data=(), stem="model"):
    """Saves into the working folder, and returns the paths of the model and of the samples."""
    path, folder = Path(f"{stem}.onnx"), Path(f"{stem}_data")
    onnx.save(model, path)
    folder.mkdir(exist_ok=True)
    for index, sample in enumerate(data):
        np.savez(folder / f"{index:03}.npz", **sample)
    return path, folder


def judged(source, candidate, data):
    """SQNR under true rounding, measured by none of lowcast's code."""
    return judge.agreement(judge.run(source, data), judge.run(judge.strict(candidate), data))[0]


def result_types(model):
    """The element type of each node's first result, by node name."""
    types = judge.element_types(model)
    nodes = (node for each in judge.graphs(model.graph) for node in each.node)
    return {node.name: onnx.helper.tensor_dtype_to_np_dtype(types[node.output[0]]).name for node in nodes}


def op_types(model):
    return [node.op_type for each in judge.graphs(model.graph) for node in each.node]


def optimised(model):
    """The graph that a default ONNX Runtime session makes of the model."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = "optimised.onnx"
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load("optimised.onnx")


def buried(model, depth=120):
    """The model between two long chains of nodes that change nothing."""
    for port, before in [(each, True) for each in model.graph.input] + [(each, False) for each in model.graph.output]:
        op = "Neg" if port.type.tensor_type.elem_type != onnx.TensorProto.UINT8 else "Transpose"
        names = [f"{port.name}_{index}" for index in range(depth)]
        names = [*names, port.name] if before else [port.name, *names]
        chain = [onnx.helper.make_node(op, [a], [b], f"filler_{b}") for a, b in itertools.pairwise(names)]
        nodes = [*chain, *model.graph.node] if before else [*model.graph.node, *chain]
        nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        port.name = names[0] if before else names[-1]
    return model


def run_reproducer(folder):
    """Its exit code and what it printed, run from another folder."""
    script = (Path(folder) / "repro.py").absolute()
    assert "lowcast" not in script.read_text().replace(sys.executable, "").replace(str(Path(__file__).parents[1]), "")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=script.anchor)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout + done.stderr


def cnn():
    """A model and a function that draws a sample, as in `cases`."""
    text = """(float[n,3,12,12] x) => (float[n,10] y) {
        c1 = Conv<pads=[1,1,1,1]>(x, w1)  n1 = BatchNormalization(c1, gain, shift, shift, variance)  r1 = Relu(n1)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r1)  c2 = Conv(p, w2, shift)  r2 = Relu(c2)
        c3 = Conv<group=16, pads=[1,1,1,1]>(r2, w3)  sum = Add(c3, p)  both = Concat<axis=1>(sum, p)
        g = GlobalAveragePool(both)  f = Flatten(g)  y = Gemm<transB=1>(f, w4, b4) }"""
    gain, shift = np.geomspace(0.1, 3, 16, dtype=np.float32), normal(16, scale=0.1)
    weights = {"w1": normal(16, 3, 3, 3, scale=0.2), "w2": normal(16, 16, 1, 1, scale=0.25) * gain[:, None, None, None]}
    weights |= {"w3": normal(16, 1, 3, 3, scale=0.3), "w4": normal(10, 32), "b4": normal(10)}
    return graph(text, gain=gain, shift=shift, variance=gain * 0 + 1, **weights), lambda: {"x": normal(2, 3, 12, 12)}


def attention():
    heads = " ".join(
        f"{p}0 = MatMul(n, w{p})  {p}1 = Add({p}0, b{p})  {p}2 = Reshape({p}1, split) "
        f"{p} = Transpose<perm={order}>({p}2)"
        for p, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    text = f"""(float[b,t,32] x, bool[b,1,1,t] hidden) => (float[b,t,32] y) {{
        n = LayerNormalization(x, gain, shift)  {heads}
        s = MatMul(q, k)  scaled = Div(s, four)  masked = Where(hidden, lowest, scaled)  p = Softmax<axis=-1>(masked)
        mixed = MatMul(p, v)  rows = Transpose<perm=[0,2,1,3]>(mixed)  joined = Reshape(rows, join)
        out = MatMul(joined, wo)  y = Add(out, x) }}"""
    gain = np.geomspace(0.2, 3, 32, dtype=np.float32)
    constants = {f"w{p}": normal(32, 32, scale=0.12) for p in "qkvo"} | {f"b{p}": normal(32) for p in "qkv"}
    model = graph(
        text, gain=gain, shift=normal(32), four=4.0, lowest=-3.4e38, split=[0, 0, 2, 16], join=[0, 0, 32], **constants
    )

    def draw():
        length = rng.integers(8, 20)
        return {"x": normal(2, length, 32), "hidden": (np.arange(length) >= [[6], [99]]).reshape(2, 1, 1, -1)}

    return model, draw
