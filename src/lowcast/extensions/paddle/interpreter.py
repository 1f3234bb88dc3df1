"""Find a Python that has Paddle and paddle2onnx, and run the steps of worker.py in it.

paddle2onnx cannot share an environment with lowcast, and Paddle's native code may end its process without a word. So
each step is a process of its own, which takes its request and leaves its answer as files in a scratch folder.
"""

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
    """A Python that has Paddle, and the folder that its steps work in."""

    def __init__(self, python: PathLike | None) -> None:
        self.python = _find(python or os.environ.get(VARIABLE))
        self.folder = scratch_folder(self)

    def call(self, step: str, **arguments: object) -> dict[str, Any]:
        """Run one of the worker's steps and return its answer, or raise StepError with the stage that it reached."""
        stage_file = self.folder / "stage"
        answer_file = self.folder / "answer.json"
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
    """Return the sentences that tell a user how to set up an environment for Paddle."""
    python = sys.executable if sys.version_info[:2] <= _NEWEST_PYTHON else "python{}.{}".format(*_NEWEST_PYTHON)
    inside = Path("paddle-env", _IN_VENV)
    return (
        "paddle2onnx needs an older onnx than lowcast, so give it an environment of its own: "
        f"`{shlex.quote(python)} -m venv paddle-env && {inside} -m pip install {_PACKAGES}`. "
        f"Then add `--paddle-python {inside}`, or set {VARIABLE}."
    )


def _find(asked: PathLike | None) -> Path:
    """Return the absolute path of the Python that was asked for, or of this one if it has Paddle.

    Links are left alone, since a virtual environment's Python is a link to one without its packages.
    """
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
    """Say why a step failed: from the exporter's log, or else the exception, or else the way the process ended."""
    lines = [line.strip() for line in _COLOUR.sub("", log).splitlines() if line.strip()]
    logged = [match[1] for match in map(_LOGGED_ERROR.match, lines) if match]
    if stage == "export" and logged:  # the exporter only logs its errors, and then raises something unrelated
        sentences = logged
    elif raised is not None:
        sentences = [raised]
    else:
        sentences = [f"It {how_it_ended(code)}.", *lines[-3:]]
    return gist(" ".join(dict.fromkeys(sentences)))


def gist(message: str) -> str:
    """Reduce one of Paddle's errors to a sentence, without its stack trace and its source locations."""
    message = re.split(r"Error Message Summary:\s*-*", message)[-1]
    message = " ".join(re.sub(r"\(at /[^)]*\)", "", message).split())
    if len(message) > 600:
        message = f"{message[:200]} ... {message[-400:]}"
    return message.rstrip(".,") + "."
