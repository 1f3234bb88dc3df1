"""Use several cores for work that NumPy or ONNX Runtime does with Python's lock released."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import TypeVar

from threadpoolctl import threadpool_limits

T = TypeVar("T")
R = TypeVar("R")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_THREADS = min(_CORES, 4)  # each holds a sample's activations, so more would cost memory
CORES_PER_THREAD = _CORES // _THREADS
MOST_AHEAD = 2 * _THREADS


def map_concurrently(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, on a few threads. Only a few items are started ahead of the reader, so results do not pile up."""
    pool = ThreadPoolExecutor(_THREADS)
    started: deque[Future[R]] = deque()
    try:
        for item in items:
            started.append(pool.submit(copy_context().run, function, item))
            if len(started) >= MOST_AHEAD:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def one_ahead(items: Iterable[T]) -> Iterator[T]:
    """Yield the items, while another thread makes the next. No item may be None."""
    iterator, context = iter(items), copy_context()

    def make_next() -> T | None:
        return context.run(lambda: next(iterator, None))

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(make_next)
        while (item := coming.result()) is not None:
            coming = pool.submit(make_next)
            yield item


@contextmanager
def sharing_blas_threads() -> Iterator[None]:
    """Within the block, each of those threads gets its share of the cores for matrix products, and no more."""
    with threadpool_limits(CORES_PER_THREAD, user_api="blas"):
        yield
