"""Files that would pass for samples, and are not."""

import json
from pathlib import Path

import numpy as np
import pytest

import lowcast
from tests.models import graph, mlp, normal, on_disk, samples


@pytest.mark.parametrize(
    "pair", [("input_{}", "output_{}"), ("inputs/{}", "outputs/{}"), ("x_train{}", "y_train{}"), ("calib/{}", "mean")]
)
def test_answers_beside_the_inputs_are_left_out(pair):
    for index in range(3):
        for name in pair:
            (path := Path("data", name.format(index))).parent.mkdir(parents=True, exist_ok=True)
            np.save(path, normal(1, 16))
    result = lowcast.run(mlp(), "data")
    assert result.samples == 3 and any("Ignored" in note for note in result.notes)


@pytest.mark.parametrize(
    ("kind", "stored"), [("float", "float16"), ("float", ">f4"), ("float", "int32"), ("int32", "int64")]
)
def test_a_raw_file_of_another_type_is_refused(kind, stored):
    (normal(4, 64) if stored == "float16" else np.arange(2, 66)).astype(stored).tofile("x.bin")
    with pytest.raises(lowcast.InputError, match="values look like"):
        lowcast.run(graph(f"({kind}[1,n] x) => ({kind}[1,n] y) {{ y = Neg(x) }}"), "x.bin")


def test_lowcasts_own_files_are_neither_samples_nor_left_stale(cli):
    model, data = on_disk(mlp(), samples(h0=(4, 16)))
    for _ in range(2):
        assert cli("lower", model, "-o", data / "out.onnx", "--precision", "int8", "--data", data)[0] == 0
    lowcast.lower(model, "half.onnx", precision="fp16")
    lowcast.lower(model, data / "out.onnx", plan="half.plan.json")
    assert json.loads((data / "out.plan.json").read_text())["precision"] == "fp16"


def test_bad_usage_drops_no_data_and_no_page(cli):
    model, data = on_disk(mlp(), samples(h0=(4, 16)))
    assert cli("inspect", model, "--data", data, "--data", "other")[0] == 2
    Path("page.html").write_text("earlier")
    assert cli("inspect", "missing.onnx", "--report", "page.html")[0] == 2
    assert Path("page.html").read_text() == "earlier"
