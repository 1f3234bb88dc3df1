"""Run tasks on a Dask cluster whose workers share no files with the client, and may come and go.

Before a task runs, the client scatters those of its parts that some worker lacks, and each worker copies them to its
disk. A worker that joins later hands its first batch back, and is then supplied in the same way. Dask itself waits for
ever on a cluster that has lost its workers or its scheduler, so every wait here also watches for that.
"""

import math
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.runtime.tasks import worker
from lowcast.runtime.tasks.machine import processor, software
from lowcast.runtime.tasks.pack import Lazy, Packed, pack_whole, unpack
from lowcast.support import progress
from lowcast.support.errors import InputError, RunError, one_line

R = TypeVar("R")

_CONNECT_SECONDS = 10.0
_NO_WORKERS_SECONDS = 30.0
_NO_ANSWER_SECONDS = 60.0
_POLL_SECONDS = 0.5
_SCATTER_BYTES = 32 << 20
_BATCHES_PER_WORKER = 4
_ITEMS_PER_BATCH = 8
_MOST_ATTEMPTS = 10


class _ClusterError(Exception):
    """This becomes a RunError only as it leaves `connected`, since a search takes one for a plan that does not run."""


class _WorkerLeftError(Exception):
    """A worker that a call was tied to, or that held its data, has left the cluster."""


class _Batch(NamedTuple):
    items: list[Any]
    concurrently: bool
    future: Any


@contextmanager
def connected(address: str) -> Iterator["Cluster"]:
    """Connect to a scheduler that has workers, and clear this job's parts from them afterwards."""
    advice = "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
    if not isinstance(address, str) or not address.strip():
        raise InputError(f"{address!r} is no scheduler's address. {advice}")
    try:
        from distributed import Client

        threads = worker.blas_threads()
    except ImportError as error:
        raise RunError("--scheduler needs Dask. Install it with: pip install 'lowcast[cluster]'") from error
    progress.announce(f"Connecting to {address}")
    try:
        # Dask's own timeout does not cover a port that accepts the connection and then says nothing.
        connecting = _in_background(partial(Client, address, timeout=_CONNECT_SECONDS, set_as_default=False))
        client = connecting.result(2 * _CONNECT_SECONDS)
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot use the address '{address}': {one_line(error)}. {advice}") from error
    except Exception as error:  # whatever else listens there may send anything
        raise RunError(f"No Dask scheduler answers at {address}: {one_line(error)}. {advice}") from error
    cluster = Cluster(client, address, threads)
    try:
        cluster.wait_for_workers()
        yield cluster
    except _ClusterError as error:
        raise RunError(str(error)) from error
    finally:
        cluster.close()


