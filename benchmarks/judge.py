"""Judge a lowered model against its float32 source, with no code of the product.

    python benchmarks/judge.py ZOO/NAME CANDIDATE.onnx      (needs onnx, onnxruntime, numpy, ml_dtypes)

Prints one JSON object. Figures are the worst output's, over the unseen test/ inputs:
  sqnr_db, cosine   with every 16-bit tensor really rounded to 16 bits and Q/DQ run literally
  ort_sqnr_db       as a default ONNX Runtime CPU session runs it (null where it refuses the model)
  macs              share of Conv/MatMul/Gemm multiply-adds by operand type (top-level graph)
  float32_nodes     share of floating-point compute nodes that still produce float32
  size              file size over the source's
"""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort
from onnx import TensorProto, helper

Feed = dict[str, np.ndarray]
HALF = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
HEAVY = {"Conv", "ConvTranspose", "MatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "Gemm"}
MOVES = {"Reshape", "Transpose", "Pad", "Slice", "Split", "Squeeze", "Unsqueeze", "Flatten", "MaxPool", "Gather"}
MOVES |= {"Identity"}
NOT_COMPUTE = {"Cast", "CastLike", "Constant", "ConstantOfShape", "Identity", "If", "Loop", "Scan", "Shape", "Size"}
NOT_COMPUTE |= {"QuantizeLinear", "DequantizeLinear", "RandomNormal", "RandomUniform"}
NOT_COMPUTE |= {"RandomNormalLike", "RandomUniformLike"}


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in list(graph.node):
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from graphs(attribute.g)


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    types = {}
    for graph in graphs(onnx.shape_inference.infer_shapes(model).graph):
        types |= {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)}
        types |= {t.name: t.data_type for t in graph.initializer}
    return types


def strict(source: onnx.ModelProto) -> onnx.ModelProto:
    """Compute each 16-bit node in float32 and round its result, as accelerators do.

    ONNX Runtime's CPU provider keeps float32 between most float16 nodes, which hides overflow.
    The Identity after each rounding stops it from dropping the pair of casts.
    """
    model = onnx.ModelProto()
    model.CopyFrom(source)
    types = element_types(model)
    serial = iter(range(10**9))
    for graph in reversed(list(graphs(model.graph))):
        nodes = []
        for node in graph.node:
            after = []
            if node.op_type not in NOT_COMPUTE:
                for i, name in enumerate(node.input):
                    if types.get(name) in HALF:
                        node.input[i] = f"wide{next(serial)}"
                        nodes.append(helper.make_node("Cast", [name], [node.input[i]], to=TensorProto.FLOAT))
                for i, name in enumerate(node.output):
                    if types.get(name) in HALF:
                        node.output[i], rounded = f"wide{next(serial)}", f"round{next(serial)}"
                        after.append(helper.make_node("Cast", [node.output[i]], [rounded], to=types[name]))
                        after.append(helper.make_node("Identity", [rounded], [name]))
            elif node.op_type == "Cast" and types.get(node.output[0]) in HALF:
                name, node.output[0] = node.output[0], f"round{next(serial)}"
                after.append(helper.make_node("Identity", [node.output[0]], [name]))
            nodes += [onnx.NodeProto.FromString(node.SerializeToString()), *after]
        del graph.node[:]
        graph.node.extend(nodes)
    return model


