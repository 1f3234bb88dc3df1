"""Locks between runs of lowcast. The system drops a lock when its process dies, so none is ever stale.

Windows and some network file systems have no such locks. There, no run is refused and no leftover is cleared.
"""

import os
import re
import shutil
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_LEFTOVER = re.compile(r"\.?lowcast-[0-9a-f]{32}\.(partial|scratch)")


def partial_name() -> str:
    """Name a file that is still being written, so that `working_in` can clear it after a kill."""
    return f".lowcast-{uuid.uuid4().hex}.partial"


def scratch_name() -> str:
    """Name a temporary folder, so that `working_in` can clear it after a kill."""
    return f"lowcast-{uuid.uuid4().hex}.scratch"


@contextmanager
def reserving(folder: Path, name: str) -> Iterator[None]:
    """Keep other runs from reserving that name in the folder. Raise BlockingIOError if one has done so already."""
    path = folder / f".lowcast-{zlib.crc32(os.fsencode(name)):08x}.lock"
    while True:
        with ExitStack() as held:
            handle = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            held.callback(os.close, handle)
            if not _lock(handle, exclusive=True):
                held.close()
            elif os.fstat(handle).st_nlink == 0:
                continue  # its last holder removed the file between our opening and our locking it
            held.callback(remove, path)
            yield
            return


@contextmanager
def working_in(folder: Path) -> Iterator[None]:
    """Clear what killed runs left in a folder, and keep other runs from clearing what this one puts there.

    Every run holds a shared lock on the folder. So one that can lock the folder alone knows that the leftovers which
    it listed beforehand have no owner.
    """
    with ExitStack() as held:
        abandoned = []
        with suppress(OSError):
            handle = os.open(folder, os.O_RDONLY)
            held.callback(os.close, handle)
            leftovers = [entry for entry in folder.iterdir() if _LEFTOVER.fullmatch(entry.name)]
            with suppress(BlockingIOError):
                if leftovers and _lock(handle, exclusive=True):
                    abandoned = leftovers
            _lock(handle, exclusive=False)
        for leftover in abandoned:
            remove(leftover)
        yield


def remove(path: Path) -> None:
    """Remove a file or a folder of our own, if that can be done."""
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _lock(handle: int, *, exclusive: bool) -> bool:
    """Return whether there are locks here at all. Raise BlockingIOError if another holder is in the way."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(handle, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
