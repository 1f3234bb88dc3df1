"""Recognise a saved Paddle model, and find its files. This needs no Paddle.

A model is a program (.json, .pdmodel or the old __model__) with its parameters beside it. A user may name either file,
their folder, or the prefix that paddle.jit.save was given.
"""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from lowcast.support.errors import InputError

_PROGRAM_SUFFIXES = (".json", ".pdmodel")  # the newer format first, where a model was saved in both
_PADDLE_SUFFIXES = (*_PROGRAM_SUFFIXES, ".pdiparams", ".pdparams")
_OLD_PARAMETERS = ("__params__", "params")
_HEAD = 4096  # bytes; a PIR file opens with its magic word


@dataclass(frozen=True)
class Saved:
    program: Path

    @property
    def parameters(self) -> Path | None:
        """The file of all the parameters, or None if the model has none or keeps each in a file of its own."""
        names = [f"{self.program.stem}.pdiparams"]
        if self.program.stem in ("__model__", "model"):
            names += _OLD_PARAMETERS
        return next(filter(Path.is_file, map(self.program.with_name, names)), None)

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.program, self.parameters) if self.parameters else (self.program,)


def names_paddle(source: object) -> bool:
    """Whether it is a path that is meant as a Paddle model, even one that turns out to be unusable."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source)
    return path.suffix in _PADDLE_SUFFIXES or os.path.isdir(path) or bool(_programs(path))  # noqa: PTH112 (it never raises)


def locate(path: Path) -> Saved:
    """Return the model that a file, a folder or a prefix stands for, or raise InputError."""
    programs = _programs(path)
    if len({program.stem for program in programs}) > 1:
        raise InputError(f"{path} holds several Paddle models: {', '.join(p.name for p in programs)}. Name one.")
    if programs:
        return Saved(programs[0])
    if not os.access(path, os.R_OK):
        raise InputError(f"Cannot read the model {path}. Give the path of an .onnx file or a saved Paddle model.")
    if path.is_dir():
        raise InputError(f"The folder {path} holds no Paddle program (.json or .pdmodel). Give the model's file.")
    if path.suffix in (".pdparams", ".pdiparams"):
        raise InputError(
            f"{path} holds weights alone, and no program lies beside it. Save the whole model with paddle.jit.save, "
            "or pass the layer to lowcast.lower."
        )
    raise InputError(f"{path} is neither an ONNX model nor a Paddle program. paddle.jit.save writes the latter.")


def paddle_files(source: object) -> list[Path]:
    """Return the files that a path stands for without naming them, and that no output may replace."""
    programs = _programs(Path(source)) if isinstance(source, str | os.PathLike) else []
    return [file for program in programs for file in Saved(program).files]


def refuse_paddle(*sources: object) -> None:
    """Raise InputError, saying how to get ONNX, if a command that takes only ONNX is given a Paddle model."""
    for source in sources:
        if not paddle_files(source):
            continue
        command = shlex.join(["lowcast", "lower", str(source), "-o", "model.onnx", "--precision", "fp16"])
        raise InputError(
            f"{source} is a Paddle model, which only `lower` reads. Run `{command}`: it also writes the float32 "
            "export, model.source.onnx, which every command takes."
        )


def _programs(path: Path) -> list[Path]:
    """Return the Paddle programs that a path may stand for."""
    try:
        if path.is_file() and path.suffix != ".pdiparams":
            return [path] if _is_program(path) else []
        inside = [file for file in path.iterdir() if _is_program(file)] if path.is_dir() else []
        prefix = path.with_suffix("") if path.suffix == ".pdiparams" else path
        beside = [Path(f"{prefix}{suffix}") for suffix in _PROGRAM_SUFFIXES]
        return sorted(inside or filter(_is_program, beside))
    except OSError:  # the reader of ONNX files will say what is wrong with the path
        return []


def _is_program(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix == ".json":
        with path.open("rb") as file:
            return re.search(rb'"magic"\s*:\s*"pir"', file.read(_HEAD)) is not None
    is_bare_model = path.name == "model" and Saved(path).parameters is not None
    return path.suffix == ".pdmodel" or path.name == "__model__" or is_bare_model
