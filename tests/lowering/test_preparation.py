"""Preparing is checked against the user's own file, and goes to no later opset than is needed or allowed."""

import numpy as np
import onnx
import pytest

import lowcast
from lowcast.graph import normalise, opset
from lowcast.passes import apply
from tests.models import graph, mlp, normal, on_disk, samples

CONV = "(float[1,4,10,10] x) => (float[1,4,?,?] y) { c = Conv(x, w)  y = %s }"


def shrinking():
    return graph(CONV % "Resize(c, s)", 10, w=normal(4, 4, 1, 1), s=np.float32([1, 1, 0.6, 0.6]))


def conv(version):
    return graph(CONV % "Relu(c)", version, w=normal(4, 4, 1, 1))


def target_up_to(tmp_path, greatest):
    path = tmp_path / "old.toml"
    path.write_text(f"version = 1\nmax_opset = {greatest}\n")
    return path


@pytest.mark.parametrize("has_data", [True, False])
def test_a_converter_that_changes_results_is_caught(monkeypatch, has_data):
    monkeypatch.setattr(opset, "repair_after", lambda *_: None)
    data = samples(x=(1, 4, 10, 10)) if has_data else None
    with pytest.raises(lowcast.InputError, match=r"from opset 10 to 22, and that changes its results"):
        lowcast.lower(shrinking(), precision="bf16", data=data)


def test_a_misreading_of_the_file_is_caught(monkeypatch):
    def misread(model):
        next(node for node in model.graph if node.op_type == "Tanh").op_type = "Sigmoid"

    monkeypatch.setattr(normalise, "_resolve_cast_like", misread)
    model, data = on_disk(mlp(), samples(h0=(4, 16)))
    with pytest.raises(lowcast.RunError, match="gives other results than it does in ONNX Runtime"):
        lowcast.lower(model, precision="fp16", data=data)


def test_any_other_pass_that_changes_results_is_named(monkeypatch):
    def careless(model):
        next(node for node in model.graph if node.op_type == "Tanh").op_type = "Sigmoid"

    monkeypatch.setattr(apply, "tidy", careless)
    notes = lowcast.lower(mlp(), precision="fp16").notes
    assert [note.split(" changes")[0] for note in notes if "by itself" in note] == ["The pass tidy"]


@pytest.mark.parametrize(
    ("precision", "options", "expected"),
    [
        ("fp16", {}, 11),
        ("int8", {}, 13),
        ("fp8", {}, 19),
        ("int16", {}, 21),
        ("bf16", {}, 22),
        ("bf16", {"keep_ops": ["Conv"]}, 13),
    ],
)
def test_the_opset_rises_only_as_far_as_the_formats_need(precision, options, expected):
    result = lowcast.lower(conv(11), precision=precision, data=samples(x=(1, 4, 10, 10)), **options)
    assert result.model.opset_import[0].version == expected


def test_a_target_s_greatest_opset_bounds_the_search_and_the_floats(tmp_path):
    target, data = target_up_to(tmp_path, 19), samples(h0=(8, 16))
    free = lowcast.lower(mlp(), precision="int8", data=data, min_sqnr=42, target="generic")
    bounded = lowcast.lower(mlp(), precision="int8", data=data, min_sqnr=42, target=target)
    assert [each.model.opset_import[0].version for each in (free, bounded)] == [21, 17]
    assert "none over 19" in lowcast.inspect(free.model, target=target).violations[0].problem

    in_bfloat16 = lowcast.lower(conv(11), precision="bf16", target=target)
    assert (in_bfloat16.model.opset_import[0].version, in_bfloat16.macs) == (13, {"float32": 1.0})
    onnx.checker.check_model(in_bfloat16.model, full_check=True)


def test_what_cannot_fit_the_greatest_opset_is_refused(tmp_path):
    target, data = target_up_to(tmp_path, 19), samples(x=(1, 4, 10, 10))
    with pytest.raises(lowcast.InputError, match="no opset over 19, and int16 needs opset 21"):
        lowcast.lower(conv(17), precision="int16", data=data, target=target)
    with pytest.raises(lowcast.InputError, match=r"the model is at opset 20\. Export it at 19 or earlier"):
        lowcast.lower(conv(20), precision="int8", data=data, target=target)


def test_a_target_with_a_negative_opset_is_refused(tmp_path):
    with pytest.raises(lowcast.InputError, match="'max_opset' must be an opset's number"):
        lowcast.lower(shrinking(), precision="fp16", target=target_up_to(tmp_path, -3))
