"""Learn the real values at a group, and which of their sizes vary, by running only what comes before it."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.data.signature import Input, inputs_of
from lowcast.extensions.plugins.groups import Group
from lowcast.formats.arrays import Array, Tensors
from lowcast.graph import walk
from lowcast.graph.cut import ancestors, cut
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.oracle.interpreter import Oracle
from lowcast.support import progress
from lowcast.support.errors import InputError, RunError

_SAMPLES = 3
_GROWTHS = ((1, 2, 8), (64, 32))
"""Of an open axis: a small and a large one, which downsampling cannot absorb, each the first that the model takes."""


@dataclass(frozen=True)
class Runs:
    values: list[Tensors]
    """The first is from the first sample as it is."""
    batch: int
    """Of the first."""
    doubled: Tensors | None
    """With twice that batch, if the model takes it."""


@dataclass(frozen=True)
class Shapes:
    """One guess at a plugin's input shapes."""

    inputs: tuple[tuple[int, ...], ...]
    """As in `Port`."""
    seen: list[tuple[tuple[int, ...], list[Array]]]
    """For each run, the open sizes and the inputs."""
    per_row: dict[int, int]
    """The open sizes that grow with the batch, and what each is for a batch of 1."""
    guessed: bool = False
    """Whether the model never varies them."""


def observe(model: ir.Model, groups: Sequence[Group], samples: Sequence[Tensors], emulator: Emulator) -> Runs:
    wanted = list(dict.fromkeys(value for group in groups for value in group.inputs if value.producer() is not None))
    before = set(ancestors(wanted))
    part, ports = cut(model, [node for node in model.graph if node in before], wanted, {}), inputs_of(model)
    inner = runner(part, emulator, samples[0]) if wanted else lambda _: {}

    def run(sample: Tensors) -> Tensors:
        return sample | inner(sample)

    try:
        values = [run(sample) for sample in progress.track(samples[:_SAMPLES], "Learning shapes")]
    except RunError as error:
        raise InputError(f"The nodes before the plugin do not run on these inputs. Check --data. {error}") from error
    first, doubled = next((port for port in ports if port.shape), None), None
    batch = samples[0][first.name].shape[0] if first else 1
    for axes in _open_axes(ports):
        is_batch = first is not None and (first.name, 0) in axes
        for growths in [(batch,)] if is_batch else _GROWTHS:
            for growth in growths:
                with suppress(RunError):
                    values.append(run(_grown(samples[0], axes, growth)))
                    doubled = values[-1] if is_batch and doubled is None else doubled
                    break
    return Runs(values, batch, doubled)


def runner(model: ir.Model, emulator: Emulator, sample: Tensors) -> Runner:
    """The emulator, or else the oracle: plugins are often for ops that the runtime lacks."""
    with suppress(RunError):
        (run := emulator.open(model))(sample)
        return run
    return Oracle(model).exact


def guesses(group: Group, runs: Runs) -> Iterator[Shapes]:
    """The most general first."""
    arrays = [[_array(value, run) for value in group.inputs] for run in runs.values]
    if len({tuple(array.ndim for array in run) for run in arrays}) > 1:
        raise InputError(
            f"The inputs of '{group.names[0]}' change rank from sample to sample, which no plugin can take."
        )
    histories = [list(zip(*(run[port].shape for run in arrays), strict=True)) for port in range(len(group.inputs))]
    # No axis is meant to be always empty: data decides its size, and these samples happen to give none.
    varying = list(dict.fromkeys(sizes for sizes in itertools.chain(*histories) if len(set(sizes)) > 1 or 0 in sizes))
    shapes = tuple(
        tuple(~varying.index(sizes) if sizes in varying else sizes[0] for sizes in each) for each in histories
    )
    seen = [(tuple(sizes[at] for sizes in varying), run) for at, run in enumerate(arrays)]
    twice = next((at for at, run in enumerate(runs.values) if run is runs.doubled), 0)
    per_row = {
        index: sizes[0] // runs.batch
        for index, sizes in enumerate(varying)
        if sizes[twice] == 2 * sizes[0] > 0 and not sizes[0] % runs.batch
    }
    leading = [
        value.const_value is None and shape[:1] == (runs.batch,)
        for value, shape in zip(group.inputs, shapes, strict=True)
    ]
    if runs.doubled is None and any(leading):
        new = len(varying)
        opened = tuple((~new, *shape[1:]) if lead else shape for shape, lead in zip(shapes, leading, strict=True))
        yield Shapes(opened, [((*sizes, runs.batch), run) for sizes, run in seen], {new: 1}, guessed=True)
    yield Shapes(shapes, seen, per_row)


def _array(value: ir.Value, run: Tensors) -> Array:
    constant = walk.array_of(value)
    return np.asarray(run[name_of(value)] if constant is None else constant)


def _open_axes(ports: Sequence[Input]) -> list[list[tuple[str, int]]]:
    """Those of one name together. Those without one go with the same axis of other inputs, and then alone."""
    found: dict[object, list[tuple[str, int]]] = {}
    for port in ports:
        for axis, size in enumerate(port.shape or ()):
            if isinstance(size, str):
                found.setdefault(axis if size == "?" else size, []).append((port.name, axis))
    return [
        *found.values(),
        *([each] for key, axes in found.items() if isinstance(key, int) and axes[1:] for each in axes),
    ]


def _grown(sample: Tensors, axes: Sequence[tuple[str, int]], growth: int) -> Tensors:
    sample = dict(sample)
    for name, axis in axes:
        sample[name] = sample[name].take(range(sample[name].shape[axis] + growth), axis, mode="wrap")
    return sample
