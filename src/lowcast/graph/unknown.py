"""Find and report the custom ops that neither ONNX nor ONNX Runtime defines.

Such nodes are kept as they are. Nothing here can run them, unless the user gives their library.
"""

from collections import Counter

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.skeleton import is_standard
from lowcast.graph.vendor import vendor_schemas
from lowcast.support.errors import ConflictError, RunError, UnknownOpError, some_of


def unknown_nodes(model: ir.Model) -> list[ir.Node]:
    foreign = (node for node in walk.nodes(model.graph) if not is_standard(node))
    return [node for node in foreign if (node.domain, node.op_type) not in vendor_schemas()]


def unknown_op_notes(model: ir.Model) -> list[str]:
    """Return a note that lists the model's unknown ops, or no note if it has none."""
    counts = Counter(map(_qualified_type, unknown_nodes(model)))
    if not counts:
        return []
    entries = [f"{name} ({count} {'node' if count == 1 else 'nodes'})" for name, count in counts.items()]
    return [f"Custom ops are kept as they are, with their inputs' types: {some_of(entries, 8)}."]


def refusal(model: ir.Model, cause: str) -> RunError:
    """Return the error to raise for a model that ONNX Runtime did not load, given the cause in the runtime's words."""
    if "registered" in cause:
        for node in unknown_nodes(model):
            if f":{node.op_type}(" in cause or f"for {node.op_type} " in cause:
                where = f" (node '{node.name}')" if node.name else ""
                return UnknownOpError(
                    f"The custom op {_qualified_type(node)}{where} cannot run: ONNX Runtime has no kernel for it. "
                    "Give its library with --library FILE.so, or cut it away with `lowcast extract`."
                )
    kind = ConflictError if "InferenceError]" in cause else RunError
    return kind(f"ONNX Runtime cannot load the model: {cause}")


def _qualified_type(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}".removeprefix("::")
