"""Files that version 1 of each format wrote. They must open whole in every later release, so never regenerate them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import lowcast
from benchmarks import judge
from tests.models import judged

V1 = Path(__file__).with_name("v1")


@pytest.mark.parametrize("name", ["fp16", "int8"])
def test_a_plan_opens_whole_and_gives_the_same_model(name):
    stored = json.loads((V1 / f"{name}.plan.json").read_text())
    result = lowcast.lower(V1 / "model.onnx", plan=V1 / f"{name}.plan.json")
    result.plan.save("again.json")
    stored.pop("arrays_sha256", None)
    assert stored.items() <= json.loads(Path("again.json").read_text()).items()
    assert judged(judge.strict(onnx.load(V1 / f"{name}.onnx")), result.model, [dict(np.load(V1 / "sample.npz"))]) > 100


def test_a_target_that_probe_wrote_opens():
    ones = np.ones((1, 4096), np.float16)
    assert lowcast.matmul(ones, ones.T, target=V1 / "target.toml") == 4096
    assert lowcast.inspect(V1 / "int8.onnx", target=V1 / "target.toml").compute_types


def test_checkpoints_open():
    expected = {
        "embedded": np.arange(6, dtype=np.float32).reshape(2, 3),
        "step/1": np.float16([1]),
        "step/1#2": np.float16([2]),
    }
    result = lowcast.compare(V1 / "checkpoints", expected)
    assert result.verdict == "pass" and [each.name for each in result.checkpoints] == list(expected)


def test_a_report_keeps_its_keys():
    def keys(item, path=""):
        inner = (
            item.items() if isinstance(item, dict) else zip([""], item, strict=False) if isinstance(item, list) else ()
        )
        return {path}.union(*(keys(value, f"{path}/{key}") for key, value in inner))

    lowcast.write_report(lowcast.compare(V1 / "model.onnx", V1 / "fp16.onnx", data=V1 / "sample.npz"), "report.json")
    stored, fresh = (json.loads(path.read_text()) for path in (V1 / "report.json", Path("report.json")))
    assert stored["schema"] == fresh["schema"] and keys(stored) <= keys(fresh)
