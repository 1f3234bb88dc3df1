"""What one command reads and what it will write, kept apart.

Files are told apart by device and inode, so no spelling of a path, link or letter case hides that two are one. Inputs
and outputs may be named in any order: whichever comes second is refused. Each output is also locked against other runs.
"""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from lowcast.support import locks
from lowcast.support.errors import OutputError

_ADVICE = "Choose another output path."


class _FileId(NamedTuple):
    device: int
    inode: int


class Claims:
    def __init__(self) -> None:
        self._inputs: dict[_FileId, Path] = {}
        self._replaced: dict[_FileId, Path] = {}
        """The files and folders that stand where outputs will go."""
        self._outputs: set[Path] = set()
        self._sole_outputs: set[Path] = set()
        self._output_folders: set[Path] = set()
        self._held = ExitStack()

    def add_input(self, path: Path) -> None:
        identity = _identity(path)
        if identity is None:
            return
        if identity in self._replaced:
            raise _is_an_input(self._replaced[identity])
        self._inputs[identity] = path

    def add_output(self, path: Path, *, sole: bool = False) -> None:
        """Claim a file. A `sole` one is written by another part of the program, so it cannot be claimed again."""
        self.check(path)
        place = _place(path)
        if place in self._sole_outputs:
            raise OutputError(path, f"Two outputs would both be written to {path}. {_ADVICE}")
        if place not in self._outputs and self._output_folders.isdisjoint(place.parents):
            self._lock(path, place.parent, place.name)
        self._remember(path)
        self._outputs.add(place)
        if sole:
            self._sole_outputs.add(place)

    def add_output_folder(self, path: Path) -> None:
        """Claim a folder. Its one lock stands for all the files that are then claimed in it."""
        self.check(path, folder=True)
        place = _real(path)
        if place not in self._output_folders:
            self._lock(path, place, "")
        self._remember(path)
        self._output_folders.add(place)

    def is_output(self, path: Path) -> bool:
        return _place(path) in self._outputs

    def check(self, path: Path, *, folder: bool = False) -> None:
        """Refuse an output that would replace an input, or that cannot be written."""
        if self._is_input(_real(path)):
            raise _is_an_input(path)
        if folder and self._holds_samples(_real(path)):
            raise OutputError(path, f"{path} is also an input: it holds some of the samples. {_ADVICE}")
        _check_place(path, folder=folder)

    def release(self) -> None:
        """Drop the locks, and remove the folders that were made for them if those stayed empty."""
        self._held.close()

    def _is_input(self, path: Path) -> bool:
        identity = _identity(path)
        if identity not in self._inputs:
            return False
        return _identity(self._inputs[identity]) == identity  # a temporary file's inode may have been used again

    def _holds_samples(self, folder: Path) -> bool:
        """Whether this is a subfolder of an input folder, from which a file was read."""
        if not folder.exists() or not any(map(self._is_input, folder.parents)):
            return False
        return any(_real(path.parent) == folder for path in self._inputs.values())

    def _remember(self, output: Path) -> None:
        if (identity := _identity(_real(output))) is not None:
            self._replaced[identity] = output

    def _lock(self, output: Path, folder: Path, name: str) -> None:
        try:
            for each in reversed([folder, *folder.parents]):
                if not each.exists():
                    each.mkdir(exist_ok=True)
                    self._held.callback(_remove_if_empty, each)
            self._held.enter_context(locks.reserving(folder, name))
        except BlockingIOError as error:
            raise OutputError(
                output, f"Another run of lowcast is writing {output}. Wait for it, or choose another output path."
            ) from error
        except OSError:
            return  # a full disk, for one, which the write itself will report


def _check_place(path: Path, *, folder: bool) -> None:
    try:
        is_right_kind = path.is_dir() if folder else path.is_file()
        is_taken = path.exists() and not is_right_kind
        home = path.absolute() if folder else path.absolute().parent
        nearest = next(each for each in (home, *home.parents) if each.exists())
    except OSError as error:
        raise OutputError(path, f"Cannot write {path}: {error.strerror}. {_ADVICE}") from error
    if is_taken:
        raise OutputError(path, f"{path} exists and is not a {'folder' if folder else 'file'}. {_ADVICE}")
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise OutputError(path, f"Cannot write {path}: {nearest} is not a writable folder. {_ADVICE}")


def _is_an_input(output: Path) -> OutputError:
    return OutputError(output, f"{output} is also an input, and inputs are never changed. {_ADVICE}")


def _identity(path: Path) -> _FileId | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return _FileId(status.st_dev, status.st_ino)


def _real(path: Path) -> Path:
    """Follow links, and also resolve `new/../model.onnx`, which leads to the model as soon as `new` is made."""
    return Path(os.path.realpath(path))


def _place(path: Path) -> Path:
    """Where a rename would put the file. A link that stands there is replaced, and not followed."""
    return _real(path.parent) / path.name


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
