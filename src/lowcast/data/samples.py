"""Samples from files or from any iterable: read once, checked before long work starts, then streamed."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from lowcast.data.layouts import Labelled as Labelled
from lowcast.data.layouts import samples_at
from lowcast.data.readers import UNNAMED
from lowcast.data.signature import Input, fit, inputs_of
from lowcast.data.spool import Spool
from lowcast.formats.arrays import Array, Tensors
from lowcast.support import progress
from lowcast.support.errors import InputError, one_line, some_of
from lowcast.support.files import PathLike

Sample = Mapping[str, ArrayLike] | Array
DataSource = PathLike | Sample | Iterable[Sample | PathLike]
_LABEL_KEYS = ("label", "labels")
_MOST_MADE_UP = 2**27  # elements of one input
_MOST_AXES = 64  # NumPy's limit
_SUSPICIOUS_BATCH = 8  # rows, from which a lone sample is likely to be a stack of them


class Samples:
    """The user's samples, fitted to a model's inputs and kept in a temporary file."""

    def __init__(
        self,
        source: DataSource | Iterable[Labelled],
        model: ir.Model,
        *,
        state: Collection[str] = (),
        takes_labels: bool = False,
    ) -> None:
        """The inputs named in `state` are fed back by a script, so the samples need not hold them."""
        inputs = [wanted for wanted in inputs_of(model) if wanted.name not in state]
        input_names = {wanted.name for wanted in inputs}
        label_keys = [key for key in _LABEL_KEYS if takes_labels and key not in input_names]
        self.truths: list[Array | None] = []
        """Each sample's right answer, where one is stored beside its inputs."""
        self.labels: list[str] = []
        """What messages call each sample."""
        self._spool = Spool()
        names_seen: set[str] = set()
        notes: dict[str, None] = {}  # an ordered set, since most samples repeat the first one's notes
        for sample in progress.track(_read(source, inputs), "Reading samples"):
            names_seen |= sample.tensors.keys()
            notes |= dict.fromkeys(sample.notes)
            for row, fitted in enumerate(fit(sample.tensors, inputs, sample.label)):
                self.labels.append(f"{sample.label}[{row}]" if row else sample.label)
                self._spool.append(fitted)
            truth = next((sample.tensors[key] for key in label_keys if key in sample.tensors), None)
            self.truths += _shared_out(truth, len(self.labels) - len(self.truths), sample.label)
        if not self.labels:
            raise InputError("The data holds no samples. Give at least one.")

        self.notes = list(notes)
        if unused := names_seen - input_names - {*UNNAMED, *label_keys}:
            self.notes.append(f"Ignored in the samples, as not inputs: {some_of(sorted(unused), 8)}.")
        if len(self) == 1 and (length := _open_batch_size(self[0], inputs)) >= _SUSPICIOUS_BATCH:
            self.notes.append(
                f"The data fits the model as it is, so it is one sample with a first axis of {length}. "
                f"If it is {length} samples, add an axis after that one: array[:, None]."
            )

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: int) -> Tensors:
        return self._spool[index]

    def __iter__(self) -> Iterator[Tensors]:
        return iter(self._spool)


def made_up_sample(model: ir.Model, extent: int) -> Tensors:
    """Make up plausible inputs for a model. An open first axis gets size 1, and other open axes get `extent`."""
    random = np.random.default_rng(0)
    sample = {}
    for wanted in inputs_of(model):
        shape = [size if isinstance(size, int) else extent for size in wanted.shape or ()]
        if wanted.shape and isinstance(wanted.shape[0], str):
            shape[0] = 1
        if math.prod(shape) > _MOST_MADE_UP or len(shape) > _MOST_AXES:
            raise InputError(
                f"The input '{wanted.name}' ({wanted}) is too large to make up. Give a sample with --data."
            )
        contents = random.standard_normal(shape) if "float" in wanted.dtype.name else np.ones(shape)
        sample[wanted.name] = np.asarray(contents).astype(wanted.dtype)
    return sample


def _shared_out(truth: Array | None, count: int, label: str) -> list[Array | None]:
    """Give each of the samples that were stacked in one file its part of that file's labels."""
    if truth is None or count == 1:
        return [truth] * count
    if truth.ndim == 0 or len(truth) % count:
        raise InputError(f"{label} holds {count} samples, which its {truth.size} labels do not fit. Give one for each.")
    return [part[0] if len(part) == 1 else part for part in np.split(truth, count)]


def _open_batch_size(sample: Tensors, inputs: list[Input]) -> int:
    """Return the size that all open first axes share, or 0. Along those, stacked samples look like one batch."""
    sizes = {
        len(sample[wanted.name])
        for wanted in inputs
        if wanted.shape and len(wanted.shape) > 1 and isinstance(wanted.shape[0], str)
    }
    return sizes.pop() if len(sizes) == 1 else 0


def _read(source: object, inputs: list[Input]) -> Iterator[Labelled]:
    if isinstance(source, str | os.PathLike | Mapping | np.ndarray):
        source = [source]
    if not isinstance(source, Iterable):
        raise InputError(f"Expected a path, a dict of arrays or an iterable of them as data, not {type(source)}.")
    for index, item in enumerate(source):
        if isinstance(item, str | os.PathLike):
            yield from samples_at(item, inputs)
        elif isinstance(item, Labelled):
            yield item
        else:
            label = f"sample {index}"
            yield Labelled(label, _as_tensors(item, label))


def _as_tensors(item: Any, label: str) -> Tensors:
    try:
        if isinstance(item, Mapping):
            return {str(name): np.asarray(array) for name, array in item.items()}
        return {"": np.asarray(item)}
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{label} is not an array or a dict of arrays by input name: {one_line(error)}") from error
