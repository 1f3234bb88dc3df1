"""Lower ONNX models to low precision within a measured tolerance, and find out why numbers are wrong.

The names in `__init__.pyi` are the whole public API, and submodules are internal. Each name is imported when it is
first used, since ONNX takes over a second to load and `lowcast --help` should not wait for it.
"""

import os

import lazy_loader

# ONNX Runtime reads this when it is imported, so it is set before any submodule loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
