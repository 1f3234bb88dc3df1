"""Calibration archives as samples for the float model. Files of one name in several archives make one sample."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lowcast.data.archives import files_in, unpacked
from lowcast.data.headerless import read_raw
from lowcast.data.images import IMAGE_SUFFIXES, read_pixels
from lowcast.data.pickles import read_numpy_objects
from lowcast.data.readers import read_tensors
from lowcast.data.samples import Labelled
from lowcast.data.signature import Input
from lowcast.extensions.pulsar2.binding import Request, by_tensor
from lowcast.extensions.pulsar2.processors import Stage, per_channel
from lowcast.extensions.pulsar2.schema import InputConfig
from lowcast.formats.arrays import Array
from lowcast.support.errors import InputError, some_of

_SUFFIXES = {"Image": IMAGE_SUFFIXES, "Numpy": (".npy",), "NumpyObject": (".npy",), "Binary": (".bin", ".raw")}


def calibration_samples(request: Request, stages: Mapping[str, Stage], notes: list[str]) -> Iterator[Labelled]:
    entries = by_tensor(request.config.quant.input_configs, stages, "quant.input_configs", "input")
    for name in (name for name in stages if name not in entries):
        raise InputError(f"quant.input_configs has no entry for the input '{name}'. Add one, or one for DEFAULT.")
    with ExitStack() as stack:
        paths = {entry.calibration_dataset: request.locate(entry.calibration_dataset) for entry in entries.values()}
        folders = {name: stack.enter_context(unpacked(path)) for name, path in paths.items()}
        sets = [_Dataset(entry, stages[name], folders[entry.calibration_dataset]) for name, entry in entries.items()]
        files = _matched(sets, notes)
        limits = [entry.calibration_size for entry in entries.values() if entry.calibration_size > 0]
        files = files[: min(limits, default=len(files))]
        rows = max(each.files_per_sample(file) for each, file in zip(sets, files[0], strict=True))
        for start in range(0, len(files), rows):
            chosen = [files[(start + row) % len(files)] for row in range(rows)]
            arrays = {each.stage.port.name: each.read([row[at] for row in chosen]) for at, each in enumerate(sets)}
            names = dict.fromkeys(each.name_of(file) for row in chosen for each, file in zip(sets, row, strict=True))
            yield Labelled(some_of(names), arrays)


def folder_samples(folder: Path, ports: list[Input]) -> Iterator[Labelled]:
    """From one file for each input, named after it, in the folder or in each of its subfolders."""
    files = files_in(folder)
    for parent in dict.fromkeys(file.parent for file in files):
        here = {file.stem: file for file in files if file.parent == parent and file.suffix in (".bin", ".npy")}
        found = {port: here.get(re.sub(r"[^A-Za-z0-9_-]", "_", port.name), here.get(port.name)) for port in ports}
        for port in (port for port in ports if found[port] is None):
            raise InputError(f"{parent} has no file for the input '{port.name}'. Name a .bin or .npy after it.")
        yield Labelled(str(parent), {port.name: _read_array(file, port) for port, file in found.items() if file})


@dataclass(frozen=True)
class _Dataset:
    entry: InputConfig
    stage: Stage
    folder: Path

    def files(self) -> list[Path]:
        kind, everything = self.entry.calibration_format, files_in(self.folder)
        if not (files := [file for file in everything if file.suffix.lower() in _SUFFIXES[kind]]):
            fitting = [key for key, ends in _SUFFIXES.items() if any(f.suffix.lower() in ends for f in everything)]
            remedy = f"Set calibration_format to {fitting[0]}." if fitting else "Pack it again."
            raise InputError(f"{self.entry.calibration_dataset} holds no file of the format {kind}. {remedy}")
        return files

    def name_of(self, file: Path) -> str:
        return str(Path(self.entry.calibration_dataset, file.relative_to(self.folder)))

    def files_per_sample(self, first: Path) -> int:
        """A model with a fixed batch takes that many files of one row at a time."""
        return self.stage.fixed_batch if self.read([first]).shape[:1] == (1,) else 1

    def read(self, files: list[Path]) -> Array:
        try:
            arrays = [self._read(file) for file in files[: self.stage.fixed_batch]]
            return (
                np.concatenate(arrays)
                if arrays[1:] and {x.shape for x in arrays} == {(1, *arrays[0].shape[1:])}
                else arrays[0]
            )
        except InputError as error:  # it names a temporary folder
            raise InputError(str(error).replace(str(self.folder), self.entry.calibration_dataset)) from error

    def _read(self, file: Path) -> Array:
        entry, stage, port = self.entry, self.stage, self.stage.port
        if entry.calibration_format == "NumpyObject":
            if port.name not in (held := read_numpy_objects(file)):
                raise InputError(f"{file} has no entry '{port.name}'; it holds {', '.join(held) or 'nothing'}.")
            return held[port.name]
        if entry.calibration_format != "Image":
            return _read_array(file, port)
        pixels = read_pixels(file, stage.image_size(), stage.colours)[None]
        mean = per_channel(entry.calibration_mean, 0, pixels.shape[3], "calibration_mean")
        pixels = (pixels - mean) / per_channel(entry.calibration_std, 1, pixels.shape[3], "calibration_std")
        return np.asarray(np.moveaxis(pixels, 3, stage.channel_axis), port.dtype)


def _matched(sets: list[_Dataset], notes: list[str]) -> list[tuple[Path, ...]]:
    if len(sets) == 1:
        return [(file,) for file in sets[0].files()]
    by_stem = [{file.stem: file for file in each.files()} for each in sets]
    for each, files in zip(sets, by_stem, strict=True):
        if len(files) < len(each.files()):
            raise InputError(f"{each.entry.calibration_dataset} has two files of one name, so samples are ambiguous.")
    if not (stems := [stem for stem in by_stem[0] if all(stem in files for files in by_stem)]):
        raise InputError("The calibration datasets share no file name. Give the files of one sample the same name.")
    if lone := len({stem for files in by_stem for stem in files}) - len(stems):
        notes.append(f"{lone} calibration file names are not in every input's dataset, and were left out.")
    return [tuple(files[stem] for files in by_stem) for stem in stems]


def _read_array(path: Path, port: Input) -> Array:
    if path.suffix.lower() == ".npy":
        return np.array(read_tensors(path)[""])
    # A file may hold a whole fixed batch, or one row of it.
    rows = port.shape and len(port.shape) > 1 and all(isinstance(size, int) for size in port.shape)
    return read_raw(path, replace(port, shape=("rows", *port.shape[1:])) if rows and port.shape else port, [])
