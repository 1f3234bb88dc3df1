"""Samples from files or from any iterable: read once, checked before long work starts, then streamed."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from lowcast import progress
from lowcast.data.readers import read_tensors, tensor_files
from lowcast.data.signature import fit, inputs_of
from lowcast.data.spool import Spool
from lowcast.errors import InputError, one_line
from lowcast.files import PathLike
from lowcast.numerics.arrays import Array, Tensors

Sample = Mapping[str, ArrayLike] | Array
DataSource = PathLike | Sample | Iterable[Sample | PathLike]


class Samples:
    def __init__(self, source: DataSource, model: ir.Model) -> None:
        inputs = inputs_of(model)
        self.labels: list[str] = []
        """What messages call each sample."""
        self._spool = Spool()
        unused: set[str] = set()
        for label, sample in progress.track(_each(source), "Reading samples"):
            unused |= sample.keys() - {wanted.name for wanted in inputs} - {"", "arr_0"}
            for row, fitted in enumerate(fit(sample, inputs, label)):
                self.labels.append(f"{label}[{row}]" if row else label)
                self._spool.append(fitted)
        if not self.labels:
            raise InputError("The data holds no samples. Give at least one.")
        self.notes = [f"Ignored in the samples, as not inputs: {', '.join(sorted(unused))}."] if unused else []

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
        contents = random.standard_normal(shape) if "float" in wanted.dtype.name else np.ones(shape)
        sample[wanted.name] = np.asarray(contents).astype(wanted.dtype)
    return sample


def _each(source: DataSource) -> Iterator[tuple[str, Tensors]]:
    single = isinstance(source, str | os.PathLike | Mapping | np.ndarray)
    if not single and not isinstance(source, Iterable):
        raise InputError(f"Expected a path, a dict of arrays or an iterable of them as data, not {type(source)}.")
    items: Any = [source] if single else source
    for index, item in enumerate(items):
        if isinstance(item, str | os.PathLike):
            yield from ((str(file), read_tensors(file)) for file in tensor_files(Path(item)))
        else:
            yield f"sample {index}", _as_tensors(item, f"sample {index}")


def _as_tensors(item: Any, label: str) -> Tensors:
    try:
        if isinstance(item, Mapping):
            return {str(name): np.asarray(array) for name, array in item.items()}
        return {"": np.asarray(item)}
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{label} is not an array or a dict of arrays by input name: {one_line(error)}") from error
