"""A list of samples that lives in a temporary file, so that memory does not grow with their number."""

import math
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

import numpy as np

from lowcast.formats.arrays import Array, Tensors
from lowcast.support.files import no_room


class _Stored(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, closing tries the last write again
        file.close()


class Spool:
    """Samples can be added and read back by index, but never changed."""

    def __init__(self) -> None:
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed when the spool is collected)
        except OSError as error:
            raise no_room(error) from error
        weakref.finalize(self, _discard, self._file)
        self._reading = threading.Lock()  # samples are run on several threads
        self._entries: list[dict[str, _Stored | Array]] = []

    def append(self, tensors: Tensors) -> None:
        self._entries.append({name: self._store(array) for name, array in tensors.items()})

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Tensors:
        return {name: self._fetch(entry) for name, entry in self._entries[index].items()}

    def tensor(self, index: int, name: str) -> Array | None:
        """Read one tensor of a sample, without the others."""
        entry = self._entries[index].get(name)
        return None if entry is None else self._fetch(entry)

    def __iter__(self) -> Iterator[Tensors]:
        return (self[index] for index in range(len(self)))

    def _store(self, array: Array) -> _Stored | Array:
        if array.dtype.hasobject:
            return array
        try:
            offset = self._file.seek(0, 2)
            self._file.write(array.tobytes())
            self._file.flush()
        except OSError as error:
            raise no_room(error) from error
        return _Stored(offset, array.dtype, array.shape)

    def _fetch(self, entry: _Stored | Array) -> Array:
        if not isinstance(entry, _Stored):
            return entry
        raw = np.empty(math.prod(entry.shape) * entry.dtype.itemsize, np.uint8)
        with self._reading:
            self._file.seek(entry.offset)
            self._file.readinto(raw.data)
        return raw.view(entry.dtype).reshape(entry.shape)
