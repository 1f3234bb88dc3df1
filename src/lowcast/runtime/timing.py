"""Measure how much faster one model runs than another on a real backend.

Both get the same few calls, in turns. Other programs can only slow a run down, so each call counts with its shortest
time.
"""

import time
from collections.abc import Sequence
from itertools import islice

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Tensors
from lowcast.runtime.backends.base import Backend, Runner
from lowcast.runtime.backends.remote import Remote
from lowcast.runtime.workload import Workload
from lowcast.support import progress
from lowcast.support.errors import RunError

_SAMPLES = 3
_CALLS_OF_A_SAMPLE = 4
_FEWEST_ROUNDS = 2  # the first warms the session up
_MOST_ROUNDS = 20
_ENOUGH_SECONDS = 2.0


def measure_speedup(backend: Backend, source: ir.Model, candidate: ir.Model, workload: Workload) -> float | None:
    """The source's time over the candidate's. None if the backend tells no time, or does not run both."""
    if isinstance(backend, Remote) and not backend.tells_time:
        return None
    progress.announce("Measuring speed")
    calls = calls_to_time(workload)
    try:
        if isinstance(backend, Remote):  # which holds one model at a time
            (before,), (after,) = _seconds(backend, [source], calls), _seconds(backend, [candidate], calls)
        else:
            before, after = _seconds(backend, [source, candidate], calls)
    except RunError:
        return None
    return before / after


def calls_to_time(workload: Workload) -> list[Tensors]:
    """The first few calls of the first few samples."""
    samples = range(min(len(workload.labels), _SAMPLES))
    return [inputs for index in samples for inputs in islice(workload.calls(index), _CALLS_OF_A_SAMPLE)]


def _seconds(backend: Backend, models: Sequence[ir.Model], calls: Sequence[Tensors]) -> list[float]:
    """How long each model takes over all the calls."""
    runners = [backend.open(model) for model in models]
    shortest = np.full((len(calls), len(models)), np.inf)
    start = time.perf_counter()
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() - start > _ENOUGH_SECONDS:
            break
        seconds = [[_seconds_of_call(backend, run, inputs) for run in runners] for inputs in calls]
        shortest = np.minimum(shortest, seconds)
    return [float(total) for total in shortest.sum(0)]


def _seconds_of_call(backend: Backend, run: Runner, inputs: Tensors) -> float:
    start = time.perf_counter()
    run(inputs)
    if isinstance(backend, Remote):  # whose files would take longer than a small model does
        return backend.last_seconds
    return time.perf_counter() - start
