"""Named tensors from the middle of a run: save them from NumPy or PyTorch code, and read anyone's."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from lowcast.data.archives import files_in, is_archive, unpacked
from lowcast.data.polygraphy import is_polygraphy
from lowcast.data.readers import holds_arrays, numbered, read_runs, read_tensors, tensor_files
from lowcast.data.writers import storable
from lowcast.formats.arrays import Array, Tensors, is_numeric
from lowcast.support.errors import InputError, RunError
from lowcast.support.files import PathLike, atomic, check_writable, read_text, write_text

VERSION = 1
MANIFEST = "checkpoints.jsonl"


class Checkpoints:
    """Saves tensors into a folder, in order. A name that is saved again, as in a loop, gets #2, #3 and so on."""

    def __init__(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """`overwrite` replaces checkpoints that were saved there before. Other files are never touched."""
        self._folder, self._counts = Path(folder), Counter[str]()
        check_writable(self._folder, folder=True)
        ours = (self._folder / MANIFEST).exists()
        if ours and overwrite:
            for entry in _entries(self._folder):
                (self._folder / entry["file"]).unlink(missing_ok=True)
        elif self._folder.exists() and any(self._folder.iterdir()):
            raise InputError(f"{folder} is not empty. Choose a new folder{', or pass overwrite=True' if ours else ''}.")
        write_text(self._folder / MANIFEST, json.dumps({"version": VERSION}) + "\n")

    def save(self, name: str, tensor: Any) -> None:
        """Takes whatever NumPy can convert, and PyTorch tensors on any device."""
        array = _as_array(tensor)
        if not is_numeric(array):
            raise InputError(f"The checkpoint '{name}' must be an array of real numbers, not {type(tensor).__name__}.")
        file = f"{self._counts.total():04}_{re.sub(r'[^A-Za-z0-9.-]+', '_', name)[:80]}.npy"
        with atomic(self._folder / file) as stream:
            np.save(stream, storable(array), allow_pickle=False)
        self._counts[name] += 1
        name += f"#{self._counts[name]}" if self._counts[name] > 1 else ""
        try:
            with (self._folder / MANIFEST).open("a") as manifest:
                print(json.dumps({"name": name, "file": file, "dtype": array.dtype.name}), file=manifest)
        except OSError as error:
            raise RunError(f"Cannot write {self._folder / MANIFEST}: {error.strerror}.") from error

    @contextmanager
    def watch(self, module: Any, names: str = "*") -> Iterator[None]:
        """Within the block, save the results of a PyTorch module and of those submodules whose names match a glob."""
        chosen = [(name, each) for name, each in module.named_modules() if not name or fnmatchcase(name, names)]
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
            for key, each in result.items() if isinstance(result, Mapping) else enumerate(result):
                self._hook(f"{name}.{key}", module, inputs, each)


def _as_array(tensor: Any) -> Array:
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu()
    narrow = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    return np.asarray(tensor.numpy() if narrow is None else tensor.float().numpy().astype(narrow))


def holds_tensors(source: object) -> bool:
    """Whether an argument is checkpoints rather than a model, which may also end in .pb."""
    if isinstance(source, str | Path):
        path = Path(source)
        return path.is_dir() or is_archive(path) or (holds_arrays(path) and path.suffix.lower() != ".pb")
    return isinstance(source, Mapping)


def read_checkpoints(source: PathLike | Mapping[str, Any]) -> Tensors:
    """In the order in which they were saved, as far as a manifest or the files' names tell."""
    if isinstance(source, Mapping):
        return {str(name): _as_array(tensor) for name, tensor in source.items()}
    if is_archive(path := Path(source)):
        with unpacked(path) as folder:
            return _in_memory(_unwrapped(folder))
    if (path / MANIFEST).exists():
        return {entry["name"]: _restored(path, entry) for entry in _entries(path)}
    files = tensor_files(path)
    stamps = [re.fullmatch(r"(.*)_(\d{10,})", file.stem) if file.suffix == ".data" else None for file in files]
    if all(stamps):  # PyPTO adds the time to each name
        files = sorted(files, key=lambda file: int(file.stem.rpartition("_")[2]))
    found = numbered(
        (key if key not in ("", "arr_0") else file.stem.rpartition("_")[0] if all(stamps) else file.stem, array)
        for file in files
        for key, array in read_tensors(file).items()
    )
    if not found:
        raise InputError(f"{path} holds no tensors.")
    return found


def checkpoint_runs(path: Path, samples: int) -> list[Path | Tensors]:
    """What `read_checkpoints` takes, for each of the samples that a file, a folder or an archive covers."""
    if is_archive(path):
        with unpacked(path) as folder:
            return [_in_memory(run) for run in checkpoint_runs(_unwrapped(folder), samples)]
    if (path / MANIFEST).exists():
        return [path]
    below = [file.relative_to(path).parts for file in files_in(path)] if path.is_dir() else []
    if folders := dict.fromkeys(path / parts[0] for parts in below if parts[1:] and not parts[0].startswith("_")):
        return list(folders)
    files = tensor_files(path)
    if all(map(is_polygraphy, files)):
        return [run for file in files for run in read_runs(file)]
    counted = len({file.stem.rstrip("0123456789") for file in files}) == 1
    return list(files) if counted and (len(files) == samples or files[0].suffix == ".npz") else [path]


def _unwrapped(folder: Path) -> Path:
    """Archives often hold one folder, which holds the rest."""
    return Path(os.path.commonpath([file.parent for file in files_in(folder) if holds_arrays(file)] or [folder]))


def _in_memory(source: Path | Tensors) -> Tensors:
    return {name: np.array(array) for name, array in read_checkpoints(source).items()}


def _entries(folder: Path) -> list[dict[str, str]]:
    path = folder / MANIFEST
    try:
        header, *entries = map(json.loads, filter(str.strip, read_text(path, "manifest").splitlines()))
        if header["version"] != VERSION:
            raise InputError(
                f"{path} has version {header['version']!r}; this lowcast reads {VERSION}. Upgrade lowcast."
            )
        for entry in entries:
            if Path(entry["file"]).name != entry["file"] or not all(
                isinstance(entry[k], str) for k in ("name", "dtype")
            ):
                raise ValueError(entry)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged. Save the checkpoints again, or remove it to go by file names.") from error
    return entries


def _restored(folder: Path, entry: dict[str, str]) -> Array:
    array = next(iter(read_tensors(folder / entry["file"]).values()))
    narrow = getattr(ml_dtypes, entry["dtype"], None) if "float" in entry["dtype"] else None
    return array if narrow is None else array.astype(narrow)
