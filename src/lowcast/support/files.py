"""Read users' text files, and write outputs whole or not at all."""

import errno
import json
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO
from weakref import finalize

from lowcast.support.errors import InputError, RunError, one_line

PathLike = str | os.PathLike[str]
_LEFTOVER = re.compile(r"\.?lowcast-[0-9a-f]{32}\.(partial|scratch)")


def read_text(path: Path, what: str) -> str:
    """Read a UTF-8 file, with or without a byte-order mark. `what` is the name that messages give it."""
    with _reading(path, what):
        return path.read_text("utf-8-sig")


def read_json(path: Path, what: str) -> Any:
    """Read a JSON file. A key that is given twice is refused, where Python would take the last."""

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"The {what} {path} gives '{repeated}' twice. Keep one.")
        return found

    try:
        with _reading(path, what):
            return json.loads(path.read_bytes(), object_pairs_hook=table)
    except ValueError as error:
        text = error.doc if isinstance(error, json.JSONDecodeError) else str(error)
        raise InputError(f"The {what} {path} {not_valid('JSON', text, error)}") from error
    except RecursionError as error:
        raise InputError(f"The {what} {path} is nested too deeply to be one.") from error


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"The {what} {path} is not UTF-8 text, at line {line}. Save it as UTF-8.") from error


def not_valid(language: str, text: str, error: BaseException) -> str:
    """The end of a sentence about a parser's error. It quotes the line, which shows a stray or invisible character."""
    if not text.strip():
        return "is empty."
    number = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1 :][:1] if number else []
    quoted = f" That line is {line[0].strip(' ')[:60]!r}." if line else ""
    return f"is not valid {language}: {one_line(error)}.{quoted}"


def check_contents(path: Path) -> None:
    """Refuse a file that cannot be read, and what a failed save, clone or download leaves in a file's place."""
    try:
        with path.open("rb") as file:
            start = file.read(64).lower()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if not start:
        raise InputError(f"{path} is empty. Save or download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` to fetch it.")
    if start.lstrip().startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path} is a web page, not the file that the page showed. Download the raw file.")


def paths_among(*sources: object) -> list[Path]:
    """Those arguments that name files, as opposed to objects in memory."""
    return [Path(source) for source in sources if isinstance(source, str | os.PathLike)]


def same_file(first: Path, second: Path) -> bool:
    if os.path.realpath(first) == os.path.realpath(second):
        return True
    with suppress(OSError):
        return first.samefile(second)
    return False


def check_writable(path: Path, inputs: Iterable[Path] = (), *, folder: bool = False) -> None:
    """Refuse, before any long work, an output that cannot be written or that would replace an input."""
    if any(same_file(path, source) for source in inputs):
        raise InputError(f"{path} is also an input, and inputs are never changed. Choose another output path.")
    try:
        taken = path.exists() and (not path.is_dir() if folder else not path.is_file())
        parent = next(
            above for above in (path.absolute() / "file" if folder else path.absolute()).parents if above.exists()
        )
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another output path.") from error
    if taken:
        raise InputError(f"{path} exists and is not a {'folder' if folder else 'file'}. Choose another output path.")
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write {path}: {parent} is not a writable folder. Choose another output path.")


@dataclass
class _Batch:
    cleanup: ExitStack
    partials: dict[Path, Path] = field(default_factory=dict)
    """Where each finished output waits."""
    dependents: list[Path] = field(default_factory=list)
    folders: set[Path] = field(default_factory=set)


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)


@contextmanager
def together() -> Iterator[_Batch]:
    """Outputs that are written in the block take their places only once all of them are whole."""
    if (outer := _batch.get()) is not None:
        yield outer
        return
    with ExitStack() as cleanup:
        cleanup.callback(_batch.reset, _batch.set(batch := _Batch(cleanup)))
        yield batch
        for path in batch.dependents:
            _remove(path)
        for path, partial in batch.partials.items():
            with _writing(path):
                partial.replace(path)


def as_written(path: Path) -> Path:
    """The file that holds what was last written to `path`: another one, until `together` ends."""
    batch = _batch.get()
    return path if batch is None else batch.partials.get(path, path)


@contextmanager
def atomic(path: Path, *, dependent: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an error.

    A `dependent` one reads files that are written within the block. Two files cannot be replaced at once, and an old
    model would read new weights without complaint, so the old one goes first.
    """
    partial = path.with_name(f".lowcast-{uuid.uuid4().hex}.partial")
    with together() as batch, _writing(path):
        if path.parent not in batch.folders:
            path.parent.mkdir(parents=True, exist_ok=True)
            batch.cleanup.enter_context(_working_in(path.parent))
            batch.folders.add(path.parent)
        batch.cleanup.callback(_remove, partial)
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        batch.partials[path] = partial
        batch.dependents += [path] * dependent


def write_bytes(path: Path, contents: bytes) -> None:
    with atomic(path) as file:
        file.write(contents)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


@contextmanager
def temporary_folder() -> Iterator[Path]:
    with ExitStack() as cleanup:
        try:
            folder = Path(tempfile.gettempdir(), f"lowcast-{uuid.uuid4().hex}.scratch")
            cleanup.enter_context(_working_in(folder.parent))
            folder.mkdir(0o700)
        except OSError as error:
            raise no_room(error) from error
        cleanup.callback(_remove, folder)
        yield folder


def scratch_folder(owner: object) -> Path:
    """A temporary folder that lasts as long as `owner`."""
    cleanup = ExitStack()
    finalize(owner, cleanup.close)
    return cleanup.enter_context(temporary_folder())


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def no_room(error: BaseException) -> RunError:
    where, cause = tempfile.tempdir or "the folder for temporary files", getattr(error, "strerror", error)
    return RunError(f"Cannot write to {where}: {cause}. Set TMPDIR to a folder with room.")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = " Make room, or choose another output path." if is_full_disk(error) else ""
        raise RunError(f"Cannot write {path}: {error.strerror or error}.{remedy}") from error


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """Clear what killed runs left in a folder, and keep other runs from clearing what this one puts there.

    Every run holds a shared lock on the folder, which the system drops when it dies. So one that can lock the folder
    alone knows that what it listed before has no owner. Where there are no locks, nothing is cleared.
    """
    with ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                held.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                leftovers = [name for name in os.listdir(handle) if _LEFTOVER.fullmatch(name)]  # noqa: PTH208
                with suppress(OSError):
                    fcntl.flock(handle, (fcntl.LOCK_EX if leftovers else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                    fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    for name in leftovers:
                        _remove(folder / name)
                fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
