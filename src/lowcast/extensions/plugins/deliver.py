"""Build verified kernels into libraries where the tools are there, and say what is missing where they are not."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from lowcast.extensions.plugins import projects
from lowcast.extensions.plugins.make import Made
from lowcast.extensions.plugins.projects import CHECKS, GPU_CHECK, ONNXRUNTIME, TENSORRT
from lowcast.extensions.plugins.toolchain import Toolchain
from lowcast.support import progress
from lowcast.support.files import temporary_folder

BUILT = "built"
_KEPT_TRIALS = 64 << 20  # bytes for each plugin
_NO_NVCC = "there is no nvcc on PATH or in CUDA_HOME"


@dataclass(frozen=True)
class GpuCheck:
    status: str
    wrong: dict[str, str]
    """The first failure of each plugin that has one."""


def check_on_gpu(plugins: Sequence[Made], tools: Toolchain) -> GpuCheck:
    """Compile the kernels with nvcc, and run their trials if there is a GPU."""
    if tools.nvcc is None:
        return GpuCheck(f"not compiled: {_NO_NVCC}", {})
    progress.announce("Compiling for CUDA")
    with temporary_folder() as folder:
        projects.write_project(folder, [each.kernel for each in plugins], *CHECKS)
        if (complaint := GPU_CHECK.build(folder, tools)) is not None:
            return GpuCheck(f"not compiled: {complaint}", {})
        files = [file for each in plugins for file in projects.write_trials(folder, each.kernel.name, each.trials)]
        outcomes = projects.run_trials(folder, GPU_CHECK, files)
    return GpuCheck("compiled, not run", {}) if outcomes is None else GpuCheck("verified", outcomes.wrong)


def write_check(folder: Path, plugins: Sequence[Made]) -> None:
    """Write the project for a machine with a GPU but without lowcast. It gets the smallest trials, as many as fit."""
    projects.write_project(folder, [each.kernel for each in plugins], *CHECKS)
    for each in plugins:
        sizes = [trial.nbytes for trial in each.trials]
        by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
        fitting = sum(total <= _KEPT_TRIALS for total in accumulate(sorted(sizes)))
        kept = sorted(by_size[: max(fitting, 1)])
        projects.write_trials(folder, each.kernel.name, [each.trials[index] for index in kept])


def build_onnxruntime(folder: Path, plugins: Sequence[Made], tools: Toolchain) -> str:
    """Write the project of the custom ops, build it if possible, and return its status."""
    projects.write_project(folder, [each.kernel for each in plugins], ONNXRUNTIME, include=tools.onnxruntime)
    if tools.onnxruntime is None:
        return (
            "not built: the headers of version 1.17 or later were not found. "
            "Install conda-forge's onnxruntime-cpp, or give --onnxruntime-root"
        )
    progress.announce("Building the ONNX Runtime library")
    return _status(ONNXRUNTIME.build(folder, tools, tools.onnxruntime))


def build_tensorrt(folder: Path, plugins: Sequence[Made], tools: Toolchain) -> str:
    """Write the project of the TensorRT plugins, build it if possible, and return its status."""
    if not plugins:
        return "not written: it would refuse every plugin"
    projects.write_project(folder, [each.kernel for each in plugins], TENSORRT, include=tools.tensorrt)
    missing = []
    if tools.nvcc is None:
        missing.append(_NO_NVCC)
    if tools.tensorrt is None:
        missing.append("the headers of TensorRT 10 or later were not found. Give --tensorrt-root")
    if missing:
        return f"not built: {', and '.join(missing)}"
    progress.announce("Building the TensorRT library")
    return _status(TENSORRT.build(folder, tools, tools.tensorrt))


def _status(complaint: str | None) -> str:
    return BUILT if complaint is None else f"not built: {complaint}"
