"""Compare two forms of one model by the kernels in which they differ, as ONNX Runtime's profiler times them.

Whole runs of two such forms may differ by less than a busy machine makes them vary. So the kernels that both share
cancel out, each session has one thread, the two take turns, and each kernel counts with one of its quickest runs.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Tensors
from lowcast.graph.ops import CONTROL_FLOW
from lowcast.runtime.backends.ort import Session
from lowcast.runtime.backends.portable import with_portable_io
from lowcast.support.files import scratch_folder

_ROUNDS = 3
_QUICK_RUNS = 20  # a percentile


class _Kernel(NamedTuple):
    op_type: str
    shapes: str


class _ProfiledSession:
    def __init__(self, model: ir.Model) -> None:
        prefix = scratch_folder(self) / "profile"

        def configure(options: Any) -> None:
            options.intra_op_num_threads = 1
            options.enable_profiling = True
            options.profile_file_prefix = str(prefix)

        self.run = Session(with_portable_io(model), configure=configure)

    def durations(self) -> dict[_Kernel, list[int]]:
        """End the profile, and return the microseconds of each run of each kernel."""
        found = defaultdict(list)
        for event in json.loads(Path(self.run.end_profiling()).read_bytes()):
            about = event.get("args", {})
            # The time of an If or a Loop is that of the nodes inside it, which have events of their own.
            if event["name"].endswith("_kernel_time") and about["op_name"] not in CONTROL_FLOW:
                # Later inputs are scales and biases, which cost next to nothing, so they do not set kernels apart.
                shapes = repr((about.get("input_type_shape", [])[:2], about.get("output_type_shape")))
                found[_Kernel(about["op_name"], shapes)].append(event["dur"])
        return found


def added_time(candidate: ir.Model, baseline: ir.Model, calls: Sequence[Tensors]) -> float:
    """How much longer the candidate takes than the baseline, as a share of the baseline's time."""
    sessions = _ProfiledSession(candidate), _ProfiledSession(baseline)
    for _ in range(_ROUNDS):
        for inputs in calls:
            for session in sessions:
                session.run(inputs)
    ours, theirs = (session.durations() for session in sessions)
    return (_time_beyond(ours, theirs) - _time_beyond(theirs, ours)) / max(_time_beyond(theirs, {}), 1.0)


def _time_beyond(durations: dict[_Kernel, list[int]], others: dict[_Kernel, list[int]]) -> float:
    """The microseconds of the runs that the other model has no match for."""
    total = 0.0
    for kernel, runs in durations.items():
        unmatched = max(len(runs) - len(others.get(kernel, ())), 0)
        total += unmatched * float(np.percentile(runs, _QUICK_RUNS))
    return total
