"""The command that a user most likely wants next."""

import shlex
from pathlib import Path
from typing import Any

from lowcast.api.build import BuildResult
from lowcast.api.compare import CompareResult
from lowcast.api.demo import DemoResult
from lowcast.api.diagnose import DiagnoseResult
from lowcast.api.extract import ExtractResult
from lowcast.api.inspect import InspectResult
from lowcast.api.lowered import LowerResult
from lowcast.api.plugin import PluginResult
from lowcast.api.probe import ProbeResult
from lowcast.api.rebatch import RebatchResult
from lowcast.cli.parser import IMAGE_OPTIONS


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
    model = options.get("model")
    match result:
        case ProbeResult():
            return ["compare", "REFERENCE.onnx", "CANDIDATE.onnx", "--data", "SAMPLES", "--target", result.output]
        case DemoResult(output=folder):
            files = folder / "model.onnx", folder / "lowered.onnx"
            return ["compare", *files, "--data", folder / "samples", "--report", folder / "report.html"]
        case LowerResult(verdict="unverified"):
            return [
                "lower",
                model,
                "-o",
                result.output,
                "--precision",
                result.precision,
                *again("paddle_python"),
                *data,
            ]
        case LowerResult():
            return [
                "compare",
                result.export_file or model,
                result.output,
                *data,
                *tolerance,
                "--report",
                "compare.html",
            ]
        case DiagnoseResult():
            further = ["--backend", "emulator", "--reference", "SOURCE.onnx"] if "graph" not in result.checked else []
            further = further or ["--report", "diagnosis.html", *again("backend", "reference", "golden", "passes")]
            return ["diagnose", model, *data, "-o", options["output"], *further]
        case BuildResult():
            return ["run", result.output, "--data", "SAMPLES", "--target", "npu", "-o", "outputs"]
        case PluginResult(model=None):
            return ["extract", model, "--node", result.refused[0].nodes[0], "-o", "node.onnx"]
        case PluginResult(onnxruntime_library=None):
            return ["inspect", result.model]
        case PluginResult():
            return ["compare", model, result.model, *data, "--library", result.onnxruntime_library]
        case RebatchResult(node=str(node)):
            return ["extract", model, "--node", node, "-o", "node.onnx"]
        case RebatchResult():
            return ["inspect", result.output or model]
        case ExtractResult():
            return ["diagnose", result.output, "--data", result.inputs_folder or "SAMPLES", "-o", "diagnosis"]
        case CompareResult() if result.checkpoints:
            return ["diagnose", "MODEL.onnx", *data, "--golden", options["reference"], "-o", "diagnosis"]
        case CompareResult(verdict="fail", origin=None) if result.backend != "emulator":
            return ["diagnose", options["candidate"], *data, *again("backend"), "-o", "diagnosis"]
        case CompareResult(verdict="unverified"):
            return ["compare", options["reference"], options["candidate"], *data]
        case CompareResult(verdict="pass"):
            return ["run", options["candidate"], *data, "-o", "outputs"]
        case CompareResult():
            return [*_lower(options["reference"]), *data, *tolerance]
        case InspectResult() if set(result.macs) <= {"float32"}:
            return [*_lower(options["model"]), *data]
    return ["compare", "REFERENCE.onnx", model, *data, *again("backend")]


def _lower(model: str) -> list[object]:
    return ["lower", model, "-o", f"{Path(model).stem}.lowered.onnx", "--precision", "fp16"]
