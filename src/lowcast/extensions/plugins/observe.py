"""Learn the real values at a group's inputs, and which of their sizes vary.

Only the nodes before the group are run: on a few samples, and again with each open axis of the model made longer.
Sizes that change together become one open size of the plugin.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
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
from lowcast.runtime.observer import Observer
from lowcast.runtime.oracle.interpreter import Oracle
from lowcast.support import progress
from lowcast.support.errors import InputError, RunError

_SAMPLES = 3
_GROWTHS = ((1, 2, 8), (64, 32))
"""An open axis grows a little, and by more than downsampling can absorb. Each time, the first that runs is used."""


@dataclass(frozen=True)
class Runs:
    """The tensors that reach the groups."""

    values: list[Tensors]
    """One set for each run. The first is from the first sample as it is."""
    batch: int
    """The batch size of the first run."""
    doubled: int | None
    """Which run has twice that batch, if the model takes it."""


@dataclass(frozen=True)
class Seen:
    """A group's inputs in one run, and the open sizes that they have."""

    sizes: tuple[int, ...]
    inputs: list[Array]


@dataclass(frozen=True)
class Shapes:
    """One guess at a plugin's input shapes."""

    inputs: tuple[tuple[int, ...], ...]
    """The shapes, with open sizes written as in `Port`."""
    seen: list[Seen]
    per_row: dict[int, int]
    """The open sizes that grow with the batch, and what each is for a batch of 1."""
    guessed: bool = False
    """Whether the batch was opened although the model never varies it."""


def observe(model: ir.Model, groups: Sequence[Group], samples: Sequence[Tensors], emulator: Emulator) -> Runs:
    wanted = list(dict.fromkeys(value for group in groups for value in group.inputs if value.producer() is not None))
    inner = _reader(model, wanted, emulator, samples[0])
    try:
        values = [sample | inner(sample) for sample in progress.track(samples[:_SAMPLES], "Learning shapes")]
    except RunError as error:
        raise InputError(f"The nodes before the plugin do not run on these inputs. Check --data. {error}") from error
    ports = inputs_of(model)
    first = next((port for port in ports if port.shape), None)
    batch = samples[0][first.name].shape[0] if first else 1
    doubled = None
    for axes in _open_axes(ports):
        is_batch = first is not None and (first.name, 0) in axes
        for growths in [(batch,)] if is_batch else _GROWTHS:
            run = _first_that_runs(inner, (_grown(samples[0], axes, growth) for growth in growths))
            if run is None:
                continue
            if is_batch and doubled is None:
                doubled = len(values)
            values.append(run)
    return Runs(values, batch, doubled)


def guesses(group: Group, runs: Runs) -> Iterator[Shapes]:
    """The shapes that the group's plugin might take, with the most general first."""
    arrays = [[_array(value, run) for value in group.inputs] for run in runs.values]
    if len({tuple(array.ndim for array in run) for run in arrays}) > 1:
        raise InputError(
            f"The inputs of '{group.names[0]}' change rank from sample to sample, which no plugin can take."
        )
    # The history of an axis is its size in each run.
    histories = [list(zip(*(run[port].shape for run in arrays), strict=True)) for port in range(len(group.inputs))]
    # No axis is meant to be always empty: data decides its size, and these samples happen to give none.
    varying = list(dict.fromkeys(sizes for sizes in itertools.chain(*histories) if len(set(sizes)) > 1 or 0 in sizes))
    shapes = tuple(
        tuple(~varying.index(sizes) if sizes in varying else sizes[0] for sizes in each) for each in histories
    )
    seen = [Seen(tuple(sizes[at] for sizes in varying), run) for at, run in enumerate(arrays)]
    if runs.doubled is not None:
        per_row = {
            index: sizes[0] // runs.batch
            for index, sizes in enumerate(varying)
            if sizes[runs.doubled] == 2 * sizes[0] > 0 and sizes[0] % runs.batch == 0
        }
        yield Shapes(shapes, seen, per_row)
        return

    # The model's batch is baked in, but the ops may take any.
    new = len(varying)
    opened = tuple(
        (~new, *shape[1:]) if value.const_value is None and shape[:1] == (runs.batch,) else shape
        for value, shape in zip(group.inputs, shapes, strict=True)
    )
    if opened != shapes:
        yield Shapes(opened, [Seen((*each.sizes, runs.batch), each.inputs) for each in seen], {new: 1}, guessed=True)
    yield Shapes(shapes, seen, {})


def _reader(model: ir.Model, wanted: Sequence[ir.Value], emulator: Emulator, sample: Tensors) -> Runner:
    """Read tensors in the emulator, or else in the oracle, since plugins are often for ops that the runtime lacks."""
    if not wanted:
        return lambda _: {}
    with suppress(RunError):
        observer = Observer(model, emulator, [name_of(value) for value in wanted], outputs=False)
        observer(sample)
        return observer
    before = set(ancestors(wanted))
    return Oracle(cut(model, [node for node in model.graph if node in before], wanted, {})).exact


def _first_that_runs(inner: Runner, samples: Iterable[Tensors]) -> Tensors | None:
    for sample in samples:
        with suppress(RunError):
            return sample | inner(sample)
    return None


def _array(value: ir.Value, run: Tensors) -> Array:
    constant = walk.array_of(value)
    return np.asarray(run[name_of(value)] if constant is None else constant)


def _open_axes(ports: Sequence[Input]) -> list[list[tuple[str, int]]]:
    """The sets of axes that grow together.

    Axes of one name do. An axis without a name is tried with the same axis of the other inputs, and then alone.
    """
    named: dict[str, list[tuple[str, int]]] = {}
    unnamed: dict[int, list[tuple[str, int]]] = {}
    for port in ports:
        for axis, size in enumerate(port.shape or ()):
            if size == "?":
                unnamed.setdefault(axis, []).append((port.name, axis))
            elif isinstance(size, str):
                named.setdefault(size, []).append((port.name, axis))
    alone = [[each] for axes in unnamed.values() if len(axes) > 1 for each in axes]
    return [*named.values(), *unnamed.values(), *alone]


def _grown(sample: Tensors, axes: Sequence[tuple[str, int]], growth: int) -> Tensors:
    sample = dict(sample)
    for name, axis in axes:
        sample[name] = sample[name].take(range(sample[name].shape[axis] + growth), axis, mode="wrap")
    return sample
