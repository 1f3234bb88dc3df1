"""Choose the calls of the graph that weights are fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lowcast.formats.arrays import Tensors
from lowcast.runtime.workload import Workload, first_call

MOST_ROWS = 16384
"""Of one layer's input. Time grows with their number, and the gain from more is small."""
_AMPLE_ROWS = 64  # in a mean call; the steps after the first, with one row each, are then not worth their state
_FEWEST_CALLS = 4
_MOST_CALLS = 1024
_MOST_BYTES = 512 << 20


@dataclass(frozen=True)
class Calls:
    inputs: Sequence[Tensors] = ()
    rows: float = 1.0
    """How many rows a layer multiplies in one call, on average."""

    @classmethod
    def of(cls, workload: Workload, samples: Sequence[int], rows: float) -> "Calls":
        """`rows` is the mean over all of a sample's calls."""
        first_only = rows >= _AMPLE_ROWS
        if first_only:
            rows *= sum(1 for _ in workload.calls(samples[0]))
        inputs: list[Tensors] = []
        size = 0
        for index in samples:
            for call in [first_call(workload, index)] if first_only else workload.calls(index):
                inputs.append(call)
                size += sum(array.nbytes for array in call.values())
            if size > _MOST_BYTES or len(inputs) >= _calls_for(MOST_ROWS, rows):
                break
        return cls(inputs, rows)

    def fewer(self, most_rows: int) -> "Calls":
        """Return calls from all over the samples, with about that many rows in all."""
        step = -(-len(self.inputs) // _calls_for(most_rows, self.rows))
        return replace(self, inputs=self.inputs[:: max(step, 1)])


def _calls_for(total_rows: int, rows: float) -> int:
    return min(max(round(total_rows / max(rows, 1)), _FEWEST_CALLS), _MOST_CALLS)
