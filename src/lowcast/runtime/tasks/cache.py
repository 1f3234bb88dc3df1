"""The cache keeps the results of tasks in an SQLite file, so that an interrupted search can resume.

A result is stored as a JSON description and the raw bytes of the arrays that it mentions. Nothing is pickled. Each
result is one transaction, so a kill loses at most the one that is being written. Nothing waits for the disk, so a power
cut may damage the file. Checksums notice that, and the work is then done again.
"""

import json
import sqlite3
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from lowcast.formats.arrays import Array
from lowcast.runtime.tasks.machine import processor, software
from lowcast.runtime.tasks.pack import raw_bytes
from lowcast.support.errors import InputError, one_line

VERSION = 2
_APPLICATION_ID = b"lowc"  # SQLite keeps four bytes at offset 68 for the program that owns a file
_VERSION_1_HEADER = b"lowcast cache "
_SCHEMA = f"""
    PRAGMA page_size = 16384;
    BEGIN;
    PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)};
    CREATE TABLE origin (description TEXT);
    CREATE TABLE results (key TEXT PRIMARY KEY, description TEXT, checksum TEXT);
    CREATE TABLE arrays (key TEXT, position INTEGER, contents BLOB, PRIMARY KEY (key, position));
"""


class Cache:
    """Results by key. The cache only saves time, so trouble with its file is a note and never an error.

    As a context manager, it opens what an earlier run left, and removes the file once the work has ended well.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._origin = f"{VERSION}; {software()}; {processor()}"
        self._database: sqlite3.Connection | None = None
        self._earlier_keys: set[str] = set()
        self._owns_file = False
        self.resumed = False
        self._outdated = False
        self._failure: str | None = None

    def __enter__(self) -> Self:
        try:
            if self._path.exists():
                self._reopen()
        except (OSError, sqlite3.Error) as error:
            self._failure = one_line(error)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._database is not None:
            self._database.close()
        refused_at_once = error_type is not None and issubclass(error_type, InputError) and not self._earlier_keys
        if self._owns_file and (error_type is None or refused_at_once):
            with suppress(OSError):
                self._remove()

    @property
    def notes(self) -> list[str]:
        """What the user should know about the cache."""
        notes = []
        if self.resumed:
            notes.append(f"Resumed from {self._path}, which an interrupted run left. The result was measured anew.")
        if self._outdated:
            notes.append(
                f"{self._path} is damaged, or from other versions or another processor, so the search started afresh."
            )
        if self._failure is not None:
            notes.append(f"The search could not keep its progress in {self._path}: {self._failure}.")
        return notes

    def get(self, key: str, classes: Collection[type]) -> Any:
        """Return the result that an earlier run stored, or None. `classes` are the dataclasses that it may hold."""
        if self._database is None or key not in self._earlier_keys:
            return None
        try:
            query = self._database.execute
            description, checksum = query("SELECT description, checksum FROM results WHERE key = ?", [key]).fetchone()
            arrays = [row[0] for row in query("SELECT contents FROM arrays WHERE key = ? ORDER BY position", [key])]
            if checksum != _checksum(key, description, arrays):
                return None
            result = _decode(json.loads(description), arrays, {each.__name__: each for each in classes})
        except (sqlite3.Error, ValueError, TypeError, LookupError, RecursionError):
            return None
        self.resumed = True
        return result

    def put(self, key: str, result: object) -> None:
        if self._failure is not None:
            return
        found: list[Array] = []
        description = json.dumps(_encode(result, found))
        arrays = [raw_bytes(array) for array in found]
        checksum = _checksum(key, description, arrays)
        rows = [(key, position, contents) for position, contents in enumerate(arrays)]
        try:
            database = self._database or self._create()
            with database:
                database.execute("REPLACE INTO results VALUES (?, ?, ?)", [key, description, checksum])
                database.executemany("REPLACE INTO arrays VALUES (?, ?, ?)", rows)
        except (OSError, OverflowError, sqlite3.Error) as error:
            self._failure = one_line(error)

    def _reopen(self) -> None:
        """Take over the file that is there, or remove it if its results cannot be trusted on this machine."""
        if not _is_cache(self._path):
            self._failure = "that file is something else"
            return
        self._owns_file = True
        with suppress(sqlite3.DatabaseError), closing(_connect(self._path)) as database:
            is_sound = database.execute("PRAGMA quick_check").fetchone() == ("ok",)
            if is_sound and database.execute("SELECT description FROM origin").fetchone() == (self._origin,):
                self._earlier_keys = {key for (key,) in database.execute("SELECT key FROM results")}
        if self._earlier_keys:
            self._database = _connect(self._path)
        else:
            self._outdated = True
            self._remove()

    def _remove(self) -> None:
        self._path.unlink()
        Path(f"{self._path}-journal").unlink(missing_ok=True)  # SQLite's own, if a run was killed

    def _create(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._database = _connect(self._path)
        self._owns_file = True
        self._database.executescript(_SCHEMA)
        self._database.execute("INSERT INTO origin VALUES (?)", [self._origin])
        return self._database


def _connect(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path.absolute(), timeout=0)
    # Holding the lock saves a dozen system calls for each result.
    database.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF;")
    return database


def _is_cache(path: Path) -> bool:
    """Tell a cache, even an empty or an old one, from a file of the user's that happens to have its name."""
    with path.open("rb") as file:
        header = file.read(72)
    return not header or header[68:] == _APPLICATION_ID or header.startswith(_VERSION_1_HEADER)


def _checksum(key: str, description: str, arrays: Iterable[bytes | memoryview]) -> str:
    checksum = xxhash.xxh3_64(f"{key} {description}".encode())
    for contents in arrays:
        checksum.update(contents)
    return checksum.hexdigest()


def _encode(item: Any, arrays: list[Array]) -> Any:
    """Describe a result in JSON's terms, and move its arrays to `arrays`. Each JSON list starts with its kind."""
    if isinstance(item, np.ndarray):
        arrays.append(item)
        return ["array", item.dtype.name, item.shape, len(arrays) - 1]
    if is_dataclass(item):
        return [type(item).__name__, *(_encode(getattr(item, field.name), arrays) for field in fields(item))]
    if isinstance(item, tuple):
        return ["tuple", *(_encode(member, arrays) for member in item)]
    if isinstance(item, list):
        return ["list", *(_encode(member, arrays) for member in item)]
    if isinstance(item, Mapping):
        return {key: _encode(value, arrays) for key, value in item.items()}
    return item


def _decode(item: Any, arrays: list[bytes], classes: Mapping[str, type]) -> Any:
    match item:
        case dict():
            return {key: _decode(value, arrays, classes) for key, value in item.items()}
        case ["array", dtype, shape, position]:
            return np.frombuffer(arrays[position], np.dtype(dtype)).reshape(shape).copy()
        case ["list", *members]:
            return [_decode(member, arrays, classes) for member in members]
        case ["tuple", *members]:
            return tuple(_decode(member, arrays, classes) for member in members)
        case [class_name, *members]:
            return classes[class_name](*(_decode(member, arrays, classes) for member in members))
    return item
