"""Folders and archives as people pack them. No member can land outside the folder that it is unpacked into."""

import io
import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, NamedTuple

from lowcast.support.errors import InputError, one_line
from lowcast.support.files import check_contents, no_room, temporary_folder
from lowcast.support.staging import is_full_disk

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MOST_MEMBERS = 500_000
MOST_EXPANSION, ALWAYS_ALLOWED = 200, 2**30
"""An archive may unpack to so many times its size, or to so many bytes, whichever is more."""
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, RuntimeError)
"""What the standard library raises on a damaged or encrypted archive, beside OSError and ValueError."""
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None
    """None for a folder."""


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and not path.is_dir()


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """A temporary folder with the files of a zip or tar archive, whatever its suffix. A folder is yielded as it is."""
    if path.is_dir():
        yield path
        return
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder, or a zip or tar archive.")
    check_contents(path)
    with temporary_folder() as folder:
        try:
            _unpack(path, folder)
        except UnicodeDecodeError as error:
            raise InputError(f"The names in {path} are not UTF-8. Unpack it, and give the folder.") from error
        except (OSError, ValueError, OverflowError, MemoryError, *DAMAGE) as error:
            if is_full_disk(error):
                raise no_room(error) from error
            raise InputError(f"Cannot unpack {path}: {one_line(error)}. Pack or download it again.") from error
        try:
            yield folder
        except InputError as error:  # the user knows the files by the archive's name
            raise InputError(str(error).replace(str(folder), str(path))) from error


def files_in(folder: Path) -> list[Path]:
    """Every file below a folder, with 2 before 10, but for hidden ones and what file managers leave behind."""

    def below(here: Path, above: frozenset[Path]) -> Iterator[Path]:
        for entry in sorted(here.iterdir(), key=lambda entry: (natural_order(entry.name), entry.name)):
            if _is_clutter(entry.name):
                continue
            if entry.is_dir():
                if (real := entry.resolve()) not in above:  # a link may lead back up
                    yield from below(entry, above | {real})
            elif entry.is_file() or not entry.exists():  # a broken link is left for its reader to report
                yield entry

    try:
        return list(below(folder, frozenset([folder.resolve()])))
    except OSError as error:
        raise InputError(f"Cannot read the folder {error.filename}: {error.strerror}.") from error


def natural_order(name: str) -> list[tuple[str, int]]:
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)]


def check_expansion(label: object, packed: int, size: int) -> None:
    """Refuse a compressed file that would unpack to at least `size` bytes, if no honest one does."""
    if size > (limit := max(ALWAYS_ALLOWED, MOST_EXPANSION * packed)):
        raise InputError(
            f"{label} unpacks to more than {limit:,} bytes, the limit for a file of its size. "
            "If you trust it, give its contents uncompressed."
        )


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _unpack(path: Path, folder: Path) -> None:
    total = 0
    # A tar that ends with an .npz passes for a zip, so ask about tar first.
    members = _tar_members(path, folder) if tarfile.is_tarfile(path) else _zip_members(path)
    for count, member in enumerate(members, 1):
        if count > MOST_MEMBERS:
            raise InputError(f"{path} has more than {MOST_MEMBERS:,} members, the limit. Give an unpacked folder.")
        check_expansion(path, path.stat().st_size, total := total + member.size)
        parts = _parts(path, member.name)
        if member.open is None or any(map(_is_clutter, parts)):
            continue
        target = folder.joinpath(*parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            raise InputError(f"{path} holds {member.name!r} twice. Pack it again with the one that you mean.")
        if (source := member.open()) is None:
            raise InputError(f"{path}: {member.name!r} is a link or a device. Pack the file itself, as `tar -h` does.")
        with source, target.open("xb") as file:
            shutil.copyfileobj(source, file)


def _parts(path: Path, name: str) -> tuple[str, ...]:
    parts = PurePosixPath(name.replace("\\", "/")).parts
    if ".." in parts or any(PureWindowsPath(part).anchor for part in parts):
        raise InputError(f"{path}: {name!r} would land outside the archive's folder. Pack it with relative paths.")
    if len(parts) > 64:
        raise InputError(f"{path} has folders nested more than 64 deep, the limit.")
    return parts


def _zip_members(path: Path) -> Iterator[_Member]:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not a zip or tar archive, or it is cut short")
    with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
        check_expansion(path, path.stat().st_size, sum(info.file_size for info in archive.infolist()))
        for info in archive.infolist():
            link, name = stat.S_ISLNK(info.external_attr >> 16), info.filename
            opener = (lambda: None) if link else partial(archive.open, info)
            yield _Member(name, info.file_size, None if name.endswith(("/", "\\")) else opener)


def _tar_members(path: Path, folder: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for info in archive:
            if info.islnk():  # tar stores a file that it has met before as a hard link
                first = folder.joinpath(*_parts(path, info.linkname))
                yield _Member(info.name, first.stat().st_size if first.exists() else 0, partial(io.FileIO, first))
            else:
                opener = partial(archive.extractfile, info) if info.isfile() else lambda: None
                yield _Member(info.name, info.size, None if info.isdir() else opener)
        # tarfile takes a damaged header for the end, and stops short of the checksum of a compressed stream.
        archive.fileobj.seek(archive.offset)
        if not (rest := archive.fileobj.read(2**24)) or rest[:512].strip(b"\0"):
            raise ValueError("it is damaged or cut short")
