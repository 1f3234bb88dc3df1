"""Workloads: how data drives a graph to answers.

Evaluation, calibration and the search reach the data only through this interface, and are given the runner to use.
So they work alike on any backend, and on a graph that is called once for a sample or once for each of many steps.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from lowcast.data.samples import Samples
from lowcast.formats.arrays import Tensors
from lowcast.runtime.backends.base import Runner

GENERATED = "generated tokens"
"""The key of a generation in an answer. One changed token changes all that follow, so only a task compares these."""


class Workload(Protocol):
    @property
    def labels(self) -> Sequence[str]:
        """What messages call each sample."""
        ...

    def answer(self, run: Runner, index: int) -> Tensors:
        """Drive the graph through one sample, and return what is to be judged."""
        ...

    def calls(self, index: int) -> Iterable[Tensors]:
        """The inputs of each call that one sample makes of the source graph. Calibration observes these."""
        ...


@dataclass(frozen=True)
class SingleCall:
    """Each sample is one set of inputs, and the graph's outputs are the answer."""

    samples: Samples

    @property
    def labels(self) -> Sequence[str]:
        return self.samples.labels

    def answer(self, run: Runner, index: int) -> Tensors:
        return run(self.samples[index])

    def calls(self, index: int) -> Iterable[Tensors]:
        return [self.samples[index]]


def first_call(workload: Workload, index: int = 0) -> Tensors:
    return next(iter(workload.calls(index)))


def last_call(workload: Workload, index: int) -> Tensors:
    return list(workload.calls(index))[-1]
