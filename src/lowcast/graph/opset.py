"""Change a model's opset.

ONNX's version converter does the work, on a copy without weights. The rest of this module steers it around custom ops
and repairs what it gets wrong.
"""

from contextlib import suppress

import onnx
import onnx.version_converter
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.normalise import normalise
from lowcast.graph.skeleton import proto_graphs, skeleton
from lowcast.support.errors import InputError, one_line

_ALWAYS_RUNS = 23  # in every ONNX Runtime that lowcast accepts
_ASIDE = "lowcast.aside"  # a domain in which custom ops wait while the converter runs
_FORMER_ATTRIBUTES = {"Clip": (1, 2), "Pad": (2,)}
"""The inputs that were float attributes before opset 11."""
_FAILURES = (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError)


def opset_of(model: ir.Model) -> int:
    """Return the version of ONNX's own domain that the model imports, or 0 if it imports none."""
    return model.opset_imports.get("", 0)


def at_opset(model: ir.Model, opset: int) -> ir.Model:
    """Return a copy of the model at `opset` or later, which shares its weights."""
    if opset_of(model) >= opset or not opset_of(model):
        model = model.clone()
        model.opset_imports.setdefault("", opset)  # if it has only other domains' ops
        return model
    if opset_of(model) == 8 and any(node.op_type == "Scan" for node in walk.nodes(model.graph)):
        # ONNX's converter would drop the batch axis from the model's inputs.
        raise InputError(f"Scan at opset 8 cannot be raised to opset {opset}. Export the model at opset 9 or later.")
    return _moved(model, opset)


def one_opset_earlier(model: ir.Model, refusal: str) -> ir.Model | None:
    """Return a copy to try next if a runtime's refusal says that the model's opset is too new, or else None."""
    opset = opset_of(model)
    if opset > _ALWAYS_RUNS and (f"Opset {opset} " in refusal or f"({opset}) node" in refusal):
        with suppress(InputError):
            return _moved(model, opset - 1)
    return None


def _moved(model: ir.Model, opset: int) -> ir.Model:
    """Return a copy at exactly this opset, in normal form."""
    proto, weights = skeleton(model)
    _set_custom_ops_aside(proto)
    try:
        proto = _converted(proto, opset)
    except _FAILURES as error:
        raise InputError(
            f"The model must go from opset {opset_of(model)} to {opset}, and ONNX's converter cannot do it: "
            f"{one_line(error).rpartition('failed: ')[2]} Export the model at opset {opset} or later."
        ) from error
    # The converter leaves the IR version behind, and gives its new nodes no names.
    proto.ir_version = max(proto.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    for graph in proto_graphs(proto.graph):
        for node in graph.node:
            node.name = node.name or f"{node.op_type}_{node.output[0]}"
            if node.domain == _ASIDE:
                node.ClearField("domain")
    moved = ir.serde.deserialize_model(proto)
    del moved.opset_imports[_ASIDE]

    # It also writes shapes that it has only guessed, so inputs and outputs get back those that they declared.
    ports = [value for graph in walk.graphs(model.graph) for value in (*graph.inputs, *graph.outputs)]
    shapes = {value.name: value.shape for value in ports}
    for value in walk.values(moved.graph):
        if value.name in weights:
            edit.set_contents(value, weights[walk.name_of(value)])
        elif value.name in shapes:
            value.shape = shapes[value.name]
    _cast_former_attributes(moved, model)
    normalise(moved, f"The model, raised to opset {opset},")
    return moved


def _set_custom_ops_aside(proto: onnx.ModelProto) -> None:
    """The converter passes over other domains, but stops at a custom op in its own, where TensorRT's plugins are."""
    for graph in proto_graphs(proto.graph):
        for node in graph.node:
            if not node.domain and not onnx.defs.has(node.op_type):
                node.domain = _ASIDE
    proto.opset_import.add(domain=_ASIDE, version=1)


def _cast_former_attributes(moved: ir.Model, source: ir.Model) -> None:
    """The converter turns Clip's bounds and Pad's value into float32 inputs, whatever the type of the op's data."""
    source_types = {value.name: value.dtype for value in walk.values(source.graph)}
    for node in walk.nodes(moved.graph):
        for index in _FORMER_ATTRIBUTES.get(node.op_type, ()):
            dtype = source_types.get(node.outputs[0].name)
            setting = walk.operand(node, index)
            if dtype and dtype != ir.DataType.FLOAT and setting is not None and setting.name not in source_types:
                node.replace_input_with(index, edit.Editor(moved).before(node).cast(setting, dtype))


def _converted(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(proto, opset)
    except _FAILURES:  # it may only disagree with a declared shape
        for graph in proto_graphs(proto.graph):
            for output in graph.output:
                if output.type.HasField("tensor_type"):
                    output.type.tensor_type.ClearField("shape")
        return onnx.version_converter.convert_version(proto, opset)
