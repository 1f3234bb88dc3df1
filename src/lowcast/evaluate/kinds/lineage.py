"""Read from a model's graph what kind each output is: which are ids, which depend on floats, and which are selected."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from lowcast.evaluate.kinds.clues import Traced, trace_samples
from lowcast.evaluate.kinds.selections import Follower
from lowcast.evaluate.kinds.tail import Tail, holds_floats, holds_ids, is_integer_sum
from lowcast.formats.arrays import Tensors
from lowcast.graph import walk
from lowcast.graph.ops import SHAPE_ONLY, is_heavy, op
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Backend

_SELECTORS = frozenset({"NonMaxSuppression", "TopK"})
_SIZED_BY_CONTENTS = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})


@dataclass(frozen=True)
class Lineage:
    """The default knows nothing, as for stored arrays."""

    discrete: frozenset[str] = frozenset()
    """The outputs that are ids or flags although their type is a narrow integer."""
    quantities: frozenset[str] = frozenset()
    """The outputs that are sums although their type is a wide integer."""
    decided: frozenset[str] = frozenset()
    """The outputs whose discrete values depend on floats."""
    followers: Mapping[str, Follower] = field(default_factory=dict)
    """The outputs that come after a selection."""
    samples: Iterable[Traced] = ()
    """Empty if there is nothing to trace. It can be read once."""


def trace_outputs(model: ir.Model, backend: Backend, samples: Iterable[Tensors]) -> Lineage:
    """Find the lineage of a model's outputs. The samples are run only as the result's `samples` are read."""
    flow, tail = walk.Flow(model.graph), Tail(model.graph)
    nodes = {name_of(node): node for node in flow.nodes if op(node) in _SELECTORS}
    discrete, quantities, decided, followers = set(), set(), set(), {}
    for output in model.graph.outputs:
        name, origins = name_of(output), tail.origins(output)
        is_integer = output.dtype is not None and output.dtype.is_integer()
        ids = list(filter(holds_ids, origins)) if holds_floats(output) else [output]
        if _depends_on_floats(flow, ids):
            decided.add(name)
        if is_integer and any(map(is_integer_sum, origins)):
            quantities.add(name)
        elif is_integer and (name not in decided or all(map(holds_ids, origins))):
            discrete.add(name)
        if nodes and (follower := _follower(flow, output)) is not None:
            followers[name] = follower
    selectors = [nodes[name] for name in dict.fromkeys(each.selector for each in followers.values())]
    traced = trace_samples(model, backend, samples, tail, selectors)
    return Lineage(frozenset(discrete), frozenset(quantities), frozenset(decided), followers, traced)


def _depends_on_floats(flow: walk.Flow, values: list[ir.Value]) -> bool:
    """Whether real numbers decide the values. Floats that only carry ids or sizes do not count."""

    def reads_contents(node: ir.Node) -> bool:
        if op(node) not in SHAPE_ONLY:
            return True
        return any(op(each) in _SIZED_BY_CONTENTS for each in flow.upstream(walk.inputs_of(node), lambda _: True))

    def brings_real_numbers(node: ir.Node) -> bool:
        if is_heavy(node) or node.domain:  # a vendor's op may compute anything
            return True
        if op(node) in ("Cast", "DequantizeLinear") and holds_floats(node.outputs[0]):  # of pixels, say
            source = walk.inputs_of(node)[0]
            return not holds_ids(source) and (not holds_floats(source) or source in flow.graph.inputs)
        if op(node) == "Gather" and walk.inputs_of(node)[0].is_initializer():  # an embedding
            return holds_floats(node.outputs[0])
        return any(holds_floats(value) and value in flow.graph.inputs for value in walk.inputs_of(node))

    return any(map(brings_real_numbers, filter(reads_contents, flow.upstream(values, reads_contents))))


def _follower(flow: walk.Flow, output: ir.Value) -> Follower | None:
    """Find the last selection before an output. One with no matrix op between is preferred."""
    near = flow.upstream([output], lambda node: op(node) not in _SELECTORS and not is_heavy(node))
    far = flow.upstream([output], lambda node: op(node) not in _SELECTORS)
    for behind in (near, far):
        if selectors := [node for node in behind if op(node) in _SELECTORS]:
            last = max(selectors, key=flow.nodes.index)
            return Follower(name_of(last), directly=behind is near, may_be_padded=op(last) != "TopK")
    return None
