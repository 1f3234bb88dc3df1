"""Refuse, before any work on it, a model that is larger or deeper than real ones are."""

from collections.abc import Iterable
from functools import cache

import onnx

from lowcast.support.errors import InputError

MOST_NODES = 1_000_000
"""Once functions are inlined: a few small ones that call each other can stand for billions."""
DEEPEST = 24
"""Subgraphs within subgraphs. Protobuf stops at about 30."""
LONGEST_CALLS = 64


def check_size(proto: onnx.ModelProto, label: str) -> None:
    functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
    calling: list[tuple[str, str, str]] = []

    @cache
    def inlined(key: tuple[str, str, str]) -> tuple[int, int]:
        if key in calling:
            raise InputError(f"{label} is not a valid model: its function '{key[1]}' calls itself. Export it again.")
        if len(calling) >= LONGEST_CALLS:
            raise InputError(f"{label} has functions nested more than {LONGEST_CALLS} deep, the limit.")
        calling.append(key)
        found = measure(functions[key].node)
        calling.pop()
        return found

    def measure(nodes: Iterable[onnx.NodeProto]) -> tuple[int, int]:
        """Their number and their depth."""
        total = deepest = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            count, depth = inlined(key) if key in functions else (1, 0)
            for attribute in node.attribute:
                for body in (attribute.g,) if attribute.HasField("g") else attribute.graphs:
                    inner, below = measure(body.node)
                    count, depth = count + inner, max(depth, below + 1)
            total, deepest = total + max(count, 1), max(deepest, depth)
            if total > MOST_NODES:
                raise InputError(f"{label} has more than {MOST_NODES:,} nodes, the limit. Export it in parts.")
        return total, deepest

    if measure(proto.graph.node)[1] > DEEPEST:
        raise too_deep(label)


def too_deep(label: object) -> InputError:
    return InputError(f"{label} has subgraphs nested more than {DEEPEST} deep, the limit. Flatten its control flow.")
