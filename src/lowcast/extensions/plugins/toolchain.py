"""Find compilers and headers on this machine, and run them."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lowcast.support.errors import InputError, RunError
from lowcast.support.files import PathLike

CXX_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fwrapv", "-fno-math-errno")
NVCC_FLAGS = ("-std=c++17", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden", "--extended-lambda", "-O3", "-w")
_BELOW: tuple[str, ...] = ("", "include", "include/onnxruntime", "include/onnxruntime/core/session")
_BELOW += (f"include/{sysconfig.get_config_var('MULTIARCH')}",)


@dataclass(frozen=True)
class Toolchain:
    cxx: tuple[str, ...]
    nvcc: str | None
    onnxruntime: Path | None
    """The folder of its headers."""
    tensorrt: Path | None

    @classmethod
    def find(cls, onnxruntime: PathLike | None, tensorrt: PathLike | None) -> "Toolchain":
        compilers = [shlex.split(os.environ.get("CXX", "")), ["c++"], ["g++"], ["clang++"]]
        if (cxx := next((words for words in compilers if words and shutil.which(words[0])), None)) is None:
            raise RunError("Verifying a plugin needs a C++17 compiler. Install g++ or clang++, or name one in CXX.")
        homes = (Path(home, "bin") for home in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if home)
        return cls(
            tuple(cxx),
            shutil.which("nvcc", path=os.pathsep.join([os.environ.get("PATH", ""), *map(str, homes)])),
            _headers("onnxruntime_c_api.h", onnxruntime, "ONNXRUNTIME_ROOT"),
            _headers("NvInferRuntime.h", tensorrt, "TENSORRT_ROOT"),
        )


def _headers(header: str, given: PathLike | None, variable: str) -> Path | None:
    usual: Iterable[PathLike | None] = (os.environ.get("CONDA_PREFIX"), sys.prefix, "/usr/local", "/usr")
    roots = [given] if given is not None else [os.environ.get(variable), *usual]
    folders = (Path(root, below).absolute() for root in roots if root for below in _BELOW)
    found = next((folder for folder in folders if (folder / header).is_file()), None)
    if found is None and given is not None:
        raise InputError(f"There is no {header} in {given} or its include folder. Give the folder that has it.")
    return found


def compile_in(folder: Path, command: Sequence[str]) -> str | None:
    """The compiler's complaint, if it fails."""
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    lines = done.stderr.splitlines() or [f"{command[0]} exited with code {done.returncode}"]
    return next((line for line in lines if "error" in line), lines[-1])[:300] if done.returncode else None
