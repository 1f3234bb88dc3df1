"""Turn what `--backend` takes into a backend."""

import math

from lowcast.runtime.backends.base import Backend
from lowcast.runtime.backends.command import Command
from lowcast.runtime.backends.hosted import HostedOrt, OpenVino
from lowcast.runtime.backends.ort import OnnxRuntime
from lowcast.runtime.backends.providers import PACKAGES, PackagedOrt
from lowcast.runtime.backends.remote import DEFAULT_TIMEOUT, Remote
from lowcast.runtime.emulator import Emulator
from lowcast.support.errors import InputError


def choose_backend(spec: str, emulator: Emulator, timeout: float = DEFAULT_TIMEOUT) -> Backend:
    return emulator if spec == "emulator" else choose_remote(spec, timeout)


def choose_runtime(spec: str) -> Backend:
    """The backend that a target names. ONNX Runtime's CPU provider runs in this process, as the emulator does."""
    return OnnxRuntime() if spec == "ort" else choose_remote(spec, DEFAULT_TIMEOUT)


def choose_remote(spec: str, timeout: float) -> Remote:
    if not 0 < timeout < math.inf:
        raise InputError(f"--timeout must be a number of seconds above 0, not {timeout:g}.")
    kind, _, detail = spec.partition(":")
    if kind == "ort":
        return HostedOrt(timeout, OnnxRuntime.on(detail).provider)
    if kind == "openvino":
        return OpenVino(timeout, detail)
    if spec in PACKAGES:
        return PackagedOrt(timeout, spec)
    if kind == "cmd":
        return Command(detail, timeout)
    raise InputError(
        f"There is no backend '{spec}'. Give emulator, ort[:PROVIDER], openvino[:DEVICE], {', '.join(PACKAGES)} or "
        "'cmd:PROGRAM {model} {inputs} {outputs}'."
    )
