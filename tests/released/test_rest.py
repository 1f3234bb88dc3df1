"""Version 1 kept the 16-bit part of a quantised model as a second plan, under `rest`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

import lowcast

V1 = Path(__file__).with_name("v1")


def test_such_a_plan_opens_whole_and_gives_the_same_model():
    result = lowcast.lower(V1 / "model.onnx", plan=V1 / "int8-rest.plan.json")
    stored = onnx.load(V1 / "int8-rest.onnx").graph
    assert (result.model.graph.node, result.model.graph.initializer) == (stored.node, stored.initializer)
    written = json.loads((V1 / "int8-rest.plan.json").read_text())
    del written["arrays_sha256"]
    assert written.items() <= json.loads(json.dumps(result.plan.to_dict())).items()


def test_a_program_may_still_read_and_edit_rest():
    sample = dict(np.load(V1 / "sample.npz"))
    result = lowcast.lower(V1 / "model.onnx", "out.onnx", precision="int8", rest="fp16", data=sample, widen=False)
    assert result.plan.rest.precision == "fp16" and "p_Softmax" not in result.plan.kept
    plan = json.loads(Path("out.plan.json").read_text())
    plan["nodes"] = {}
    outputs = []
    for nodes in ({}, {"p_Softmax": {"precision": "fp32"}}):
        plan["rest"]["nodes"] = nodes
        Path("out.plan.json").write_text(json.dumps(plan))
        model = onnx.shape_inference.infer_shapes(lowcast.lower(V1 / "model.onnx", plan="out.plan.json").model)
        outputs.append(next(each.type.tensor_type.elem_type for each in model.graph.value_info if each.name == "p"))
    assert outputs == [onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT]


def test_every_16_bit_choice_is_in_rest_and_follows_edits_there():
    sample = dict(np.load(V1 / "sample.npz"))
    options = {"rest": "fp16", "keep_nodes": ["p_Softmax"], "lower_io": True, "widen": False}
    plan = lowcast.lower(V1 / "model.onnx", precision="int8", data=sample, **options).plan
    assert plan.rest.precision_of("p_Softmax") == "fp32" and "p_Softmax" in plan.rest.kept
    assert (plan.lower_io, plan.rest.lower_io) == (False, True)

    def halves(edited):
        model = onnx.shape_inference.infer_shapes(lowcast.lower(V1 / "model.onnx", plan=edited).model)
        values = [*model.graph.input, *model.graph.value_info]
        return {each.name for each in values if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}

    assert sample.keys() & halves(plan)
    assert not sample.keys() & halves(replace(plan, rest=replace(plan.rest, lower_io=False)))
    assert not halves(replace(plan, rest=None))
