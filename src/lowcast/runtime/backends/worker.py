"""Hosts a runtime for `hosted.py`. Run as a script, so that it starts without ONNX or lowcast.

It reads one JSON request from each line, and answers with one line. The runtime's own log goes to standard error.
"""

import importlib
import json
import os
import sys
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Opened:
    run: Callable[[dict[str, Any]], list[Any]]
    assigned: list[dict[str, str]] = field(default_factory=list)
    """The provider that each node was given to, where the runtime has several."""
    simulated: bool = False
    """Whether the CPU stands in for the device that the provider is made for."""


def open_ort(model: str, settings: dict[str, Any]) -> Opened:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 1  # at which each optimiser says whether it changed the graph
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for entry in settings["config"].items():
        options.add_session_config_entry(*entry)
    for library in settings["libraries"]:
        options.register_custom_ops_library(library)
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, settings["level"])
    options.optimized_model_filepath = settings["dump"]
    provider, disabled = settings["provider"], set(settings["disabled"])
    providers, simulated = [provider], False
    if package := settings.get("package"):
        device = device_of(package)
        options.add_provider_for_devices([device], package["options"])
        providers, simulated = [], device.device.type == onnxruntime.OrtHardwareDeviceType.CPU
    session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=0, disabled_optimizers=disabled)
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not start. Check that its libraries are installed.")
    assigned = [
        {"provider": part.ep_name, "name": node.name, "op": node.op_type}
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
    ]
    return Opened(lambda feed: list(session.run(None, feed)), assigned, simulated)


def device_of(package: dict[str, Any]) -> Any:
    """Return the first device of a provider that has a package of its own, registering its library if need be."""
    import onnxruntime

    if package["module"] not in sys.modules:
        for variable, value in package["environment"].items():
            os.environ.setdefault(variable, value)
        library = importlib.import_module(package["module"]).get_library_path()
        onnxruntime.register_execution_provider_library(package["provider"], library)
    for device in onnxruntime.get_ep_devices():
        if device.ep_name == package["provider"]:
            return device
    raise RuntimeError(f"{package['provider']} found no device.")


def open_openvino(model: str, settings: dict[str, Any]) -> Opened:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it then falls back on a stub
    import openvino

    compiled = openvino.Core().compile_model(model, settings["device"], settings["config"])

    def run(feed: dict[str, Any]) -> list[Any]:
        taken = {port: feed[min(port.names & feed.keys())] for port in compiled.inputs}
        return list(compiled(taken).to_tuple())

    return Opened(run)


OPENERS = {"ort": open_ort, "openvino": open_openvino}


def flat(result: Any) -> Any:
    """A result as one array that a file can hold. A sequence or a map is joined into a vector."""
    if isinstance(result, np.ndarray):
        return result.astype(str) if result.dtype.hasobject else result
    items = list(result.values()) if isinstance(result, dict) else result or []
    return np.concatenate([np.ravel(item if np.isscalar(item) else flat(item)) for item in items] or [np.zeros(0)])


def serve() -> None:
    # Standard output is kept for the answers. Whatever a runtime prints goes to the log instead.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    loaded = None
    opened = None
    for line in sys.stdin:
        request = json.loads(line)
        stage = "load"
        try:
            if opened is None or loaded != (request["model"], request["settings"]):
                opened = None  # frees the last model first
                opened = OPENERS[request["runtime"]](request["model"], request["settings"])
                loaded = request["model"], request["settings"]
            stage = "run"
            with np.load(request["inputs"]) as inputs:
                feed = dict(inputs)
            start = time.perf_counter()
            results = opened.run(feed)
            seconds = time.perf_counter() - start
            answer: dict[str, Any] = {"seconds": seconds, "assigned": opened.assigned, "simulated": opened.simulated}
            with zipfile.ZipFile(request["outputs"], "w") as archive:
                for name, result in zip(request["names"], results, strict=True):
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, flat(result), allow_pickle=False)
        except Exception as error:
            answer = {"stage": stage, "error": str(error) or type(error).__name__}
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    serve()
