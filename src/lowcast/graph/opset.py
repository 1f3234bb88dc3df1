"""Change a model's opset."""

from contextlib import suppress

import onnx
import onnx.version_converter
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.normalise import normalise
from lowcast.graph.skeleton import proto_graphs, skeleton
from lowcast.support.errors import InputError, one_line

_ALWAYS_RUNS = 23  # in every ONNX Runtime that lowcast accepts
_ASIDE = "lowcast.aside"
_FAILURES = (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError)


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def at_opset(model: ir.Model, opset: int) -> ir.Model:
    """A copy of the model at `opset` or later, sharing its weights."""
    if opset_of(model) >= opset or not opset_of(model):
        model = model.clone()
        model.opset_imports.setdefault("", opset)  # if it has only other domains' ops
        return model
    if opset_of(model) == 8 and any(node.op_type == "Scan" for node in walk.nodes(model.graph)):
        # ONNX's converter would drop the batch axis from the model's inputs.
        raise InputError(f"Scan at opset 8 cannot be raised to opset {opset}. Export the model at opset 9 or later.")
    return _moved(model, opset)


def one_opset_earlier(model: ir.Model, refusal: str) -> ir.Model | None:
    """A copy to try next, if a runtime's refusal says that the model's opset is newer than the runtime."""
    opset = opset_of(model)
    if opset > _ALWAYS_RUNS and (f"Opset {opset} " in refusal or f"({opset}) node" in refusal):
        with suppress(InputError):
            return _moved(model, opset - 1)
    return None


def _moved(model: ir.Model, opset: int) -> ir.Model:
    proto, weights = skeleton(model)
    # The converter passes over other domains, but stops at a custom op in its own, where TensorRT's plugins are.
    strays = [n for g in proto_graphs(proto.graph) for n in g.node if not n.domain and not onnx.defs.has(n.op_type)]
    for stray in strays:
        stray.domain = _ASIDE
    proto.opset_import.add(domain=_ASIDE, version=1)
    try:
        proto = _converted(proto, opset)
    except _FAILURES as error:
        raise InputError(
            f"The model must go from opset {opset_of(model)} to {opset}, and ONNX's converter cannot do it: "
            f"{one_line(error).rpartition('failed: ')[2]} Export the model at opset {opset} or later."
        ) from error
    # The converter leaves the IR version behind, and writes shapes that it has only guessed.
    proto.ir_version = max(proto.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    for graph in proto_graphs(proto.graph):
        for node in graph.node:
            node.name = node.name or f"{node.op_type}_{node.output[0]}"
            if node.domain == _ASIDE:
                node.ClearField("domain")
    raised = ir.serde.deserialize_model(proto)
    del raised.opset_imports[_ASIDE]
    shapes = {
        value.name: value.shape for graph in walk.graphs(model.graph) for value in (*graph.inputs, *graph.outputs)
    }
    for value in walk.values(raised.graph):
        if value.name in weights:
            edit.set_contents(value, weights[walk.name_of(value)])
        elif value.name in shapes:
            value.shape = shapes[value.name]
    types = {value.name: value.dtype for value in walk.values(model.graph)}
    for node in walk.nodes(raised.graph):
        # It turns these ops' attributes into float32 inputs, whatever their data's type.
        dtype = types.get(node.outputs[0].name) if node.op_type in ("Clip", "Pad") else None
        for index, bound in list(enumerate(node.inputs))[1 + (node.op_type == "Pad") : 3]:
            if dtype and dtype != ir.DataType.FLOAT and bound is not None and bound.name not in types:
                node.replace_input_with(index, edit.Editor(raised).before(node).cast(bound, dtype))
    normalise(raised, f"The model, raised to opset {opset},")
    return raised


def _converted(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(proto, opset)
    except _FAILURES:  # it may only disagree with a declared shape
        for graph in proto_graphs(proto.graph):
            for output in graph.output:
                if output.type.HasField("tensor_type"):
                    output.type.tensor_type.ClearField("shape")
        return onnx.version_converter.convert_version(proto, opset)
