"""Build the verified kernels into libraries where the tools are there, and say what is missing where not."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lowcast.extensions.plugins import projects
from lowcast.extensions.plugins.make import Made
from lowcast.extensions.plugins.projects import CPU_CHECK, GPU_CHECK, ONNXRUNTIME, TENSORRT
from lowcast.extensions.plugins.toolchain import Toolchain
from lowcast.support import progress

_NOT_IN_TENSORRT = {"float64", "int16", "uint16", "uint32", "uint64"}
_KEPT_TRIALS = 64 << 20  # bytes for each plugin
_NO_NVCC = "there is no nvcc on PATH or in CUDA_HOME"


@dataclass(frozen=True)
class GpuCheck:
    status: str
    wrong: dict[str, str]
    """By plugin."""


def check_on_gpu(folder: Path, plugins: Sequence[Made], tools: Toolchain) -> GpuCheck:
    if tools.nvcc is None:
        return GpuCheck(f"not compiled: {_NO_NVCC}", {})
    progress.announce("Compiling for CUDA")
    projects.write_project(folder, [each.kernel for each in plugins], CPU_CHECK, GPU_CHECK)
    if (complaint := GPU_CHECK.build(folder, tools)) is not None:
        return GpuCheck(f"not compiled: {complaint}", {})
    files = [file for each in plugins for file in projects.write_trials(folder, each.kernel.name, each.trials)]
    wrong = projects.failures(folder, GPU_CHECK, files)
    return GpuCheck("compiled, not run", {}) if wrong is None else GpuCheck("verified", wrong)


def write_check(folder: Path, plugins: Sequence[Made]) -> None:
    """For a machine with a GPU but without lowcast. It gets as many trials as fit, the smallest first."""
    projects.write_project(folder, [each.kernel for each in plugins], CPU_CHECK, GPU_CHECK)
    for each in plugins:
        sizes = sorted((sum(x.nbytes for x in trial.arrays.values()), at) for at, trial in enumerate(each.trials))
        kept = [
            at
            for count, (_, at) in enumerate(sizes)
            if not count or sum(n for n, _ in sizes[: count + 1]) <= _KEPT_TRIALS
        ]
        projects.write_trials(folder, each.kernel.name, [each.trials[at] for at in sorted(kept)])


def build_onnxruntime(folder: Path, plugins: Sequence[Made], tools: Toolchain) -> str:
    """What became of the library."""
    projects.write_project(folder, [each.kernel for each in plugins], ONNXRUNTIME, include=tools.onnxruntime)
    if tools.onnxruntime is None:
        return (
            "not built: its headers were not found. Install conda-forge's onnxruntime-cpp, or give --onnxruntime-root"
        )
    progress.announce("Building the ONNX Runtime library")
    return _status(ONNXRUNTIME.build(folder, tools, tools.onnxruntime))


def build_tensorrt(folder: Path, plugins: Sequence[Made], tools: Toolchain, notes: list[str]) -> str:
    kernels = []
    for each in plugins:
        if lacking := {port.dtype.name for port in (*each.spec.inputs, *each.spec.outputs)} & _NOT_IN_TENSORRT:
            notes.append(f"TensorRT has no {min(lacking)}, so its project leaves out {each.kernel.name}.")
        else:
            kernels.append(each.kernel)
    if not kernels:
        return "not written: it lacks the types"
    projects.write_project(folder, kernels, TENSORRT, include=tools.tensorrt)
    missing = [_NO_NVCC] * (tools.nvcc is None)
    missing += ["its headers were not found. Give --tensorrt-root"] * (tools.tensorrt is None)
    if missing:
        return f"not built: {', and '.join(missing)}"
    progress.announce("Building the TensorRT library")
    return _status(TENSORRT.build(folder, tools, tools.tensorrt))


def _status(complaint: str | None) -> str:
    return "built" if complaint is None else f"not built: {complaint}"
