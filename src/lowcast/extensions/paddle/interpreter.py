"""Find a Python that has Paddle and paddle2onnx, and run the worker's steps in it."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from lowcast.runtime.backends.remote import how_it_ended
from lowcast.support.errors import InputError, RunError
from lowcast.support.files import PathLike, scratch_folder, write_text

VARIABLE = "LOWCAST_PADDLE_PYTHON"
_PACKAGES = "paddlepaddle==3.3.1 paddle2onnx==2.1.0 setuptools packaging"
_NEWEST_PYTHON = (3, 12)  # the last that paddle2onnx has wheels for
_IN_VENV = Path("Scripts/python.exe" if os.name == "nt" else "bin/python")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LOGGED_ERROR = re.compile(r".*\[ERROR\](?:\[Paddle2ONNX\])?\s*(.*\w.*)")


class StepError(RunError):
    """The worker stopped. The message is what Paddle or the exporter said."""

    def __init__(self, stage: str, said: str) -> None:
        super().__init__(said)
        self.stage = stage


class Interpreter:
    def __init__(self, python: PathLike | None) -> None:
        self.python = _find(python or os.environ.get(VARIABLE))
        self.folder = scratch_folder(self)
        """The steps share it."""

    def call(self, step: str, **arguments: object) -> dict[str, Any]:
        stage_file, answer_file = self.folder / "stage", self.folder / "answer.json"
        for stale in (stage_file, answer_file):
            stale.unlink(missing_ok=True)
        write_text(self.folder / "request.json", json.dumps({"step": step, **arguments}))
        try:
            ended = subprocess.run(
                [self.python, Path(__file__).with_name("worker.py")],
                cwd=self.folder,
                env=os.environ | {"FLAGS_enable_pir_api": "1"},  # the worker writes PIR, whatever the user's default
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise InputError(f"Cannot start {self.python}: {error.strerror}. {how_to_install()}") from error
        answer: dict[str, Any] = json.loads(answer_file.read_bytes()) if answer_file.exists() else {}
        if answer and "error" not in answer:
            return answer
        stage = stage_file.read_text() if stage_file.exists() else "import"
        said = _cause(stage, answer.get("error"), ended.stdout.decode(errors="replace"), ended.returncode)
        if stage == "import":
            raise InputError(f"{self.python} cannot run Paddle 3 with paddle2onnx 2: {said} {how_to_install()}")
        raise StepError(stage, said)


def how_to_install() -> str:
    python = sys.executable if sys.version_info[:2] <= _NEWEST_PYTHON else "python{}.{}".format(*_NEWEST_PYTHON)
    inside = Path("paddle-env", _IN_VENV)
    return (
        "paddle2onnx needs an older onnx than lowcast, so give it an environment of its own: "
        f"`{shlex.quote(python)} -m venv paddle-env && {inside} -m pip install {_PACKAGES}`. "
        f"Then add `--paddle-python {inside}`, or set {VARIABLE}."
    )


def _find(asked: PathLike | None) -> Path:
    """Absolute, but with links left alone: a virtual environment's Python is a link to one without its packages."""
    if not asked:
        missing = [name for name in ("paddle", "paddle2onnx") if importlib.util.find_spec(name) is None]
        if missing:
            raise InputError(f"This Python lacks {' and '.join(missing)}, to export a Paddle model. {how_to_install()}")
        return Path(sys.executable)
    path = os.path.expanduser(asked)  # noqa: PTH111 (Path drops the "./" that keeps `which` from searching)
    found = shutil.which(Path(path, _IN_VENV)) or shutil.which(path)
    if found is None:
        raise InputError(f"There is no Python at {asked}. {how_to_install()}")
    return Path(found).absolute()


def _cause(stage: str, raised: str | None, log: str, code: int) -> str:
    """The exporter only logs its errors, and Paddle wraps its own in stack traces."""
    lines = [line.strip() for line in _COLOUR.sub("", log).splitlines() if line.strip()]
    logged = [match[1] for match in map(_LOGGED_ERROR.match, lines) if match] if stage == "export" else []
    if logged or raised is None:
        said = " ".join(dict.fromkeys(logged or [f"It {how_it_ended(code)}.", *lines[-3:]]))
    else:
        said = raised
    return gist(said)


def gist(message: str) -> str:
    """One of Paddle's errors as a sentence."""
    message = re.split(r"Error Message Summary:\s*-*", message)[-1]
    message = " ".join(re.sub(r"\(at /[^)]*\)", "", message).split())
    return f"{message if len(message) <= 600 else message[:200] + ' ... ' + message[-400:]}".rstrip(".,") + "."
