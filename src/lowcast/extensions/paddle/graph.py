"""Ready paddle2onnx's graph for lowering: nodes named after their Paddle ops, and ends in their saved types."""

import re
from collections.abc import Mapping
from functools import partial

import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.ops import op

_RESULT = re.compile(r"p2o\..*?\b(?:pd_op|builtin)\.(\w+)\.\d")  # as in p2o.pd_op.layer_norm.3.0
_HALVES = {"float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}


def name_after_ops(model: ir.Model, producers: Mapping[str, str]) -> dict[str, str]:
    """Rename `Erf.0` to `gelu/Erf.0`, drop the Identities that would hide patterns, and return each node's Paddle op.

    The exporter names only each op's results after it, and not the model's outputs: `producers` has their ops.
    Every other node belongs to the op that reads it.
    """
    owners: dict[ir.Node, str] = {}
    nodes = list(walk.nodes(model.graph))
    for node in reversed(nodes):
        names = [walk.name_of(value) for value in walk.outputs_of(node)]
        own = [match[1] for match in map(_RESULT.match, names) if match]
        own += [producers[name].partition(".")[2] for name in names if name in producers]
        readers = [owners[reader] for value in node.outputs for reader in value.consumers() if reader in owners]
        candidates = own + readers
        if candidates and candidates[0]:
            owners[node] = candidates[0].rstrip("_")  # the mark of an op that works in place
    for node, owner in owners.items():
        node.name = f"{owner}/{node.name}"
    for node in nodes:
        if op(node) == "Identity":
            edit.bypass(node)
    edit.prune(model.graph)
    return {walk.name_of(node): owners[node] for node in walk.nodes(model.graph) if node in owners}


def restore_scalars(model: ir.Model) -> None:
    """Reshape each output that is declared a scalar, as in Paddle, since the exporter may compute a vector of one."""
    editor = edit.Editor(model)
    for value in list(model.graph.outputs):
        if value.shape is not None and value.shape.rank() == 0 and value.producer() is not None:
            editor.follow_output(value, "vector", partial(_as_scalar, value=value))
            value.shape = None


def _as_scalar(place: edit.Cursor, value: ir.Value) -> ir.Value:
    return place("Reshape", value, edit.int64())


def with_end_types(model: ir.Model, types: Mapping[str, str]) -> ir.Model:
    """Return a copy whose float32 inputs and outputs have the 16-bit types given by name, with casts inside."""
    model = model.clone()
    editor = edit.Editor(model)

    def half_of(value: ir.Value) -> ir.DataType | None:
        return _HALVES.get(types.get(walk.name_of(value), "")) if value.dtype == ir.DataType.FLOAT else None

    for value in list(model.graph.outputs):
        if (dtype := half_of(value)) and value.producer() is not None:
            editor.follow_output(value, "wide", partial(edit.Cursor.cast, value=value, dtype=dtype))
    for value in model.graph.inputs:
        if dtype := half_of(value):
            readers = list(value.uses())
            wide = editor.after(value).cast(value, ir.DataType.FLOAT)
            for node, index in readers:
                node.replace_input_with(index, wide)
            edit.set_type(value, dtype)
    return model
