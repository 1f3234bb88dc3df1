"""The executor decides where tasks run, and whether their results are cached."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lowcast.runtime.tasks.cache import Cache
from lowcast.runtime.tasks.cluster import Cluster, connected
from lowcast.runtime.tasks.pack import Lazy, digest_of, forget_digests
from lowcast.support.threads import map_concurrently

R = TypeVar("R")


@dataclass(frozen=True)
class Executor:
    cluster: Cluster | None = None
    cache: Cache | None = None

    @property
    def width(self) -> int:
        """How many tasks can run at once."""
        return 1 if self.cluster is None else len(self.cluster.wait_for_workers())

    @property
    def resumed(self) -> bool:
        """Whether any result so far has come from an earlier process."""
        return self.cache is not None and self.cache.resumed

    @property
    def notes(self) -> list[str]:
        """What the user should know of the cache and the cluster so far."""
        return [note for part in (self.cache, self.cluster) if part is not None for note in part.notes]

    def map(
        self,
        function: Callable[..., R],
        items: Iterable[Any],
        *shared: Any,
        cached_types: Collection[type] | None = None,
        concurrently: bool = False,
    ) -> Iterator[R]:
        """Yield `function(*shared, item)` for each item, in order. A shared value that is `Lazy` is computed first.

        Results are cached if `cached_types` is given. It lists the dataclasses that they are made of, if any.
        With `concurrently`, the function may be called from several threads at once.
        """
        task = Lazy(partial, function, *shared)
        if cached_types is None or self.cache is None:
            yield from self._run(task, items, concurrently)
            return
        items = list(items)
        keys = [digest_of((task, item)) for item in items]
        stored = [self.cache.get(key, cached_types) for key in keys]
        fresh = self._run(
            task, [item for item, result in zip(items, stored, strict=True) if result is None], concurrently
        )
        for key, result in zip(keys, stored, strict=True):
            if result is None:
                result = next(fresh)
                self.cache.put(key, result)
            yield result

    def remember(self, work: Callable[[], R], depends_on: object, cached_types: Collection[type]) -> R:
        """Cache the result of work that is not one task, though it may start some. `depends_on` is all it reads."""
        if self.cache is None:
            return work()
        key = digest_of(depends_on)
        result: R | None = self.cache.get(key, cached_types)
        if result is None:
            result = work()
            self.cache.put(key, result)
        return result

    def _run(self, task: Lazy[Callable[[Any], R]], items: Iterable[Any], concurrently: bool) -> Iterator[R]:
        """Nothing is computed, not even the shared values, until the first result is asked for."""
        if self.cluster is not None:
            yield from self.cluster.map(task, list(items), concurrently)
        elif concurrently:
            yield from map_concurrently(task.value, items)
        else:
            yield from map(task.value, items)


LOCAL = Executor()
"""Runs every task in this process, and caches nothing."""


@contextmanager
def open_executor(scheduler: str | None, output: Path | None = None) -> Iterator[Executor]:
    """Send tasks to that Dask scheduler, if any. Results are cached beside `output` until the block ends well."""
    forget_digests()
    with ExitStack() as stack:
        cache = None if output is None else stack.enter_context(Cache(output.with_name(f"{output.name}.cache")))
        cluster = None if scheduler is None else stack.enter_context(connected(scheduler))
        yield Executor(cluster, cache)
