"""Time a plugin beside the nodes that it replaces, in ONNX Runtime on one thread."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from lowcast.formats.arrays import Tensors
from lowcast.runtime.backends.libraries import custom_ops
from lowcast.runtime.backends.ort import Session
from lowcast.support.errors import RunError

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 40
_SECONDS = 1.0  # after which no more rounds are begun


@dataclass(frozen=True)
class Timing:
    plugin_ms: float
    original_ms: float | None
    """None if ONNX Runtime cannot run the original nodes."""


def side_by_side(original: ir.Model, swapped: ir.Model, library: Path, sample: Tensors) -> Timing:
    """The fastest run of each model. They take turns and the thread's CPU time counts, so other work hardly matters."""
    with custom_ops(library):
        sessions = [Session(swapped, configure=_on_one_thread)]
    with suppress(RunError):
        theirs = Session(original, configure=_on_one_thread)
        theirs(sample)
        sessions.append(theirs)
    rounds: list[list[float]] = []
    deadline = time.monotonic() + _SECONDS
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.monotonic() < deadline):
        rounds.append([_milliseconds(session, sample) for session in sessions])
    fastest = [min(times) for times in zip(*rounds, strict=True)]
    return Timing(fastest[0], fastest[1] if len(sessions) > 1 else None)


def _on_one_thread(options: Any) -> None:
    options.intra_op_num_threads = 1


def _milliseconds(session: Session, sample: Tensors) -> float:
    start = time.thread_time()
    session(sample)
    return (time.thread_time() - start) * 1e3
