"""Parse a config file, in relaxed JSON, YAML, TOML or prototxt, into plain dicts and lists."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lowcast.extensions.pulsar2.prototxt import parse_prototxt
from lowcast.support.errors import InputError, one_line
from lowcast.support.files import read_text

# Both patterns match strings first, as group 1, so that nothing within a string is taken for syntax.
_STRING = r'("(?:[^"\\\n]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|#[^\n]*|/\*[\s\S]*?(?:\*/|\Z)|[\xa0\u3000]")  # and spaces from web pages
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")
_SYNTAXES = {".yaml": "YAML", ".yml": "YAML", ".toml": "TOML", ".prototxt": "prototxt", ".pbtxt": "prototxt"}


def read_document(path: Path) -> Any:
    """Parse the file in the syntax that its suffix names, or else as JSON."""
    text = read_text(path, "config")
    syntax = _SYNTAXES.get(path.suffix.lower(), "JSON")
    parsers: dict[str, Callable[[str], Any]] = {
        "JSON": relaxed_json,
        "TOML": tomllib.loads,
        "YAML": _yaml,
        "prototxt": parse_prototxt,
    }
    try:
        return parsers[syntax](text)
    except ValueError as error:
        raise InputError(f"The config {path} is not valid {syntax}: {one_line(error)}.") from error
    except RecursionError as error:
        raise InputError(f"The config {path} is nested far too deeply. A config has at most six levels.") from error


def relaxed_json(text: str) -> Any:
    """Parse JSON with comments and trailing commas. Those become spaces, so errors keep their line and column."""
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
