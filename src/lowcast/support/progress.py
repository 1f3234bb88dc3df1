"""Long work announces itself here. Nothing is shown unless a front end listens."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[str, int, int | None], None]
"""Called with the activity, the steps done, and the steps expected if that is known."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(activity: str, done: int = 0, total: int | None = None) -> None:
    if listener := _listener.get():
        listener(activity, done, total)


def track(items: Iterable[T], activity: str) -> Iterator[T]:
    total = len(items) if isinstance(items, Sized) else None
    for done, item in enumerate(items):
        announce(activity, done, total)
        yield item
