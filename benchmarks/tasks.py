"""Whole model folders, lowered from raw data and judged by their tasks, beside ONNX Runtime's dynamic int8.

The folder holds the models as build-tasks writes them, and in `data` the datasets that docs/benchmarks.md lists.
"""

import json
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.common import main, timed


@dataclass(frozen=True)
class Case:
    judge: str
    data: str
    options: dict[str, Any]
    graphs: tuple[str, ...] = ("model.onnx",)


CASES = {
    "sst2": Case("sentiment", "sst2/calib.tsv", {"min_agreement": 0.99}),
    "vit": Case("images", "imagenet/calib", {"min_agreement": 0.98}),
    "whisper_tiny": Case("speech", "librispeech/calib", {}, ("encoder_model.onnx", "decoder_model_merged.onnx")),
}
HALF_CASES = {
    "whisper_tiny": CASES["whisper_tiny"],
    "smollm2_genai": Case("language", "wikitext2/calib.txt", {"max_kl": 0.002}),
}


def printed_by(script: str, tasks: Path, *words: object) -> dict[str, Any]:
    """Run a script in the exporter's environment, which has the models' own loaders, and read the JSON it prints."""
    command = [tasks / ".optimum/bin/python", Path(__file__).with_name(script), *words]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return dict(json.loads(done.stdout.splitlines()[-1]))


def judged(task: str, source: Path, candidate: Path, *flags: str) -> dict[str, float]:
    return printed_by("judge_tasks.py", source.parent, task, source, candidate, *flags)


def lowering(source: Path, output: Path, **options: Any) -> Callable[[], str]:
    from lowcast import lower

    return lambda: lower(source, output, **options).verdict


def dynamic_int8(source: Path, output: Path, graphs: Sequence[str]) -> Callable[[], None]:
    """Its best setting: by channel, tables and subgraphs too, and the 7-bit weights that lowcast's file also has."""
    from onnxruntime.quantization import quantize_dynamic

    def work() -> None:
        shutil.copytree(source, output, ignore=shutil.ignore_patterns("*.onnx"))
        for name in graphs:
            options = {"per_channel": True, "reduce_range": True, "extra_options": {"EnableSubgraph": True}}
            quantize_dynamic(source / name, output / name, ["MatMul", "Gather", "Transpose"], **options)

    return work


def task_cells(figures: dict[str, float]) -> list[str]:
    """The size, the task's metric on both sides, and the share of answers that changed."""
    if "wer" in figures:
        metric, changed = f"word errors {figures['source_wer']:.1%}, {figures['wer']:.1%}", figures["changed"]
    elif "kl" in figures:
        metric, changed = f"KL {figures['kl']:.4f}", 1 - figures["same_top"]
    else:
        metric, changed = (
            f"accuracy {figures['source_accuracy']:.1%}, {figures['accuracy']:.1%}",
            1 - figures["same_top"],
        )
    return [f"{figures['megabytes']:.1f}", metric, f"{changed:.1%}"]


def int8(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    for name in (each for each in models if each in CASES):
        case, ours, theirs = CASES[name], scratch / name, scratch / f"{name}-dynamic"
        options = {"precision": "int8", "target": "ort-cpu", "data": zoo / "data" / case.data, **case.options}
        runs = {
            ours: ("lowcast", timed(lowering, zoo / name, ours, **options)),
            theirs: ("ONNX Runtime, dynamic", timed(dynamic_int8, zoo / name, theirs, case.graphs)),
        }
        for output, (tool, run) in runs.items():
            figures = judged(case.judge, zoo / name, output, "--speed")
            yield [name, tool, *task_cells(figures), f"{figures['speedup']:.2f}", f"{run.cpu_seconds:.0f} s"]


def float16(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    for name in (each for each in models if each in HALF_CASES):
        case, output = HALF_CASES[name], scratch / f"{name}-fp16"
        run = timed(lowering, zoo / name, output, precision="fp16", data=zoo / "data" / case.data, **case.options)
        yield [
            name,
            run.result,
            *task_cells(judged(case.judge, zoo / name, output, "--strict")),
            f"{run.cpu_seconds:.0f} s",
        ]


_FIGURES = ("MB", "Source, lowered", "Answers changed")
TABLES = {
    "tasks in int8": (int8, ("Model", "Tool", *_FIGURES, "Speed-up", "CPU time to lower")),
    "tasks in float16": (float16, ("Model", "Verdict", *_FIGURES, "CPU time to lower")),
}

if __name__ == "__main__":
    main(__doc__, TABLES, tuple(CASES | HALF_CASES))
