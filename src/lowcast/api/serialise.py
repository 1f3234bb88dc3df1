"""Write a result, or an error, as a JSON report. Its keys are the public fields of the result's dataclasses."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from lowcast.plan import Plan
from lowcast.support.errors import LowcastError
from lowcast.support.files import write_text

SCHEMA = 1


def write_json(result: object, path: Path) -> None:
    body = {"verdict": "error", "error": str(result)} if isinstance(result, LowcastError) else _plain(result)
    write_text(path, json.dumps({"schema": SCHEMA} | body, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def _plain(item: Any) -> Any:
    """Convert to what JSON has. A number that is not finite becomes null."""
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
