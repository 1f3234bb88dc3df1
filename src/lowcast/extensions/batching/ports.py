"""The batch axis of each input, and samples that differ only in their rows."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.data.samples import Samples
from lowcast.data.signature import Input, inputs_of
from lowcast.formats.arrays import Array, Tensors, is_float, is_numeric
from lowcast.support.errors import InputError, did_you_mean

_ROWS = 3
_EXTENTS = (32, 24)  # of open axes in made-up inputs


@dataclass(frozen=True)
class Ports:
    axes: Mapping[str, int]
    """By input. One that is missing is shared by all rows."""
    size: int
    """The batch that the source runs at."""
    symbol: str | None
    """The source's name for the batch, if it leaves it open."""

    def batch_of(self, samples: Sequence[Tensors]) -> Tensors:
        joined = {name: np.concatenate([each[name] for each in samples], axis) for name, axis in self.axes.items()}
        return samples[0] | joined

    def rows(self, sample: Tensors, start: int, count: int) -> Tensors:
        """They wrap around, if the sample has too few."""
        wanted = range(start, start + count)
        return sample | {name: sample[name].take(wanted, axis, mode="wrap") for name, axis in self.axes.items()}


def find_ports(model: ir.Model, given: Mapping[str, int | None]) -> Ports:
    """The batch is the first size that most inputs start with. `given` overrules that, input by input."""
    inputs = {each.name: each for each in inputs_of(model)}
    for name, axis in given.items():
        if name not in inputs:
            raise InputError(f"The model has no input '{name}'.{did_you_mean(name, inputs)}")
        if axis is not None and axis not in range(len(inputs[name].shape or ())):
            raise InputError(f"'{name}' is {inputs[name]}, so it has no axis {axis}. Count axes from 0.")
    leading = [shape[axis] for name, axis in given.items() if axis is not None and (shape := inputs[name].shape)]
    leading = leading or [each.shape[0] for each in inputs.values() if each.shape and each.name not in given]
    if not leading:
        raise InputError("No input of the model has an axis that could be the batch. Export it with one.")
    batch = Counter(leading).most_common(1)[0][0]
    guessed = {name: _axis_of(batch, each) for name, each in inputs.items()}
    axes = {name: axis for name, axis in (guessed | dict(given)).items() if axis is not None}
    return Ports(axes, batch, None) if isinstance(batch, int) else Ports(axes, 1, batch)


def _axis_of(batch: int | str, port: Input) -> int | None:
    axes = [axis for axis, size in enumerate(port.shape or ()) if size == batch]
    return axes[0] if axes and (axes[0] == 0 or len(axes) == 1) else None


def trial_samples(model: ir.Model, ports: Ports, samples: Samples | None) -> tuple[list[Tensors], list[Tensors]]:
    """Two sets, each of one shape: one to follow through the graph and, if the data allows, another to check on."""
    if samples is None:
        first, second = ([_made_up(model, ports, extent, seed) for seed in range(_ROWS)] for extent in _EXTENTS)
        return first, second
    real = [ports.rows(sample, 0, ports.size) for sample in itertools.islice(samples, 2 * _ROWS)]
    return _of_one_shape(real[:_ROWS], ports), _of_one_shape(real[-_ROWS:], ports)


def made_distinct(parts: Sequence[Array]) -> list[Array]:
    """Each row nearer to zero than the last, which keeps indices in range; and random, where rows were equal."""
    first, random = parts[0], np.random.default_rng(0)
    if not is_numeric(first) or not first.size:
        return list(parts)
    if any(np.array_equal(a, b) for a, b in itertools.combinations(parts, 2)):
        top = 1 if is_float(first.dtype) else min(max(int(first.max()), 1), 2**31)
        draws = random.uniform(0, top + 1, (len(parts), *first.shape))
        draws.reshape(len(parts), -1)[[0, -1], 0] = top, 0
        parts = list(draws if is_float(first.dtype) else np.floor(draws))
    if first.dtype == bool:
        return [np.asarray(part, bool) & (row < len(parts) - 1) for row, part in enumerate(parts)]
    return [np.asarray(part / (1 + row / 2) if row else part).astype(first.dtype) for row, part in enumerate(parts)]


def _made_up(model: ir.Model, ports: Ports, extent: int, seed: int) -> Tensors:
    """Positive floats, and the integers 0 and 1, which do for tokens, masks and indices alike."""
    sample = {}
    for number, port in enumerate(inputs_of(model)):
        axis = ports.axes.get(port.name)
        random = np.random.default_rng([number, extent, 0 if axis is None else seed])
        sizes = enumerate(port.shape or ())
        shape = [ports.size if at == axis else size if isinstance(size, int) else extent for at, size in sizes]
        contents = random.uniform(0.05, 1, shape)
        if not is_float(port.dtype):  # one number for each row is likely a length
            contents = np.where((contents > 0.3) | (contents.size <= ports.size), 1, 0)
        sample[port.name] = contents.astype(port.dtype)
    return sample


def _of_one_shape(samples: list[Tensors], ports: Ports) -> list[Tensors]:
    """Cut to the shortest of each open axis, and all with the first one's shared inputs."""
    cuts = {name: tuple(map(slice, np.min([each[name].shape for each in samples], 0))) for name in ports.axes}
    samples = [samples[0] | {name: each[name][cut] for name, cut in cuts.items()} for each in samples]
    while len(samples) < _ROWS:
        samples.append(samples[-1] | {name: np.roll(samples[-1][name], 1) for name in ports.axes})
    return samples
