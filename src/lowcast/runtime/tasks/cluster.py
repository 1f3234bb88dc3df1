"""Run tasks on a Dask cluster. Workers share no files with the client, and may come and go."""

import math
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from lowcast.runtime.tasks import worker
from lowcast.runtime.tasks.machine import processor, software
from lowcast.runtime.tasks.pack import Lazy, Packed, unpack, whole
from lowcast.support import progress
from lowcast.support.errors import InputError, RunError, one_line

R = TypeVar("R")

_CONNECTING = 10.0  # seconds
_VACANT = 30.0  # seconds without any worker
_SILENT = 60.0  # seconds without an answer from the scheduler
_MESSAGE = 32 << 20  # bytes
_AHEAD = 4  # batches for each worker
_BATCH = 8  # items
_BOUNCES = 10


class _Failure(Exception):
    """No RunError until it leaves `connected`, since a search takes one of those for a plan that does not run."""


@contextmanager
def connected(address: str) -> Iterator["Cluster"]:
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
        client = _in_time(partial(Client, address, timeout=_CONNECTING, set_as_default=False), 2 * _CONNECTING)
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot use the address '{address}': {one_line(error)}. {advice}") from error
    except Exception as error:  # whatever else listens there may send anything
        raise RunError(f"No Dask scheduler answers at {address}: {one_line(error)}. {advice}") from error
    cluster = Cluster(client, address, threads)
    try:
        cluster.workers()
        yield cluster
    except _Failure as error:
        raise RunError(str(error)) from error
    finally:
        cluster.close()


def _in_time(work: Callable[[], R], seconds: float) -> R:
    """Dask waits for ever on a port that accepts a connection and then says nothing."""
    outcome: Future[R] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return outcome.result(seconds)


class Cluster:
    def __init__(self, client: Any, address: str, threads: int | None) -> None:
        self._client, self._address, self._threads = client, address, threads
        self.notes: list[str] = []
        self._job, self._answers = uuid.uuid4().hex, True

    def map(self, task: Lazy[Callable[[Any], R]], items: list[Any]) -> Iterator[R]:
        """Only a few batches are ahead of the reader, so results do not pile up."""
        if not items:
            return
        packed = task.packed
        room = _AHEAD * self._supply(packed)
        size = min(math.ceil(len(items) / room), _BATCH)
        waiting = deque(items[start : start + size] for start in range(0, len(items), size))
        started: deque[tuple[list[Any], Any]] = deque()

        def start(batch: list[Any]) -> Any:
            return self._submit(worker.run, packed.digest, whole(batch), self._threads)

        while waiting or started:
            while waiting and len(started) < room:
                started.append((waiting[0], start(waiting.popleft())))
            batch, future = started.popleft()
            bounces = 0
            while (answer := self._result(future)) is None:  # it went to a worker that has joined since
                if (bounces := bounces + 1) > _BOUNCES:
                    raise _Failure(
                        f"Workers at {self._address} keep dying as they get the model. Give them more memory."
                    )
                self._supply(packed)
                future = start(batch)
            results, error = unpack(answer)
            yield from results
            if error is not None:
                raise error

    def workers(self) -> list[str]:
        """Their addresses. Waits a while for the first."""
        deadline = time.monotonic() + _VACANT
        while not (found := self._present()):
            if time.monotonic() > deadline:
                raise _Failure(
                    f"The cluster has had no workers for {_VACANT:g} s. Start some with `dask worker {self._address}`."
                )
            progress.announce("Waiting for a worker")
            time.sleep(0.2)
        return found

    def close(self) -> None:
        with suppress(Exception):  # workers also drop an abandoned job by themselves
            for future in [self._submit(worker.forget, on=each) for each in (self._present() if self._answers else ())]:
                future.result(timeout=_CONNECTING)
        with suppress(Exception):
            self._client.close(timeout=_CONNECTING)

    def _supply(self, packed: Packed) -> int:
        """Send each worker the parts that it lacks. Returns how many workers there are."""
        addresses, lacks = self.workers(), {}
        answers = self._ask(worker.lacking, dict.fromkeys(addresses, tuple(packed.parts)))
        for address, (versions, kind, lacks[address]) in answers.items():
            self._check(address, versions, kind)
        for message in _messages(packed, set().union(*lacks.values())):
            shares = {address: [piece for piece in message if piece[0] in lack] for address, lack in lacks.items()}
            alive = self._ask(worker.receive, {address: share for address, share in shares.items() if share})
            lacks = {address: lack for address, lack in lacks.items() if address in alive or not shares[address]}
        return len(addresses)

    def _check(self, address: str, versions: str, kind: str) -> None:
        if versions != software():
            raise _Failure(f"The worker {address} has {versions}, unlike this machine. Install {software()} there.")
        note = "Some workers have another kind of processor, so the last digits may differ from a local run's."
        if kind != processor() and note not in self.notes:
            self.notes.append(note)

    def _ask(self, function: Callable[..., R], arguments: Mapping[str, Any]) -> dict[str, R]:
        """Call it on each of some workers. Those that die meanwhile are left out."""
        futures = {address: self._submit(function, argument, on=address) for address, argument in arguments.items()}
        answers = {}
        for address, future in futures.items():
            with suppress(_Gone):
                answers[address] = self._result(future, address)
        return answers

    def _submit(self, function: Callable[..., Any], *arguments: Any, on: str | None = None) -> Any:
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # about the size of the message
                return self._client.submit(function, self._job, *arguments, pure=False, workers=on and [on])
        except Exception as error:  # Dask's share no base class
            raise self._lost(error) from error

    def _result(self, future: Any, address: str | None = None) -> Any:
        """Dask itself gives a dead worker's tasks to another, unless they are tied to its `address`."""
        from distributed import KilledWorker

        while True:
            try:
                return future.result(timeout=0.5)
            except TimeoutError:
                present = self.workers()
                if address is not None and address not in present:
                    raise _Gone from None
            except KilledWorker as error:
                raise _Failure("One worker after another died of the same task. Give them more memory.") from error
            except Exception as error:
                self._present()
                raise _Failure(
                    f"A task failed on the cluster with {type(error).__name__}: {one_line(error)}. "
                    f"The scheduler and every worker need {software()}."
                ) from error

    def _present(self) -> list[str]:
        try:
            return list(self._client.nthreads(callback_timeout=_SILENT))
        except Exception as error:
            raise self._lost(error) from error

    def _lost(self, error: Exception) -> _Failure:
        self._answers = False
        return _Failure(f"The scheduler at {self._address} no longer answers: {one_line(error)}. Start it again.")


class _Gone(Exception):
    """The worker that a call was tied to has left."""


def _messages(packed: Packed, wanted: set[str]) -> Iterator[list[worker.Piece]]:
    """Small parts go together, and large ones in pieces."""
    message: list[worker.Piece] = []
    room = _MESSAGE
    for digest in (each for each in packed.parts if each in wanted):
        contents = memoryview(packed.parts[digest]())
        for offset in range(0, len(contents), _MESSAGE):
            message.append((digest, len(contents), offset, piece := bytes(contents[offset : offset + _MESSAGE])))
            if (room := room - len(piece)) <= 0:
                yield message
                message, room = [], _MESSAGE
    yield message
