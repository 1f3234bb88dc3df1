"""Change a model's opset.

ONNX's version converter does the work, on a copy without weights. This module steers it around custom ops, and
opset_repairs.py mends what it gets wrong.
"""

from contextlib import suppress

import onnx
import onnx.version_converter
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.normalise import normalise
from lowcast.graph.opset_repairs import is_converted_here, repair_after, repair_before
from lowcast.graph.skeleton import proto_graphs, skeleton
from lowcast.support.errors import InputError, one_line

_ALWAYS_RUNS = 23  # in every ONNX Runtime that lowcast accepts
_ASIDE = "lowcast.aside"  # a domain in which custom ops wait while the converter runs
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
    old = opset_of(model)
    model = model.clone()
    repair_before(model, old, opset)
    proto, weights = skeleton(model)
    _set_aside(proto, old, opset)
    try:
        proto = _converted(proto, opset)
    except _FAILURES as error:
        raise InputError(
            f"The model must go from opset {old} to {opset}, and ONNX's converter cannot do it: "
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
    repair_after(moved, model, old, opset)
    normalise(moved, f"The model, raised to opset {opset},")
    return moved


def _set_aside(proto: onnx.ModelProto, old: int, new: int) -> None:
    """Hide from the converter the nodes that it must not touch, by moving them to a domain that it passes over.

    It would stop at a custom op in ONNX's own domain. TensorRT's plugins are there, and so are ops that ONNX Runtime
    had before ONNX did, such as LayerNormalization.
    """
    for graph in proto_graphs(proto.graph):
        for node in graph.node:
            if not node.domain and (not onnx.defs.has(node.op_type, old) or is_converted_here(node.op_type, old, new)):
                node.domain = _ASIDE
    proto.opset_import.add(domain=_ASIDE, version=1)


def _converted(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(proto, opset)
    except _FAILURES:  # it may only disagree with a declared shape
        for graph in proto_graphs(proto.graph):
            for output in graph.output:
                if output.type.HasField("tensor_type"):
                    output.type.tensor_type.ClearField("shape")
        return onnx.version_converter.convert_version(proto, opset)
