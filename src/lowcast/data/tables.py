"""Read a CSV, TSV or JSON Lines table as people save it: any usual separator, a title, empty rows, any letter case."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowcast.support.errors import InputError, one_line, some_of
from lowcast.support.files import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_SEPARATORS = "\t,;|"
_MOST_TITLE_ROWS = 20


@dataclass(frozen=True)
class Row:
    line: int
    cells: Mapping[str, Any]
    """By column, whose name is in lower case with underscores. Empty cells are left out."""


@dataclass(frozen=True)
class Table:
    path: Path
    columns: tuple[str, ...]
    rows: tuple[Row, ...]

    def column_among(self, names: Collection[str]) -> str | None:
        """Return the one column that has any of these names."""
        found = [name for name in self.columns if name in names]
        if len(found) > 1:
            raise InputError(f"{self.path} has both '{found[0]}' and '{found[1]}' as columns. Remove or rename one.")
        return found[0] if found else None


def read_table(path: Path, known_columns: Collection[str]) -> Table:
    """The header is the first row that names a known column."""
    text = read_text(path, "table")
    table = (
        _json_lines(path, text)
        if path.suffix.lower() in (".jsonl", ".ndjson")
        else _separated(path, text, known_columns)
    )
    if not table.rows:
        raise InputError(f"{path} has no rows. Give at least one.")
    return table


def _json_lines(path: Path, text: str) -> Table:
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"Line {number} of {path} is not JSON: {one_line(error)}. Fix or remove it.") from error
        if not isinstance(record, dict):
            raise InputError(f"Line {number} of {path} is not a JSON object. Give one object on each line.")
        rows.append(Row(number, {_column_name(key): value for key, value in record.items() if value not in (None, "")}))
    columns = dict.fromkeys(name for row in rows for name in row.cells)
    return Table(path, tuple(columns), tuple(rows))


def _separated(path: Path, text: str, known_columns: Collection[str]) -> Table:
    lines = text.split("\n")
    start, separator = _find_header(path, lines, known_columns)
    try:
        (_, header), *records = _records(lines, start, separator)
    except csv.Error as error:
        raise InputError(f"{path} is not a valid table: {one_line(error)}. Check its quotation marks.") from error
    columns = list(map(_column_name, header))
    if repeated := [name for name in columns if name in known_columns and columns.count(name) > 1]:
        raise InputError(f"{path} has two columns named '{repeated[0]}'. Remove or rename one.")
    rows = []
    for number, cells in records:
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise InputError(
                f"Line {number} of {path} has {len(cells)} cells, and its header has {len(columns)}. Put quotation "
                f"marks around a cell that holds {separator!r}."
            )
        filled = {name: cell.strip() for name, cell in zip(columns, cells, strict=False) if cell.strip()}
        repeats_header = list(map(_column_name, cells)) == columns
        if filled and not repeats_header:
            rows.append(Row(number, filled))
    return Table(path, tuple(filter(None, columns)), tuple(rows))


def _find_header(path: Path, lines: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """Return the header's index among the lines, and the separator that splits it."""
    for index, line in enumerate(lines[:_MOST_TITLE_ROWS]):
        separator = max(_SEPARATORS, key=line.count)
        if any(_column_name(cell) in known_columns for cell in line.split(separator)):
            return index, separator
    first = next((line.strip() for line in lines if line.strip()), "")
    raise InputError(
        f"{path} has no header that names a column such as {some_of(known_columns, 4)}. It starts with "
        f"{first[:60]!r}. Add a header, or rename the columns."
    )


def _records(lines: list[str], start: int, separator: str) -> list[tuple[int, list[str]]]:
    """Each record with the number of its last line."""

    def parse(**dialect: Any) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=separator, strict=True, **dialect)
        return ((start + reader.line_num, cells) for cells in reader)

    if separator != "\t":
        return list(parse(skipinitialspace=True))
    # Spreadsheets quote the cells of a TSV file. Corpora such as GLUE do not, and their text holds quotation marks.
    literal = list(parse(quoting=csv.QUOTE_NONE))
    is_regular = len({len(cells) for _, cells in literal if cells}) == 1
    try:
        quoted = list(parse())
    except csv.Error:
        return literal
    return literal if is_regular and len(quoted) < len(literal) else quoted


def _column_name(written: str) -> str:
    return re.sub(r"[-\s_]+", "_", written.strip(" \t\xa0\"'#").casefold())
