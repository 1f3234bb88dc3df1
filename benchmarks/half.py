"""float16 and bfloat16 on the zoo: accuracy by the judge, and time beside NVIDIA's AutoCast."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx

from benchmarks import judge
from benchmarks.common import FIVE, SEVEN, feeds, lower_command, main, peer_command


def cells(folder: Path, output: Path) -> list[str]:
    verdict = judge.judge(folder, output)
    share = f"{verdict['macs'].get('float16', 0):.1%}" if verdict["macs"] else "-"
    return [f"{verdict['sqnr_db']} / {verdict['ort_sqnr_db']}", share, f"{verdict['size']:.2f}"]


def float16(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[str]]:
    output = scratch / "lowered.onnx"
    for name in models:
        seconds = lower_command(zoo / name, output, "--precision", "fp16")
        row = [name, *cells(zoo / name, output), f"{seconds:.1f} s", f"{seconds / float32_pass(zoo / name):.1f}"]
        if name in FIVE:
            seconds = peer_command("autocast", zoo / name, output)
            yield [*row, *cells(zoo / name, output), f"{seconds:.1f} s"]
        else:
            yield [*row, "-", "-", "-", "-"]


def float32_pass(folder: Path) -> float:
    """The seconds that an open, warm, default ONNX Runtime session takes over the calibration samples."""
    session, data = judge.session(onnx.load(folder / "model.onnx"), optimise=True), feeds(folder / "calib")
    return per_sample(lambda feed: session.run(None, feed), data, rounds=2) * len(data)


def bfloat16(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[str]]:
    import lowcast

    output = scratch / "lowered.onnx"
    for name in models:
        result = lowcast.lower(zoo / name / "model.onnx", output, precision="bf16", data=zoo / name / "calib")
        onnx.checker.check_model(output, full_check=True)
        unseen = lowcast.compare(zoo / name / "model.onnx", output, data=zoo / name / "test")
        yield [name, f"{unseen.sqnr_db:.1f}", f"{result.macs.get('bfloat16', 0):.1%}", f"{result.size:.2f}"]


def emulation(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[str]]:
    import lowcast
    from lowcast.graph.load import load
    from lowcast.runtime.emulator import Emulator
    from lowcast.targets import load_target

    output = scratch / "lowered.onnx"
    for name in models:
        source, data = zoo / name / "model.onnx", feeds(zoo / name / "test")
        lowcast.lower(source, output, precision="fp16", data=zoo / name / "calib", widen=False)
        session = judge.session(onnx.load(source), optimise=True)
        plain = per_sample(lambda feed: session.run(None, feed), data)  # noqa: B023
        emulated = per_sample(Emulator(load_target("generic")).open(load(output).model), data)
        yield [name, f"{plain * 1e3:.1f} ms", f"{emulated * 1e3:.1f} ms", f"{emulated / plain:.1f}"]


def per_sample(run: Callable[[Any], object], data: Sequence[Any], rounds: int = 5) -> float:
    """The best of several rounds."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for feed in data:
            run(feed)
        times.append(time.perf_counter() - start)
    return min(times) / len(data)


_EACH = ("dB: true / ORT", "float16", "Size", "Time")
TABLES = {
    "float16": (float16, ("Model", *_EACH, "Passes", f"AutoCast {_EACH[0]}", *_EACH[1:])),
    "bfloat16": (bfloat16, ("Model", "dB", "bfloat16", "Size")),
    "emulation": (emulation, ("Model", "float32", "Emulated float16", "Ratio")),
}

if __name__ == "__main__":
    main(__doc__, TABLES, SEVEN)
