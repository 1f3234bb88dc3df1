"""What runs on a Dask worker. It keeps each job's parts on its own disk, and any of them may be lost at any time."""

import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.runtime.tasks.machine import processor, software
from lowcast.runtime.tasks.pack import Lazy, unpack, whole
from lowcast.support.errors import LowcastError

Piece = tuple[str, int, int, bytes]
"""A part's digest and size, and some of its bytes with their offset."""

_ABANDONED = 3600.0  # seconds of silence, after which a job's client is taken to be dead
_turn = threading.Lock()  # one task at a time, as each uses all cores
_stores: dict[str, "_Store"] = {}


class _Lacking(Exception):
    """This worker started after a part was sent."""


class _Store:
    def __init__(self) -> None:
        from distributed import get_worker

        self._folder = Path(tempfile.mkdtemp(prefix="lowcast-", dir=get_worker().local_directory))
        self._alive: weakref.WeakValueDictionary[str, Lazy[Any]] = weakref.WeakValueDictionary()
        self._sizes: dict[str, int] = {}
        self.complete: set[str] = set()
        self.latest: Lazy[Callable[[Any], Any]] | None = None
        """Keeps its session open, and whatever the next task shares with it."""
        self.used = time.monotonic()

    def write(self, digest: str, size: int, offset: int, contents: bytes) -> None:
        if digest not in self.complete and offset in (0, self._sizes.get(digest)):
            with (self._folder / digest).open("ab" if offset else "wb") as file:
                file.write(contents)
            self._sizes[digest] = offset + len(contents)
            self.complete.update([digest] if self._sizes[digest] == size else [])

    def read(self, digest: str) -> Array:
        if digest not in self.complete:
            raise _Lacking
        return np.fromfile(self._folder / digest, np.uint8)

    def lazy(self, digest: str) -> Lazy[Any]:
        if (found := self._alive.get(digest)) is None:
            found = self._alive[digest] = Lazy(*unpack(self.read(digest), self))
        return found

    def close(self) -> None:
        self.latest = None
        shutil.rmtree(self._folder, ignore_errors=True)


def lacking(job: str, digests: tuple[str, ...]) -> tuple[str, str, set[str]]:
    """This worker's software and processor, and which of the parts it has yet to be sent."""
    with _turn:
        return software(), processor(), set(digests) - _store(job).complete


def receive(job: str, pieces: list[Piece]) -> None:
    with _turn:
        for piece in pieces:
            _store(job).write(*piece)


def run(job: str, task: str, items: bytes, threads: int | None) -> bytes | None:
    """The results up to the first error, and that error; None if this worker lacks the task's parts."""
    # Matrix routines split their sums by the number of threads, so it must be the client's.
    with _turn, _thread_pools().limit(limits=threads, user_api="blas"):
        store, results = _store(job), []
        try:
            store.latest = store.lazy(task)
            for item in unpack(items):
                results.append(store.latest.value(item))
        except _Lacking:
            return None
        except LowcastError as error:
            return whole((results, error))
        return whole((results, None))


def forget(job: str) -> None:
    with _turn:
        if job in _stores:
            _stores.pop(job).close()


def blas_threads() -> int | None:
    return max((each["num_threads"] for each in _thread_pools().select(user_api="blas").info()), default=None)


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _store(job: str) -> _Store:
    for other in [name for name, each in _stores.items() if name != job and time.monotonic() - each.used > _ABANDONED]:
        _stores.pop(other).close()
    store = _stores[job] = _stores.get(job) or _Store()
    store.used = time.monotonic()
    return store
