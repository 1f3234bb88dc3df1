"""Take a model's 16-bit floats to float32, so that it can be quantised like any other, and store weights narrow again.

Widening a value is exact. It only drops the rounding between nodes, which the verdict measures with the rest.
"""

from collections.abc import Collection
from functools import partial

import numpy as np
import onnx_ir as ir

from lowcast.formats.floats import BFLOAT16, FLOAT16, FLOAT32, peak
from lowcast.graph import edit, walk
from lowcast.graph.ops import QUANTISERS, TYPE_ATTRIBUTES, op
from lowcast.graph.skeleton import is_weight
from lowcast.graph.tensors import converted
from lowcast.graph.unknown import unknown_nodes
from lowcast.support.errors import InputError

HALVES = {ir.DataType.FLOAT16: FLOAT16, ir.DataType.BFLOAT16: BFLOAT16}
_WIDE = ir.DataType.FLOAT


def half_types_in(model: ir.Model) -> tuple[str, ...]:
    """Return the names of the 16-bit float types that the model's tensors have."""
    used = {value.dtype for value in walk.values(model.graph)}
    return tuple(half.name for dtype, half in HALVES.items() if dtype in used)


def widen_halves(model: ir.Model, names: Collection[str]) -> None:
    """Make the model compute in float32 wherever it has one of the named types, in place.

    It needs a model in normal form. Inputs and outputs keep their names and types, behind Casts, and so does whatever
    a custom op or a BitCast reads and writes. It leaves the model's own Casts, now idle, for `tidy` to remove.
    """
    dtypes = _dtypes_named(names)
    editor = edit.Editor(model)
    was = {value: value.dtype for value in walk.values(model.graph) if value.dtype in dtypes}
    fixed = [*unknown_nodes(model), *(node for node in walk.nodes(model.graph) if op(node) == "BitCast")]
    borders = [*model.graph.inputs, *model.graph.outputs, *(each for node in fixed for each in node.inputs)]
    if any(value in was and not isinstance(value.type, ir.TensorType) for value in borders if value is not None):
        raise InputError("A sequence of 16-bit floats cannot be widened for quantising. Give the float32 source.")

    for node in walk.nodes(model.graph):
        if node not in fixed and any(value in was for value in node.outputs):
            widen_attributes(node)
    # What the model is given stays narrow, and its readers get a wide copy.
    given = [
        value for value in (*model.graph.inputs, *(each for node in fixed for each in node.outputs)) if value in was
    ]
    for value in was.keys() - set(given):
        widen_value(value)
    for value in given:
        readers = [use for use in value.uses() if use.node not in fixed]
        wide = editor.after(value).cast(value, _WIDE)
        wide.shape = value.shape
        for node, index in readers:
            node.replace_input_with(index, wide)
        graph = edit.graph_of(value)
        if graph is not model.graph and value.is_graph_output():
            graph.outputs[graph.outputs.index(value)] = wide

    for node in fixed:
        for index, read in enumerate(node.inputs):
            if read in was and read not in given:
                node.replace_input_with(index, editor.before(node).cast(read, was[read]))
    for value in dict.fromkeys(model.graph.outputs):
        if value in was and value not in given:
            editor.follow_output(value, "wide", partial(edit.Cursor.cast, value=value, dtype=was[value]))


def half_type_of_matrices(model: ir.Model) -> str:
    """Return the name of the 16-bit float in which the model stores all its weight matrices and kernels, or ""."""
    stored = {value.dtype for value in walk.constants(model.graph) if _is_matrix(value)}
    floats = {dtype for dtype in stored if dtype in HALVES or dtype == _WIDE}
    return next((half.name for dtype, half in HALVES.items() if floats == {dtype}), "")


def store_weights_narrow(model: ir.Model, names: Collection[str], matrices_in: str) -> None:
    """Store float32 weights in 16 bits behind a Cast, so that what was widened and not quantised does not grow.

    A weight takes one of the named types if that holds it exactly. Folding and smoothing change a matrix, so one
    within the range of the type `matrices_in` is rounded to it.
    """
    editor = edit.Editor(model)
    for value in walk.constants(model.graph):
        tensor, readers = value.const_value, list(value.uses())
        if tensor is None or tensor.dtype != _WIDE or not is_weight(tensor):
            continue
        if any(op(use.node) in QUANTISERS for use in readers):
            continue  # a runtime fuses a Q/DQ node only if its scale is a constant
        for dtype in _dtypes_named(names):
            half = HALVES[dtype]
            narrow = converted(tensor, half)
            may_round = half.name == matrices_in and _is_matrix(value) and peak(tensor.numpy()) <= half.largest
            if may_round or np.array_equal(narrow.numpy(), tensor.numpy()):
                edit.set_contents(value, narrow)
                wide = editor.after(value).cast(value, _WIDE)
                wide.shape = value.shape
                for node, index in readers:
                    node.replace_input_with(index, wide)
                break


def widened(model: ir.Model) -> ir.Model:
    """Return a copy that has float32 wherever the model has a 16-bit float, at its inputs and outputs too."""
    model = model.clone()
    for node in walk.nodes(model.graph):
        if op(node) != "BitCast" and any(value.dtype in HALVES for value in node.outputs):
            widen_attributes(node)
    for value in walk.values(model.graph):
        if value.dtype in HALVES:
            widen_value(value)
    return model


def widen_value(value: ir.Value) -> None:
    if value.const_value is None:
        edit.set_type(value, _WIDE)
    else:
        edit.set_contents(value, converted(value.const_value, FLOAT32))


def widen_attributes(node: ir.Node) -> None:
    """Make the attributes that state the type of a node's 16-bit results say float32."""
    for name, attribute in list(node.attributes.items()):
        if name == TYPE_ATTRIBUTES.get(op(node)):
            edit.set_int(node, name, _WIDE)
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in HALVES:
            node.attributes[name] = ir.AttrTensor(name, converted(attribute.value, FLOAT32))
        elif attribute.type == ir.AttributeType.TYPE_PROTO:  # an empty Optional
            held = attribute.value.type
            wide = ir.SequenceType(ir.TensorType(_WIDE)) if isinstance(held, ir.SequenceType) else ir.TensorType(_WIDE)
            node.attributes[name] = ir.AttrTypeProto(name, ir.TypeAndShape(wide, None))


def _dtypes_named(names: Collection[str]) -> list[ir.DataType]:
    known = {half.name: dtype for dtype, half in HALVES.items()}
    if unknown := sorted(set(names) - known.keys()):
        raise InputError(f"A plan widens only {' and '.join(known)}, not '{unknown[0]}'.")
    return [known[name] for name in names]


def _is_matrix(value: ir.Value) -> bool:
    """Whether it is a weight with two or more axes that are longer than 1."""
    tensor = value.const_value
    return tensor is not None and is_weight(tensor) and sum(size > 1 for size in tensor.shape.numpy()) > 1
