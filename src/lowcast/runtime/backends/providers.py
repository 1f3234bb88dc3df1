"""ONNX Runtime on a provider that comes in a package of its own, such as WebGPU or QNN.

The package holds a library, which the worker registers with the runtime. Such a provider may run on the CPU, in a
simulator or on a software driver. Its numbers then still count, but its times do not.
"""

import importlib.util
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

import numpy as np
import onnx_ir as ir

from lowcast.runtime.backends.hosted import HostedOrt
from lowcast.support.errors import LaunchError, RunError


@dataclass(frozen=True)
class ProviderPackage:
    module: str
    """What Python imports. Its `get_library_path` finds the provider's library."""
    provider: str
    needs: str
    """A sentence on what the provider needs besides its package."""
    options: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables that the worker sets, unless the user has."""
    approximates: bool = False


PACKAGES = {
    "webgpu": ProviderPackage(
        "onnxruntime_ep_webgpu",
        "WebGpuExecutionProvider",
        needs="On Linux it needs a Vulkan loader, and a GPU's driver or Mesa's software one, lavapipe.",
        environment={"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"},
    ),
    "qnn": ProviderPackage(
        "onnxruntime_qnn",
        "QNNExecutionProvider",
        needs="It needs a Snapdragon's HTP, or x86-64 Linux, where it simulates one.",
        # The provider's default chip refuses 16-bit weights; 57 is a Snapdragon 8 Gen 3.
        options={"backend_type": "htp", "soc_model": "57", "offload_graph_io_quantization": "0"},
        approximates=True,
    ),
}
"""By the name of the backend, which is also that of the extra that installs it."""


class PackagedOrt(HostedOrt):
    """Making one starts the provider, and raises `RunError` if it is not installed or finds no device."""

    def __init__(self, timeout: float, name: str) -> None:
        self._name, self._package = name, PACKAGES[name]
        if importlib.util.find_spec(self._package.module) is None:
            raise RunError(f"The {name} backend is not installed. Install it with: pip install 'lowcast[{name}]'")
        super().__init__(timeout, self._package.provider)
        self.approximates = self._package.approximates
        self._settings["package"] = asdict(self._package)
        try:
            self.open(_smallest_model())({"x": np.ones(1, np.float32)})
        except LaunchError as error:
            raise RunError(f"The {name} backend did not start. {self._package.needs} {error}") from error
        self.launches, self.has_worked = 0, False
        self.fallbacks.clear()

    @property
    def name(self) -> str:
        return self._name

    def script(self) -> str:
        package = self._package
        lines = [super().script(), "", f"import {package.module}", ""]
        lines += [f"os.environ.setdefault{entry!r}" for entry in package.environment.items()]
        lines.append(f"ort.register_execution_provider_library({self._name!r}, {package.module}.get_library_path())")
        return "\n".join(lines) + "\n"

    def _opening_lines(self, more_arguments: str) -> list[str]:
        return [
            f"devices = [each for each in ort.get_ep_devices() if each.ep_name == {self._package.provider!r}]",
            f"options.add_provider_for_devices(devices[:1], {dict(self._package.options)!r})",
            f"session = ort.InferenceSession(model, options{more_arguments})",
        ]


def _smallest_model() -> ir.Model:
    x = ir.val("x", ir.DataType.FLOAT, ir.Shape([1]))
    y = ir.val("y", ir.DataType.FLOAT, ir.Shape([1]))
    graph = ir.Graph([x], [y], nodes=[ir.node("Relu", [x], outputs=[y])], opset_imports={"": 17}, name="start")
    return ir.Model(graph, ir_version=8)
