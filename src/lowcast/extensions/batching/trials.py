"""Samples for experiments on a batch: of one shape, so that they can be joined, and with rows that differ."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.data.samples import Samples
from lowcast.data.signature import inputs_of
from lowcast.extensions.batching.ports import Ports
from lowcast.formats.arrays import Array, Tensors, is_float, is_numeric

_COUNT = 3  # samples in a set


@dataclass(frozen=True)
class Trials:
    """Two sets of samples. Where the data allows, they differ in their values and in the sizes of open axes."""

    followed: list[Tensors]
    """Those that are traced through the graph to choose the repairs."""
    checked: list[Tensors]
    """Those on which the result is checked."""


def trials_for(model: ir.Model, ports: Ports, samples: Samples | None) -> Trials:
    """Take the trials from the user's samples, or else make them up."""
    if samples is None:
        return Trials(
            followed=[_made_up(model, ports, open_size=32, seed=seed) for seed in range(_COUNT)],
            checked=[_made_up(model, ports, open_size=24, seed=seed) for seed in range(_COUNT)],
        )
    real = [ports.first_rows(sample, ports.size) for sample in itertools.islice(samples, 2 * _COUNT)]
    return Trials(followed=_of_one_shape(real[:_COUNT], ports), checked=_of_one_shape(real[-_COUNT:], ports))


def made_distinct(parts: Sequence[Array]) -> list[Array]:
    """Change a tensor's values for several samples so that no two agree, even in their largest element.

    Each is scaled nearer to zero than the one before, which keeps indices in range.
    """
    first = parts[0]
    if not is_numeric(first) or not first.size:
        return list(parts)
    if any(np.array_equal(one, other) for one, other in itertools.combinations(parts, 2)):
        parts = _random_like(first, len(parts))
    if first.dtype == bool:
        *others, last = parts
        return [*(np.asarray(part, bool) for part in others), np.zeros_like(last, bool)]
    scaled = [parts[0], *(part / (1 + row / 2) for row, part in enumerate(parts[1:], start=1))]
    return [np.asarray(part).astype(first.dtype) for part in scaled]


def _random_like(array: Array, count: int) -> list[Array]:
    """Random tensors of the array's shape. Integers stay within its range, and the first and last tensor differ."""
    top = 1 if is_float(array.dtype) else min(max(int(array.max()), 1), 2**31)
    draws = np.random.default_rng(0).uniform(0, top + 1, (count, *array.shape))
    flat = draws.reshape(count, -1)
    flat[0, 0] = top
    flat[-1, 0] = 0
    return list(draws if is_float(array.dtype) else np.floor(draws))


def _made_up(model: ir.Model, ports: Ports, open_size: int, seed: int) -> Tensors:
    """Make up positive floats, and the integers 0 and 1, which do for tokens, masks and indices alike."""
    sample = {}
    for number, port in enumerate(inputs_of(model)):
        shape = [size if isinstance(size, int) else open_size for size in port.shape or ()]
        has_rows = port.name in ports.axes
        if has_rows:
            shape[ports.axes[port.name]] = ports.size
        contents = np.random.default_rng([number, open_size, seed if has_rows else 0]).uniform(0.05, 1, shape)
        if not is_float(port.dtype):
            is_length = contents.size <= ports.size  # one number for each row is likely a length, and 0 is none
            contents = np.where((contents > 0.3) | is_length, 1, 0)
        sample[port.name] = contents.astype(port.dtype)
    return sample


def _of_one_shape(samples: list[Tensors], ports: Ports) -> list[Tensors]:
    """Cut samples to the shortest along each open axis, give all the first one's shared inputs, and fill up the set."""
    cuts = {}
    for name in ports.axes:
        shortest = np.min([each[name].shape for each in samples], axis=0)
        cuts[name] = tuple(slice(size) for size in shortest)
    samples = [samples[0] | {name: each[name][cut] for name, cut in cuts.items()} for each in samples]
    while len(samples) < _COUNT:
        samples.append(samples[-1] | {name: np.roll(samples[-1][name], 1) for name in ports.axes})
    return samples
