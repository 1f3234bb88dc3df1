import os
import signal
import subprocess
import sys
from pathlib import Path

import onnx_ir as ir
import pytest

import lowcast
from lowcast.evaluate.kinds.rubric import Rubric
from lowcast.runtime.observer import Observer
from lowcast.support import threads
from tests.models import mlp, normal, on_disk, samples
from tests.runtime.tasks.searches import closeness, figures, once_at, search, written

CACHE = Path("out/m.onnx.cache")
KILLED = """
import os, signal, sys
from lowcast.support import progress
from lowcast import lower
def listen(activity, done, total):
    if activity == "Measuring the result":
        os.kill(os.getpid(), signal.SIGKILL)
with progress.listening(listen):
    lower(sys.argv[1], "out/m.onnx", data=sys.argv[2], precision="int8", min_sqnr=46)
"""


@pytest.fixture
def runs(monkeypatch):
    """Gives how many samples were scored or observed since it was last asked."""
    calls, score, observe = [], Rubric.compare, Observer.observe
    monkeypatch.setattr(Rubric, "compare", lambda *given, **options: calls.append(None) or score(*given, **options))
    monkeypatch.setattr(Observer, "observe", lambda *given: calls.append(None) or observe(*given))
    return lambda: (len(calls), calls.clear())[0]


def interrupt(arguments, activity="Measuring the result", step=0):
    def control_c():
        raise KeyboardInterrupt

    with once_at(activity, step, control_c), pytest.raises(KeyboardInterrupt):
        lowcast.lower(output="out/m.onnx", **arguments)


def resumes(arguments):
    """Checks the result against an undisturbed one, and returns whether it says that it resumed."""
    again = lowcast.lower(output="out/m.onnx", **arguments)
    plain = lowcast.lower(output="plain/m.onnx", **arguments)
    assert written("out") == written("plain") and figures(again) == figures(plain)
    return any(note.startswith("Resumed") for note in again.notes)


@pytest.mark.parametrize("name", ["fp16", "metric", "int8"])
def test_ctrl_c_loses_no_finished_work(name, runs):
    arguments = search(name)
    interrupt(arguments, "Measuring sensitivity", 3)
    assert list(written("out")) == [CACHE.name]
    before = runs()
    assert any(note.startswith("Resumed") for note in lowcast.lower(output="out/m.onnx", **arguments).notes)
    after = runs()
    lowcast.lower(output="plain/m.onnx", **arguments)
    assert written("out") == written("plain")
    # Each of up to two searches measures its result anew, and a few trials of two samples were under way.
    assert before + after <= runs() + 2 * len(arguments["data"]) + 2 * threads.MOST_AHEAD


@pytest.mark.slow
def test_another_process_takes_over_after_a_kill(runs):
    arguments = search("int8")
    path, folder = on_disk(arguments["model"], arguments["data"])
    killed = subprocess.run([sys.executable, "-c", KILLED, path, folder], env=os.environ | {"PYTHONHASHSEED": "1"})
    assert killed.returncode == -signal.SIGKILL
    arguments = {"model": path, "data": folder.rename("moved"), "precision": "int8", "min_sqnr": 46}
    assert "Resumed" in lowcast.lower(output="out/m.onnx", **arguments).notes[0]
    after = runs()
    lowcast.lower(output="plain/m.onnx", **arguments)
    assert written("out") == written("plain")
    whole = runs()
    interrupt(arguments)  # at the same point, to count what the killed process had done
    # Repeated are the verdict's tuning samples, a count of multiply-adds, and the runtime's check.
    assert runs() + after == whole + 6 + 1 + 8


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: raw[:-7],
        lambda raw: raw[: len(raw) // 2] + bytes(100),
        lambda raw: raw.replace(b'"Agreement", ', b'"Agreement",9'),
    ],
    ids=["torn", "zeros", "changed"],
)
def test_a_damaged_record_is_measured_again(damage):
    interrupt(arguments := search("fp16"), "Measuring sensitivity", 4)
    CACHE.write_bytes(damage(CACHE.read_bytes()))
    interrupt(arguments)  # which appends after the damage
    assert resumes(arguments)


def test_a_changed_metric_is_called_afresh():
    interrupt(arguments := search("metric"))
    laxer = arguments | {"metric": lambda want, got: 0.7 * closeness(want, got)}
    assert resumes(laxer)
    assert lowcast.Plan.load("out/m.plan.json").kept < lowcast.lower(**arguments).plan.kept


@pytest.mark.parametrize("change", ["weight", "sample", "target", "version"])
def test_other_contents_share_nothing(change, monkeypatch):
    interrupt(arguments := search("fp16"))
    if change == "weight":
        weight = arguments["model"].graph.initializer[3]
        weight.raw_data = bytes(4) + weight.raw_data[4:]
    elif change == "sample":
        arguments["data"][0]["h0"][0, 0] += 1
    elif change == "target":
        arguments["target"] = "tensorrt"
    else:
        monkeypatch.setattr(lowcast, "__version__", "99")
    assert not resumes(arguments)


def test_a_weight_changed_in_place_shares_nothing():
    arguments = search("fp16")
    model = arguments["model"] = ir.from_proto(arguments["model"])
    model.graph.initializers["w0"].const_value = ir.Tensor(weight := normal(48, 48, scale=0.1), name="w0")
    interrupt(arguments)
    weight *= 1.5
    assert not resumes(arguments)


def test_a_file_of_the_user_s_is_left_alone():
    CACHE.parent.mkdir()
    CACHE.write_text("mine")
    result = lowcast.lower(mlp(), "out/m.onnx", precision="fp16", data=samples(h0=(4, 16)))
    assert result.verdict == "pass" and "something else" in result.notes[0]
    assert CACHE.read_text() == "mine"


def test_a_cache_of_the_first_version_is_replaced():
    CACHE.parent.mkdir()
    CACHE.write_text("lowcast cache 1; lowcast 0.1.0\n")
    result = lowcast.lower(mlp(), "out/m.onnx", precision="fp16", data=samples(h0=(4, 16)))
    assert any("started afresh" in note for note in result.notes) and not CACHE.exists()


def test_bad_input_leaves_no_cache():
    with pytest.raises(lowcast.InputError, match="The metric failed"):
        lowcast.lower(output="m.onnx", **search("metric") | {"metric": lambda want, got: 1 / 0})
    assert not written(".")
