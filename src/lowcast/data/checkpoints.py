"""Checkpoints are named tensors from the middle of a run. Save them from NumPy or PyTorch code, and read anyone's.

lowcast's own are a folder of .npy files with a manifest that gives their names, types and order. Other tools' are
files of arrays in any format that `readers` knows, whose names and order follow from the files' names.
"""

import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from lowcast.data.archives import files_in, is_archive, unpacked
from lowcast.data.polygraphy import is_polygraphy
from lowcast.data.readers import UNNAMED, holds_arrays, numbered, read_runs, read_tensors, tensor_files
from lowcast.data.writers import storable
from lowcast.formats.arrays import Array, Tensors, is_numeric
from lowcast.support.claims import Claims
from lowcast.support.errors import InputError, RunError, did_you_mean
from lowcast.support.files import PathLike, atomic, note_input, read_text, write_text

VERSION = 1
MANIFEST = "checkpoints.jsonl"
_PYPTO_STEM = re.compile(r"(?P<name>.*)_(?P<time>\d{10,})")


class _Entry(NamedTuple):
    """One line of the manifest."""

    name: str
    file: str
    dtype: str


class Checkpoints:
    """Saves tensors into a folder, in order. A name that is saved again, as in a loop, gets #2, #3 and so on."""

    def __init__(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """`overwrite` replaces checkpoints that were saved there before. Other files are never touched."""
        self._folder = Path(folder)
        self._counts = Counter[str]()
        Claims().check(self._folder, folder=True)
        has_checkpoints = (self._folder / MANIFEST).exists()
        if has_checkpoints and overwrite:
            for entry in _read_manifest(self._folder):
                (self._folder / entry.file).unlink(missing_ok=True)
        elif self._folder.exists() and any(self._folder.iterdir()):
            alternative = ", or pass overwrite=True" if has_checkpoints else ""
            raise InputError(f"{folder} is not empty. Choose a new folder{alternative}.")
        write_text(self._folder / MANIFEST, json.dumps({"version": VERSION}) + "\n")

    def save(self, name: str, tensor: Any) -> None:
        """Save anything that NumPy can convert, or a PyTorch tensor on any device."""
        array = _as_array(tensor)
        if not is_numeric(array):
            raise InputError(f"The checkpoint '{name}' must be an array of real numbers, not {type(tensor).__name__}.")
        file = f"{self._counts.total():04}_{re.sub(r'[^A-Za-z0-9.-]+', '_', name)[:80]}.npy"
        with atomic(self._folder / file) as stream:
            np.save(stream, storable(array), allow_pickle=False)
        self._counts[name] += 1
        if self._counts[name] > 1:
            name += f"#{self._counts[name]}"
        try:
            with (self._folder / MANIFEST).open("a") as manifest:
                print(json.dumps(_Entry(name, file, array.dtype.name)._asdict()), file=manifest)
        except OSError as error:
            raise RunError(f"Cannot write {self._folder / MANIFEST}: {error.strerror}.") from error

    @contextmanager
    def watch(self, module: Any, names: str = "*") -> Iterator[None]:
        """Within the block, save the results of a PyTorch module and of those submodules whose names match a glob."""
        chosen = [(name, each) for name, each in module.named_modules() if not name or fnmatchcase(name, names)]
        if names != "*" and len(chosen) == 1:
            hint = did_you_mean(names, (name for name, _ in module.named_modules()))
            warnings.warn(f"No submodule is named '{names}', so only the output is saved.{hint}", stacklevel=3)
        hooks = [each.register_forward_hook(partial(self._hook, name or "output")) for name, each in chosen]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _hook(self, name: str, module: Any, inputs: Any, result: Any) -> None:
        if hasattr(result, "shape"):
            self.save(name, result)
        elif isinstance(result, Mapping | tuple | list):
            members = result.items() if isinstance(result, Mapping) else enumerate(result)
            for key, member in members:
                self._hook(f"{name}.{key}", module, inputs, member)


def holds_tensors(source: object) -> bool:
    """Tell whether an argument is checkpoints rather than a model, which may also end in .pb."""
    if isinstance(source, str | Path):
        path = Path(source)
        return path.is_dir() or is_archive(path) or (holds_arrays(path) and path.suffix.lower() != ".pb")
    return isinstance(source, Mapping)


def read_checkpoints(source: PathLike | Mapping[str, Any]) -> Tensors:
    """Read one run's tensors in the order in which they were saved, as far as a manifest or the files' names tell."""
    if isinstance(source, Mapping):
        return {str(name): _as_array(tensor) for name, tensor in source.items()}
    path = Path(source)
    if is_archive(path):
        with unpacked(path) as folder:
            return _in_memory(_unwrapped(folder))
    if (path / MANIFEST).exists():
        return {entry.name: _restored(path, entry) for entry in _read_manifest(path)}
    found = numbered(
        (default_name if name in UNNAMED else name, array)
        for file, default_name in _names_in_order(tensor_files(path)).items()
        for name, array in read_tensors(file).items()
    )
    if not found:
        raise InputError(f"{path} holds no tensors.")
    return found


def checkpoint_runs(path: Path, samples: int) -> list[Path | Tensors]:
    """Split a file, a folder or an archive into one source for `read_checkpoints` for each sample that it covers."""
    if is_archive(path):
        with unpacked(path) as folder:
            return [_in_memory(run) for run in checkpoint_runs(_unwrapped(folder), samples)]
    below = files_in(path) if path.is_dir() else []
    for file in filter(holds_arrays, below):  # now, since each run is read only when its turn comes
        note_input(file)
    if (path / MANIFEST).exists():
        return [path]
    subfolders = dict.fromkeys(file.relative_to(path).parts[0] for file in below if file.parent != path)
    if folder_per_run := [path / name for name in subfolders if not name.startswith("_")]:
        return list(folder_per_run)
    files = tensor_files(path)
    if all(map(is_polygraphy, files)):
        return [run for file in files for run in read_runs(file)]
    differ_only_in_number = len({file.stem.rstrip("0123456789") for file in files}) == 1
    if differ_only_in_number and (len(files) == samples or files[0].suffix == ".npz"):
        return list(files)
    return [path]


def _as_array(tensor: Any) -> Array:
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu()
    narrow = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    return np.asarray(tensor.numpy() if narrow is None else tensor.float().numpy().astype(narrow))


def _names_in_order(files: list[Path]) -> dict[Path, str]:
    """Give each file the name for a tensor in it that has none. PyPTO adds the time to each, which gives the order."""
    stamps = {}
    for file in files:
        stamp = _PYPTO_STEM.fullmatch(file.stem)
        if stamp is None or file.suffix != ".data":
            return {each: each.stem for each in files}
        stamps[file] = stamp
    return {file: stamps[file]["name"] for file in sorted(files, key=lambda file: int(stamps[file]["time"]))}


def _unwrapped(folder: Path) -> Path:
    """Find the folder that holds the tensors. An archive often has one folder at its top, with the rest inside."""
    parents = [file.parent for file in files_in(folder) if holds_arrays(file)]
    return Path(os.path.commonpath(parents)) if parents else folder


def _in_memory(source: Path | Tensors) -> Tensors:
    """Copy the arrays, which may be mapped from temporary files."""
    return {name: np.array(array) for name, array in read_checkpoints(source).items()}


def _read_manifest(folder: Path) -> list[_Entry]:
    path = folder / MANIFEST
    lines = [line for line in read_text(path, "manifest").splitlines() if line.strip()]
    try:
        header, *rows = map(json.loads, lines)
        version = header["version"]
        if version != VERSION:
            raise InputError(f"{path} has version {version!r}; this lowcast reads {VERSION}. Upgrade lowcast.")
        entries = [_Entry(row["name"], row["file"], row["dtype"]) for row in rows]
        for entry in entries:
            if not all(isinstance(field, str) for field in entry) or Path(entry.file).name != entry.file:
                raise ValueError(entry)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged. Save the checkpoints again, or remove it to go by file names.") from error
    return entries


def _restored(folder: Path, entry: _Entry) -> Array:
    """Read a checkpoint, and give it back its type if that is one which .npy files lack, such as bfloat16."""
    array = next(iter(read_tensors(folder / entry.file).values()))
    narrow = getattr(ml_dtypes, entry.dtype, None) if "float" in entry.dtype else None
    return array if narrow is None else array.astype(narrow)
