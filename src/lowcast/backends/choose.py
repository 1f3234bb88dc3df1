"""Turn what `--backend` takes into a backend."""

import math

from lowcast.backends.base import Backend
from lowcast.backends.command import Command
from lowcast.backends.emulator import Emulator
from lowcast.backends.hosted import HostedOrt, OpenVino
from lowcast.backends.ort import OnnxRuntime
from lowcast.backends.remote import DEFAULT_TIMEOUT, Remote
from lowcast.errors import InputError


def choose_backend(spec: str, emulator: Emulator, timeout: float = DEFAULT_TIMEOUT) -> Backend:
    return emulator if spec == "emulator" else choose_remote(spec, timeout)


def choose_remote(spec: str, timeout: float) -> Remote:
    if not 0 < timeout < math.inf:
        raise InputError(f"--timeout must be a number of seconds above 0, not {timeout:g}.")
    kind, _, detail = spec.partition(":")
    if kind == "ort":
        return HostedOrt(timeout, OnnxRuntime.on(detail).provider)
    if kind == "openvino":
        return OpenVino(timeout, detail)
    if kind == "cmd":
        return Command(detail, timeout)
    raise InputError(
        f"There is no backend '{spec}'. Give emulator, ort[:PROVIDER], openvino[:DEVICE] or "
        "'cmd:PROGRAM {model} {inputs} {outputs}'."
    )
