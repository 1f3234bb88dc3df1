"""Custom ops that neither ONNX nor ONNX Runtime defines. They are kept as they are, and nothing here can run them."""

from collections import Counter

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.infer import vendor_schemas
from lowcast.graph.skeleton import is_standard
from lowcast.support.errors import ConflictError, RunError, UnknownOpError, some_of


def unknown_nodes(model: ir.Model) -> list[ir.Node]:
    foreign = (node for node in walk.nodes(model.graph) if not is_standard(node))
    return [node for node in foreign if (node.domain, node.op_type) not in vendor_schemas()]


def unknown_op_notes(model: ir.Model) -> list[str]:
    counts = Counter(map(_spelled, unknown_nodes(model)))
    listed = some_of((f"{name} ({count} node{'s' * (count > 1)})" for name, count in counts.items()), 8)
    return [f"Custom ops are kept as they are, with their inputs' types: {listed}."] if counts else []


def refusal(model: ir.Model, cause: str) -> RunError:
    """The error for a model that ONNX Runtime did not load, given the cause in its words."""
    for node in unknown_nodes(model) if "registered" in cause else ():
        if f":{node.op_type}(" in cause or f"for {node.op_type} " in cause:
            where = f" (node '{node.name}')" if node.name else ""
            return UnknownOpError(
                f"The custom op {_spelled(node)}{where} cannot run: ONNX Runtime has no kernel for it. "
                "Give its library with --library FILE.so, or cut it away with `lowcast extract`."
            )
    kind = ConflictError if "InferenceError]" in cause else RunError
    return kind(f"ONNX Runtime cannot load the model: {cause}")


def _spelled(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}".removeprefix("::")
