"""Read a config's calibration archives as samples for the float model.

Each input has a dataset of its own, and one file from each makes a row: those of one name, or else those at one place
in the order of their names. A sample is one row, or as many as a model with a fixed batch takes.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lowcast.data.archives import files_in, unpacked
from lowcast.data.headerless import read_raw
from lowcast.data.images import IMAGE_SUFFIXES, read_pixels
from lowcast.data.pickles import read_numpy_objects
from lowcast.data.readers import read_tensors
from lowcast.data.samples import Labelled, Samples
from lowcast.data.signature import Input
from lowcast.extensions.pulsar2.binding import Request, by_tensor
from lowcast.extensions.pulsar2.processors import Stage, per_channel
from lowcast.extensions.pulsar2.schema import CALIBRATION_SIZE, InputConfig
from lowcast.formats.arrays import Array
from lowcast.support.errors import InputError, some_of

_SUFFIXES = {"Image": IMAGE_SUFFIXES, "Numpy": (".npy",), "NumpyObject": (".npy",), "Binary": (".bin", ".raw")}


class Calibration(NamedTuple):
    samples: Samples
    notes: list[str]


def placeholders(request: Request) -> list[str]:
    """Return the datasets that a QuantONNX config names but that are not here. Such a model brings its own scales."""
    if request.config.model_type != "QuantONNX":
        return []
    named = dict.fromkeys(entry.calibration_dataset for entry in request.config.quant.input_configs)
    return [name for name in named if not request.finds(name)]


def read_calibration(request: Request, stages: Mapping[str, Stage], model: ir.Model) -> Calibration:
    """Unpack the datasets and read them as samples for the model, up to the least calibration_size."""
    entries = by_tensor(request.config.quant.input_configs, stages, "quant.input_configs", "input")
    for name in stages:
        if name not in entries:
            raise InputError(f"quant.input_configs has no entry for the input '{name}'. Add one, or one for DEFAULT.")
    with ExitStack() as stack:
        paths = {entry.calibration_dataset: request.locate(entry.calibration_dataset) for entry in entries.values()}
        folders = {name: stack.enter_context(unpacked(path)) for name, path in paths.items()}
        datasets = [_Dataset(each, stages[name], folders[each.calibration_dataset]) for name, each in entries.items()]
        rows, notes = _paired(datasets)
        sizes = [entry.calibration_size or CALIBRATION_SIZE for entry in entries.values()]
        limit = min((size for size in sizes if size > 0), default=len(rows))
        samples = Samples(_batched(datasets, rows[:limit]), model)
    return Calibration(samples, notes)


def folder_samples(folder: Path, ports: list[Input]) -> Iterator[Labelled]:
    """Yield a sample from the folder, or from each of its subfolders, which holds a file named after each input."""
    files = files_in(folder)
    for parent in dict.fromkeys(file.parent for file in files):
        by_stem = {file.stem: file for file in files if file.parent == parent and file.suffix in (".bin", ".npy")}
        arrays = {}
        for port in ports:
            file = by_stem.get(re.sub(r"[^A-Za-z0-9_-]", "_", port.name)) or by_stem.get(port.name)
            if file is None:
                raise InputError(f"{parent} has no file for the input '{port.name}'. Name a .bin or .npy after it.")
            arrays[port.name] = _read_array(file, port)
        yield Labelled(str(parent), arrays)


@dataclass(frozen=True)
class _Dataset:
    """One input's calibration files, unpacked into a folder."""

    entry: InputConfig
    stage: Stage
    folder: Path

    def files(self) -> list[Path]:
        """Return the files of the entry's format, of which there must be some."""
        wanted = self.entry.calibration_format
        everything = files_in(self.folder)
        if files := [file for file in everything if file.suffix.lower() in _SUFFIXES[wanted]]:
            return files
        present = {file.suffix.lower() for file in everything}
        fitting = [name for name, suffixes in _SUFFIXES.items() if present.intersection(suffixes)]
        remedy = f"Set calibration_format to {fitting[0]}." if fitting else "Pack it again."
        raise InputError(f"{self.entry.calibration_dataset} holds no file of the format {wanted}. {remedy}")

    def name_of(self, file: Path) -> str:
        return str(Path(self.entry.calibration_dataset, file.relative_to(self.folder)))

    def files_per_sample(self, first: Path) -> int:
        """A model with a fixed batch takes that many files of one row at a time."""
        return self.stage.fixed_batch if self.read([first]).shape[:1] == (1,) else 1

    def read(self, files: list[Path]) -> Array:
        """Return the files as one batch if each holds a single row, or else the first of them."""
        try:
            arrays = [self._read(file) for file in files[: self.stage.fixed_batch]]
        except InputError as error:  # it names a temporary folder
            raise InputError(str(error).replace(str(self.folder), self.entry.calibration_dataset)) from error
        one_row = (1, *arrays[0].shape[1:])
        if len(arrays) > 1 and all(array.shape == one_row for array in arrays):
            return np.concatenate(arrays)
        return arrays[0]

    def _read(self, file: Path) -> Array:
        entry = self.entry
        port = self.stage.port
        if entry.calibration_format == "NumpyObject":
            if port.name not in (held := read_numpy_objects(file)):
                raise InputError(f"{file} has no entry '{port.name}'; it holds {', '.join(held) or 'nothing'}.")
            return held[port.name]
        if entry.calibration_format != "Image":
            return _read_array(file, port)
        size = self.stage.image_size()
        pixels = _stretched(read_pixels(file, self.stage.colours, ignore_alpha=True), size)[None]
        mean = per_channel(entry.calibration_mean, 0, pixels.shape[3], "calibration_mean")
        std = per_channel(entry.calibration_std, 1, pixels.shape[3], "calibration_std")
        return np.asarray(np.moveaxis((pixels - mean) / std, 3, self.stage.channel_axis), port.dtype)


