"""A command that is killed leaves either all of the old outputs or all of the new ones."""

import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from lowcast.support.files import together, write_text
from tests.cli.commands import contents, make_inputs

# It kills its own process group just before its Nth change to the folder `out`, or as it starts the renames.
# The moments are counted rather than timed, so that they fall among the writes and are the same in every run.
KILLER = """
import os, signal, sys
from lowcast.cli.main import main
import lowcast.graph.save
lowcast.graph.save.INLINE_LIMIT = 0  # so that each model has external data
left, out = int(sys.argv[1]), os.path.abspath("out")
def count(event, arguments):
    global left
    changes = event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and not isinstance(arguments[0], int)
    if (changes and os.path.abspath(os.fsdecode(arguments[0])).startswith(out)) or event == "marshal.dumps":
        left -= 1
        if left == 0:
            os.killpg(0, signal.SIGKILL)
sys.addaudithook(count)
sys.dont_write_bytecode = True
code = main(sys.argv[2:])
print(-left)
sys.exit(code)
"""
LINES = {
    "lower": "lower model.onnx -o out/m.onnx --precision int8 --no-widen --data data",
    "compare": "compare model.onnx other.onnx --data data",
    "inspect": "inspect model.onnx",
    "diagnose": "diagnose model.onnx -o out --data data --golden golden --backend emulator",
    "extract": "extract model.onnx -o out/m.onnx --to h1 --data data",
    "rebatch": "rebatch model.onnx -o out/m.onnx --batch 2 --data data",
    "run": "run model.onnx -o out --data data",
    "build": "build --config config.json --output_dir out",
    "probe": "probe -o out/t.toml --backend emulator",
    "plugin": "plugin model.onnx -o out --op Tanh --data data",
    "demo": "demo -o out/demo",
}


def untimed(files):
    return {path: re.sub(rb'"speedup": .*', b"", written) for path, written in files.items()}


def launch(line, moment):
    words = [sys.executable, "-c", KILLER, str(moment), *shlex.split(line), "--report", "out/r.json"]
    return subprocess.run(words, start_new_session=True, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", LINES)
def test_a_kill_leaves_the_old_outputs_or_the_new(name):
    if name == "plugin":
        pytest.importorskip("tvm")
    make_inputs()
    whole = launch(LINES[name], 0)
    assert whole.returncode == 0, whole.stderr
    new = contents("out")
    old = {path: written + b" from an earlier run" for path, written in new.items()}

    def put_back_the_old():
        shutil.rmtree("out")
        for path, written in old.items():
            Path("out", path).parent.mkdir(parents=True, exist_ok=True)
            Path("out", path).write_bytes(written)

    put_back_the_old()
    moments = int(launch(LINES[name], 0).stdout.split()[-1])
    seen = set()
    for moment in [*random.Random(name).sample(range(1, moments), 2), moments]:
        put_back_the_old()
        assert launch(LINES[name], moment).returncode == -signal.SIGKILL
        found = contents("out")
        assert found.keys() == old.keys()
        is_old = {found[path] == old[path] for path in old}
        assert len(is_old) == 1, f"a mixed set after a kill at moment {moment}"
        if is_old == {False} and name != "plugin":  # a compiler's output need not be the same twice
            assert untimed(found) == untimed(new)
        seen |= is_old
    assert False in seen


@pytest.mark.slow
def test_a_kill_among_the_renames_does_not_stop_them():
    script = """
from pathlib import Path
from lowcast.support.files import together, write_text
with together():
    for index in range(2000):
        write_text(Path(f"out/{index}"), "new")
"""
    with together():
        for index in range(2000):
            write_text(Path(f"out/{index}"), "old")
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True) as writer:
        while Path("out/0").read_text() == "old":
            assert writer.poll() is None or Path("out/0").read_text() == "new"
        os.killpg(writer.pid, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while Path("out/1999").read_text() == "old" and time.monotonic() < deadline:
        time.sleep(0.01)
    assert set(contents("out").values()) == {b"new"}
