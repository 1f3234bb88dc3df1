"""The workload of one graph in a script that calls it many times, or that calls other graphs too."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from lowcast.data.spool import Spool
from lowcast.formats.arrays import Tensors
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.scripts import Graphs, Script
from lowcast.runtime.tasks import Lazy
from lowcast.runtime.tasks.pack import digest_of
from lowcast.support import progress
from lowcast.support.errors import InputError, RunError
from lowcast.support.threads import map_concurrently


@dataclass(frozen=True)
class RecordedCalls:
    """Some of the calls that the source's script made of one graph, with the state that they really had."""

    inputs: Spool = field(default_factory=Spool)
    by_sample: list[range] = field(default_factory=list)

    def add_sample(self, calls: Sequence[Tensors]) -> None:
        self.by_sample.append(range(len(self.inputs), len(self.inputs) + len(calls)))
        for call in calls:
            self.inputs.append(call)


@dataclass(frozen=True)
class Stepped:
    script: Script
    role: str
    recorded: RecordedCalls
    companions: Mapping[str, Lazy[Runner]] = field(default_factory=dict)
    """The model's other graphs, which stay as they are while this one is measured."""

    @property
    def labels(self) -> Sequence[str]:
        return self.script.labels

    def answer(self, run: Runner, index: int) -> Tensors:
        others = {role: companion.value for role, companion in self.companions.items()}
        return self.script.play({**others, self.role: run}, index)

    def calls(self, index: int) -> Iterable[Tensors]:
        return (self.recorded.inputs[call] for call in self.recorded.by_sample[index])


class Remembering:
    """Runs an encoder only once on each input. While a decoder is searched, it would take most of each trial."""

    def __init__(self, run: Runner) -> None:
        self._run = run
        self._outputs = Spool()
        self._places: dict[str, int] = {}
        self._using_file = threading.Lock()

    def __call__(self, inputs: Tensors) -> Tensors:
        key = digest_of({name: array.tobytes() for name, array in inputs.items()})
        if key not in self._places:
            outputs = self._run(inputs)
            with self._using_file:
                self._outputs.append(outputs)
                self._places[key] = len(self._outputs) - 1
        with self._using_file:
            return self._outputs[self._places[key]]


def play_and_record(
    script: Script, graphs: Graphs, label: str, recordings: Mapping[str, RecordedCalls]
) -> Iterator[Tensors]:
    """Yield the answer to each sample, and add its calls to each graph's recording."""
    results = map_concurrently(partial(played, script, graphs, script.calls_kept), range(len(script.labels)))
    for sample in progress.track(script.labels, f"Running {label}"):
        try:
            result = next(results)
        except RunError as error:
            raise InputError(f"{label} does not run on {sample}. {error}") from error
        for role, recording in recordings.items():
            recording.add_sample(result.calls[role])
        yield result.answer


@dataclass(frozen=True)
class Played:
    answer: Tensors
    calls: Mapping[str, list[Tensors]]


def played(script: Script, graphs: Graphs, calls_kept: int, index: int) -> Played:
    """Play one sample, and keep the inputs of some calls of each graph, evenly spread from the first to the last."""
    calls: dict[str, list[Tensors]] = {role: [] for role in graphs}

    def noting(role: str, inputs: Tensors) -> Tensors:
        calls[role].append(inputs)
        return graphs[role](inputs)

    answer = script.play({role: partial(noting, role) for role in graphs}, index)
    for role, made in calls.items():
        kept = np.linspace(0, len(made) - 1, min(len(made), calls_kept)).round().astype(int)
        calls[role] = [made[call] for call in kept]
    return Played(answer, calls)
