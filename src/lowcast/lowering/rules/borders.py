"""Place the borders between float32 and 16 bits, so that Casts are few and none lies inside a float32 island.

Here a node in 16 bits is narrow, and one in float32 is wide. A search asks about many sets of narrow nodes, so each
node's neighbours are worked out once.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.ops import CONTROL_FLOW, DECISIONS, SHAPE_ONLY, is_exact, is_heavy, op
from lowcast.graph.schemas import is_float32
from lowcast.graph.skeleton import is_weight

_LARGEST_POCKET = 4  # nodes that compute
_SMALLEST_WEIGHT = 1 << 14  # elements; a smaller constant is a vector of channel parameters

_Neighbours = Mapping[ir.Node, Sequence[ir.Node | None]]
"""For each node, those on one side of it. None stands for the model's inputs or outputs."""


def is_neutral(node: ir.Node) -> bool:
    """Whether the node has no arithmetic and no weights of its own, so that only its neighbours' types matter."""
    plain = is_exact(node) or op(node) in DECISIONS or op(node) in ("Cast", "ConstantOfShape")
    return plain and not _has_weights(node)


class Borders:
    def __init__(self, flow: walk.Flow, nodes: Sequence[ir.Node], forced: Collection[ir.Node], lower_io: bool) -> None:
        """`nodes` are all that may be narrow, in graph order."""
        self._nodes, self._io_is_narrow = nodes, lower_io
        self._neutral = {node for node in nodes if is_neutral(node)}
        self._followers = [node for node in nodes if node in self._neutral and node not in forced]
        self._worth_casts = {node for node in nodes if is_heavy(node) or _has_weights(node) or node in forced}
        self._before = {node: _writers_before(flow, node) for node in nodes}
        self._after = {node: _readers_after(flow, node) for node in nodes}
        # Subgraphs break the order in which types spread, so they need more sweeps.
        self._sweeps = 3 if any(op(node) in CONTROL_FLOW for node in self._followers) else 1

    def better_left_wide(self, candidates: Iterable[ir.Node]) -> set[ir.Node]:
        """Return those of the nodes that could be narrow, but would only add Casts or needless rounding."""
        narrow = set(candidates)
        wide = self._following_wide_neighbours(narrow)
        return wide | self._pockets(narrow - wide)

    def _following_wide_neighbours(self, narrow: set[ir.Node]) -> set[ir.Node]:
        """A neutral node stays wide if lowering it would round a value that is both made and wanted in float32."""
        followers = [node for node in self._followers if node in narrow]
        fed = self._nearest_types(followers, self._before, narrow)
        wanted = self._nearest_types(followers[::-1], self._after, narrow)
        return {
            node
            for node in followers
            if ("narrow" not in fed[node] and "wide" in wanted[node])
            or ("wide" in fed[node] and "narrow" not in wanted[node])
        }

    def _nearest_types(
        self, followers: list[ir.Node], neighbours: _Neighbours, narrow: set[ir.Node]
    ) -> dict[ir.Node, set[str]]:
        """For each neutral node, the types of the nearest other nodes on one side of it."""
        types: dict[ir.Node, set[str]] = {node: set() for node in followers}
        for _ in range(self._sweeps):
            for node in followers:
                for other in neighbours[node]:
                    if other is not None and other in types:
                        types[node] |= types[other]
                    else:
                        is_narrow = self._io_is_narrow if other is None else other in narrow
                        types[node].add("narrow" if is_narrow else "wide")
        return types

    def _pockets(self, narrow: set[ir.Node]) -> set[ir.Node]:
        """Small connected groups of light nodes amid float32, which would cost as many Casts as they hold nodes."""
        found: set[ir.Node] = set()
        unvisited = set(narrow)
        for start in self._nodes:
            if start not in unvisited:
                continue
            unvisited.remove(start)
            group, touches_wide = [start], False
            for node in group:
                for other in (*self._before[node], *self._after[node]):
                    if other is not None and other in unvisited:
                        unvisited.remove(other)
                        group.append(other)
                    elif other is not None and other not in narrow:
                        touches_wide = True
            computing = sum(node not in self._neutral for node in group)
            if touches_wide and computing <= _LARGEST_POCKET and self._worth_casts.isdisjoint(group):
                found.update(group)
        return set() if found == narrow else found  # something must be lowered


def _writers_before(flow: walk.Flow, node: ir.Node) -> list[ir.Node | None]:
    return [flow.writer.get(value) for value in walk.reads(node) if is_float32(value) and value.const_value is None]


def _readers_after(flow: walk.Flow, node: ir.Node) -> list[ir.Node | None]:
    readers: list[ir.Node | None] = []
    for value in filter(is_float32, walk.writes(node)):
        readers += [reader for reader in flow.readers[value] if op(reader) not in SHAPE_ONLY]
        if value.is_graph_output() and value.graph is flow.graph:
            readers.append(None)
    return readers


def _has_weights(node: ir.Node) -> bool:
    tensors = (value.const_value for value in walk.inputs_of(node) if is_float32(value))
    return any(tensor is not None and is_weight(tensor) and tensor.size > _SMALLEST_WEIGHT for tensor in tensors)
