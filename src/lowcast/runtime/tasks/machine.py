"""What the last bits of a measurement depend on, apart from its inputs."""

import hashlib
import platform

import numpy as np
import onnx
import onnxruntime

import lowcast


def software() -> str:
    return ", ".join(f"{each.__name__} {each.__version__}" for each in (lowcast, np, onnx, onnxruntime))


def processor() -> str:
    """Return a name that is the same for all processors with the same vector instructions."""
    features = np.show_config("dicts").get("SIMD Extensions", {}).get("found", [])
    return f"{platform.machine()} {hashlib.sha256(repr(features).encode()).hexdigest()[:8]}"
