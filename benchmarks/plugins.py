"""Generated plugins: how many of ONNX's ops get one, and their time beside ONNX Runtime's own kernels."""

import multiprocessing
import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import lowcast
from benchmarks.common import main
from lowcast.extensions.plugins import projects
from lowcast.extensions.plugins.groups import SETTINGS
from lowcast.extensions.plugins.sources import check
from lowcast.extensions.plugins.toolchain import Toolchain
from tests import conformance
from tests.models import graph, normal, rng

_HAS_GPU = shutil.which("nvidia-smi") is not None
_CASES = 3  # of each op, evenly spread among those in plain types


def outcome(name: str, scratch: Path) -> str:
    """The plugin is generated from the case's inputs, and then held against its outputs, which it has not seen."""
    model, inputs, expected, case = conformance.cases()[name]
    model, inputs, folder = onnx.ModelProto.FromString(model.SerializeToString()), dict(inputs), scratch / name
    node = model.graph.node[0]
    # The cases feed axes, sizes and the like as inputs. Real models have them as constants.
    for port in [
        each for each in model.graph.input if list(node.input).index(each.name) in SETTINGS.get(node.op_type, ())
    ]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(port.name), port.name))
        model.graph.input.remove(port)
    tools = Toolchain(("c++",), shutil.which("nvcc") if _HAS_GPU else None, None, None)
    Toolchain.find = lambda *_: tools
    try:
        result = lowcast.plugin(
            model,
            folder,
            ops=node.op_type,
            data=[{name: np.where(x == x, x, x.dtype.type(0)) for name, x in inputs.items()}],
        )
    except lowcast.InputError as error:
        return f"refused: {error}"
    assert result.refused or result.cuda_status == "verified" or not _HAS_GPU, result.cuda_status
    if result.refused:
        return f"refused: {result.refused[0].why}"
    projects.CPU_CHECK.build(folder / "check", tools)
    fed = [np.require(inputs[each], requirements="C") for each in dict.fromkeys(node.input) if each in inputs]
    got, half = [np.zeros_like(each, order="C") for each in expected.values()], any(x.dtype == np.float16 for x in fed)
    check.run(np.ctypeslib.load_library("cpu.so", folder / "check"), result.plugins[0].name, half, [*fed, *got])
    shutil.rmtree(folder)
    pairs = zip(got, expected.values(), strict=True)
    return "verified" if all(conformance.close(*pair, case.rtol, max(case.atol, 1e-5)) for pair in pairs) else "wrong"


