"""Use several cores for work that NumPy or ONNX Runtime does with Python's lock released."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from threadpoolctl import threadpool_limits

T = TypeVar("T")
R = TypeVar("R")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_THREADS = min(_CORES, 4)  # each holds a sample's activations, so more would cost memory


def map_concurrently(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, on a few threads. Only a few items are started ahead of the reader, so results do not pile up."""
    pool = ThreadPoolExecutor(_THREADS)
    started: deque[Future[R]] = deque()
    try:
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) >= 2 * _THREADS:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def sharing_blas_threads() -> Iterator[None]:
    """Within the block, each of those threads gets its share of the cores for matrix products, and no more."""
    with threadpool_limits(_CORES // _THREADS, user_api="blas"):
        yield
