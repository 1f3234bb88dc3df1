"""Show progress on standard error: a live bar in a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from lowcast.report.terminal import plain
from lowcast.support import progress

_LOG_EVERY = 10.0  # seconds


@contextmanager
def showing_progress(console: Console, *, every_step: bool = False) -> Iterator[None]:
    """With `every_step`, each new activity gets a line of its own, even in a terminal."""
    with _bar(console) if console.is_terminal and not every_step else _log(console, every_step):
        yield


@contextmanager
def _bar(console: Console) -> Iterator[None]:
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("Starting", total=None)

        def update(activity: str, done: int, total: int | None) -> None:
            # The bar must never fill, since rich would then stop its spinner and its clock.
            expected = total or done + 10
            bar.update(task, description=plain(activity).plain, completed=done, total=expected + 1)

        with progress.listening(update):
            yield


@contextmanager
def _log(console: Console, every_step: bool) -> Iterator[None]:
    last = time.monotonic()
    shown: set[str] = set()

    def update(activity: str, done: int, total: int | None) -> None:
        nonlocal last
        if time.monotonic() - last > _LOG_EVERY or (every_step and activity not in shown):
            last = time.monotonic()
            shown.add(activity)
            steps = f" ({done} of {total})" if done and total else ""
            console.print(plain(f"{activity}{steps}..."), soft_wrap=True)

    with progress.listening(update):
        yield
