"""How time and memory grow with nodes, samples and weights, on generated models. The zoo is not needed."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.common import Timed, main, timed

_NODES_IN_A_BLOCK = 6
_SIZES = ((480, 32), (4800, 32), (480, 320))  # nodes and samples: the base, then ten times each


def write_model(folder: Path, blocks: int, width: int, samples: int, rows: int = 16) -> Path:
    """Residual blocks of two layers, with their weights written one at a time to a file beside the model."""
    random, nodes, weights = np.random.default_rng(0), [], []
    (folder / "calib").mkdir(parents=True)
    with (folder / "model.onnx.data").open("wb") as file:

        def weight(name: str, scale: float, *shape: int) -> str:
            array = (random.random(shape, np.float32) - 0.5) * np.float32(scale)
            weights.append(TensorProto(name=name, data_type=TensorProto.FLOAT, dims=shape))
            weights[-1].data_location = TensorProto.EXTERNAL
            for key, value in {"location": "model.onnx.data", "offset": file.tell(), "length": array.nbytes}.items():
                weights[-1].external_data.add(key=key, value=str(value))
            array.tofile(file)
            return name

        def node(op_type: str, result: str, *inputs: str) -> str:
            nodes.append(helper.make_node(op_type, inputs, [result], f"{result}_{op_type}"))
            return result

        stream = "x"
        for at in range(blocks):
            up = node("MatMul", f"up{at}", stream, weight(f"u{at}", 3 * width**-0.5, width, width))
            bent = node("Tanh", f"bent{at}", node("Add", f"biased{at}", up, weight(f"b{at}", 1, width)))
            down = node("MatMul", f"down{at}", bent, weight(f"d{at}", 3 * width**-0.5, width, width))
            part = node("Mul", f"part{at}", down, weight(f"g{at}", blocks**-0.5, width))
            stream = node("Add", f"h{at}", stream, part)
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width])] for name in ("x", stream))
    graph = helper.make_graph(nodes, "blocks", x, y, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    onnx.save(model, folder / "model.onnx")
    for index in range(samples):
        np.savez(folder / "calib" / f"{index:03}.npz", x=random.standard_normal((rows, width), np.float32))
    return folder


def command(words: Sequence[object], folder: Path) -> Callable[[], dict[str, Any]]:
    """A whole command line, from its imports to its report."""

    def work() -> dict[str, Any]:
        from lowcast.cli.main import main as lowcast

        lowcast([*map(str, words), "--data", str(folder / "calib"), "--report", str(folder / "report.json")])
        report = json.loads((folder / "report.json").read_text())
        return {key: report[key] for key in ("verdict", "sqnr_db")}

    return work


def lower(precision: str, folder: Path) -> Timed:
    words = "lower", folder / "model.onnx", "-o", folder / f"{precision}.onnx", "--precision", precision
    return timed(command, words, folder)


def compare(folder: Path) -> Timed:
    return timed(command, ("compare", folder / "model.onnx", folder / "fp16.onnx"), folder)


def growth(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    folders = [write_model(scratch / f"{n}x{count}", n // _NODES_IN_A_BLOCK, 64, count) for n, count in _SIZES]
    jobs = {f"`lower` to {precision}": partial(lower, precision) for precision in ("fp16", "int8")}
    for title, job in (jobs | {"`compare`": compare}).items():
        runs = list(map(job, folders))
        for (nodes, samples), run in zip(_SIZES, runs, strict=True):
            seconds = f"{run.seconds:.1f} s", f"{run.seconds / runs[0].seconds:.1f}"
            memory = f"{run.peak_mb:.0f} MB", f"{run.peak_mb / runs[0].peak_mb:.1f}"
            yield [title, f"{nodes:,}", samples, run.result["verdict"], *seconds, *memory]


def large(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[str]]:
    folder = write_model(scratch / "large", blocks=20, width=4096, samples=8, rows=4)
    size = (folder / "model.onnx.data").stat().st_size
    for title, run in (("`lower` to fp16", lower("fp16", folder)), ("`compare`", compare(folder))):
        peak = run.peak_mb * 2**20
        figures = f"{run.result['sqnr_db']:.1f} dB", f"{run.seconds:.0f} s", f"{peak / 1e9:.2f} GB"
        yield [title, f"{size / 1e9:.2f} GB", run.result["verdict"], *figures, f"{peak / size:.2f}"]


def start(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[str]]:
    def seconds() -> float:
        before = time.perf_counter()
        subprocess.run([sys.executable, "-m", "lowcast", "--help"], check=True, capture_output=True)
        return time.perf_counter() - before

    yield ["`lowcast --help`", f"{np.median([seconds() for _ in range(9)]):.2f} s"]


TABLES = {
    "growth": (growth, ("Command", "Nodes", "Samples", "Verdict", "Time", "Factor", "Peak memory", "Factor")),
    "large": (large, ("Command", "Model", "Verdict", "SQNR", "Time", "Peak memory", "Over the model's size")),
    "start": (start, ("Command", "Median of 9")),
}

if __name__ == "__main__":
    main(__doc__, TABLES, ())
