"""Files of the release that brought version 2 of plans. Every later one must open them, so never regenerate them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import lowcast
from benchmarks import judge
from tests.models import judged

V2 = Path(__file__).with_name("v2")
SAMPLE = dict(np.load(V2 / "sample.npz"))


def replayed(source, name):
    """Lower the source by a stored plan, and check that nothing in that plan was lost."""
    stored = json.loads((V2 / f"{name}.plan.json").read_text())
    stored.pop("arrays_sha256", None)
    result = lowcast.lower(
        V2 / source, name if (V2 / source).is_dir() else f"{name}.onnx", plan=V2 / f"{name}.plan.json"
    )
    assert stored.items() <= json.loads(Path(f"{name}.plan.json").read_text()).items()
    return result


@pytest.mark.parametrize("name", ["fp16", "int8", "int8-dynamic", "int4-rest", "qnn"])
def test_a_plan_gives_the_same_model(name):
    model = replayed("model.onnx", name).model
    assert judged(judge.strict(onnx.load(V2 / f"{name}.onnx")), model, [SAMPLE]) > 100


def test_a_plan_that_cuts_a_vocabulary_gives_the_same_model():
    ids = {"ids": np.arange(256)[None]}
    assert judged(onnx.load(V2 / "cut.onnx"), replayed("tied.onnx", "cut").model, [ids]) > 100


@pytest.mark.parametrize("file", ["encoder_model.onnx", "decoder_model_merged.onnx"])
def test_a_folders_plans_give_the_same_weights(file):
    def weights(folder):
        return sorted(each.raw_data for each in onnx.load(folder / "speech-int4" / file).graph.initializer)

    replayed("speech", "speech-int4")
    assert weights(Path()) == weights(V2)


@pytest.mark.parametrize(
    ("target", "kept", "broken"), [("qnn", "qnn", "int8"), ("ort-cpu", "int8", None), ("webgpu", "fp16", None)]
)
def test_a_target_opens_with_its_rules(target, kept, broken):
    assert not lowcast.inspect(V2 / f"{kept}.onnx", target=V2 / f"{target}.toml").violations
    assert broken is None or lowcast.inspect(V2 / f"{broken}.onnx", target=V2 / f"{target}.toml").violations


def test_a_report_keeps_its_keys():
    result = lowcast.lower(V2 / "model.onnx", precision="int8", data=SAMPLE, target="ort-cpu", widen=False)
    lowcast.write_report(result, "report.json")
    stored, fresh = (json.loads(path.read_text()) for path in (V2 / "report.json", Path("report.json")))
    assert stored["schema"] == fresh["schema"] and stored.keys() <= fresh.keys()
    assert stored["runtime"].keys() <= fresh["runtime"].keys()
