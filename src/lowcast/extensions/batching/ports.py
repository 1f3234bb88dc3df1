"""Where a model's inputs have their batch, and which other places their declared shapes allow."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.data.signature import Input, inputs_of
from lowcast.formats.arrays import Tensors
from lowcast.support.errors import InputError, did_you_mean

GivenAxes = Mapping[str, int | None]
"""What the user says of some inputs: the batch axis, or None for an input that all rows share."""


@dataclass(frozen=True)
class Ports:
    """The batch axis of every input."""

    axes: Mapping[str, int]
    """By input. One that is missing is shared by all rows."""
    declared: int | str
    """The batch as the source declares it: a size, or the name of an open axis."""

    @property
    def is_open(self) -> bool:
        return isinstance(self.declared, str)

    @property
    def size(self) -> int:
        """The batch size at which the source is run."""
        return self.declared if isinstance(self.declared, int) else 1

    def batch_of(self, samples: Sequence[Tensors]) -> Tensors:
        """Join samples into one batch, with the first one's shared inputs."""
        joined = {name: np.concatenate([each[name] for each in samples], axis) for name, axis in self.axes.items()}
        return samples[0] | joined

    def first_rows(self, sample: Tensors, count: int) -> Tensors:
        """Take `count` rows of a sample, starting over if it has too few."""
        return sample | {name: sample[name].take(range(count), axis, mode="wrap") for name, axis in self.axes.items()}

    def with_axes(self, changes: GivenAxes) -> "Ports":
        axes = {**self.axes, **changes}
        return Ports({name: axis for name, axis in axes.items() if axis is not None}, self.declared)


@dataclass(frozen=True)
class Candidate:
    """One dimension of the inputs that may be the batch."""

    declared: int | str
    choices: Mapping[str, Sequence[int | None]]
    """For each input, the axes on which it may have that dimension, the likeliest first. None stands for no axis."""

    @property
    def ports(self) -> Ports:
        """Each input's likeliest axis."""
        return Ports({}, self.declared).with_axes({name: axes[0] for name, axes in self.choices.items()})


def candidates_for(model: ir.Model, given: GivenAxes) -> list[Candidate]:
    """List what could be the batch. An axis that the user gave settles it.

    The usual candidate comes first: the size that most inputs start with. Then come the later axes of that size, and
    the other sizes of the input that has the most axes.
    """
    inputs = {each.name: each for each in inputs_of(model)}
    _check_given(inputs, given)
    for name, axis in given.items():
        if axis is not None:
            return [_candidate(inputs, given, name, axis)]

    shapes = {name: each.shape for name, each in inputs.items() if each.shape and name not in given}
    if not shapes:
        raise InputError("No input of the model has an axis that could be the batch. Export it with one.")
    commonest = Counter(shape[0] for shape in shapes.values()).most_common(1)[0][0]
    leader = next(name for name, shape in shapes.items() if shape[0] == commonest)
    richest = max(shapes, key=lambda name: len(shapes[name]))
    places = [(leader, axis) for axis, size in enumerate(shapes[leader]) if size == commonest]
    places += [(richest, axis) for axis, size in enumerate(shapes[richest]) if size not in (commonest, 0)]
    return [_candidate(inputs, given, name, axis) for name, axis in places]


def leading_axes(model: ir.Model) -> GivenAxes:
    """The usual candidate, as given axes, for a caller whose batch comes first by definition."""
    choices = candidates_for(model, {})[0].choices
    return {name: 0 for name, axes in choices.items() if axes[0] == 0}


def _candidate(inputs: Mapping[str, Input], given: GivenAxes, name: str, axis: int) -> Candidate:
    """The candidate in which the named input has its batch on that axis."""
    declared = (inputs[name].shape or ())[axis]
    settled = {**given, name: axis}
    choices = {
        other: [settled[other]] if other in settled else _possible_axes(each.shape or (), declared)
        for other, each in inputs.items()
    }
    return Candidate(declared, choices)


def _possible_axes(shape: Sequence[int | str], batch: int | str) -> list[int | None]:
    matching = [axis for axis, size in enumerate(shape) if size == batch]
    if len(matching) > 1 and matching[0] > 0:  # such as [3, 1, 1], whose sizes of 1 may be there only to broadcast
        return [*matching, None]
    if matching:
        return [*matching]
    if isinstance(batch, str):  # an exporter may give the same open size another name in each input
        return [None, *(axis for axis, size in enumerate(shape) if isinstance(size, str))]
    return [None]


def _check_given(inputs: Mapping[str, Input], given: GivenAxes) -> None:
    for name, axis in given.items():
        if name not in inputs:
            raise InputError(f"The model has no input '{name}'.{did_you_mean(name, inputs)}")
        if axis is not None and axis not in range(len(inputs[name].shape or ())):
            raise InputError(f"'{name}' is {inputs[name]}, so it has no axis {axis}. Count axes from 0.")
