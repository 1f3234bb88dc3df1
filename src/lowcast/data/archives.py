"""Folders and archives as people pack them.

An archive is unpacked into a temporary folder, so that the rest of the package sees only folders. Its limits are
checked from its list of members before anything is written, and no member can land outside that folder.
"""

import io
import lzma
import math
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
MOST_EXPANSION = 200
"""An archive may unpack to so many times its own size."""
ALWAYS_ALLOWED = 2**30
"""Any archive may unpack to so many bytes."""
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, RuntimeError)
"""What the standard library raises on a damaged or encrypted archive, beside OSError and ValueError."""

_MOST_DEPTH = 64
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_TAR_SIZE_FIELD = slice(124, 135)
_TAR_TYPE_FIELD = slice(156, 157)
_TAR_ANNOTATIONS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)


class _Member(NamedTuple):
    name: str
    size: int
    is_folder: bool = False
    open: Callable[[], IO[bytes] | None] | None = None
    """None for what has no contents of its own: a folder, a symbolic link or a device."""


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and not path.is_dir()


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Give a temporary folder with the files of a zip or tar archive, whatever its suffix. A folder is given as is."""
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
    """List every file below a folder, with 2 before 10. Hidden files and those of file managers are left out."""

    def walk(here: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        for entry in sorted(here.iterdir(), key=lambda entry: (natural_order(entry.name), entry.name)):
            if _is_clutter(entry.name):
                continue
            if entry.is_dir():
                if (real := entry.resolve()) not in ancestors:  # a link may lead back up
                    yield from walk(entry, ancestors | {real})
            elif entry.is_file() or not entry.exists():  # a broken link is left for its reader to report
                yield entry

    try:
        return list(walk(folder, frozenset([folder.resolve()])))
    except OSError as error:
        raise InputError(f"Cannot read the folder {error.filename}: {error.strerror}.") from error


def natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key that compares runs of digits as numbers."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)]


def check_expansion(label: object, packed: int, size: int) -> None:
    """Refuse a file of `packed` bytes that would unpack to `size` bytes, if no honest one does."""
    limit = max(ALWAYS_ALLOWED, MOST_EXPANSION * packed)
    if size > limit:
        raise InputError(
            f"{label} unpacks to more than {limit:,} bytes, the limit for a file of its size. "
            "If you trust it, give its contents uncompressed."
        )


def check_zip(archive: zipfile.ZipFile, label: object, packed: int) -> None:
    """Refuse a zip file of `packed` bytes that is over a limit. NumPy's and PyTorch's files are zip files too."""
    members = archive.infolist()
    _check_limits(label, packed, len(members), sum(member.file_size for member in members))


def _check_limits(label: object, packed: int, count: int, size: int) -> None:
    if count > MOST_MEMBERS:
        raise InputError(f"{label} has more than {MOST_MEMBERS:,} members, the limit. Give an unpacked folder.")
    check_expansion(label, packed, size)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _unpack(path: Path, folder: Path) -> None:
    # A tar that ends with an .npz passes for a zip, so ask about tar first.
    members = _tar_members(path, folder) if tarfile.is_tarfile(path) else _zip_members(path)
    packed = path.stat().st_size
    size = 0
    for count, member in enumerate(members, 1):
        size += member.size
        _check_limits(path, packed, count, size)  # again, for a tar's hard links and sparse files
        parts = _safe_parts(path, member.name)
        if member.is_folder or any(map(_is_clutter, parts)):
            continue
        target = folder.joinpath(*parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            raise InputError(f"{path} holds {member.name!r} twice. Pack it again with the one that you mean.")
        source = None if member.open is None else member.open()
        if source is None:
            raise InputError(f"{path}: {member.name!r} is a link or a device. Pack the file itself, as `tar -h` does.")
        with source, target.open("xb") as file:
            shutil.copyfileobj(source, file)


def _safe_parts(path: Path, name: str) -> tuple[str, ...]:
    parts = PurePosixPath(name.replace("\\", "/")).parts
    if ".." in parts or any(PureWindowsPath(part).anchor for part in parts):
        raise InputError(f"{path}: {name!r} would land outside the archive's folder. Pack it with relative paths.")
    if len(parts) > _MOST_DEPTH:
        raise InputError(f"{path} has folders nested more than {_MOST_DEPTH} deep, the limit.")
    return parts


def _zip_members(path: Path) -> Iterator[_Member]:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not a zip or tar archive, or it is cut short")
    with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
        check_zip(archive, path, path.stat().st_size)
        for info in archive.infolist():
            if info.filename.endswith(("/", "\\")):
                yield _Member(info.filename, info.file_size, is_folder=True)
            elif stat.S_ISLNK(info.external_attr >> 16):
                yield _Member(info.filename, info.file_size)
            else:
                yield _Member(info.filename, info.file_size, open=partial(archive.open, info))


def _tar_members(path: Path, folder: Path) -> Iterator[_Member]:
    _check_tar(path)
    with tarfile.open(path) as archive:
        for info in archive:
            if info.isfile():
                yield _Member(info.name, info.size, open=partial(archive.extractfile, info))
            elif info.islnk():  # tar stores a file that it has met before as a hard link
                first = folder.joinpath(*_safe_parts(path, info.linkname))
                yield _Member(info.name, first.stat().st_size if first.exists() else 0, open=partial(io.FileIO, first))
            else:
                yield _Member(info.name, info.size, is_folder=info.isdir())
        # tarfile takes a damaged header for the end, and stops short of the checksum of a compressed stream.
        archive.fileobj.seek(archive.offset)
        rest = archive.fileobj.read(2**24)
        if not rest or rest[: tarfile.BLOCKSIZE].strip(b"\0"):
            raise ValueError("it is damaged or cut short")


def _check_tar(path: Path) -> None:
    """A tar has no list of members, so hop from header to header. tarfile itself takes many times as long over each.

    This stops at the first header that it does not understand, and leaves that one to tarfile.
    """
    packed = path.stat().st_size
    count = 0
    size = 0
    with tarfile.open(path) as archive:
        stream = archive.fileobj
        offset = 0
        while True:
            stream.seek(offset)
            header = stream.read(tarfile.BLOCKSIZE)
            digits = header[_TAR_SIZE_FIELD].strip(b" \0")
            if not digits or digits.strip(b"01234567"):
                return
            length = int(digits, 8)
            size += length
            if header[_TAR_TYPE_FIELD] not in _TAR_ANNOTATIONS:
                count += 1
            _check_limits(path, packed, count, size)
            offset += tarfile.BLOCKSIZE * (1 + math.ceil(length / tarfile.BLOCKSIZE))
