"""Find the Python object that an option names."""

import importlib
import runpy
import sys
from pathlib import Path
from typing import Any

from lowcast.support.errors import InputError, did_you_mean, one_line
from lowcast.support.files import note_input, paths_among


def import_object(spec: str, option: str) -> Any:
    """Import `module:name`, with the working folder on the path, or `file.py:name`."""
    module, _, name = spec.rpartition(":")
    if not module or not name:
        raise InputError(f"{option} takes MODULE:NAME, such as my_code:score, not '{spec}'.")
    sys.path.append(str(Path.cwd()))
    try:
        namespace = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
    except Exception as error:  # the user's code
        raise InputError(f"{option} cannot import {module}: {type(error).__name__}: {one_line(error)}") from error
    for path in paths_among(namespace.get("__file__")):
        note_input(path)
    if name not in namespace:
        raise InputError(f"{module} has no '{name}'.{did_you_mean(name, namespace)}")
    return namespace[name]
