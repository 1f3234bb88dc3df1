"""How lowcast reads and writes files. Every command goes through this module.

A command runs as one `transaction`. The readers here note each file that it opens, and `check_writable` claims each
output before any work starts (see `claims`). What it then writes waits under hidden names, and takes its place all at
once when the command ends well (see `staging`). So no output replaces an input, and none is mixed with another run's.
"""

import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from weakref import finalize

from lowcast.support import locks
from lowcast.support.claims import Claims
from lowcast.support.errors import InputError, RunError, one_line
from lowcast.support.staging import Staging

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class _Transaction:
    claims: Claims
    outputs: Staging


# These are ambient so that no reader or writer, however deep in the package, can be left out by a forgotten argument.
_transaction: ContextVar[_Transaction | None] = ContextVar("transaction", default=None)
_open_set: ContextVar[Staging | None] = ContextVar("open set", default=None)


@contextmanager
def transaction(inputs: Iterable[Path] = ()) -> Iterator[None]:
    """Put the claimed outputs in place if the block ends without an error.

    One that starts within another is its own, since a user's metric or pass may run a command and read what it wrote.
    """
    with ExitStack() as cleanup:
        running = _Transaction(Claims(), Staging())
        cleanup.callback(_transaction.reset, _transaction.set(running))
        cleanup.callback(running.claims.release)
        cleanup.callback(running.outputs.close)
        for path in inputs:
            running.claims.add_input(path)
        yield
        running.outputs.commit()


def keep_written() -> None:
    """Put in place what the running command has written so far, so that it outlasts an error."""
    if (running := _transaction.get()) is not None:
        running.outputs.commit()


def note_input(path: Path) -> None:
    """Record that the running command reads this file or folder, and refuse it if it is one of the outputs."""
    if (running := _transaction.get()) is not None:
        running.claims.add_input(path)


def read_text(path: Path, what: str) -> str:
    """Read a UTF-8 file, with or without a byte-order mark. `what` is the name that messages give it."""
    with _reading(path, what):
        text = path.read_text("utf-8-sig")
    if "\0" in text:  # UTF-16 without a mark and many arrays are valid UTF-8
        raise InputError(f"The {what} {path} has zero bytes in it, so it is binary or UTF-16. Save it as UTF-8 text.")
    return text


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
    note_input(path)
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"The {what} {path} is not UTF-8 text, at line {line}. Save it as UTF-8.") from error


def not_valid(language: str, text: str, error: BaseException) -> str:
    """Finish a sentence about a parser's error. It quotes the line, which shows a stray or invisible character."""
    if not text.strip():
        return "is empty."
    sentence = f"is not valid {language}: {one_line(error)}."
    lines = text.split("\n")
    mention = re.search(r"line (\d+)", str(error))
    if mention is None or not 0 < int(mention[1]) <= len(lines):
        return sentence
    line = lines[int(mention[1]) - 1].strip(" \r")
    return f"{sentence} That line is {line[:60]!r}."


def check_contents(path: Path) -> None:
    """Refuse a file that cannot be read, and what a failed save, clone or download leaves in a file's place."""
    note_input(path)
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
    """Pick out the arguments that name files, as opposed to objects in memory."""
    return [Path(source) for source in sources if isinstance(source, str | os.PathLike)]


def same_file(first: Path, second: Path) -> bool:
    if os.path.realpath(first) == os.path.realpath(second):
        return True
    with suppress(OSError):
        return first.samefile(second)
    return False


def check_writable(path: Path, inputs: Iterable[Path] = (), *, folder: bool = False, sole: bool = False) -> None:
    """Claim an output for the running command. Call this before any long work.

    It is refused if it cannot be written, if it would replace an input, or if another run is writing it. `inputs` are
    any that the command has yet to open. A `sole` output may not be claimed a second time.
    """
    running = _transaction.get()
    claims = Claims() if running is None else running.claims
    for each in inputs:
        claims.add_input(each)
    if running is None:
        claims.check(path, folder=folder)
    elif folder:
        claims.add_output_folder(path)
    else:
        claims.add_output(path, sole=sole)


@contextmanager
def together() -> Iterator[Staging]:
    """Make one set of the files that are written in the block. They take their places only once all are whole.

    A set that holds a claimed output waits for the end of the command. Any other, such as a temporary file, does not.
    """
    if (outer := _open_set.get()) is not None:
        yield outer
        return
    with closing(Staging()) as files:
        token = _open_set.set(files)
        try:
            yield files
        finally:
            _open_set.reset(token)
        running = _transaction.get()
        if running is not None and any(map(running.claims.is_output, files.waiting)):
            for path in (*files.waiting, *files.removals):
                running.claims.check(path)
            running.outputs.absorb(files)
        else:
            files.commit()


def as_written(path: Path) -> Path:
    """Return the file that holds what was last written to `path`. It is a hidden one while its set waits."""
    running = _transaction.get()
    for files in (_open_set.get(), running.outputs if running else None):
        if files is not None and path in files.waiting:
            return files.waiting[path]
    return path


@contextmanager
def atomic(path: Path, *, dependent: bool = False) -> Iterator[BinaryIO]:
    """Give a file that takes the place of `path` only if the block ends without an error.

    A `dependent` file reads others that are written within the block, as a model reads its weights. The old one is
    removed first, so that not even a power cut between two renames can pair an old model with new weights.
    """
    with together() as files:
        with files.open(path) as file:
            yield file
        if dependent:
            files.removals.append(path)


def write_bytes(path: Path, contents: bytes) -> None:
    with atomic(path) as file:
        file.write(contents)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


@contextmanager
def temporary_folder() -> Iterator[Path]:
    with ExitStack() as cleanup:
        try:
            folder = Path(tempfile.gettempdir(), locks.scratch_name())
            cleanup.enter_context(locks.working_in(folder.parent))
            folder.mkdir(0o700)
        except OSError as error:
            raise no_room(error) from error
        cleanup.callback(locks.remove, folder)
        yield folder


def scratch_folder(owner: object) -> Path:
    """Make a temporary folder that lasts as long as `owner`."""
    cleanup = ExitStack()
    finalize(owner, cleanup.close)
    return cleanup.enter_context(temporary_folder())


def no_room(error: BaseException) -> RunError:
    """Explain a failure to write a temporary file."""
    where = tempfile.tempdir or "the folder for temporary files"
    return RunError(f"Cannot write to {where}: {getattr(error, 'strerror', error)}. Set TMPDIR to a folder with room.")
