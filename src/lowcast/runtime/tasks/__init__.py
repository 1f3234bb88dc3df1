"""Independent tasks, which run in this process or on a cluster, and whose results can outlive an interruption.

A task is a pure function of some shared values and one item. Since its result follows from their contents alone, it
does not matter where it runs, how often, or whether an earlier process ran it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lowcast.runtime.tasks.cache import Cache
from lowcast.runtime.tasks.cluster import Cluster, connected
from lowcast.runtime.tasks.pack import Lazy, digest_of, forget_digests

__all__ = ["Lazy", "each", "here", "remembered", "running", "width"]

R = TypeVar("R")

_cluster: ContextVar[Cluster | None] = ContextVar("cluster", default=None)
_cache: ContextVar[Cache | None] = ContextVar("cache", default=None)


@contextmanager
def running(scheduler: str | None, notes: list[str], output: Path | None = None) -> Iterator[None]:
    """Within the block, tasks go to that Dask scheduler. Results are kept beside `output` until it ends well."""
    forget_digests()
    with ExitStack() as stack:
        cache = None if output is None else stack.enter_context(Cache(output.with_name(f"{output.name}.cache"), notes))
        cluster = None if scheduler is None else stack.enter_context(connected(scheduler, notes))
        stack.callback(_cache.reset, _cache.set(cache))
        stack.callback(_cluster.reset, _cluster.set(cluster))
        yield


def width() -> int:
    """How many tasks can run at once."""
    return 1 if (cluster := _cluster.get()) is None else len(cluster.workers())


def each(
    function: Callable[..., R], items: Iterable[Any], *shared: Any, kept: Collection[type] | None = None
) -> Iterator[R]:
    """`function(*shared, item)` for each item, in order. Shared values may be `Lazy`.

    With `kept`, results go to the cache. It lists the dataclasses that they are made of.
    """
    task, cache = Lazy(partial, function, *shared), _cache.get()
    if kept is None or cache is None:
        yield from _results(task, items)
        return
    by_key = [(digest_of((task, item)), item) for item in items]
    known = {key: found for key, _ in by_key if (found := cache.get(key, kept)) is not None}
    fresh = _results(task, [item for key, item in by_key if key not in known])
    for key, _ in by_key:
        yield known[key] if key in known else cache.put(key, next(fresh))


def here(function: Callable[..., R], items: Iterable[Any], *shared: Any) -> Iterator[R]:
    """`each`, for shared values that cannot leave this process."""
    return map(Lazy(partial, function, *shared).value, items)


def remembered(work: Callable[[], R], depends_on: object, kept: Collection[type]) -> R:
    """The result of work that is not one task, though it may start some. `depends_on` must hold all that it reads."""
    if (cache := _cache.get()) is None:
        return work()
    found: R | None = cache.get(key := digest_of(depends_on), kept)
    return cache.put(key, work()) if found is None else found


def _results(task: Lazy[Callable[[Any], R]], items: Iterable[Any]) -> Iterator[R]:
    if (cluster := _cluster.get()) is not None:
        return cluster.map(task, list(items))
    return (task.value(item) for item in items)
