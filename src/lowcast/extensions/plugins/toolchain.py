"""Find compilers and headers on this machine, and run them."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lowcast.support.errors import InputError, RunError
from lowcast.support.files import PathLike

CXX_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fwrapv", "-fno-math-errno")
TUNED_FLAGS = (*CXX_FLAGS, "-O3", "-fopenmp-simd", "-fno-trapping-math", "-ffp-contract=fast")
"""For code that ships. They name no instruction set, and keep infinities, NaN and the order of sums as written."""
NVCC_FLAGS = ("-std=c++17", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden", "--extended-lambda", "-O3", "-w")
_BELOW: tuple[str, ...] = ("", "include", "include/onnxruntime", "include/onnxruntime/core/session")
_BELOW += (f"include/{sysconfig.get_config_var('MULTIARCH')}",)


@dataclass(frozen=True)
class Toolchain:
    cxx: tuple[str, ...]
    nvcc: str | None
    onnxruntime: Path | None
    """The folder of ONNX Runtime's headers."""
    tensorrt: Path | None
    """The folder of TensorRT's headers, if they have IPluginV3."""

    @classmethod
    def find(cls, onnxruntime: PathLike | None, tensorrt: PathLike | None) -> "Toolchain":
        """Look in the given installations of the two runtimes, or else in the usual places."""
        compilers = [shlex.split(os.environ.get("CXX", "")), ["c++"], ["g++"], ["clang++"]]
        if (cxx := next((words for words in compilers if words and shutil.which(words[0])), None)) is None:
            raise RunError("Verifying a plugin needs a C++17 compiler. Install g++ or clang++, or name one in CXX.")
        homes = (Path(home, "bin") for home in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if home)
        return cls(
            tuple(cxx),
            shutil.which("nvcc", path=os.pathsep.join([os.environ.get("PATH", ""), *map(str, homes)])),
            _ONNXRUNTIME.find(onnxruntime),
            _TENSORRT.find(tensorrt),
        )


@dataclass(frozen=True)
class _Header:
    """A header by which a vendor's installation is known."""

    name: str
    variable: str
    """The environment variable that may name the installation."""
    needed: str
    """A name that the header has only in the versions that will do."""
    versions: str

    def find(self, given: PathLike | None) -> Path | None:
        """The folder that has it. Raises InputError if an installation is given and will not do."""
        usual = (os.environ.get(self.variable), os.environ.get("CONDA_PREFIX"), sys.prefix, "/usr/local", "/usr")
        roots = usual if given is None else [given]
        candidates = (Path(root, below, self.name).absolute() for root in roots if root for below in _BELOW)
        files = [file for file in candidates if file.is_file()]
        for file in files:
            if self.needed.encode() in file.read_bytes():
                return file.parent
        if given is None:
            return None
        if files:
            raise InputError(f"{files[0]} has no {self.needed}. Plugins need the headers of {self.versions}.")
        raise InputError(f"There is no {self.name} in {given} or its include folder. Give the folder that has it.")


_ONNXRUNTIME = _Header(
    "onnxruntime_c_api.h", "ONNXRUNTIME_ROOT", "KernelContext_ParallelFor", "ONNX Runtime 1.17 or later"
)
_TENSORRT = _Header("NvInferRuntime.h", "TENSORRT_ROOT", "IPluginV3", "TensorRT 10 or later")


def compile_in(folder: Path, command: Sequence[str]) -> str | None:
    """Run a compiler, and return its complaint if it fails."""
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    lines = done.stderr.splitlines() or [f"{command[0]} exited with code {done.returncode}"]
    return next((line for line in lines if "error" in line), lines[-1])[:300] if done.returncode else None