class Cluster:
    def __init__(self, client: Any, address: str, threads: int | None) -> None:
        self._client = client
        self._address = address
        self._threads = threads
        self._job = uuid.uuid4().hex
        self._scheduler_answers = True
        self._processors_differ = False

    @property
    def notes(self) -> list[str]:
        """What the user should know about the cluster."""
        if self._processors_differ:
            return ["Some workers have another kind of processor, so the last digits may differ from a local run's."]
        return []

    def map(self, task: Lazy[Callable[[Any], R]], items: list[Any], concurrently: bool) -> Iterator[R]:
        """Yield the task's result for each item, in order. Only a few batches run ahead, so results do not pile up."""
        if not items:
            return
        self._supply(task.packed)
        most_running = _BATCHES_PER_WORKER * len(self.wait_for_workers())
        size = min(math.ceil(len(items) / most_running), _ITEMS_PER_BATCH)
        running: deque[_Batch] = deque()
        for start in range(0, len(items), size):
            running.append(self._start(task.packed, items[start : start + size], concurrently))
            if len(running) == most_running:
                yield from self._finish(task.packed, running.popleft())
        while running:
            yield from self._finish(task.packed, running.popleft())

    def wait_for_workers(self) -> list[str]:
        """Return the workers' addresses. If there is none, wait a while for the first."""
        deadline = time.monotonic() + _NO_WORKERS_SECONDS
        while not (addresses := self._workers()):
            if time.monotonic() > deadline:
                raise _ClusterError(
                    f"The cluster has had no workers for {_NO_WORKERS_SECONDS:g} s. "
                    f"Start some with `dask worker {self._address}`."
                )
            progress.announce("Waiting for a worker")
            time.sleep(0.2)
        return addresses

    def close(self) -> None:
        if self._scheduler_answers:
            with suppress(Exception):  # workers also drop an abandoned job by themselves
                for future in [self._submit(worker.forget, on=address) for address in self._workers()]:
                    future.result(timeout=_CONNECT_SECONDS)
        with suppress(Exception):
            self._client.close(timeout=_CONNECT_SECONDS)

    def _start(self, task: Packed, items: list[Any], concurrently: bool) -> _Batch:
        future = self._submit(worker.run, task.digest, pack_whole(items), self._threads, concurrently)
        return _Batch(items, concurrently, future)

    def _finish(self, task: Packed, batch: _Batch) -> Iterator[Any]:
        """Yield a batch's results. If it went to a worker that lacks the task's parts, supply them and try again."""
        for _ in range(_MOST_ATTEMPTS):
            packed_answer = self._result(batch.future)
            if packed_answer is not None:
                answer: worker.Answer = unpack(packed_answer)
                yield from answer.results
                if answer.error is not None:
                    raise answer.error
                return
            self._supply(task)
            batch = self._start(task, batch.items, batch.concurrently)
        raise _ClusterError(f"Workers at {self._address} keep dying as they get the model. Give them more memory.")

    def _supply(self, task: Packed) -> None:
        """Send each worker the parts that it lacks. A part that is lost on the way is noticed by `_finish`."""
        statuses = self._call_each(worker.status, dict.fromkeys(self.wait_for_workers(), tuple(task.parts)))
        for address, status in statuses.items():
            self._check_worker(address, status)
        missing = {digest for status in statuses.values() for digest in status.missing}
        for parts in _in_portions(task, missing):
            scattered = self._scatter(parts)
            shares = {}
            for address in statuses.keys() & self._workers():
                if digests := scattered.keys() & statuses[address].missing:
                    shares[address] = {digest: scattered[digest] for digest in digests}
            self._call_each(worker.keep, shares)

    def _scatter(self, parts: dict[str, Array]) -> dict[str, Any]:
        """Upload parts, and return a future for each. Return none if a worker died as it received them."""
        try:
            scattered = self._wait(partial(self._client.scatter, list(parts.values()), hash=False))
        except OSError:
            return {}
        return dict(zip(parts, scattered, strict=True))

    def _check_worker(self, address: str, status: worker.Status) -> None:
        if status.software != software():
            raise _ClusterError(
                f"The worker {address} has {status.software}, unlike this machine. Install {software()} there."
            )
        if status.processor != processor():
            self._processors_differ = True

    def _call_each(self, function: Callable[..., R], arguments: Mapping[str, Any]) -> dict[str, R]:
        """Call a function on some workers, each with its own argument. Those that die meanwhile are left out."""
        calls = {address: self._submit(function, argument, on=address) for address, argument in arguments.items()}
        answers = {}
        for address, future in calls.items():
            with suppress(_WorkerLeftError):
                answers[address] = self._result(future, tied_to=address)
        return answers

    def _submit(self, function: Callable[..., Any], *arguments: Any, on: str | None = None) -> Any:
        workers = None if on is None else [on]
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # about the size of the message
                return self._client.submit(function, self._job, *arguments, pure=False, workers=workers)
        except Exception as error:  # Dask's share no base class
            raise self._scheduler_lost(error) from error

    def _result(self, future: Any, tied_to: str | None = None) -> Any:
        """Wait for a call and fetch its result. Dask moves a dead worker's calls to another, unless they are tied."""
        from distributed import KilledWorker

        try:
            return self._wait(future.result, tied_to)
        except (_ClusterError, _WorkerLeftError):
            raise
        except KilledWorker as error:
            raise _ClusterError("One worker after another died of the same task. Give them more memory.") from error
        except Exception as error:
            self._workers()  # a lost scheduler is the likelier cause, and has a message of its own
            if tied_to is not None and isinstance(error, futures.CancelledError):
                raise _WorkerLeftError from error
            raise _ClusterError(
                f"A task failed on the cluster with {type(error).__name__}: {one_line(error)}. "
                f"The scheduler and every worker need {software()}."
            ) from error

    def _wait(self, call: Callable[[], R], tied_to: str | None = None) -> R:
        """Make a blocking call to Dask, and give up only if the cluster can no longer answer it.

        The call itself gets no timeout. That would also cancel a transfer under way, which a slow link never finishes.
        """
        outcome = _in_background(call)
        while not futures.wait([outcome], _POLL_SECONDS).done:
            addresses = self.wait_for_workers()
            if tied_to is not None and tied_to not in addresses:
                raise _WorkerLeftError
        return outcome.result()

    def _workers(self) -> list[str]:
        try:
            return list(self._client.nthreads(callback_timeout=_NO_ANSWER_SECONDS))
        except Exception as error:
            raise self._scheduler_lost(error) from error

    def _scheduler_lost(self, error: Exception) -> _ClusterError:
        self._scheduler_answers = False
        return _ClusterError(f"The scheduler at {self._address} no longer answers: {one_line(error)}. Start it again.")


def _in_background(call: Callable[[], R]) -> futures.Future[R]:
    """Make the call in a daemon thread. A thread pool would keep Python from exiting if the call never returns."""
    outcome: futures.Future[R] = futures.Future()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return outcome


def _in_portions(task: Packed, wanted: set[str]) -> Iterator[dict[str, Array]]:
    """Yield the wanted parts a few at a time, so that neither the client nor the scheduler holds them all."""
    portion: dict[str, Array] = {}
    size = 0
    for digest, contents in task.parts.items():
        if digest in wanted:
            portion[digest] = np.frombuffer(contents(), np.uint8)
            size += portion[digest].nbytes
        if size >= _SCATTER_BYTES:
            yield portion
            portion = {}
            size = 0
    if portion:
        yield portion
