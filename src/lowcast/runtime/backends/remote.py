"""Backends in another process, whose crash or hang lowcast survives. They take models as files."""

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
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.backends.portable import feeder, with_portable_io
from lowcast.support.errors import InputError, LaunchError, UnknownOpError
from lowcast.support.files import scratch_folder

DEFAULT_TIMEOUT = 600.0


class Remote(ABC):
    costly = False
    """Whether a launch may take minutes."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.launches = 0
        self.has_worked = False

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def script(self) -> str:
        """Python source that needs only the backend, and defines `run(model_path, inputs_path) -> outputs by name`."""

    @abstractmethod
    def _launch(self, model: Path, inputs: Path, outputs: Path, names: Sequence[str]) -> None: ...

    def open(self, model: ir.Model, stored: Path | None = None) -> Runner:
        """`stored` is the file that the model came from, to be run as it is."""
        return _Staged(self, model, stored)


class _Staged:
    def __init__(self, backend: Remote, model: ir.Model, stored: Path | None) -> None:
        self._backend, self._model, self._folder = backend, with_portable_io(model), scratch_folder(self)
        if stored is None or self._model is not model:
            save(self._model, stored := self._folder / "model.onnx")
        self._path = stored.absolute()

    def __call__(self, sample: Tensors) -> Tensors:
        inputs, outputs = self._folder / "inputs.npz", self._folder / "outputs.npz"
        names = [name_of(value) for value in self._model.graph.outputs]
        write_npz(inputs, feeder(self._model)(sample))
        outputs.unlink(missing_ok=True)
        try:
            self._backend._launch(self._path, inputs, outputs, names)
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
        for name in set(names) - results.keys():
            raise LaunchError("crash", f"{self._backend.name} did not write '{name}'. It must write every output.")
        self._backend.has_worked = True
        return {name: results[name] for name in names}


def stop(process: "subprocess.Popen[Any]") -> None:
    """End a process that was started in a session of its own, with all that it started."""
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
    process.wait()


def how_it_ended(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if -code in set(signal.Signals) else f"exited with code {code}"


def last_words(log: str) -> str:
    """The end of a program's output, with a leading space."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    return f" It said: {' '.join(lines[-2:])[-500:]}" if lines else ""
