"""Searches that spend few calls of a costly predicate. They know nothing of ONNX."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def first_true(holds: Callable[[int], bool], low: int, high: int, guess: int | None = None) -> int:
    """Find the smallest k in [low, high] for which `holds(k)`. It is taken to hold at `high` without asking.

    With a `guess`, the search gallops outwards from it, so a good guess costs two calls.
    """
    step = 1
    while low < high:
        probe = guess if guess is not None and low <= guess < high else (low + high) // 2
        if holds(probe):
            high = probe
            further = probe - step
        else:
            low = probe + 1
            further = probe + step
        guess = further if probe == guess else None  # once the gallop overshoots, bisect
        step *= 2
    return high


def minimal_subset(items: Sequence[T], suffices: Callable[[list[T]], bool]) -> list[T]:
    """Find a subset that suffices and from which no item can be dropped, given that all items together suffice.

    Each round bisects for the last item that is needed, so k items out of n cost about k log n calls.
    """
    needed: list[T] = []
    rest = list(items)
    while rest and not suffices(needed):
        count = first_true(lambda k: suffices([*rest[:k], *needed]), 1, len(rest))  # noqa: B023
        needed = [rest[count - 1], *needed]
        rest = rest[: count - 1]
    return needed
