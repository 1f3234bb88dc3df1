"""Results of tasks in a file that only grows, so that a kill can spoil no more than its last record.

After a line that names the format and the software, each record is a line `KEY LENGTH CRC32` and that many bytes: a
line of JSON, then the contents of the arrays that it mentions.
"""

import json
import os
import re
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.runtime.tasks.machine import processor, software
from lowcast.support.errors import InputError

T = TypeVar("T")

VERSION = 1
_MAGIC = b"lowcast cache "
_RECORD = re.compile(rb"(\w{32}) (\d{1,15}) (\d{1,10})\n")


class Cache:
    """It only saves time, so trouble with the file is a note and never an error."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.notes: list[str] = []
        self._header = _MAGIC + f"{VERSION}; {software()}; {processor()}\n".encode()
        self._records: dict[str, tuple[int, int, int]] = {}
        """Those of earlier runs: offset, length and checksum."""
        self._ours, self._writable, self._started = True, True, False

    def __enter__(self) -> Self:
        try:
            with suppress(FileNotFoundError), self._path.open("r+b") as file:
                self._read_index(file)
        except OSError as error:
            self._ours = False
            self._give_up(error.strerror or str(error))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Bad input leaves nothing new behind."""
        if self._ours and (kind is None or (issubclass(kind, InputError) and not self._records)):
            with suppress(OSError):
                self._path.unlink()

    def get(self, key: str, classes: Collection[type]) -> Any:
        """None if it is not there, or is damaged."""
        if key not in self._records:
            return None
        offset, length, checksum = self._records[key]
        with suppress(OSError, ValueError, TypeError, LookupError, RecursionError), self._path.open("rb") as file:
            file.seek(offset)
            if zlib.crc32(record := file.read(length)) == checksum:
                end = record.index(b"\n")
                known = {each.__name__: each for each in classes}
                found = _decoded(json.loads(record[:end]), memoryview(record)[end + 1 :], known)
                self._note(f"Resumed from {self._path}, which an interrupted run left. The result was measured anew.")
                return found
        return None

    def put(self, key: str, result: T) -> T:
        if not self._writable:
            return result
        arrays = _Arrays()
        pieces: list[Any] = [json.dumps(_encoded(result, arrays)).encode() + b"\n", *arrays.contents]
        checksum = 0
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.write(b"" if self._started else self._header)
                file.writelines([f"{key} {sum(map(len, pieces))} {checksum}\n".encode(), *pieces])
            self._started = True
        except OSError as error:
            self._give_up(error.strerror or str(error))
        return result

    def _read_index(self, file: BinaryIO) -> None:
        first, size, end = file.readline(1024), os.fstat(file.fileno()).st_size, 0
        if first[: len(_MAGIC)] != _MAGIC[: len(first)]:
            self._ours = False
            self._give_up("that file is something else")
            return
        if first == self._header:
            self._started, end = True, file.tell()
            while (found := _RECORD.fullmatch(file.readline(80))) and file.tell() + int(found[2]) <= size:
                self._records[found[1].decode()] = file.tell(), int(found[2]), int(found[3])
                end = file.seek(int(found[2]), os.SEEK_CUR)
        elif first.endswith(b"\n"):
            self._note(f"{self._path} is from other versions or another processor, so the search started afresh.")
        file.truncate(end)

    def _give_up(self, why: str) -> None:
        self._writable = False
        self._note(f"The search could not keep its progress in {self._path}: {why}.")

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


class _Arrays:
    def __init__(self) -> None:
        self.contents: list[Array] = []
        self._size = 0

    def add(self, array: Array) -> int:
        """Returns its offset."""
        self.contents.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        self._size += array.nbytes
        return self._size - array.nbytes


def _encoded(item: Any, arrays: _Arrays) -> Any:
    """Whatever JSON lacks is a list that starts with its kind."""
    if isinstance(item, np.ndarray):
        return ["array", item.dtype.name, item.shape, arrays.add(item)]
    if is_dataclass(item):
        return [type(item).__name__, *(_encoded(getattr(item, each.name), arrays) for each in fields(item))]
    if isinstance(item, tuple):
        return ["tuple", *(_encoded(each, arrays) for each in item)]
    if isinstance(item, Mapping):
        return {key: _encoded(value, arrays) for key, value in item.items()}
    return item


def _decoded(item: Any, contents: memoryview, classes: Mapping[str, type]) -> Any:
    match item:
        case dict():
            return {key: _decoded(value, contents, classes) for key, value in item.items()}
        case ["array", dtype, shape, offset]:
            return np.frombuffer(contents, np.dtype(dtype), int(np.prod(shape)), offset).reshape(shape).copy()
        case [kind, *members]:
            members = [_decoded(each, contents, classes) for each in members]
            return tuple(members) if kind == "tuple" else classes[kind](*members)
    return item
