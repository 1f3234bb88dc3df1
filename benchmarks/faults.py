"""`diagnose` on the zoo: false alarms, planted faults behind `cmd:`, and a real fault beside Polygraphy."""

import json
import random
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

import lowcast
from benchmarks import faulty_backend, judge
from benchmarks.common import FIVE, SEVEN, feeds, main, ort_quantised, without_vnni

Fault = dict[str, Any]
KINDS = (
    "tail",
    "channel",
    "rounding",
    "swap",
    "some samples",
    "fused",
    "two at once",
    "crash",
    "nan",
    "deep in int8",
    "in a loop",
)
_EACH, _SAMPLES = 7, 6
_ARITHMETIC = {"Add", "Conv", "Div", "Erf", "Gemm", "MatMul", "Mul", "Relu", "Sigmoid", "Softmax", "Sub"}


def alarms(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[str]]:
    for name in models:
        row = [name]
        for backend in ("ort", "openvino"):
            start = time.perf_counter()
            result = lowcast.diagnose(zoo / name / "model.onnx", zoo / name / "test", backend=backend)
            row += [result.cause or "no fault", f"{time.perf_counter() - start:.0f} s"]
        yield row


class Planter:
    """Draws faults that change a model's outputs."""

    def __init__(self, path: Path, data: list[dict[str, np.ndarray]]) -> None:
        self.path, self.data, self._model = path, data, onnx.load(path)
        self._right = judge.run(self._model, data)
        types, live = judge.element_types(self._model), {each.name for each in self._model.graph.input}
        self._nodes = []
        self._in_loops = []
        for node in self._model.graph.node:
            for body in (each.g for each in node.attribute if node.op_type in ("Loop", "Scan") and each.name == "body"):
                self._in_loops += [inner for inner in body.node if inner.op_type in _ARITHMETIC]
            if node.op_type != "Shape" and live.intersection(node.input):
                live.update(node.output)
                if types.get(node.input[0]) == onnx.TensorProto.FLOAT:
                    self._nodes.append(node)

    def draw(self, kind: str, rng: random.Random) -> list[Fault]:
        if kind == "two at once":
            return [*self.draw("tail", rng), *self.draw(rng.choice(["channel", "rounding"]), rng)]
        for _ in range(200):
            fault = self._propose(kind, rng)
            if fault is not None and (kind == "crash" or self._shows(fault)):
                return [fault]
        raise RuntimeError(f"No {kind} fault changes the outputs of {self.path}.")

    def _propose(self, kind: str, rng: random.Random) -> Fault | None:
        if kind == "in a loop":
            return {"node": rng.choice(self._in_loops).name, "kind": rng.choice(["tail", "channel", "float16", "nan"])}
        if kind == "deep in int8":  # with at least two thirds of the quantised layers after it
            layers = [node for node in self._nodes if node.op_type in ("Conv", "MatMul")]
            return {"node": rng.choice(layers[: len(layers) // 3]).name, "kind": "tail"}
        quantisers = kind == "rounding" and any(node.op_type == "QuantizeLinear" for node in self._nodes)
        ops = {"QuantizeLinear"} if quantisers else {"Sub", "Div"} if kind == "swap" else _ARITHMETIC
        node = rng.choice([node for node in self._nodes if node.op_type in ops])
        if kind == "rounding":
            return {"node": node.name, "kind": "truncate" if quantisers else "float16"}
        if kind == "some samples":  # goes wrong above a value that only the two highest samples reach
            peaks = sorted(float(array.max()) for array in self._values(node.output[0]))
            return {"node": node.name, "kind": "clamp", "limit": (peaks[-3] + peaks[-2]) / 2}
        if kind == "fused":
            feeder = next((each for each in self._nodes if each.output[0] in node.input), None)
            alone = feeder and sum(feeder.output[0] in each.input for each in self._model.graph.node) == 1
            return {"node": node.name, "kind": "tail", "fused_with": feeder.name} if alone else None
        return {"node": node.name, "kind": kind}

    def _copy(self) -> onnx.ModelProto:
        return onnx.ModelProto.FromString(self._model.SerializeToString())

    def _values(self, tensor: str) -> list[np.ndarray]:
        model = self._copy()
        model.graph.output.add(name=tensor)
        return [results[-1] for results in judge.run(model, self.data)]

    def _shows(self, fault: Fault) -> bool:
        try:
            live = faulty_backend.session(self._copy(), [fault])
            results = [live.run(None, feed) for feed in self.data]
            if fault["kind"] == "nan":
                return any(np.isnan(array).any() for outputs in results for array in outputs)
            return judge.agreement(self._right, results)[0] < 90
        except Exception:  # such as a channel of a vector
            return False


def recurrent(kind: str, scratch: Path) -> Planter:
    """A gated recurrent network whose 24 steps are a Loop or a Scan, since no model of the zoo has either."""
    cell = """a = MatMul(row, w)  b = MatMul(h, u)  s = Add(a, b)  gate = Sigmoid(s)  c = MatMul(row, v)  new = Relu(c)
        change = Sub(new, h)  step = Mul(gate, change)  next = Add(h, step)  out = MatMul(next, o)"""
    state, results = "float[2,32] h", "float[2,32] next, float[2,32] out"
    if kind == "Loop":
        ports = f"(int64 i, bool go, {state}) => (bool more, {results})"
        node = f"Loop(steps, , start) <body = cell {ports} {{ more = Identity(go)  row = Gather(x, i)  {cell} }}>"
    else:
        node = (
            f"Scan(start, x) <num_scan_inputs = 1, body = cell ({state}, float[2,32] row) => ({results}) {{ {cell} }}>"
        )
    text = f"g (float[24,2,32] x) => (float[24,2,32] y) {{ last, all = {node}  y = Softmax(all) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {text}')
    rng = np.random.default_rng(0)
    constants = {name: rng.normal(0, 0.2, (32, 32)).astype(np.float32) for name in "wuvo"}
    constants |= {"start": np.zeros((2, 32), np.float32), "steps": np.array(24)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    for node in (node for graph in judge.graphs(model.graph) for node in graph.node):
        node.name = f"{node.output[0]}_{node.op_type}"
    onnx.save(model, path := scratch / f"{kind}.onnx")
    return Planter(path, [{"x": rng.normal(size=(24, 2, 32)).astype(np.float32)} for _ in range(_SAMPLES)])


def planted(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    planters = {n: Planter(zoo / n / "model.onnx", feeds(zoo / n / "test")[:_SAMPLES]) for n in models if n in FIVE}
    quantised = ort_quantised(zoo / "vits_encoder", scratch / "int8.onnx")
    integer = Planter(quantised, feeds(zoo / "vits_encoder" / "test")[:_SAMPLES])
    loops = [recurrent(kind, scratch) for kind in ("Loop", "Scan")]
    spec = scratch / "faults.json"
    backend = f"cmd:{shlex.join([sys.executable, faulty_backend.__file__, str(spec)])} {{model}} {{inputs}} {{outputs}}"
    for kind in KINDS:
        pool = [each for name, each in planters.items() if (name, kind) != ("resnet50", "swap")]
        pool = {"rounding": [integer, *pool], "deep in int8": [integer], "in a loop": loops}.get(kind, pool)
        passed = 0
        exact, launches, sizes = 0, [], []
        for seed in range(_EACH):
            planter = pool[seed % len(pool)]
            faults = planter.draw(kind, random.Random(f"{kind} {seed}"))
            spec.write_text(json.dumps(faults))
            result = lowcast.diagnose(planter.path, planter.data, backend=backend)
            guilty = {fault[key] for fault in faults for key in ("node", "fused_with") if key in fault}
            exact += set(result.nodes) == guilty
            passed += result.verdict == "pass"
            launches.append(result.launches)
            sizes += [len(fault.before) for fault in result.faults]
            print(kind, planter.path, faults, result.nodes, result.launches, file=sys.stderr, flush=True)
        yield [kind, passed, f"{exact} of {_EACH}", statistics.median(launches), max(launches), max(sizes, default="-")]


def saturation(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    model, data = ort_quantised(zoo / "vits_encoder", scratch / "int8.onnx"), zoo / "vits_encoder" / "test"
    environment, tools = without_vnni(scratch), Path(sys.executable).parent

    def seconds(*lines: str) -> float:
        start = time.perf_counter()
        for line in lines:
            program, *words = shlex.split(line)
            subprocess.run([tools / program, *words], cwd=scratch, env=environment, capture_output=True)
        return time.perf_counter() - start

    taken = seconds(f"lowcast diagnose {model} --data {shlex.quote(str(data.absolute()))} -o found")
    report = json.loads((scratch / "found" / "report.json").read_text())
    named = ", ".join([*report["passes"], *report["faults"][0]["kernels"], report["cause"]])
    yield ["lowcast", 1, f"{taken:.1f} s", len(onnx.load(scratch / "found/repro/model.onnx").graph.node), named]

    from polygraphy.json import save_json

    sample = feeds(data)[0]
    save_json([sample], str(scratch / "inputs.json"))
    shapes = " ".join(f"{name}:{str(list(array.shape)).replace(' ', '')}" for name, array in sample.items())
    check = "--load-inputs merged.json --load-outputs golden.json --atol 1 --rtol 0"  # one integer step
    taken = seconds(
        f"polygraphy surgeon sanitize {model} -o folded.onnx --fold-constants --override-input-shapes {shapes}",
        "polygraphy run folded.onnx --onnxrt --load-inputs inputs.json --onnx-outputs mark all "
        "--save-outputs golden.json",
        "polygraphy data merge inputs.json golden.json -o merged.json",
        "polygraphy debug reduce folded.onnx -o reduced.onnx --mode bisect --load-inputs merged.json --check "
        f"{tools / 'polygraphy'} run polygraphy_debug.onnx --onnxrt {check}",
    )
    left = onnx.load(scratch / "reduced.onnx").graph.node if (scratch / "reduced.onnx").exists() else []
    heavy = [node.op_type for node in left if node.op_type in judge.HEAVY]
    yield ["Polygraphy", 4, f"{taken:.1f} s", len(left) or "failed", f"no pass; {len(heavy)} Conv or MatMul suspects"]


TABLES = {
    "alarms": (alarms, ("Model", "ONNX Runtime", "Time", "OpenVINO", "Time")),
    "planted": (planted, ("Fault", "Passed", "Exact nodes", "Median launches", "Most launches", "Largest reproducer")),
    "saturation": (saturation, ("Tool", "Commands", "Time", "Nodes left", "Names")),
}

if __name__ == "__main__":
    main(__doc__, TABLES, SEVEN)
