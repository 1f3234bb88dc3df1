"""The functions that run on a Dask worker.

A *job* is one command of one client. The worker keeps each job's parts (see `pack`) on its own disk, rather than as
Dask's data. Dask drops all but one copy of its data whenever no task waits for it, so weights would travel again for
each step of a search, and it loads all that a task depends on at once, which the samples may be too large for.
"""

import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.runtime.tasks.machine import processor, software
from lowcast.runtime.tasks.pack import Lazy, pack_whole, unpack
from lowcast.support.errors import LowcastError
from lowcast.support.threads import map_concurrently

_ABANDONED_SECONDS = 3600.0  # of silence, after which a job's client is taken to be dead
_one_at_a_time = threading.Lock()  # each task uses all cores
_stores: dict[str, "_Store"] = {}


@dataclass(frozen=True)
class Status:
    """What the client must know of a worker before it sends a task there."""

    software: str
    processor: str
    missing: set[str]
    """The digests of the task's parts that this worker has yet to be sent."""


@dataclass(frozen=True)
class Answer:
    """The results of a batch of items, up to the first one that raised an error."""

    results: list[Any]
    error: LowcastError | None = None


def status(job: str, digests: tuple[str, ...]) -> Status:
    with _one_at_a_time:
        return Status(software(), processor(), set(digests) - _store_of(job).digests)


def keep(job: str, parts: dict[str, Array]) -> None:
    """Copy scattered parts to this worker's disk."""
    with _one_at_a_time:
        for digest, contents in parts.items():
            _store_of(job).write(digest, contents)


def run(job: str, task: str, items: bytes, threads: int | None, concurrently: bool) -> bytes | None:
    """Run the task with that digest on each item. Return a packed `Answer`, or None if a part of it is missing."""
    # Matrix routines split their sums by the number of threads, so it must be the client's.
    with _one_at_a_time, _thread_pools().limit(limits=threads, user_api="blas"):
        store = _store_of(job)
        results = []
        try:
            store.latest_task = store.lazy(task)
            for result in (map_concurrently if concurrently else map)(store.latest_task.value, unpack(items)):
                results.append(result)
        except _MissingPartError:
            return None
        except LowcastError as error:
            return pack_whole(Answer(results, error))
        return pack_whole(Answer(results))


def forget(job: str) -> None:
    with _one_at_a_time:
        if job in _stores:
            _stores.pop(job).close()


def blas_threads() -> int | None:
    return max((pool["num_threads"] for pool in _thread_pools().select(user_api="blas").info()), default=None)


class _MissingPartError(Exception):
    """This worker started after a part was sent."""


class _Store:
    """One job's parts, each in a file that is named by its digest."""

    def __init__(self) -> None:
        from distributed import get_worker

        self._folder = Path(tempfile.mkdtemp(prefix="lowcast-", dir=get_worker().local_directory))
        self._unpacked: weakref.WeakValueDictionary[str, Lazy[Any]] = weakref.WeakValueDictionary()
        self.digests: set[str] = set()
        self.latest_task: Lazy[Callable[[Any], Any]] | None = None
        """Holding it keeps its session open, and whatever the next task shares with it."""
        self.last_used = time.monotonic()

    def write(self, digest: str, contents: Array) -> None:
        contents.tofile(self._folder / digest)
        self.digests.add(digest)

    def read(self, digest: str) -> Array:
        if digest not in self.digests:
            raise _MissingPartError
        return np.fromfile(self._folder / digest, np.uint8)

    def lazy(self, digest: str) -> Lazy[Any]:
        found = self._unpacked.get(digest)
        if found is None:
            found = self._unpacked[digest] = Lazy(*unpack(self.read(digest), self))
        return found

    def close(self) -> None:
        self.latest_task = None
        shutil.rmtree(self._folder, ignore_errors=True)


def _store_of(job: str) -> _Store:
    """Find or make the job's store, and clear away those of clients that have gone."""
    if job not in _stores:
        _stores[job] = _Store()
    now = _stores[job].last_used = time.monotonic()
    for other, store in list(_stores.items()):
        if now - store.last_used > _ABANDONED_SECONDS:
            _stores.pop(other).close()
    return _stores[job]


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
