"""Bad input gets exit 2 and its cause. A fault in the middle of writing leaves the earlier outputs as they were."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from lowcast.support.files import atomic, temporary_folder, write_bytes
from tests.models import graph, mlp, normal, on_disk, samples

LOWER = ["lower", "model.onnx", "-o", "out/m.onnx", "--precision", "fp16", "--data", "model_data"]
RUN = ["run", "model.onnx", "-o", "out", "--data", "model_data"]
EARLIER = {"m.onnx": b"earlier", "m.plan.json": b"earlier", "000.npz": b"earlier"}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture(autouse=True)
def _a_model_and_earlier_outputs(_own_folder_and_draws):
    on_disk(mlp(width=64), samples(3, h0=(2, 64)))
    onnx.save(mlp(width=64), "model.onnx", save_as_external_data=True, location="weights")
    for folder in ("out", "tmp"):
        Path(folder).mkdir()
    for name, contents in EARLIER.items():
        Path("out", name).write_bytes(contents)


def outputs():
    """A search that could not finish leaves its cache on purpose."""
    return {path.name: path.read_bytes() for path in Path("out").iterdir() if path.suffix != ".cache"}


def holding(name, contents):
    return lambda: Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.SerializeToString())


def halved(name):
    return lambda: os.truncate(name, Path(name).stat().st_size // 2)


def sample(**arrays):
    return lambda: np.savez("model_data/001.npz", **arrays)


SPOILERS = {
    "model.onnx is empty": holding("model.onnx", b""),
    "not an ONNX model, or it is cut short": halved("model.onnx"),
    "model.onnx is a Git LFS pointer": holding("model.onnx", LFS),
    "is a web page": holding("model.onnx", b"\n<!DOCTYPE html>"),
    "an archive or a PyTorch file": holding("model.onnx", b"PK\3\4"),
    "over 2 GB": lambda: os.truncate("model.onnx", 2**31),
    "model.onnx: it does not exist": Path("model.onnx").unlink,
    "has a cycle": holding("model.onnx", graph("(float x) => (float y) { a = Add(x, y)  y = Neg(a) }")),
    "is at opset 99": holding("model.onnx", graph("(float x) => (float y) { y = Neg(x) }", 99)),
    "shapes or types that do not fit together": holding(
        "model.onnx", graph("(float[n,64] h0) => (float[n,3] y) { y = MatMul(h0, w) }", w=normal(63, 3))
    ),
    "weights, which is missing": Path("weights").unlink,
    "weights is cut short": halved("weights"),
    "weights is a Git LFS pointer": holding("weights", LFS),
    "001.npz has no input 'h0'": sample(x=normal(2, 64)),
    "has shape [2, 63], but the model expects float32[n, 64]": sample(h0=normal(2, 63)),
    "001.npz: input 'h0' holds NaN": sample(h0=normal(2, 64) * np.nan),
    "Cannot read model_data/001.npz": halved("model_data/001.npz"),
    "It holds nothing": lambda: [file.unlink() for file in Path("model_data").iterdir()],
}


@pytest.mark.parametrize("command", [LOWER, RUN], ids=["lower", "run"])
@pytest.mark.parametrize("cause", SPOILERS)
def test_bad_input(cause, command, cli):
    SPOILERS[cause]()
    code, text = cli(*command)
    assert code == 2
    assert cause in " ".join(text.split())
    assert outputs() == EARLIER


@pytest.mark.parametrize("position", [1, 3, 7])
def test_a_name_that_is_too_long(position, cli):
    assert cli(*LOWER[:position], "n" * 300, *LOWER[position + 1 :])[0] == 2


def launch(command, prelude, **options):
    script = f"import os, resource, signal, sys\nfrom lowcast.cli.main import main\n{prelude}\nsys.exit(main())"
    environment = os.environ | {"TMPDIR": str(Path("tmp").absolute()), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.Popen([sys.executable, "-c", script, *command], env=environment, text=True, **options)


@pytest.mark.parametrize(("room", "complaint"), [(10_000, "Cannot write out/m.onnx"), (700, "Set TMPDIR")])
def test_a_full_disk(room, complaint):
    process = launch(LOWER, f"resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))", stderr=subprocess.PIPE)
    text = " ".join(process.communicate()[1].split())
    assert (process.returncode, outputs()) == (3, EARLIER)
    assert complaint in text
    assert "Traceback" not in text


STALL = """
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
def stall(descriptor, calls=[]):
    calls.append(descriptor)
    if len(calls) == 2:
        print("writing", flush=True)
        sys.stdin.read()
os.fsync = stall
"""


@pytest.mark.parametrize(
    ("command", "sent", "code"), [(LOWER, signal.SIGINT, 130), (RUN, signal.SIGINT, 130), (LOWER, signal.SIGKILL, -9)]
)
def test_a_signal_while_the_second_file_is_written(command, sent, code, cli):
    with launch(command, STALL, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == "writing\n"
        process.send_signal(sent)
        assert process.wait() == code
        assert "Traceback" not in process.stderr.read()
    assert outputs().items() >= EARLIER.items()
    assert (outputs() == EARLIER) == (sent == signal.SIGINT)
    assert cli(*LOWER)[0] == 0
    assert outputs().keys() == EARLIER.keys()


def test_the_next_run_clears_a_killed_runs_temporary_folder(monkeypatch):
    prelude = "from lowcast.support.files import temporary_folder\nwith temporary_folder(): os.kill(os.getpid(), 9)"
    assert launch([], prelude).wait() == -9
    assert len(list(Path("tmp").iterdir())) == 1
    Path("tmp/lowcast-demo").mkdir()
    monkeypatch.setattr("tempfile.tempdir", "tmp")
    with temporary_folder() as first, temporary_folder() as second:
        assert set(Path("tmp").iterdir()) == {first, second, Path("tmp/lowcast-demo")}


def test_an_old_model_is_never_left_beside_new_weights(monkeypatch):
    monkeypatch.setattr("sys.executable", "")  # so that the renames happen in this process, where they can be watched

    def stop_at_the_model(partial, path, replace=os.replace):
        if path.endswith(".onnx"):
            raise KeyboardInterrupt
        replace(partial, path)

    monkeypatch.setattr(os, "replace", stop_at_the_model)
    with pytest.raises(KeyboardInterrupt), atomic(Path("out/m.onnx"), dependent=True):
        write_bytes(Path("out/m.onnx.data"), b"new")
        assert Path("out/m.onnx").exists()
    assert outputs().keys() == {"m.onnx.data", "m.plan.json", "000.npz"}


def test_another_run_leaves_alone_a_file_that_is_being_written():
    other = (
        "from pathlib import Path\nfrom lowcast.support.files import write_bytes\n"
        "sys.exit(write_bytes(Path('out/b'), b'b'))"
    )
    with atomic(Path("out/a")) as file:
        file.write(b"a")
        assert launch([], other).wait() == 0
        write_bytes(Path("out/c"), b"c")
    assert outputs() == EARLIER | {"a": b"a", "b": b"b", "c": b"c"}
