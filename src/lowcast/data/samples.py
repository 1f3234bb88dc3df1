"""Samples from files or from any iterable: read once, checked before long work starts, then streamed."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from lowcast.data.layouts import samples_at
from lowcast.data.signature import Input, fit, inputs_of
from lowcast.data.spool import Spool
from lowcast.formats.arrays import Array, Tensors
from lowcast.support import progress
from lowcast.support.errors import InputError, one_line, some_of
from lowcast.support.files import PathLike

Sample = Mapping[str, ArrayLike] | Array
DataSource = PathLike | Sample | Iterable[Sample | PathLike]
_MOST_MADE_UP = 2**27  # elements of one input


class Labelled(NamedTuple):
    """A sample from a reader that knows what to call it."""

    label: str
    tensors: Tensors


class Samples:
    def __init__(self, source: DataSource | Iterable[Labelled], model: ir.Model) -> None:
        inputs = inputs_of(model)
        self.labels: list[str] = []
        """What messages call each sample."""
        self._spool = Spool()
        unused, notes = set[str](), list[str]()
        for label, sample in progress.track(_each(source, inputs, notes), "Reading samples"):
            unused |= sample.keys() - {wanted.name for wanted in inputs} - {"", "arr_0"}
            for row, fitted in enumerate(fit(sample, inputs, label)):
                self.labels.append(f"{label}[{row}]" if row else label)
                self._spool.append(fitted)
        if not self.labels:
            raise InputError("The data holds no samples. Give at least one.")
        notes += [f"Ignored in the samples, as not inputs: {some_of(sorted(unused), 8)}."] if unused else []
        self.notes = list(dict.fromkeys([*notes, *(_one_batch(self[0], inputs) if len(self) == 1 else ())]))

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: int) -> Tensors:
        return self._spool[index]

    def __iter__(self) -> Iterator[Tensors]:
        return iter(self._spool)


def made_up_sample(model: ir.Model, extent: int) -> Tensors:
    """Plausible inputs for a model: an open first axis gets size 1, and other open axes `extent`."""
    random = np.random.default_rng(0)
    sample = {}
    for wanted in inputs_of(model):
        shape = [
            size if isinstance(size, int) else extent if axis else 1 for axis, size in enumerate(wanted.shape or ())
        ]
        if math.prod(shape) > _MOST_MADE_UP or len(shape) > 64:
            raise InputError(
                f"The input '{wanted.name}' ({wanted}) is too large to make up. Give a sample with --data."
            )
        contents = random.standard_normal(shape) if "float" in wanted.dtype.name else np.ones(shape)
        sample[wanted.name] = np.asarray(contents).astype(wanted.dtype)
    return sample


def _one_batch(sample: Tensors, inputs: list[Input]) -> Iterator[str]:
    """Along an open first axis, samples that were stacked cannot be told from a batch or a sequence."""
    lengths = {
        len(sample[each.name]) for each in inputs if each.shape and each.shape[1:] and isinstance(each.shape[0], str)
    }
    if len(lengths) == 1 and (length := lengths.pop()) >= 8:
        yield (
            f"The data fits the model as it is, so it is one sample with a first axis of {length}. "
            f"If it is {length} samples, add an axis after that one: array[:, None]."
        )


def _each(source: object, inputs: list[Input], notes: list[str]) -> Iterator[tuple[str, Tensors]]:
    single = isinstance(source, str | os.PathLike | Mapping | np.ndarray)
    if not single and not isinstance(source, Iterable):
        raise InputError(f"Expected a path, a dict of arrays or an iterable of them as data, not {type(source)}.")
    items: Any = [source] if single else source
    for index, item in enumerate(items):
        if isinstance(item, str | os.PathLike):
            yield from samples_at(item, inputs, notes)
        elif isinstance(item, Labelled):
            yield item
        else:
            yield f"sample {index}", _as_tensors(item, f"sample {index}")


def _as_tensors(item: Any, label: str) -> Tensors:
    try:
        if isinstance(item, Mapping):
            return {str(name): np.asarray(array) for name, array in item.items()}
        return {"": np.asarray(item)}
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{label} is not an array or a dict of arrays by input name: {one_line(error)}") from error
