"""Libraries of custom ops, which every ONNX Runtime session loads while they are in use."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import onnxruntime

from lowcast.support.errors import InputError, one_line
from lowcast.support.files import PathLike

_in_use: ContextVar[tuple[str, ...]] = ContextVar("libraries", default=())


@contextmanager
def custom_ops(*libraries: PathLike) -> Iterator[None]:
    """Within the block, models may use the ops of these ONNX Runtime libraries. Loading one runs its code."""
    paths = [str(Path(library).absolute()) for library in libraries]
    for path in paths:
        try:
            onnxruntime.SessionOptions().register_custom_ops_library(path)
        except Exception as error:  # its exceptions share no base class
            cause = one_line(error).rpartition("error: ")[2] if Path(path).is_file() else "there is no such file"
            raise InputError(
                f"Cannot load the custom ops in {path}: {cause}. Give a library for ONNX Runtime."
            ) from error
    token = _in_use.set(tuple(dict.fromkeys([*_in_use.get(), *paths])))
    try:
        yield
    finally:
        _in_use.reset(token)


def libraries_in_use() -> tuple[str, ...]:
    return _in_use.get()