def outcomes(scratch: Path, only: Sequence[str] = ()) -> dict[str, dict[str, str]]:
    by_op = defaultdict(list)
    for name, (model, inputs, outputs, _) in conformance.cases().items():
        if len(model.graph.node) == 1 and not model.graph.node[0].domain and "_expanded" not in name:
            plain = all(
                x.dtype.isbuiltin == 1 and x.dtype.kind in "biuf" for x in (*inputs.values(), *outputs.values())
            )
            by_op[model.graph.node[0].op_type] += [name] * plain
    chosen = {op: names[:: -(-len(names) // _CASES) or 1] for op, names in by_op.items() if not only or op in only}
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("fork")) as pool:
        futures = {op: {name: pool.submit(outcome, name, scratch) for name in names} for op, names in chosen.items()}
        return {op: {name: future.result() for name, future in each.items()} for op, each in futures.items()}


def coverage(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    found = outcomes(scratch)
    cases = Counter(text.partition(":")[0] for each in found.values() for text in each.values())
    some = sum("verified" in each.values() for each in found.values())
    every = sum(set(each.values()) == {"verified"} for each in found.values())
    yield [len(found), some, every, cases.total(), cases["verified"], cases["refused"], cases["wrong"]]


def timed_cases() -> dict[str, tuple[onnx.ModelProto, dict[str, np.ndarray]]]:
    def case(body: str, inputs: dict[str, np.ndarray], rank: int, **constants: object) -> tuple:
        kinds = {name: "int64" if x.dtype == np.int64 else "float" for name, x in inputs.items()}
        ports = ", ".join(f"{kinds[name]}[n,{','.join(map(str, x.shape[1:]))}] {name}" for name, x in inputs.items())
        return graph(f"({ports}) => (float[{','.join('?' * rank)}] y) {{ {body} }}", **constants), inputs

    x, at = normal(8, 64, 64, 64), np.stack(np.unravel_index(rng.permutation(32768)[:4800], (8, 64, 64)), -1)
    at, along = at.reshape(8, 600, 3), rng.integers(0, 64, (8, 16, 64, 64))
    return {
        "ScatterElements": case("y = ScatterElements<axis=1>(x, i, u)", {"x": x, "i": along, "u": x[:, :16].copy()}, 4),
        "ScatterND": case("y = ScatterND(x, i, u)", {"x": x, "i": at, "u": normal(8, 600, 64)}, 4),
        "GatherND": case("y = GatherND(x, i)", {"x": x, "i": at}, 3),
        "OneHot": case("y = OneHot(i, d, v)", {"i": rng.integers(0, 4096, (8, 16))}, 3, d=4096, v=np.float32([0, 1])),
        "CumSum": case("y = CumSum(x, axis)", {"x": x}, 4, axis=3),
        "Resize": case('y = Resize<mode="linear">(x, , s)', {"x": normal(8, 8, 44, 50)}, 4, s=np.float32([1, 1, 4, 4])),
        "ReduceMax": case("y = ReduceMax<axes=[1], keepdims=0>(x)", {"x": normal(256, 82, 128)}, 2),
        "Mul, Add, Tanh": case("m = Mul(x, x)  a = Add(m, x)  y = Tanh(a)", {"x": x}, 4),
    }


def speed(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    for title, (model, inputs) in timed_cases().items():
        result = lowcast.plugin(model, scratch / title, nodes=[node.name for node in model.graph.node], data=inputs)
        if result.onnxruntime_library is None:
            raise SystemExit(f"{title}: {result.refused or result.onnxruntime_status}")
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(str(result.onnxruntime_library))
        theirs, ours = (_milliseconds(each, options, inputs) for each in (model.SerializeToString(), result.model))
        yield [title, "x".join(map(str, next(iter(inputs.values())).shape)), f"{ours:.2f}", f"{theirs:.2f}"]


def gpu_speed(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    for title, (model, inputs) in timed_cases().items() if _HAS_GPU else ():
        result = lowcast.plugin(model, scratch / title, nodes=[node.name for node in model.graph.node], data=inputs)
        projects.GPU_CHECK.build(result.output / "check", Toolchain.find(None, None))
        library, times = np.ctypeslib.load_library("cuda.so", result.output / "check"), []
        arrays = [*inputs.values(), *onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)]
        for half in (False, True) if arrays[0].dtype == np.float32 else (False,):
            stored = [x.astype(np.float16) if half and x.dtype == np.float32 else x for x in arrays]
            times.append(f"{check.run(library, result.plugins[0].name, half, stored, repeats=200) * 5:.1f}")
        yield [title, result.cuda_status, result.plugins[0].launches, *times, "-"][:5]


def _milliseconds(model: bytes | Path, options: onnxruntime.SessionOptions, inputs: dict[str, np.ndarray]) -> float:
    session, times = onnxruntime.InferenceSession(model, options), []
    for _ in range(40):
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    return float(np.median(times)) * 1e3


TABLES = {
    "coverage": (
        coverage,
        ("Ops", "Verified on a case", "On all its cases", "Cases", "Verified", "Refused", "Silently wrong"),
    ),
    "plugin-speed": (speed, ("Op", "First input", "Plugin ms", "ONNX Runtime ms")),
    "plugin-gpu": (gpu_speed, ("Op", "CUDA", "Launches", "float32 µs", "float16 µs")),
}

if __name__ == "__main__":
    main(__doc__, TABLES, ())
