"""Compute types on the zoo: what emulating them costs, and how well a probed target predicts ONNX Runtime."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

from benchmarks import judge
from benchmarks.common import FIVE, feeds, main, ort_quantised, without_vnni
from benchmarks.half import per_sample
from lowcast.api.shared import emulator_for
from lowcast.graph.load import load

_FLOAT_TYPES = ("tf32", "tf32-truncated", "float16", "bfloat16", "int16")


def cost(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[str]]:
    for name in models:
        source, data = zoo / name / "model.onnx", feeds(zoo / name / "test")[:6]
        session, model = judge.session(onnx.load(source), optimise=True), load(source).model
        plain = per_sample(lambda feed: session.run(None, feed), data)  # noqa: B023
        runs = [emulator_for("generic", each).open(model) for each in _FLOAT_TYPES]
        runs.append(emulator_for("x86-avx2", None).open(load(ort_quantised(zoo / name, scratch / "int8.onnx")).model))
        yield [name, f"{plain * 1e3:.1f} ms", *(f"{per_sample(run, data) / plain:.1f}" for run in runs)]


def prediction(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[str]]:
    target, report = scratch / "probed.toml", scratch / "report.json"

    def run(environment: dict[str, str], *words: object) -> None:
        subprocess.run([sys.executable, "-m", "lowcast", *map(str, words)], env=environment, capture_output=True)

    for name in (each for each in models if each in ("vits_encoder", "resnet50")):
        pair = zoo / name / "model.onnx", ort_quantised(zoo / name, scratch / "int8.onnx")
        for cpu, environment in (("as it is", dict(os.environ)), ("without VNNI", without_vnni(scratch))):
            run(environment, "probe", "--backend", "ort", "-o", target)
            figures = []
            for how in ((), ("--target", target), ("--backend", "ort")):
                run(environment, "compare", *pair, "--data", zoo / name / "test", "--report", report, *how)
                figures.append(f"{json.loads(report.read_text())['sqnr_db']:.2f}")
            yield [name, cpu, *figures]


TABLES = {
    "cost": (cost, ("Model", "float32", *_FLOAT_TYPES, "int8-saturating")),
    "prediction": (prediction, ("Model", "CPU", "Literal dB", "Predicted dB", "Real dB")),
}

if __name__ == "__main__":
    main(__doc__, TABLES, FIVE)
