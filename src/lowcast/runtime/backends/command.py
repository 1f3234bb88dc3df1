"""The `cmd:` backend: any program that reads an ONNX file and an .npz of inputs, and writes an .npz of outputs."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lowcast.graph.save import data_path
from lowcast.runtime.backends.remote import Remote, how_it_ended, last_words, stop
from lowcast.support.errors import InputError, LaunchError, RunError
from lowcast.support.files import write_bytes

_SLOTS = ("model", "inputs", "outputs")
_SCRIPT = """import subprocess
import tempfile

COMMAND = {words!r}


def run(model, inputs):
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder) / "outputs.npz"
        words = COMMAND
        for slot, path in (("{{model}}", model), ("{{inputs}}", inputs), ("{{outputs}}", outputs)):
            words = [word.replace(slot, str(path)) for word in words]
        subprocess.run(words, check=True, timeout={timeout!r})
        with np.load(outputs) as results:
            return dict(results)
"""


class Command(Remote):
    """Starts the program once for each launch, with no shell: the line is split into words before paths go in."""

    costly = True

    def __init__(self, line: str, timeout: float) -> None:
        super().__init__(timeout)
        self.cache: Path | None = None
        """If set, a folder in which results are kept, so that the same launch is never made twice."""
        self._line = line
        try:
            self._words = shlex.split(line, posix=os.name != "nt")
        except ValueError as error:
            raise InputError(f"Cannot split the command '{line}': {error}.") from error
        for slot in _SLOTS:
            if f"{{{slot}}}" not in line:
                raise InputError(
                    f"The command lacks {{{slot}}}. Write it as 'cmd:PROGRAM {{model}} {{inputs}} {{outputs}}'."
                )
        if shutil.which(self._words[0]) is None:
            raise InputError(f"There is no program '{self._words[0]}'. Give its path, and make it executable.")

    @property
    def name(self) -> str:
        return f"cmd:{self._line}"

    def script(self) -> str:
        words = [str(Path(word).absolute()) if _is_local_file(word) else word for word in self._words]
        return _SCRIPT.format(words=words, timeout=self.timeout)

    def launch(self, model: Path, inputs: Path, outputs: Path, names: Sequence[str]) -> None:
        kept = None if self.cache is None else self.cache / f"{self._key(model, inputs)}.npz"
        if kept is not None and kept.exists():
            shutil.copyfile(kept, outputs)
            return
        self.launches += 1
        paths = dict(zip(_SLOTS, map(str, (model, inputs, outputs)), strict=True))
        self._call([re.sub(r"\{(model|inputs|outputs)\}", lambda slot: paths[slot[1]], word) for word in self._words])
        if kept is not None and outputs.exists():
            write_bytes(kept, outputs.read_bytes())

    def _call(self, words: list[str]) -> None:
        with tempfile.TemporaryFile() as log:
            try:
                process = subprocess.Popen(
                    words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
            except OSError as error:
                raise RunError(f"Cannot start {words[0]}: {error.strerror}.") from error
            try:
                code = process.wait(self.timeout)
            except subprocess.TimeoutExpired:
                raise LaunchError("hang", f"The command gave no result within {self.timeout:g} s.") from None
            finally:
                if process.poll() is None:
                    stop(process)
            if code:
                log.seek(max(log.seek(0, 2) - 4096, 0))
                said = last_words(log.read().decode(errors="replace"))
                raise LaunchError("crash", f"The command {how_it_ended(code)}.{said}")

    def _key(self, model: Path, inputs: Path) -> str:
        """A launch's key in the cache. It covers the files that the command names, so an edited script runs afresh."""
        named = [Path(word).stat().st_mtime_ns for word in self._words if _is_local_file(word)]
        digest = hashlib.sha256(repr((self._words, named)).encode())
        for path in filter(Path.exists, (model, data_path(model), inputs)):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def _is_local_file(word: str) -> bool:
    return os.path.isfile(word)  # noqa: PTH113 (Path raises on a word too long to be a name)
