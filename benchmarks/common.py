"""What the benchmarks share: the zoo's layout, timing in a fresh process, and Markdown tables."""

import argparse
import contextlib
import logging
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.version_converter

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
FIVE = ("vits_encoder", "minilm", "t5_encoder", "resnet50", "ppocr_rec")
SEVEN = (*FIVE, "silero_vad", "vits_full")
EXPORTED = ("minilm_fused", "whisper_decoder")

Rows = Callable[[Path, Sequence[str], Path], Iterable[Sequence[object]]]
"""Takes the zoo, the models' names and a scratch folder."""
Job = Callable[..., Callable[[], Any]]
"""Does its imports and returns the work to be timed."""


class Timed(NamedTuple):
    seconds: float
    peak_mb: float
    result: Any
    cpu_seconds: float


def main(description: str | None, tables: Mapping[str, tuple[Rows, Sequence[str]]], models: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    parser.add_argument(
        "--models", nargs="+", choices=dict.fromkeys((*models, *SEVEN, "dinov2", *EXPORTED)), default=models
    )
    parser.add_argument("--write", action="store_true", help="put each table into the docs, after its marker")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for title in asked.tables:
            rows, columns = tables[title]
            lines = [f"| {' | '.join(columns)} |", f"|{'---|' * len(columns)}"]
            print(f"\n{title}\n", *lines, sep="\n", flush=True)
            for row in rows(asked.zoo.absolute(), asked.models, Path(scratch)):
                lines.append(f"| {' | '.join(map(str, row))} |")
                print(lines[-1], flush=True)
            if asked.write and lines[2:]:  # a table that needs a GPU has no rows without one
                PAGE.write_text(with_table(PAGE.read_text(), title, lines))


def with_table(page: str, title: str, lines: Sequence[str]) -> str:
    marker = f"<!-- {title} -->\n"
    before, after = page.split(marker)
    return before + marker + "".join(f"{line}\n" for line in lines) + re.sub(r"\A(\|.*\n)*", "", after)


def feeds(folder: Path) -> list[dict[str, np.ndarray]]:
    return [dict(np.load(file)) for file in sorted(folder.glob("*.npz"))]


def timed(job: Job, *args: Any, **options: Any) -> Timed:
    """Each tool gets a process of its own, so that none inherits another's threads, caches or memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, job, args, options).result()


def _timed(job: Job, args: tuple[Any, ...], options: dict[str, Any]) -> Timed:
    with Path(os.devnull).open("w") as silence:
        for stream in (1, 2):
            os.dup2(silence.fileno(), stream)
        with contextlib.redirect_stdout(silence):
            work = job(*args, **options)
            start = time.perf_counter()
            result = work()
    return Timed(time.perf_counter() - start, _peak_mb(), result, time.process_time())


def _peak_mb() -> float:
    """Linux only. `ru_maxrss` would include the parent's peak."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) / 1024 if found else float("nan")


def lowering(folder: Path, output: Path, **options: Any) -> Callable[[], tuple[str, float | None]]:
    from lowcast import lower

    def work() -> tuple[str, float | None]:
        result = lower(folder / "model.onnx", output, **{"data": folder / "calib"} | options)
        return result.verdict, result.sqnr_db

    return work


def lower_command(folder: Path, output: Path, *options: str) -> float:
    """The seconds that `lowcast lower` takes on a zoo model, from starting Python to its exit."""
    return _command("lowcast", "lower", folder / "model.onnx", "-o", output, "--data", folder / "calib", *options)


def peer_command(tool: str, folder: Path, output: Path) -> float:
    return _command("benchmarks.peers", tool, folder, output)


def _command(module: str, *words: object) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", module, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{module} exited with {done.returncode}: {done.stdout[-500:]} {done.stderr[-2000:]}")
    return time.perf_counter() - start


def ort_quantised(folder: Path, output: Path) -> Path:
    """ONNX Runtime's own recipe: Q/DQ around Conv and MatMul, uint8 activations, per-channel int8 weights."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        samples = iter(feeds(folder / "calib"))

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.samples, None)

    model = onnx.load(folder / "model.onnx")
    if model.opset_import[0].version < 13:  # for per-channel scales
        model = onnx.version_converter.convert_version(model, 13)
    logging.disable(logging.WARNING)
    quantization.quantize_static(
        model,
        output,
        Reader(),
        op_types_to_quantize=["Conv", "MatMul"],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
    return output


def without_vnni(scratch: Path) -> dict[str, str]:
    """An environment in which processes see no VNNI, where this CPU has it and can hide it."""
    info = Path("/proc/cpuinfo")
    flags = info.read_text() if info.exists() else ""
    if "vnni" not in flags or "cpuid_fault" not in flags or shutil.which("cc") is None:
        return dict(os.environ)
    library = scratch.absolute() / "no_vnni.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("no_vnni.c")], check=True)
    return os.environ | {"LD_PRELOAD": str(library)}
