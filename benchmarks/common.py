"""What the benchmarks share: the zoo's layout, timing in a fresh process, and Markdown tables."""

import argparse
import contextlib
import multiprocessing
import os
import resource
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

FIVE = ("vits_encoder", "minilm", "t5_encoder", "resnet50", "ppocr_rec")
SEVEN = (*FIVE, "silero_vad", "vits_full")

Job = Callable[..., Callable[[], Any]]
"""Does its imports and returns the work to be timed."""


class Timed(NamedTuple):
    seconds: float
    peak_mb: float
    result: Any


def arguments(description: str | None, tables: Sequence[str], models: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--models", nargs="+", choices=SEVEN, default=models)
    return parser.parse_args()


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
    return Timed(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, result)


def lowering(folder: Path, output: Path, **options: Any) -> Callable[[], tuple[str, float | None]]:
    from lowcast import lower

    def work() -> tuple[str, float | None]:
        result = lower(folder / "model.onnx", output, **{"data": folder / "calib"} | options)
        return result.verdict, result.sqnr_db

    return work


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
