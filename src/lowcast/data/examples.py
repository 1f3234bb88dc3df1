"""Raw data before any preprocessing: texts, image files or audio files, each with its label if it has one."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowcast.data.archives import files_in
from lowcast.data.audio import AUDIO_SUFFIXES
from lowcast.data.images import IMAGE_SUFFIXES
from lowcast.data.readers import holds_arrays
from lowcast.data.tables import TABLE_SUFFIXES, Table, read_table
from lowcast.support.errors import InputError, some_of
from lowcast.support.files import read_text

TEXT_SUFFIXES = (".txt", ".md", ".raw")
_MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES)
_FILE_COLUMNS = ("file_name", "filename", "file", "path", "image", "audio")
_TEXT_COLUMNS = ("text", "sentence", "content", "review", "document", "query", "prompt", "input")
_PAIRS_OF_COLUMNS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "context"),
    ("query", "passage"),
)
_LABEL_COLUMNS = ("label", "labels", "class", "category", "target", "sentiment")
_FILE_LABEL_COLUMNS = (*_LABEL_COLUMNS, "text", "transcript", "transcription", "sentence", "objects")


@dataclass(frozen=True)
class Example:
    name: str
    """What messages call it."""
    texts: tuple[str, ...] = ()
    """One text, or a pair."""
    file: Path | None = None
    label: Any = None
    label_is_folder: bool = False
    """Whether the label is only the name of the file's folder, which may not be meant as one."""


def is_text_or_audio(source: object) -> bool:
    """Whether the data is of a kind that only the model's own tokenizer or preprocessor can turn into tensors."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source)
    suffixes = (".txt", ".md", *TABLE_SUFFIXES, *AUDIO_SUFFIXES)
    if not os.path.isdir(path):  # noqa: PTH112 (Path raises on a long name)
        return path.suffix.lower() in suffixes
    return any(file.suffix.lower() in AUDIO_SUFFIXES for file in files_in(path)) and not _has_arrays(path)


def is_raw(source: object) -> bool:
    """Whether the data is text, audio or images, and not arrays."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source)
    if not os.path.isdir(path):  # noqa: PTH112
        return is_text_or_audio(path) or path.suffix.lower() in IMAGE_SUFFIXES
    suffixes = (".txt", *TABLE_SUFFIXES, *_MEDIA_SUFFIXES)
    return any(file.suffix.lower() in suffixes for file in files_in(path)) and not _has_arrays(path)


def is_corpus(source: object) -> bool:
    """Whether a language model would take the data for text. To others, `wiki.test.raw` or `notes` may be an array."""
    if not isinstance(source, str | os.PathLike) or not os.path.exists(source):  # noqa: PTH110
        return False
    path = Path(source)
    if path.is_file():
        return path.suffix.lower() in ("", *TEXT_SUFFIXES)
    files = files_in(path)
    return any(file.suffix.lower() in TEXT_SUFFIXES for file in files) and not any(map(holds_arrays, files))


def read_examples(path: Path) -> list[Example]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a text file, a table, or a folder of images or audio.")
    examples = list(_in_folder(path) if path.is_dir() else _in_file(path))
    if not examples:
        raise InputError(f"{path} holds no text. Give at least one line.")
    return examples


def read_corpus(path: Path) -> str:
    """Read all the data as one running text."""
    if path.is_file() and is_corpus(path):
        return read_text(path, "text")
    examples = read_examples(path)
    if not examples[0].texts:
        raise InputError(f"A language model needs text, and {path} holds images or audio. Give a text file.")
    return "\n".join(text for example in examples for text in example.texts)


def _has_arrays(folder: Path) -> bool:
    return any(holds_arrays(file) or file.suffix.lower() in (".bin", ".raw") for file in files_in(folder))


def _in_file(path: Path) -> Iterator[Example]:
    suffix = path.suffix.lower()
    if suffix in _MEDIA_SUFFIXES:
        yield Example(str(path), file=path)
    elif suffix in TABLE_SUFFIXES:
        paired = [name for pair in _PAIRS_OF_COLUMNS for name in pair]
        table = read_table(path, dict.fromkeys([*_TEXT_COLUMNS, *_FILE_COLUMNS, *_LABEL_COLUMNS, *paired]))
        yield from _listed_files(table) if table.column_among(_FILE_COLUMNS) else _listed_texts(table)
    else:
        for number, line in enumerate(read_text(path, "text").split("\n"), 1):
            if line.strip():
                yield Example(f"{path}:{number}", (line.strip(),))


def _in_folder(root: Path) -> Iterator[Example]:
    files = files_in(root)
    listings = [file for file in files if file.stem.lower() == "metadata" and file.suffix.lower() in TABLE_SUFFIXES]
    media = [file for file in files if file.suffix.lower() in _MEDIA_SUFFIXES]
    if listings:
        for listing in listings:
            table = read_table(listing, (*_FILE_COLUMNS, *_FILE_LABEL_COLUMNS))
            yield from _listed_files(table)
    elif media:
        for file in media:
            folder = None if file.parent == root else file.parent.name
            yield Example(str(file), file=file, label=folder, label_is_folder=True)
    else:
        for file in files:
            if file.suffix.lower() in (*TEXT_SUFFIXES, *TABLE_SUFFIXES):
                yield from _in_file(file)


def _listed_files(table: Table) -> Iterator[Example]:
    file_column = table.column_among(_FILE_COLUMNS)
    if file_column is None:
        raise _missing_column(table, "file_name")
    label_column = table.column_among(_FILE_LABEL_COLUMNS) if "label" not in table.columns else "label"
    for row in table.rows:
        if file_column not in row.cells:
            raise InputError(f"Line {row.line} of {table.path} has no '{file_column}'. Fill it in, or remove the row.")
        file = table.path.parent / str(row.cells[file_column]).replace("\\", "/")
        if not os.path.isfile(file):  # noqa: PTH113 (Path raises on a long name)
            raise InputError(f"Line {row.line} of {table.path} names {file}, which does not exist. Fix or remove it.")
        yield Example(str(file), file=file, label=row.cells.get(label_column or ""))


def _listed_texts(table: Table) -> Iterator[Example]:
    label_column = table.column_among(_LABEL_COLUMNS) if "label" not in table.columns else "label"
    text_columns = _text_columns(table)
    for row in table.rows:
        if empty := [name for name in text_columns if name not in row.cells]:
            raise InputError(f"Line {row.line} of {table.path} has no '{empty[0]}'. Fill it in, or remove the row.")
        texts = tuple(str(row.cells[name]) for name in text_columns)
        yield Example(f"{table.path}:{row.line}", texts, label=row.cells.get(label_column or ""))


def _text_columns(table: Table) -> tuple[str, ...]:
    for pair in _PAIRS_OF_COLUMNS:
        if set(pair) <= set(table.columns):
            return pair
    if (column := table.column_among(_TEXT_COLUMNS)) is not None:
        return (column,)
    raise _missing_column(table, "text")


def _missing_column(table: Table, name: str) -> InputError:
    return InputError(f"{table.path} has no column '{name}'; it has {some_of(table.columns, 8)}. Give one that name.")
