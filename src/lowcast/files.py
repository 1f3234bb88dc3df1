"""Read users' text files, and write outputs whole or not at all."""

import codecs
import errno
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lowcast.errors import InputError, RunError

PathLike = str | os.PathLike[str]


def read_text(path: Path, what: str) -> str:
    """The text of a file in UTF-8 or UTF-16, with or without a byte-order mark."""
    try:
        raw = path.read_bytes()
        return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"The {what} {path} is not text. Save it as UTF-8.") from error


def paths_among(*sources: object) -> list[Path]:
    """Those arguments that name files, as opposed to objects in memory."""
    return [Path(source) for source in sources if isinstance(source, str | os.PathLike)]


def same_file(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve() or (first.exists() and second.exists() and first.samefile(second))


def check_writable(path: Path, inputs: Iterable[Path] = (), *, folder: bool = False) -> None:
    """Refuse, before any long work, an output that cannot be written or that would replace an input."""
    if any(same_file(path, source) for source in inputs):
        raise InputError(f"{path} is also an input, and inputs are never changed. Choose another output path.")
    if path.exists() and (not path.is_dir() if folder else not path.is_file()):
        raise InputError(f"{path} exists and is not a {'folder' if folder else 'file'}. Choose another output path.")
    parent = next(above for above in path.absolute().parents if above.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write {path}: {parent} is not a writable folder. Choose another output path.")


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an error."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_bytes(path: Path, contents: bytes) -> None:
    with atomic(path) as file:
        file.write(contents)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def scratch_folder(owner: object) -> Path:
    """A temporary folder that lasts as long as `owner`."""
    folder = tempfile.mkdtemp(prefix="lowcast-")
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def disk_full(error: BaseException, doing: str) -> RunError | None:
    """The error to raise if `error` says that the folder for temporary files has no room."""
    if not isinstance(error, OSError) or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return None
    return RunError(f"Cannot {doing} in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with room.")