def _stretched(pixels: Array, size: tuple[int, int]) -> Array:
    """Resize an image in HWC by OpenCV's bilinear rule, which the board follows.

    A new pixel mixes only the four nearest. Pillow would average over all that it covers, and so narrow the ranges.
    """
    for axis, new in enumerate(size):
        old = pixels.shape[axis]
        centres = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
        before = centres.astype(int)
        after = np.minimum(before + 1, old - 1)
        share = np.expand_dims(centres - before, [other for other in range(3) if other != axis])
        pixels = pixels.take(before, axis) * (1 - share) + pixels.take(after, axis) * share
    return np.floor(pixels + 0.5).astype(np.uint8)


class _Paired(NamedTuple):
    rows: list[list[Path]]
    """Each has one file from every dataset."""
    notes: list[str]


def _paired(datasets: list[_Dataset]) -> _Paired:
    """Pair the files by name if the datasets have names in common and repeat none, and otherwise by order."""
    listings = [dataset.files() for dataset in datasets]
    if all(files == listings[0] for files in listings):
        return _Paired([[file] * len(listings) for file in listings[0]], [])
    by_stem = [{file.stem: file for file in files} for files in listings]
    shared = [stem for stem in by_stem[0] if all(stem in each for each in by_stem)]
    if not shared or list(map(len, by_stem)) != list(map(len, listings)):
        return _paired_by_order(datasets, listings)
    notes = []
    if unmatched := len(set().union(*by_stem)) - len(shared):
        notes.append(f"{unmatched} calibration file names are not in every input's dataset, and were left out.")
    return _Paired([[each[stem] for each in by_stem] for stem in shared], notes)


def _paired_by_order(datasets: list[_Dataset], listings: list[list[Path]]) -> _Paired:
    if len(set(map(len, listings))) > 1:
        counts = (f"{len(files)} for '{each.stage.port.name}'" for each, files in zip(datasets, listings, strict=True))
        raise InputError(
            f"The calibration files do not pair by name, and their counts differ: {', '.join(counts)}. "
            "Give each input as many files, or give the files of one sample the same name."
        )
    rows = [list(row) for row in zip(*listings, strict=True)]
    first = some_of(dataset.name_of(file) for dataset, file in zip(datasets, rows[0], strict=True))
    return _Paired(rows, [f"The calibration files were paired by the order of their names, starting with {first}."])


def _batched(datasets: list[_Dataset], rows: list[list[Path]]) -> Iterator[Labelled]:
    """Read the rows as samples. A last batch that falls short is filled up from the first rows."""
    batch = max(dataset.files_per_sample(file) for dataset, file in zip(datasets, rows[0], strict=True))
    for start in range(0, len(rows), batch):
        chosen = [rows[index % len(rows)] for index in range(start, start + batch)]
        arrays = {each.stage.port.name: each.read([row[at] for row in chosen]) for at, each in enumerate(datasets)}
        names = dict.fromkeys(each.name_of(file) for row in chosen for each, file in zip(datasets, row, strict=True))
        yield Labelled(some_of(names), arrays)


def _read_array(path: Path, port: Input) -> Array:
    if path.suffix.lower() == ".npy":
        return np.array(read_tensors(path)[""])
    if port.shape and len(port.shape) > 1 and all(isinstance(size, int) for size in port.shape):
        port = replace(port, shape=("rows", *port.shape[1:]))  # a file may hold a whole fixed batch, or one row of it
    return read_raw(path, port).array
