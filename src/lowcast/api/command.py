"""What every command goes through, so that none can replace an input or leave the outputs of two runs mixed."""

import functools
import inspect
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from lowcast.extensions.paddle.saved import paddle_files
from lowcast.runtime.backends.libraries import libraries_in_use
from lowcast.support.files import paths_among, transaction

P = ParamSpec("P")
R = TypeVar("R")

_PATH_ARGUMENTS = (
    "model",
    "reference",
    "candidate",
    "data",
    "plan",
    "target",
    "golden",
    "passes",
    "config",
    "paddle_python",
)


def command(function: Callable[P, R]) -> Callable[P, R]:
    """Run the function as one transaction, whose inputs are the files that its arguments name."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def run(*positional: P.args, **named: P.kwargs) -> R:
        with transaction(named_inputs(signature.bind(*positional, **named).arguments)):
            return function(*positional, **named)

    return run


def as_step(function: Callable[P, R]) -> Callable[P, R]:
    """Return a command without a transaction of its own, so that its outputs join those of the running one."""
    step: Callable[P, R] = inspect.unwrap(function)
    return step


def named_inputs(arguments: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the files that a command's arguments name. What those lead to is added as the readers open it."""
    yield from paths_among(*(arguments.get(name) for name in _PATH_ARGUMENTS))
    yield from paddle_files(arguments.get("model"))
    yield from paths_among(*libraries_in_use(), *arguments.get("libraries", ()))
    yield from _files_of_backend(arguments.get("backend"))
    for folder in paths_among(arguments.get("passes")):  # its models are read only once the first stage has passed
        with suppress(OSError):
            yield from folder.glob("*.onnx")
    for name in ("metric", "passes"):
        if code := getattr(arguments.get(name), "__code__", None):
            yield Path(code.co_filename)


def _files_of_backend(backend: object) -> list[Path]:
    """Any word of a `cmd:` backend may be a script or a file that it reads."""
    if not isinstance(backend, str) or not backend.startswith("cmd:"):
        return []
    try:
        words = shlex.split(backend.removeprefix("cmd:"))
    except ValueError:  # the backend itself says what is wrong with the line
        return []
    return [Path(word) for word in words if os.path.isfile(word)]  # noqa: PTH113 (Path raises on a long word)
