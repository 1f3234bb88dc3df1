"""ONNX Runtime and OpenVINO, hosted in a worker process.

The worker, `worker.py`, stays up between launches and keeps its last model loaded, so a launch costs little. It is
started again after a crash or a hang.
"""

import contextlib
import copy
import importlib.util
import json
import re
import subprocess
import sys
import textwrap
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from lowcast.runtime.backends.fallback import Fallback
from lowcast.runtime.backends.libraries import libraries_in_use
from lowcast.runtime.backends.ort import CPU
from lowcast.runtime.backends.remote import Remote, how_it_ended, last_words, stop
from lowcast.support.errors import LaunchError, RunError, one_line
from lowcast.support.files import scratch_folder

Level = Literal["ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_ALL"]

_ORT_SCRIPT = """import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort


def run(model, inputs):
{session}
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, dict(np.load(inputs)))))
"""
_OPENVINO_SCRIPT = """sys.modules["openvino_telemetry"] = None
import openvino


def run(model, inputs):
    compiled = openvino.Core().compile_model(model, {device!r}, {config!r})
    results = compiled(dict(np.load(inputs)))
    return {{name: results[port] for port in compiled.outputs for name in port.names}}
"""


class _Worker:
    """The worker process, started when it is first asked for something."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._log = scratch_folder(self) / "log"
        self.last_log = ""
        """What the runtime logged during the last request."""

    def ask(self, title: str, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        """Send a request and return its answer, or raise `LaunchError`. Messages call the runtime `title`."""
        process = self._started()
        start = self._log.stat().st_size
        assert process.stdin is not None and process.stdout is not None
        late = threading.Event()

        def give_up() -> None:
            late.set()
            process.kill()

        alarm = threading.Timer(timeout, give_up)
        alarm.start()
        line = ""
        try:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(request), file=process.stdin, flush=True)
            line = process.stdout.readline()
        finally:
            alarm.cancel()
            if not line:
                _end(process)
        with self._log.open("rb") as log:
            log.seek(start)
            self.last_log = log.read().decode(errors="replace")
        if not line and late.is_set():
            raise LaunchError("hang", f"{title} gave no result within {timeout:g} s.")
        if not line:
            said = last_words(re.sub(r".*\[I:.*", "", self.last_log))
            raise LaunchError("crash", f"{title} {how_it_ended(process.returncode)}.{said}")
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            reason = one_line(RuntimeError(answer["error"]), 600)
            if answer["stage"] == "load":
                raise LaunchError("refusal to load", f"{title} cannot load the model: {reason}")
            raise LaunchError("crash", f"{title} failed: {reason}")
        return answer

    def _started(self) -> "subprocess.Popen[str]":
        if self._process is None or self._process.poll() is not None:
            with self._log.open("ab") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    start_new_session=True,
                )
            weakref.finalize(self, _end, self._process)
        return self._process


def _end(process: "subprocess.Popen[str]") -> None:
    if process.poll() is None:
        stop(process)
    with contextlib.suppress(BrokenPipeError), process:
        pass  # closes its pipes


class _Hosted(Remote):
    _runtime: str
    title: str
    tells_time = True

    def __init__(self, timeout: float, settings: dict[str, Any]) -> None:
        super().__init__(timeout)
        self._worker = _Worker()
        self._settings = settings
        self._counter = self
        """The backend whose `launches` count this one's: for a variant, the one that it was made from."""

    def launch(self, model: Path, inputs: Path, outputs: Path, names: Sequence[str]) -> None:
        self._counter.launches += 1
        request = {"runtime": self._runtime, "settings": self._settings, "names": names}
        request |= {"model": str(model), "inputs": str(inputs), "outputs": str(outputs)}
        answer = self._worker.ask(self.title, request, self.timeout)
        self.last_seconds = answer["seconds"]
        self.tells_time = not answer["simulated"]
        if self._settings.get("provider", CPU) != CPU:
            self.fallbacks[model] = Fallback.of(self.name, answer["assigned"])


class HostedOrt(_Hosted):
    """ONNX Runtime on one provider, with a default session unless it is a `variant`."""

    _runtime = "ort"
    title = "ONNX Runtime"

    def __init__(self, timeout: float, provider: str = CPU) -> None:
        settings = {"provider": provider, "level": "ORT_ENABLE_ALL", "disabled": [], "config": {}, "dump": ""}
        super().__init__(timeout, settings | {"libraries": libraries_in_use()})

    @property
    def name(self) -> str:
        return "ort" if self._settings["provider"] == CPU else f"ort:{self._settings['provider']}"

    def variant(
        self,
        *,
        level: Level = "ORT_ENABLE_ALL",
        disabled: Collection[str] = (),
        config: Mapping[str, str] | None = None,
        dump: Path | None = None,
    ) -> "HostedOrt":
        """The same runtime and worker with other session options. The optimised graph is saved to `dump`."""
        other = copy.copy(self)
        other.fallbacks = {}
        changes = {"level": level, "disabled": list(disabled), "config": dict(config or {})}
        other._settings = self._settings | changes | {"dump": str(dump or "")}
        return other

    @property
    def optimisers(self) -> dict[str, bool]:
        """The optimisers of the session that was just opened, in order, and whether each changed the graph."""
        found: dict[str, bool] = {}
        for name, changed in re.findall(r"GraphTransformer (\S+) modified: (\d)", self._worker.last_log):
            found[name] = found.get(name, False) or changed == "1"
        return found

    def session_code(self) -> str:
        """The lines that open `model` with these options."""
        settings = self._settings
        lines = ["options = ort.SessionOptions()"]
        if settings["level"] != "ORT_ENABLE_ALL":
            lines.append(f"options.graph_optimization_level = ort.GraphOptimizationLevel.{settings['level']}")
        lines += [f"options.add_session_config_entry{entry!r}" for entry in settings["config"].items()]
        lines += [f"options.register_custom_ops_library({path!r})" for path in settings["libraries"]]
        disabled = f", disabled_optimizers={settings['disabled']!r}" if settings["disabled"] else ""
        return "\n".join([*lines, *self._opening_lines(disabled)])

    def script(self) -> str:
        return _ORT_SCRIPT.format(session=textwrap.indent(self.session_code(), "    "))

    def _opening_lines(self, more_arguments: str) -> list[str]:
        """The lines that choose the provider and open the session, given `options`."""
        return [f"session = ort.InferenceSession(model, options, [{self._settings['provider']!r}]{more_arguments})"]


class OpenVino(_Hosted):
    """OpenVINO in its accuracy mode, since by default some devices lower float32.

    It still picks its own precision, whatever types the model has: a CPU computes float16 nodes in float32.
    """

    _runtime = "openvino"
    title = "OpenVINO"

    def __init__(self, timeout: float, device: str) -> None:
        if importlib.util.find_spec("openvino") is None:
            raise RunError("OpenVINO is not installed. Install it with: pip install 'lowcast[openvino]'")
        super().__init__(timeout, {"device": device.upper() or "CPU", "config": {"EXECUTION_MODE_HINT": "ACCURACY"}})

    @property
    def name(self) -> str:
        return f"openvino:{self._settings['device']}"

    def script(self) -> str:
        return _OPENVINO_SCRIPT.format(**self._settings)
