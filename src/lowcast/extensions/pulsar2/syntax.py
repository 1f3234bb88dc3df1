"""A config file as plain dicts and lists: relaxed JSON, YAML or TOML."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from lowcast.support.errors import InputError, one_line
from lowcast.support.files import read_text

_STRING = r'("(?:[^"\\\n]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|#[^\n]*|/\*[\s\S]*?(?:\*/|\Z)|[\xa0\u3000]")  # and spaces from web pages
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")


def read_document(path: Path) -> Any:
    text, suffix = read_text(path, "config"), path.suffix.lower()
    if suffix in (".prototxt", ".pbtxt"):
        raise InputError(f"{path} is in protobuf's text format. Give the same fields as JSON, YAML or TOML.")
    kind = {".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}.get(suffix, "JSON")
    try:
        return _yaml(text) if kind == "YAML" else tomllib.loads(text) if kind == "TOML" else relaxed_json(text)
    except ValueError as error:
        raise InputError(f"The config {path} is not valid {kind}: {one_line(error)}.") from error
    except RecursionError as error:
        raise InputError(f"The config {path} is nested far too deeply. A config has at most six levels.") from error


def relaxed_json(text: str) -> Any:
    """JSON with comments and trailing commas. They become spaces, so that errors keep their line and column."""
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    return json.loads(text, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, item in pairs:
        if table.setdefault(key, item) != item:
            raise ValueError(f"'{key}' is given twice, with different values")
    return table


def _yaml(text: str) -> Any:
    try:
        import yaml
    except ImportError as error:
        raise InputError("Reading YAML needs PyYAML. Install it with: pip install 'lowcast[pulsar2]'") from error
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(error) from error
