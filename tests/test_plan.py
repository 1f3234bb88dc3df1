import json
from pathlib import Path

import onnx
import pytest

import lowcast
from tests import cases
from tests.models import judged, mlp, result_types, samples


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


def edited(**changes):
    """An int8 plan for three layers, with some of its keys changed, and the model that it is for."""
    model = mlp(3, 64)
    lowcast.lower(model, "out.onnx", precision="int8", data=samples(h0=(32, 64)), widen=False)
    plan = json.loads(Path("out.plan.json").read_text())
    plan["formats"] |= changes.pop("formats", {})
    Path("out.plan.json").write_text(json.dumps(plan | changes))
    return model


def test_a_plan_spells_out_the_formats_of_each_precision():
    result = lowcast.lower(mlp(), precision="int8", data=samples(h0=(8, 16)), target="ort-cpu", keep_nodes=["m1_*"])
    plan = result.plan.to_dict()
    assert (plan["version"], list(plan["formats"])) == (2, ["int8", "fp32"])
    weights, activations = plan["formats"]["int8"]["weights"], plan["formats"]["int8"]["activations"]
    assert (weights["type"], weights["scales"], weights["reduced_range"]) == ("int8", "channel", True)
    assert (activations["type"], activations["scales"], activations["symmetric"]) == ("uint8", "tensor", False)


def test_each_node_may_take_any_precision():
    model = edited(nodes={"m0_MatMul": {"precision": "int4"}, "m2_MatMul": {"precision": "fp16"}})
    result = lowcast.lower(model, plan="out.plan.json")
    assert set(result.macs) == {"float32 x int4", "int8", "float16"}
    assert judged(model, result.model, samples(h0=(32, 64))) > 18


def test_a_plan_may_define_a_precision_of_its_own():
    mine = {"weights": {"type": "int4", "scales": "block", "block": 16}, "activations": {"type": "float16"}}
    model = edited(formats={"Mine": mine | {"sums": "float16-mma"}}, nodes={"m1_MatMul": {"precision": "Mine"}})
    result = lowcast.lower(model, "mine.onnx", plan="out.plan.json")
    types = {each.node: each.compute_type for each in lowcast.inspect("mine.onnx").compute_types}
    assert (result_types(result.model)["m1_MatMul"], types["m1_MatMul"]) == ("float16", "float16-mma")
    assert onnx.TensorProto.INT4 in [each.data_type for each in result.model.graph.initializer]
    assert judged(model, result.model, samples(h0=(32, 64))) > 18


def test_an_edited_scheme_takes_effect():
    model = edited(scheme={"activations": "uint8"})
    assert "uint8 activations" in lowcast.lower(model, plan="out.plan.json").snapshot.tensors


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"nodes": {"m1_MatMul": {"precision": "in4"}}}, "Did you mean 'int4'"),
        ({"formats": {"a": {"weights": {"type": "int8"}, "activations": {"type": "float32"}}}}, "must be one of"),
        ({"formats": {"a": {"weights": {"type": "float16"}, "activations": {"type": "float32"}}}}, "the activations"),
        ({"formats": {"int8": {"weights": {"type": "float16"}, "activations": {"type": "float16"}}}}, "another name"),
    ],
)
def test_bad_formats_are_explained(changes, complaint):
    with pytest.raises(lowcast.InputError, match=complaint):
        lowcast.lower(edited(**changes), plan="out.plan.json")


@pytest.mark.parametrize(
    ("first", "then", "version", "least_db"),
    [
        ("int8", "int16", 2, 60),
        ("int8", "fp8", 2, 18),
        ("int8", "int4", 2, 12),
        ("fp8", "int8", 2, 28),
        ("int16", "int8", 2, 28),
        ("int8", "int16", 1, 60),
        ("int8", "fp8", 1, 18),
    ],
)
def test_weights_are_rounded_again_when_the_precision_is_edited(first, then, version, least_db):
    model, data = mlp(width=64), samples(h0=(8, 64))
    lowcast.lower(model, "first.onnx", precision=first, target="generic", data=data, widen=False)
    plan = json.loads(Path("first.plan.json").read_text()) | {"precision": then, "version": version}
    if version == 1:
        del plan["formats"]
        for entry in plan["weights"].values():
            del entry["precision"]
    Path("first.plan.json").write_text(json.dumps(plan))
    assert judged(model, lowcast.lower(model, plan="first.plan.json", target="generic").model, data) > least_db
