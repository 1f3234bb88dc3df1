"""Lower ONNX models to low precision within a measured tolerance, and find out why numbers are wrong.

The names in `__all__` are the whole public API. Submodules are internal.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this when it is imported, so it is set before any submodule loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"

if TYPE_CHECKING:
    from lowcast.api.arrays import assert_close, conv, matmul
    from lowcast.api.build import BuildResult, build
    from lowcast.api.compare import CompareResult, compare
    from lowcast.api.demo import DemoResult, demo
    from lowcast.api.diagnose import DiagnoseResult, diagnose
    from lowcast.api.extract import ExtractResult, extract
    from lowcast.api.inspect import InspectResult, inspect
    from lowcast.api.lower import lower
    from lowcast.api.lowered import LowerResult
    from lowcast.api.plugin import PluginResult, plugin
    from lowcast.api.probe import ProbeResult, probe
    from lowcast.api.rebatch import RebatchResult, rebatch
    from lowcast.api.run import RunResult, run
    from lowcast.data.checkpoints import Checkpoints
    from lowcast.data.images import Images
    from lowcast.plan import Plan
    from lowcast.report.files import write_report
    from lowcast.runtime.backends.libraries import custom_ops
    from lowcast.support.errors import InputError, LowcastError, RunError
    from lowcast.targets.resolver import compute_type

__all__ = [
    "BuildResult",
    "Checkpoints",
    "CompareResult",
    "DemoResult",
    "DiagnoseResult",
    "ExtractResult",
    "Images",
    "InputError",
    "InspectResult",
    "LowcastError",
    "LowerResult",
    "Plan",
    "PluginResult",
    "ProbeResult",
    "RebatchResult",
    "RunError",
    "RunResult",
    "assert_close",
    "build",
    "compare",
    "compute_type",
    "conv",
    "custom_ops",
    "demo",
    "diagnose",
    "extract",
    "inspect",
    "lower",
    "matmul",
    "plugin",
    "probe",
    "rebatch",
    "run",
    "write_report",
]

# Imported on first use: ONNX takes over a second to load, and `lowcast --help` should not wait for it.
_HOMES = {
    "runtime.backends.libraries": ("custom_ops",),
    "api.arrays": ("assert_close", "conv", "matmul"),
    "api.build": ("BuildResult", "build"),
    "api.compare": ("CompareResult", "compare"),
    "api.demo": ("DemoResult", "demo"),
    "api.diagnose": ("DiagnoseResult", "diagnose"),
    "api.extract": ("ExtractResult", "extract"),
    "api.inspect": ("InspectResult", "inspect"),
    "api.lower": ("lower",),
    "api.lowered": ("LowerResult",),
    "api.plugin": ("PluginResult", "plugin"),
    "api.probe": ("ProbeResult", "probe"),
    "api.rebatch": ("RebatchResult", "rebatch"),
    "api.run": ("RunResult", "run"),
    "data.checkpoints": ("Checkpoints",),
    "data.images": ("Images",),
    "support.errors": ("InputError", "LowcastError", "RunError"),
    "plan": ("Plan",),
    "report.files": ("write_report",),
    "targets.resolver": ("compute_type",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"lowcast.{home}"), name)
        raise AttributeError(f"module 'lowcast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
