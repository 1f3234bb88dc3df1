"""Generated plugins: how many of ONNX's ops get one, and their time beside ONNX Runtime's own kernels."""

import multiprocessing
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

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


class Case(NamedTuple):
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]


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
    got = [np.zeros_like(each, order="C") for each in expected.values()]
    half = any(x.dtype == np.float16 for x in fed)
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
            names = by_op[model.graph.node[0].op_type]
            if plain:
                names.append(name)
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


def timed_model(body: str, inputs: dict[str, np.ndarray], rank: int, **constants: object) -> Case:
    """A model whose result is `y`, with `found` beside it if the body gives indices too."""
    kinds = {name: "int64" if x.dtype == np.int64 else "float" for name, x in inputs.items()}
    ports = ", ".join(f"{kinds[name]}[n,{','.join(map(str, x.shape[1:]))}] {name}" for name, x in inputs.items())
    shape = ",".join("?" * rank)
    results = f"float[{shape}] y, int64[{shape}] found" if "found" in body else f"float[{shape}] y"
    return Case(graph(f"({ports}) => ({results}) {{ {body} }}", **constants), inputs)


def timed_cases() -> dict[str, Case]:
    case, x, maps = timed_model, normal(8, 64, 64, 64), {"x": normal(8, 48, 96, 40)}
    at = np.stack(np.unravel_index(rng.permutation(32768)[:4800], (8, 64, 64)), -1).reshape(8, 600, 3)
    along = rng.integers(0, 64, (8, 16, 64, 64))
    return {
        "ScatterElements": case("y = ScatterElements<axis=1>(x, i, u)", {"x": x, "i": along, "u": x[:, :16].copy()}, 4),
        "ScatterND": case("y = ScatterND(x, i, u)", {"x": x, "i": at, "u": normal(8, 600, 64)}, 4),
        "GatherND": case("y = GatherND(x, i)", {"x": x, "i": at}, 3),
        "OneHot": case("y = OneHot(i, d, v)", {"i": rng.integers(0, 4096, (8, 16))}, 3, d=4096, v=np.float32([0, 1])),
        "CumSum": case("y = CumSum(x, axis)", {"x": x}, 4, axis=3),
        "Resize": case('y = Resize<mode="linear">(x, , s)', {"x": normal(8, 8, 44, 50)}, 4, s=np.float32([1, 1, 4, 4])),
        "ReduceMax": case("y = ReduceMax<axes=[1], keepdims=0>(x)", {"x": normal(256, 82, 128)}, 2),
        "Mul, Add, Tanh": case("m = Mul(x, x)  a = Add(m, x)  y = Tanh(a)", {"x": x}, 4),
        "Sigmoid, Mul, Erf": case("s = Sigmoid(x)  m = Mul(s, x)  y = Erf(m)", maps, 4),
        "ReduceMin, axis 1": case("y = ReduceMin<axes=[1]>(x)", maps, 4),
        **{
            f"{op}, axis {axis}": case(f"y = {op}<axis={axis}>(x)", maps, 4)
            for op in ("Softmax", "LogSoftmax")
            for axis in (1, 2, 3)
        },
        **{f"TopK of 5, axis {axis}": case(f"y, found = TopK<axis={axis}>(x, k)", maps, 4, k=[5]) for axis in (1, 3)},
    }


def speed(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    """The times are those of the plugin's own report."""
    for title, (model, inputs) in timed_cases().items():
        result = lowcast.plugin(model, scratch / title, nodes=[node.name for node in model.graph.node], data=inputs)
        if result.onnxruntime_library is None:
            raise SystemExit(f"{title}: {result.refused or result.onnxruntime_status}")
        shutil.rmtree(result.output)
        ours, theirs = result.plugins[0].milliseconds, result.plugins[0].original_milliseconds
        shape = "x".join(map(str, next(iter(inputs.values())).shape))
        yield [title, shape, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"]


def gpu_speed(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    if not _HAS_GPU:
        return
    for title, (model, inputs) in timed_cases().items():
        result = lowcast.plugin(model, scratch / title, nodes=[node.name for node in model.graph.node], data=inputs)
        projects.GPU_CHECK.build(result.output / "check", Toolchain.find(None, None))
        library = np.ctypeslib.load_library("cuda.so", result.output / "check")
        arrays = [*inputs.values(), *onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)]
        name = result.plugins[0].name
        single, half = f"{check.run(library, name, False, arrays, repeats=200) * 1e3:.1f}", "-"
        if arrays[0].dtype == np.float32:
            halves = [x.astype(np.float16) if x.dtype == np.float32 else x for x in arrays]
            half = f"{check.run(library, name, True, halves, repeats=200) * 1e3:.1f}"
        yield [title, result.cuda_status, result.plugins[0].launches, single, half]


TABLES = {
    "coverage": (
        coverage,
        ("Ops", "Verified on a case", "On all its cases", "Cases", "Verified", "Refused", "Silently wrong"),
    ),
    "plugin-speed": (speed, ("Op", "First input", "Plugin ms", "ONNX Runtime ms", "Ratio")),
    "plugin-gpu": (gpu_speed, ("Op", "CUDA", "Launches", "float32 µs", "float16 µs")),
}

if __name__ == "__main__":
    main(__doc__, TABLES, ())
