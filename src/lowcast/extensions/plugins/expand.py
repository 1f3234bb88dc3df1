"""Replace ops by their definitions in other ONNX ops."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import onnx
import onnx.inliner
import onnx_ir as ir

from lowcast.extensions.plugins.spec import Port
from lowcast.graph.load import load
from lowcast.graph.opset import at_opset
from lowcast.graph.skeleton import is_standard, to_proto
from lowcast.support.errors import InputError

_DEEPEST = 4
_OLDEST_OPSET = 13  # before it, several ops meant something else


def expanded(model: ir.Model, inputs: Sequence[Port], is_known: Callable[[ir.Node], bool], *, every: bool) -> ir.Model:
    """A copy in which the ops that are not known are replaced by their definitions, as far as they have any.

    With `every`, the model's own ops are replaced even if they are known.
    """
    with suppress(InputError):
        model = at_opset(_shaped(model, inputs), _OLDEST_OPSET)
    for depth in range(_DEEPEST):
        nodes = list(model.graph) if every and depth == 0 else [node for node in model.graph if not is_known(node)]
        op_types = sorted({(node.domain, node.op_type) for node in nodes if _has_definition(node)})
        if not op_types:
            break
        try:
            # Some definitions depend on types and ranks.
            proto = onnx.shape_inference.infer_shapes(to_proto(_shaped(model, inputs)))
            model = load(onnx.inliner.inline_selected_functions(proto, op_types, inline_schema_functions=True)).model
        except (InputError, RuntimeError, ValueError, onnx.checker.ValidationError):
            break
    return model


def _shaped(model: ir.Model, inputs: Sequence[Port]) -> ir.Model:
    model = model.clone()
    for value, port in zip(model.graph.inputs, inputs, strict=True):
        value.shape = ir.Shape([size if size >= 0 else f"size{~size}" for size in port.shape])
    return model


def _has_definition(node: ir.Node) -> bool:
    schema: Any = onnx.defs.get_schema(node.op_type, node.domain) if is_standard(node) else None
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)
