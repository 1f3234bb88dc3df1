"""ONNX Runtime with planted faults, for `cmd:`. It shares no code with lowcast.

    python faulty_backend.py FAULTS.json MODEL.onnx INPUTS.npz OUTPUTS.npz

FAULTS.json is a list of objects with a `node` and a `kind`. A fault with `fused_with` shows only while that node
feeds it and their tensor is no output.
"""

import json
import os
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnx.parser
import onnxruntime

_AXIS = """shape = Shape(right)  at = Constant<value=int64 {AXIS}>()  size = Gather(shape, at)
    zero = Constant<value=int64 {0}>()  one = Constant<value=int64 {1}>()  index = Range(zero, size, one)"""
# Each turns `right` into `wrong`.
DAMAGE = {
    "tail": _AXIS.replace("AXIS", "-1")
    + """ last = Sub(size, one)  hit = Equal(index, last)  half = Constant<value=float {0.5}>()
    halved = Mul(right, half)  wrong = Where(hit, halved, right)""",
    "channel": _AXIS.replace("AXIS", "1")
    + """ hit = Equal(index, one)  rank = Size(shape)  two = Add(one, one)  rest = Sub(rank, two)
    flat = Constant<value=int64[1] {-1}>()  count = Reshape(rest, flat)  ones = Expand(one, count)
    column = Concat<axis=0>(flat, ones)  mask = Reshape(hit, column)  gain = Constant<value=float {1.02}>()
    scaled = Mul(right, gain)  wrong = Where(mask, scaled, right)""",
    "nan": _AXIS.replace("AXIS", "-1")
    + """ hit = Equal(index, zero)  nought = Sub(right, right)  nan = Div(nought, nought)
    wrong = Where(hit, nan, right)""",
    "float16": "narrow = Cast<to=10>(right)  wrong = Cast<to=1>(narrow)",
    "clamp": "limit = Constant<value=float {LIMIT}>()  over = Greater(right, limit)  low = Neg(right) "
    "wrong = Where(over, low, right)",
    "truncate": "steps = Div(right, SCALE)  whole = Floor(steps)  wrong = Mul(whole, SCALE)",
}


def snippet(fault, source, result, scale):
    text = DAMAGE[fault["kind"]].replace("LIMIT", f"{fault.get('limit', 0.0):e}")
    nodes = onnx.parser.parse_graph(f"g () => () {{ {text} }}").node
    known = {"right": source, "wrong": result, "SCALE": scale}
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [known.get(name, f"{result}/{name}") for name in names]
    return list(nodes)


def plant(graph, fault):
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                plant(attribute.g, fault)
    position = next((index for index, node in enumerate(graph.node) if node.name == fault["node"]), None)
    if position is None:
        return
    node = graph.node[position]
    if "fused_with" in fault:
        between = {name for each in graph.node if each.name == fault["fused_with"] for name in each.output}
        if not between or between & {output.name for output in graph.output}:
            return
    if fault["kind"] == "crash":
        os.abort()
    if fault["kind"] == "hang":
        time.sleep(3600)
    if fault["kind"] == "swap":
        node.input[:2] = node.input[1], node.input[0]
        return
    if fault["kind"] == "truncate":
        source, node.input[0] = node.input[0], f"{node.name}/truncated"
        added = snippet(fault, source, node.input[0], node.input[1])
    else:
        result, node.output[0] = node.output[0], f"{node.output[0]}/right"
        added, position = snippet(fault, node.output[0], result, ""), position + 1
    for offset, each in enumerate(added):
        graph.node.insert(position + offset, each)


def session(model, faults):
    for fault in faults:
        plant(model.graph, fault)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


if __name__ == "__main__":
    faults, model, inputs, outputs = sys.argv[1:]
    live = session(onnx.load(model), json.loads(Path(faults).read_text()))
    results = live.run(None, dict(np.load(inputs)))
    np.savez(outputs, **{output.name: array for output, array in zip(live.get_outputs(), results, strict=True)})
