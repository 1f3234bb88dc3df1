import json
from pathlib import Path

import pytest

import lowcast
from tests import cases
from tests.models import mlp, result_types


@pytest.mark.parametrize("case", [cases.square_overflow, cases.mask_constant, cases.branch_capture])
def test_a_replayed_plan_gives_the_same_bytes(case):
    model, draw = case()
    lowcast.lower(model, "first.onnx", precision="fp16", data=[draw() for _ in range(8)])
    lowcast.lower(model, "again.onnx", plan="first.plan.json")
    assert Path("first.onnx").read_bytes() == Path("again.onnx").read_bytes()


def test_a_plan_written_by_hand_in_utf16():
    plan = {"version": 1, "precision": "fp16", "nodes": {"m1_MatMul": {"precision": "fp32"}}}
    Path("p.json").write_text(json.dumps(plan), "utf-16")
    assert result_types(lowcast.lower(mlp(), plan="p.json").model)["m1_MatMul"] == "float32"


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"version": 99}, "Upgrade lowcast"),
        ({"precision": "fp12"}, "must be one of"),
        ({"node": {}}, "Did you mean 'nodes'"),
        ({"opset": "17"}, "whole number"),
        ({"nodes": {"m1_MatMull": {"precision": "fp32"}}}, "Did you mean 'm1_MatMul'"),
        ({"nodes": {"m1_MatMul": {}}}, "lacks 'precision'"),
        ({"rescales": {"m1_MatMul": {"first": 900, "second": 0}}}, "beyond float32"),
    ],
)
def test_a_bad_plan_is_explained(changes, complaint):
    Path("p.json").write_text(json.dumps({"version": 1, "precision": "fp16"} | changes))
    with pytest.raises(lowcast.InputError, match=complaint):
        lowcast.lower(mlp(), plan="p.json")
