"""Quantisation on the zoo: accuracy by the judge, what each method adds, and time beside NNCF and ONNX Runtime."""

import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx

from benchmarks import judge
from benchmarks.common import FIVE, feeds, lower_command, lowering, main, ort_quantised, peer_command, timed
from benchmarks.half import per_sample
from benchmarks.peers import nncf_source

Rows = Iterator[list[object]]
_STEPS = ("smoothing", "feedback", "bias-correction", "refinement", "splitting")
_PATIENCE = 5.5  # times lowcast's own search, after which NNCF's is stopped


def nncf_search(folder: Path, output: Path, decibels: float, started: Any) -> None:
    import nncf

    nncf.disable_logging()
    started.set()
    model, data = nncf_source(folder)
    golden = {id(feed): results for feed, results in zip(data, judge.run(model, data), strict=True)}

    def sqnr(candidate: onnx.ModelProto, items: Any) -> float:
        items = list(items)
        return min(judge.agreement([golden[id(feed)] for feed in items], judge.run(candidate, items))[0], 100)

    dataset = nncf.Dataset(data)
    onnx.save(nncf.quantize_with_accuracy_control(model, dataset, dataset, sqnr, max_drop=100 - decibels), output)


def share(verdict: dict[str, Any], kind: str = "int8") -> str:
    return f"{verdict['macs'].get(kind, 0):.1%}"


def cpu_seconds(command: Callable[..., object], *words: object) -> float:
    before = os.times()
    command(*words)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def all_int8(zoo: Path, models: Sequence[str], scratch: Path) -> Rows:
    output = scratch / "lowered.onnx"
    for name in models:
        options = "--precision", "int8", "--no-widen", "--target", "generic"
        seconds = cpu_seconds(lower_command, zoo / name, output, *options)
        verdict = judge.judge(zoo / name, output)
        row = [name, verdict["sqnr_db"], share(verdict), f"{verdict['size']:.2f}", f"{seconds:.1f} s"]
        modes = []
        for tool in ("nncf", "nncf-transformer"):
            seconds = cpu_seconds(peer_command, tool, zoo / name, output)
            modes.append((judge.judge(zoo / name, output), seconds))
        best, seconds = max(modes, key=lambda mode: mode[0]["sqnr_db"])
        yield [*row, best["sqnr_db"], share(best), f"{seconds:.1f} s"]


def searched(zoo: Path, models: Sequence[str], scratch: Path) -> Rows:
    output = scratch / "lowered.onnx"
    for name in models:
        ours = timed(lowering, zoo / name, output, precision="int8", min_cosine=0.99)
        verdict = judge.judge(zoo / name, output)
        yield [name, verdict["cosine"], share(verdict), f"{ours.seconds:.1f} s"]


def methods(zoo: Path, models: Sequence[str], scratch: Path) -> Rows:
    """Each column adds one method to those before it."""
    output = scratch / "lowered.onnx"
    recipes: list[dict[str, Any]] = [{"calibration": "minmax", "skip": _STEPS}]
    recipes += [{"skip": _STEPS[count:]} for count in range(len(_STEPS) + 1)]
    for name in models:
        row: list[object] = [name]
        for recipe in recipes:
            timed(lowering, zoo / name, output, precision="int8", widen=False, **recipe)
            row.append(judge.judge(zoo / name, output)["sqnr_db"])
        yield row


def ort_cpu(zoo: Path, models: Sequence[str], scratch: Path) -> Rows:
    from onnxruntime.quantization import quantize_dynamic

    output = scratch / "lowered.onnx"
    for name in (each for each in models if each in ("vits_encoder", "minilm", "resnet50", "ppocr_rec")):
        timed(lowering, zoo / name, output, precision="int8", target="ort-cpu")
        verdict, data = judge.judge(zoo / name, output), feeds(zoo / name / "test")
        source, dynamic = zoo / name / "model.onnx", output.with_name("dynamic.onnx")
        quantize_dynamic(source, dynamic, ["MatMul", "Gather"], per_channel=True, reduce_range=True)
        paths = output, ort_quantised(zoo / name, output.with_name("ort.onnx")), dynamic, source
        times = []
        for path in paths:
            session = judge.session(onnx.load(path), optimise=True)
            times.append(f"{per_sample(lambda feed: session.run(None, feed), data) * 1e3:.1f} ms")  # noqa: B023
        yield [name, verdict["sqnr_db"], verdict["ort_sqnr_db"], share(verdict), *times]


def npu(zoo: Path, models: Sequence[str], scratch: Path) -> Rows:
    import lowcast

    output = scratch / "lowered.onnx"
    for name in (each for each in models if each in ("minilm", "t5_encoder", "vits_encoder", "resnet50")):
        timed(lowering, zoo / name, output, precision="int8", target="npu")
        verdict, found = judge.judge(zoo / name, output), lowcast.inspect(output, target="npu")
        yield [name, verdict["cosine"], share(verdict), found.snapshot.ops.get("float", 0), len(found.violations)]


def to_25_db(zoo: Path, models: Sequence[str], scratch: Path) -> Rows:
    output = scratch / "lowered.onnx"
    ours = timed(lowering, zoo / "minilm", output, precision="int8", min_sqnr=25)
    verdict = judge.judge(zoo / "minilm", output)
    yield ["lowcast", f"{ours.seconds:.0f} s", verdict["sqnr_db"], share(verdict)]
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=nncf_search, args=(zoo / "minilm", output, 25, started := context.Event()))
    process.start()
    started.wait()
    process.join(limit := ours.seconds * _PATIENCE)
    if process.is_alive():
        process.kill()
        yield ["NNCF", f"stopped after {limit:.0f} s", "-", "-"]
    else:
        verdict = judge.judge(zoo / "minilm", output)
        yield ["NNCF", f"under {limit:.0f} s, exit code {process.exitcode}", verdict["sqnr_db"], share(verdict)]


def memory(zoo: Path, models: Sequence[str], scratch: Path) -> Rows:
    output = scratch / "lowered.onnx"
    for name in (each for each in models if each == "minilm"):
        files = sorted((zoo / name / "calib").glob("*.npz"))
        repeated = (list(itertools.islice(itertools.cycle(files), count)) for count in (32, 320))
        runs = [timed(lowering, zoo / name, output, precision="int8", widen=False, data=data) for data in repeated]
        yield [name, *(f"{run.peak_mb:.0f} MB" for run in runs)]


TABLES = {
    "int8": (all_int8, ("Model", "dB", "int8", "Size", "CPU time", "NNCF dB", "NNCF int8", "NNCF CPU time")),
    "search": (searched, ("Model", "Cosine", "int8", "Time")),
    "methods": (
        methods,
        ("Model", "Min-max", "Least squares", "Smoothing", "Feedback", "Bias correction", "Refinement", "Splitting"),
    ),
    "ort-cpu": (
        ort_cpu,
        ("Model", "dB, literal", "dB in ORT", "int8", "Time", "ORT, static", "ORT, dynamic", "float32"),
    ),
    "npu": (npu, ("Model", "Cosine", "int8", "Float ops", "Violations")),
    "25dB": (to_25_db, ("Tool", "Time", "dB", "int8")),
    "memory": (memory, ("Model", "32 samples", "320 samples")),
}

if __name__ == "__main__":
    main(__doc__, TABLES, (*FIVE, "dinov2"))
