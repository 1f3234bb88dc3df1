"""Refuse, before any work on it, a model that is larger or deeper than real ones are.

A model is measured as it would be with its functions inlined, but without inlining them.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import onnx
import onnx_ir as ir

from lowcast.support.errors import InputError

MOST_NODES = 1_000_000
"""Once functions are inlined: a few small ones that call each other can stand for billions."""
DEEPEST = 24
"""Subgraphs within subgraphs. Protobuf stops at about 30."""
LONGEST_CALLS = 64
"""Functions that call functions."""


class _Size(NamedTuple):
    nodes: int
    depth: int


def check_size(proto: onnx.ModelProto, label: str) -> None:
    """Raise InputError, calling the model `label`, if it passes one of the limits or a function calls itself."""
    functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
    call_stack: list[ir.OperatorIdentifier] = []

    @cache
    def size_of_function(key: ir.OperatorIdentifier) -> _Size:
        function = functions[key]
        if key in call_stack:
            raise InputError(
                f"{label} is not a valid model: its function '{function.name}' calls itself. Export it again."
            )
        if len(call_stack) >= LONGEST_CALLS:
            raise InputError(f"{label} has functions nested more than {LONGEST_CALLS} deep, the limit.")
        call_stack.append(key)
        size = size_of(function.node)
        call_stack.pop()
        return size

    def size_of(nodes: Iterable[onnx.NodeProto]) -> _Size:
        total = deepest = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            count, depth = size_of_function(key) if key in functions else (1, 0)
            for attribute in node.attribute:
                bodies = [attribute.g] if attribute.HasField("g") else attribute.graphs
                for body in bodies:
                    inner = size_of(body.node)
                    count += inner.nodes
                    depth = max(depth, inner.depth + 1)
            total += max(count, 1)
            deepest = max(deepest, depth)
            if total > MOST_NODES:
                raise InputError(f"{label} has more than {MOST_NODES:,} nodes, the limit. Export it in parts.")
        return _Size(total, deepest)

    if size_of(proto.graph.node).depth > DEEPEST:
        raise too_deep(label)


def too_deep(label: object) -> InputError:
    """Return the error for a model whose subgraphs are nested too deeply."""
    return InputError(f"{label} has subgraphs nested more than {DEEPEST} deep, the limit. Flatten its control flow.")
