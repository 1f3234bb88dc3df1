"""The command that a user most likely wants next."""

import shlex
from pathlib import Path
from typing import Any

from lowcast.cli.parser import IMAGE_OPTIONS
from lowcast.commands.build import BuildResult
from lowcast.commands.compare import CompareResult
from lowcast.commands.demo import DemoResult
from lowcast.commands.diagnose import DiagnoseResult
from lowcast.commands.extract import ExtractResult
from lowcast.commands.inspect import InspectResult
from lowcast.commands.lower import LowerResult
from lowcast.commands.plugin import PluginResult
from lowcast.commands.probe import ProbeResult
from lowcast.commands.rebatch import RebatchResult


def next_command(result: object, options: dict[str, Any]) -> str:
    if isinstance(result, DiagnoseResult) and result.reproducers:
        return shlex.join(["python", str(result.reproducers[0] / "repro.py")])
    libraries = [word for library in options.get("libraries", ()) for word in ("--library", library)]
    return shlex.join(["lowcast", *map(str, _words(result, options)), *libraries])


def _words(result: object, options: dict[str, Any]) -> list[object]:
    def again(*names: str) -> list[str]:
        given = {f"--{name.replace('_', '-')}": options[name] for name in names if name in options}
        return [word for flag, each in given.items() for word in (flag, *(each if isinstance(each, list) else [each]))]

    data = ["--data", options.get("data", "SAMPLES"), *again(*IMAGE_OPTIONS, "target")]
    tolerance = again("min_sqnr", "min_cosine", "metric", "min_metric")
    if isinstance(result, ProbeResult):
        return ["compare", "REFERENCE.onnx", "CANDIDATE.onnx", "--data", "SAMPLES", "--target", result.output]
    if isinstance(result, DemoResult):
        files = result.folder / "model.onnx", result.folder / "lowered.onnx"
        return ["compare", *files, "--data", result.folder / "samples", "--report", result.folder / "report.html"]
    if isinstance(result, LowerResult):
        if result.verdict == "unverified":
            same = ["--precision", result.precision, *again("paddle_python")]
            return ["lower", options["model"], "-o", result.output, *same, *data]
        source = result.export_file or options["model"]
        return ["compare", source, result.output, *data, *tolerance, "--report", "compare.html"]
    if isinstance(result, DiagnoseResult):
        further = ["--backend", "emulator", "--reference", "SOURCE.onnx"] if "graph" not in result.checked else []
        further = further or ["--report", "diagnosis.html", *again("backend", "reference", "golden", "passes")]
        return ["diagnose", options["model"], *data, "-o", options["output"], *further]
    if isinstance(result, BuildResult):
        return ["run", result.output, "--data", "SAMPLES", "--target", "npu", "-o", "outputs"]
    if isinstance(result, PluginResult):
        if result.onnxruntime_library is None:
            return [
                "extract",
                options["model"],
                "--node",
                *(result.refused or result.plugins)[0].nodes[:1],
                "-o",
                "node.onnx",
            ]
        return ["compare", options["model"], result.model, *data, "--library", result.onnxruntime_library]
    if isinstance(result, RebatchResult):
        if result.node is not None:
            return ["extract", options["model"], "--node", result.node, "-o", "node.onnx"]
        return ["inspect", result.output or options["model"]]
    if isinstance(result, ExtractResult):
        return ["diagnose", result.output, "--data", result.inputs_folder or "SAMPLES", "-o", "diagnosis"]
    if isinstance(result, CompareResult):
        if result.checkpoints:
            return ["diagnose", "MODEL.onnx", *data, "--golden", options["reference"], "-o", "diagnosis"]
        if result.verdict == "fail" and result.origin is None and result.backend != "emulator":
            return ["diagnose", options["candidate"], *data, *again("backend"), "-o", "diagnosis"]
        if result.verdict == "unverified":
            return ["compare", options["reference"], options["candidate"], *data]
        if result.verdict == "pass":
            return ["run", options["candidate"], *data, "-o", "outputs"]
        return [*_lower(options["reference"]), *data, *tolerance]
    if isinstance(result, InspectResult) and set(result.macs) <= {"float32"}:
        return [*_lower(options["model"]), *data]
    return ["compare", "REFERENCE.onnx", options["model"], *data, *again("backend")]


def _lower(model: str) -> list[object]:
    return ["lower", model, "-o", f"{Path(model).stem}.lowered.onnx", "--precision", "fp16"]
