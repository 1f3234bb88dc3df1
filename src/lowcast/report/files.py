"""Write a result as a JSON or HTML report."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from lowcast.errors import InputError, LowcastError
from lowcast.files import PathLike, check_writable, write_text
from lowcast.plan import Plan
from lowcast.report.describe import describe
from lowcast.report.html import as_html

SCHEMA = 1


def check_report_path(path: Path, inputs: Iterable[Path] = ()) -> None:
    if path.suffix.lower() not in (".json", ".html"):
        raise InputError(f"A report is JSON or HTML, so its name must end in .json or .html, unlike {path}.")
    check_writable(path, inputs)


def write_report(result: object, path: PathLike) -> None:
    """Write what a command returned, or the error that it raised. The suffix, .json or .html, picks the format."""
    path = Path(path)
    check_report_path(path)
    page = describe(result)
    if path.suffix.lower() == ".html":
        write_text(path, as_html(page))
        return
    body = {"verdict": "error", "error": str(result)} if isinstance(result, LowcastError) else _plain(result)
    write_text(path, json.dumps({"schema": SCHEMA} | body, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def _plain(item: Any) -> Any:
    if isinstance(item, Plan):
        return item.to_dict()
    if is_dataclass(item):
        return {each.name: _plain(getattr(item, each.name)) for each in fields(item) if not each.name.startswith("_")}
    if isinstance(item, Mapping):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, tuple | list):
        return [_plain(each) for each in item]
    if isinstance(item, float):
        return item if math.isfinite(item) else None
    return str(item) if isinstance(item, Path) else item