def session(model: onnx.ModelProto | Path, optimise: bool) -> ort.InferenceSession:
    """A model over 2 GB can only be given by its path."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model if isinstance(model, Path) else model.SerializeToString()
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model: onnx.ModelProto, feeds: list[Feed], optimise: bool = False) -> list[list[np.ndarray]]:
    live = session(model, optimise)
    wanted = {i.name: helper.tensor_dtype_to_np_dtype(i.type.tensor_type.elem_type) for i in model.graph.input}
    return [live.run(None, {k: v.astype(wanted[k]) for k, v in feed.items()}) for feed in feeds]


def agreement(golden: list[list[np.ndarray]], actual: list[list[np.ndarray]]) -> tuple[float, float]:
    """SQNR in dB and cosine of the worst output, pooled over samples; (-99, 0) for NaN or a changed shape."""
    scores = []
    for want, got in zip(zip(*golden, strict=True), zip(*actual, strict=True), strict=True):
        if any(w.shape != g.shape or not np.isfinite(g).all() for w, g in zip(want, got, strict=True)):
            return -99.0, 0.0
        w, g = (np.concatenate([a.ravel() for a in side]).astype(np.float64) for side in (want, got))
        sqnr = 10 * np.log10(w @ w / max((w - g) @ (w - g), 1e-30))
        scores.append((round(float(sqnr), 1), round(float(w @ g / max(np.sqrt((w @ w) * (g @ g)), 1e-30)), 5)))
    return min(s for s, _ in scores), min(c for _, c in scores)


def mac_shares(model: onnx.ModelProto, feed: Feed) -> dict[str, float]:
    types = element_types(model)
    producer = {o: n for n in model.graph.node for o in n.output}
    heavy = [n for n in model.graph.node if n.op_type in HEAVY]
    if not heavy:
        return {}
    probe = strict(model)
    names = list(dict.fromkeys(t for n in heavy for t in (*n.input[:2], n.output[0])))
    del probe.graph.output[:]
    for name in names:
        probe.graph.node.append(helper.make_node("Shape", [name], ["shape_of_" + name]))
        probe.graph.output.append(helper.make_tensor_value_info("shape_of_" + name, TensorProto.INT64, [None]))
    shapes = dict(zip(names, run(probe, [feed])[0], strict=True))

    def operand_type(name: str) -> str:
        node = producer.get(name)
        while node and node.op_type in MOVES:
            node = producer.get(node.input[0])
        stored = node.input[0] if node and node.op_type == "DequantizeLinear" else name
        return TensorProto.DataType.Name(types[stored]).lower().replace("uint", "int")

    macs: Counter[str] = Counter()
    for node in heavy:
        a, b, out = (shapes[t] for t in (*node.input[:2], node.output[0]))
        count = {
            "Conv": np.prod(out) * np.prod(b[1:]),
            "ConvTranspose": np.prod(a) * np.prod(b[1:]),
            "MatMul": np.prod(out) * a[-1],
            "MatMulInteger": np.prod(out) * a[-1],
            "MatMulIntegerToFloat": np.prod(out) * a[-1],
            "MatMulNBits": np.prod(out) * a[-1],
            "Gemm": np.prod(a) * out[-1],
        }[node.op_type]
        macs["x".join(sorted({operand_type(t) for t in node.input[:2]}))] += int(count)
    return {kind: round(count / macs.total(), 4) for kind, count in macs.items()}


def size(path: Path) -> int:
    stored = onnx.load(path, load_external_data=False).graph.initializer
    beside = {e.value for t in stored for e in t.external_data if e.key == "location"}
    return path.stat().st_size + sum((path.parent / name).stat().st_size for name in beside)


def judge(folder: Path, candidate: Path) -> dict[str, Any]:
    feeds = [dict(np.load(f)) for f in sorted((folder / "test").glob("*.npz"))]
    golden = run(onnx.load(folder / "model.onnx"), feeds)
    model = onnx.load(candidate)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    verdict: dict[str, Any] = {"size": round(size(candidate) / size(folder / "model.onnx"), 3)}
    try:
        verdict["ort_sqnr_db"] = agreement(golden, run(model, feeds, optimise=True))[0]
    except Exception as error:
        verdict |= {"ort_sqnr_db": None, "ort_error": str(error)[:200]}
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        verdict["valid"] = True
    except Exception as error:
        verdict |= {"valid": False, "invalid": str(error)[:200]}
    try:
        verdict["sqnr_db"], verdict["cosine"] = agreement(golden, run(strict(model), feeds))
        verdict["macs"] = mac_shares(model, feeds[0])
    except Exception as error:
        verdict |= {"sqnr_db": -99.0, "cosine": 0.0, "macs": {}, "error": str(error)[:200]}
    types = element_types(model)
    results = [types.get(n.output[0]) for g in graphs(model.graph) for n in g.node if n.op_type not in NOT_COMPUTE]
    floats = [t for t in results if t in (TensorProto.FLOAT, *HALF)]
    verdict["float32_nodes"] = round(floats.count(TensorProto.FLOAT) / max(len(floats), 1), 3)
    return verdict


if __name__ == "__main__":
    print(json.dumps(judge(Path(sys.argv[1]), Path(sys.argv[2]))))
