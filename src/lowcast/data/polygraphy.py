"""Polygraphy's JSON, as --save-inputs and --save-outputs write it: in one file, or in a file for each iteration."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np

from lowcast.data.torch_files import read_torch
from lowcast.formats.arrays import Array, Tensors
from lowcast.support.errors import InputError, some_of
from lowcast.support.files import read_json


def is_polygraphy(path: Path) -> bool:
    """Tell Polygraphy's files from a config or a list of labels. A file that was cut short still counts."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            start = b"".join(file.read(4096).split())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    # The payloads are NumPy's and zip's magic numbers, in base64.
    return any(mark in start for mark in (b'"polygraphy_class"', b'"array":"k05VTVBZ', b'"tensor":"UEsDB'))


def read_iterations(path: Path) -> list[Tensors]:
    """Read the inputs of each iteration, or the outputs of each if the file holds one runner's results."""
    document = read_json(path, "Polygraphy file")
    try:
        if isinstance(document, dict) and isinstance(document.get("lst"), list):
            runners = [name for name, _ in document["lst"]]
            if len(runners) > 1:
                raise InputError(
                    f"{path} has the results of {len(runners)} runners ({some_of(runners)}), and does not say which "
                    "is right. Run Polygraphy with only that one."
                )
            iterations = [each["outputs"] for each in document["lst"][0][1]]
        else:
            iterations = document if isinstance(document, list) else [document]
        return [{name: _array(entry) for name, entry in each.items()} for each in iterations]
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("it is not inputs or results that Polygraphy saved") from error


def _array(entry: dict[str, Any]) -> Array:
    entry = entry.get("values", entry)
    if "tensor" in entry:
        return read_torch(io.BytesIO(base64.b64decode(entry["tensor"], validate=True)))[""]
    return np.lib.format.read_array(io.BytesIO(base64.b64decode(entry["array"], validate=True)), allow_pickle=False)
