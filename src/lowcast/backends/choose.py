"""Turn what `--backend` takes into a backend."""

from lowcast.backends.base import Backend
from lowcast.backends.emulator import Emulator
from lowcast.backends.ort import OnnxRuntime
from lowcast.errors import InputError
from lowcast.targets import Target


def choose_backend(spec: str, target: Target) -> Backend:
    kind, _, detail = spec.partition(":")
    if spec == "emulator":
        return Emulator(target)
    if kind == "ort":
        return OnnxRuntime.on(detail)
    raise InputError(f"There is no backend '{spec}'. Give emulator or ort[:PROVIDER].")
