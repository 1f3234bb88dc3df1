"""Place the borders between float32 and 16 bits, so that casts are few and none lies inside a float32 island."""

from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.ops import CONTROL_FLOW, DECISIONS, SHAPE_ONLY, is_exact, is_heavy, op
from lowcast.graph.schemas import is_float32
from lowcast.graph.skeleton import is_weight

_SMALL_POCKET = 4  # nodes


def is_neutral(node: ir.Node) -> bool:
    """Whether the node has no arithmetic and no weights of its own, so that only its neighbours' types matter."""
    plain = is_exact(node) or op(node) in DECISIONS or op(node) in ("Cast", "ConstantOfShape")
    return plain and not _has_weights(node)


def settle(flow: walk.Flow, narrow: Collection[ir.Node], forced: Collection[ir.Node], lower_io: bool) -> set[ir.Node]:
    """Those of the `narrow` nodes that are better left in float32."""
    narrow = {node for node in narrow if op(node) not in SHAPE_ONLY}
    neutral = {node for node in narrow if is_neutral(node) and node not in forced}
    wide = _following_neighbours(flow, narrow, neutral, lower_io)
    wide |= _pockets(flow, narrow - wide, forced)
    return wide


def _following_neighbours(flow: walk.Flow, narrow: set[ir.Node], neutral: set[ir.Node], lower_io: bool) -> set[ir.Node]:
    """A neutral node stays wide if lowering it would round a value that is both made and wanted in float32."""
    border = {lower_io}

    def sources(node: ir.Node) -> Iterable[ir.Node | set[bool]]:
        return (flow.writer.get(value, border) for value in _variables(walk.reads(node)))

    def sinks(node: ir.Node) -> Iterable[ir.Node | set[bool]]:
        for value in filter(is_float32, walk.writes(node)):
            yield from (reader for reader in flow.readers[value] if op(reader) not in SHAPE_ONLY)
            if value.is_graph_output() and value.graph is flow.graph:
                yield border

    fed = _spread([node for node in flow.nodes if node in neutral], narrow, sources)
    wanted = _spread([node for node in reversed(flow.nodes) if node in neutral], narrow, sinks)
    return {
        node
        for node in neutral
        if (True not in fed[node] and False in wanted[node]) or (False in fed[node] and True not in wanted[node])
    }


def _spread(
    neutral: list[ir.Node], narrow: set[ir.Node], neighbours: Callable[[ir.Node], Iterable[ir.Node | set[bool]]]
) -> dict[ir.Node, set[bool]]:
    """For each neutral node, whether the nearest other nodes on one side are narrow (True) or wide (False)."""
    seen: dict[ir.Node, set[bool]] = {node: set() for node in neutral}
    for _ in range(3 if any(op(node) in CONTROL_FLOW for node in neutral) else 1):  # subgraphs break the order
        for node in neutral:
            for other in neighbours(node):
                seen[node] |= other if isinstance(other, set) else seen.get(other, {other in narrow})
    return seen


def _pockets(flow: walk.Flow, narrow: set[ir.Node], forced: Collection[ir.Node]) -> set[ir.Node]:
    """Small groups of light nodes amid float32, which would cost as many casts as they hold nodes."""

    def neighbours(node: ir.Node) -> list[ir.Node]:
        before = [flow.writer[value] for value in _variables(walk.reads(node)) if value in flow.writer]
        after = [reader for value in filter(is_float32, walk.writes(node)) for reader in flow.readers[value]]
        return [other for other in before + after if op(other) not in SHAPE_ONLY]

    found, unvisited = set(), set(narrow)
    for start in flow.nodes:
        if start not in unvisited:
            continue
        unvisited.remove(start)
        group = [start]
        for node in group:
            joined = [other for other in dict.fromkeys(neighbours(node)) if other in unvisited]
            unvisited.difference_update(joined)
            group += joined
        borders = {other for node in group for other in neighbours(node)} - narrow
        light = not any(is_heavy(node) or _has_weights(node) or node in forced for node in group)
        if light and borders and sum(not is_neutral(node) for node in group) <= _SMALL_POCKET:
            found.update(group)
    return found if found != narrow else set()


def _variables(values: Iterable[ir.Value]) -> list[ir.Value]:
    return [value for value in values if is_float32(value) and value.const_value is None]


def _has_weights(node: ir.Node) -> bool:
    """Whether a large constant is more than a vector of channel parameters."""
    return any(
        is_float32(value) and (tensor := value.const_value) is not None and is_weight(tensor) and tensor.size > 1 << 14
        for value in walk.inputs_of(node)
    )
