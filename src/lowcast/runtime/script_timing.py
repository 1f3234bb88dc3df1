"""Measure how much faster a script runs with one set of graphs than with another, on a real backend."""

import timeit
from collections.abc import Mapping

import onnx_ir as ir

from lowcast.runtime.backends.base import Backend
from lowcast.runtime.backends.remote import Remote
from lowcast.runtime.scripts import Script
from lowcast.support import progress
from lowcast.support.errors import RunError

_ROUNDS = 3  # the first warms the sessions up, and other programs can only slow a round down


def measure_speedup_of_script(
    backend: Backend, script: Script, sources: Mapping[str, ir.Model], candidates: Mapping[str, ir.Model]
) -> float | None:
    """The sources' time over the candidates'. None if the backend does not run both in this process."""
    if isinstance(backend, Remote):  # each step's cache would travel through files
        return None
    progress.announce("Measuring speed")
    try:
        return _seconds(backend, script, sources) / _seconds(backend, script, candidates)
    except RunError:
        return None


def _seconds(backend: Backend, script: Script, models: Mapping[str, ir.Model]) -> float:
    graphs = {role: backend.open(model) for role, model in models.items()}
    return min(timeit.repeat(lambda: script.use(graphs), number=1, repeat=_ROUNDS))
