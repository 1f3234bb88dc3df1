"""A set of outputs that wait under hidden names beside their places, until all of them are whole."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from lowcast.support import locks
from lowcast.support.errors import RunError
from lowcast.support.renamer import put_in_place


class Staging:
    def __init__(self) -> None:
        self.waiting: dict[Path, Path] = {}
        """For each finished output, the hidden file that holds it."""
        self.removals: list[Path] = []
        """Files that go before any output takes its place."""
        self._folders: set[Path] = set()
        self._cleanup = ExitStack()

    @contextmanager
    def open(self, path: Path) -> Iterator[BinaryIO]:
        """Give a hidden file to write. It joins the set if the block ends without an error."""
        hidden = path.with_name(locks.partial_name())
        with _writing(path):
            if path.parent not in self._folders:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._cleanup.enter_context(locks.working_in(path.parent))
                self._folders.add(path.parent)
            self._cleanup.callback(locks.remove, hidden)
            with hidden.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
        self.waiting[path] = hidden

    def absorb(self, other: "Staging") -> None:
        """Take over another set, so that both are put in place at once."""
        self.waiting |= other.waiting
        self.removals += other.removals
        self._cleanup.enter_context(other._cleanup.pop_all())

    def commit(self) -> None:
        renames = {str(hidden): str(path) for path, hidden in self.waiting.items()}
        with _writing(", ".join(renames.values())):
            failure = put_in_place([str(path) for path in self.removals], renames)
        if failure is not None:
            raise RunError(f"Cannot write {failure}.")
        self.waiting.clear()
        self.removals.clear()

    def close(self) -> None:
        """Remove the hidden files that were not put in place."""
        self._cleanup.close()


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def _writing(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = " Make room, or choose another output path." if is_full_disk(error) else ""
        raise RunError(f"Cannot write {what}: {error.strerror or error}.{remedy}") from error
