"""Backends in another process, whose crash or hang lowcast survives.

Everything goes through files: the model is saved once, and each launch reads an .npz of inputs and writes one of
outputs. A launch that gives no result raises `LaunchError`, which says whether it crashed, hung or refused the model.
"""

import contextlib
import os
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from lowcast.data.readers import read_tensors
from lowcast.data.writers import write_npz
from lowcast.formats.arrays import Tensors
from lowcast.graph.save import save
from lowcast.graph.unknown import refusal
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Backend, Runner
from lowcast.runtime.backends.fallback import Fallback
from lowcast.runtime.backends.portable import feeder, with_portable_io
from lowcast.support.errors import InputError, LaunchError, UnknownOpError
from lowcast.support.files import scratch_folder

DEFAULT_TIMEOUT = 600.0


class Remote(ABC):
    costly = False
    """Whether a launch may take minutes."""
    tells_time = False
    """Whether `last_seconds` is set, and is the time of real hardware and not of a simulator."""
    approximates = False
    """Whether its healthy kernels are a little off by design, as an NPU's are."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.launches = 0
        self.has_worked = False
        """Whether any launch has given a result."""
        self.last_seconds = 0.0
        """How long the runtime took over the last sample, without loading the model or passing files."""
        self.fallbacks: dict[Path, Fallback] = {}
        """For each model that has run, in order, what ran on the CPU instead of the device that was asked for."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def script(self) -> str:
        """Python source that needs only the backend, and defines `run(model_path, inputs_path) -> outputs by name`."""

    @abstractmethod
    def launch(self, model: Path, inputs: Path, outputs: Path, names: Sequence[str]) -> None:
        """Run a model on a file of inputs, and write the outputs, which have these names, to a file."""

    def open(self, model: ir.Model, stored: Path | None = None) -> Runner:
        """Make the model ready to run. Given the file that it was loaded from, the backend runs that as it is."""
        return _FileRunner(self, model, stored)


class _FileRunner:
    """Runs one model on a remote backend, through a scratch folder that lives as long as the runner."""

    def __init__(self, backend: Remote, model: ir.Model, stored: Path | None) -> None:
        self._backend = backend
        self._model = with_portable_io(model)
        self._folder = scratch_folder(self)
        if stored is None or self._model is not model:
            stored = self._folder / "model.onnx"
            save(self._model, stored)
        self._path = stored.absolute()

    def __call__(self, sample: Tensors) -> Tensors:
        inputs, outputs = self._folder / "inputs.npz", self._folder / "outputs.npz"
        names = [name_of(value) for value in self._model.graph.outputs]
        write_npz(inputs, feeder(self._model)(sample))
        outputs.unlink(missing_ok=True)
        try:
            self._backend.launch(self._path, inputs, outputs, names)
        except LaunchError as error:
            if isinstance(plainer := refusal(self._model, str(error)), UnknownOpError):
                raise LaunchError(error.cause, str(plainer)) from error
            raise
        if not outputs.exists():
            raise LaunchError("crash", f"{self._backend.name} ended without writing its outputs.")
        try:
            results = read_tensors(outputs)
        except InputError as error:
            raise LaunchError("crash", f"{self._backend.name} wrote unreadable outputs. {error}") from error
        if list(results) == [f"arr_{index}" for index in range(len(names))]:  # numpy.savez, by position
            results = dict(zip(names, results.values(), strict=True))
        if missing := [name for name in names if name not in results]:
            raise LaunchError(
                "crash", f"{self._backend.name} did not write '{missing[0]}'. It must write every output."
            )
        self._backend.has_worked = True
        for name in sequence_outputs(self._model):  # numpy.savez stacks a list of arrays
            results[name] = results[name].ravel()
        return {name: results[name] for name in names}


def fallbacks_of(backend: Backend) -> list[Fallback]:
    """What the backend left to the CPU in each graph that it has run, in order."""
    return list(backend.fallbacks.values()) if isinstance(backend, Remote) else []


def sequence_outputs(model: ir.Model) -> list[str]:
    """The names of the outputs that are sequences of tensors."""
    return [name_of(value) for value in model.graph.outputs if isinstance(value.type, ir.SequenceType)]


def stop(process: "subprocess.Popen[Any]") -> None:
    """End a process that was started in a session of its own, with all that it started."""
    with contextlib.suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
    process.wait()


def how_it_ended(code: int) -> str:
    """Put a process's return code into words, to follow the program's name."""
    return f"was killed by {signal.Signals(-code).name}" if -code in set(signal.Signals) else f"exited with code {code}"


def last_words(log: str) -> str:
    """A sentence with a leading space that quotes the end of a program's output, or nothing if there is none."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    return f" It said: {' '.join(lines[-2:])[-500:]}" if lines else ""
