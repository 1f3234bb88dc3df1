"""Suggest the command that a user most likely wants next, with those of their options that still apply."""

import shlex
from dataclasses import dataclass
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
from lowcast.data.folders import is_model_folder

_Words = list[object]


@dataclass(frozen=True)
class _Given:
    """The options of the command that has just run."""

    options: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.options[name]

    def again(self, *names: str) -> _Words:
        """Spell those of the named options that were given as flags again."""
        words: _Words = []
        for name in names:
            if name in self.options:
                value = self.options[name]
                words.append(f"--{name.replace('_', '-')}")
                if isinstance(value, dict):
                    value = [f"{key}={each}" for key, each in value.items()]
                words += value if isinstance(value, list) else [value]
        return words

    @property
    def data(self) -> _Words:
        return ["--data", self.options.get("data", "SAMPLES"), *self.again(*IMAGE_OPTIONS, "target")]

    @property
    def tolerance(self) -> _Words:
        bounds = self.again("min_sqnr", "min_cosine", "metric", "min_metric", "min_agreement", "max_drop", "max_kl")
        return [*self.again("task", "state"), *bounds]


def next_command(result: object, options: dict[str, Any]) -> str:
    if isinstance(result, DiagnoseResult) and result.reproducers:
        return shlex.join(["python", str(result.reproducers[0] / "repro.py")])
    words = ["lowcast", *_after(result, _Given(options))]
    for library in options.get("libraries", ()):
        words += ["--library", library]
    return shlex.join(map(str, words))


def _after(result: object, given: _Given) -> _Words:
    match result:
        case LowerResult():
            return _after_lower(result, given)
        case CompareResult():
            return _after_compare(result, given)
        case DiagnoseResult():
            return _after_diagnose(result, given)
        case PluginResult():
            return _after_plugin(result, given)
        case ProbeResult():
            return ["compare", "REFERENCE.onnx", "CANDIDATE.onnx", "--data", "SAMPLES", "--target", result.output]
        case DemoResult(output=folder):
            models = folder / "model.onnx", folder / "lowered.onnx"
            return ["compare", *models, "--data", folder / "samples", "--report", folder / "report.html"]
        case BuildResult():
            return ["run", result.output, "--data", "SAMPLES", "--target", "npu", "-o", "outputs"]
        case RebatchResult(node=str(node)):
            return ["extract", given["model"], "--node", node, "-o", "node.onnx"]
        case RebatchResult():
            return ["inspect", result.output or given["model"]]
        case ExtractResult():
            return ["diagnose", result.output, "--data", result.inputs_folder or "SAMPLES", "-o", "diagnosis"]
        case InspectResult() if set(result.macs) <= {"float32"}:
            return [*_lower(given["model"]), *given.data]
    return ["compare", "REFERENCE.onnx", given["model"], *given.data, *given.again("backend")]


def _after_lower(result: LowerResult, given: _Given) -> _Words:
    if result.verdict == "unverified":
        lower = ["lower", given["model"], "-o", result.output, "--precision", result.precision]
        return [*lower, *given.again("rest", "max_megabytes", "paddle_python"), *given.data]
    source = result.export_file or given["model"]
    return ["compare", source, result.output, *given.data, *given.tolerance, "--report", "compare.html"]


def _after_compare(result: CompareResult, given: _Given) -> _Words:
    if result.checkpoints:
        return ["diagnose", "MODEL.onnx", *given.data, "--golden", given["reference"], "-o", "diagnosis"]
    if result.verdict == "fail" and result.origin is None and result.backend != "emulator":
        return ["diagnose", given["candidate"], *given.data, *given.again("state", "backend"), "-o", "diagnosis"]
    if result.verdict == "unverified":
        return ["compare", given["reference"], given["candidate"], *given.data]
    # `run` takes only one graph and arrays, one call at a time.
    is_whole_model = result.task is not None or "state" in given.options or is_model_folder(given["candidate"])
    if result.verdict == "fail" and is_whole_model:
        diagnose = ["diagnose", given["candidate"], "--reference", given["reference"], *given.data]
        return [*diagnose, *given.again("state"), "--backend", "emulator", "-o", "diagnosis"]
    if is_whole_model:
        compare = ["compare", given["reference"], given["candidate"], *given.data, *given.tolerance]
        return [*compare, *given.again("backend"), "--report", "compare.html"]
    if result.verdict == "pass":
        return ["run", given["candidate"], *given.data, "-o", "outputs"]
    return [*_lower(given["reference"]), *given.data, *given.tolerance]


def _after_diagnose(result: DiagnoseResult, given: _Given) -> _Words:
    diagnose = ["diagnose", given["model"], *given.data, "-o", given["output"]]
    if "graph" not in result.checked:
        return [*diagnose, "--backend", "emulator", "--reference", "SOURCE.onnx"]
    return [*diagnose, "--report", "diagnosis.html", *given.again("backend", "reference", "golden", "passes", "state")]


def _after_plugin(result: PluginResult, given: _Given) -> _Words:
    if result.model is None:
        return ["extract", given["model"], "--node", result.refused[0].nodes[0], "-o", "node.onnx"]
    if result.onnxruntime_library is None:
        return ["inspect", result.model]
    return ["compare", given["model"], result.model, *given.data, "--library", result.onnxruntime_library]


def _lower(model: str) -> _Words:
    return ["lower", model, "-o", f"{Path(model).stem}.lowered.onnx", "--precision", "fp16"]
