"""Read from a model's graph what kind each output is: which are ids, which depend on floats, and which are selected."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from lowcast.evaluate.kinds.clues import Traced, trace_samples
from lowcast.evaluate.kinds.selections import Follower
from lowcast.evaluate.kinds.tail import (
    THRESHOLDS,
    Tail,
    condition_of,
    holds_floats,
    holds_ids,
    is_decision,
    is_integer_sum,
    made_by,
    producer,
)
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
    ranking = [node for node in flow.nodes if op(node) in _SELECTORS]
    thresholds = [
        node for node in flow.nodes if op(node) in THRESHOLDS and _depends_on_floats(flow, [condition_of(node)])
    ]
    nodes = {name_of(node): node for node in (*ranking, *thresholds)}
    settled: set[ir.Value] = set()
    discrete, quantities, decided, followers = set(), set(), set(), {}
    for output in model.graph.outputs:
        name, origins = name_of(output), tail.origins(output)
        is_integer = output.dtype is not None and output.dtype.is_integer()
        ids = list(filter(holds_ids, origins)) if holds_floats(output) else [output]
        if _depends_on_floats(flow, ids):
            decided.add(name)
            settled.update(_settled_origins(flow, tail, output))
        if is_integer and any(map(is_integer_sum, origins)):
            quantities.add(name)
        elif is_integer and (name not in decided or all(map(holds_ids, origins))):
            discrete.add(name)
        if (follower := _follower(flow, output, ranking) or _follower(flow, output, thresholds)) is not None:
            followers[name] = follower
    selectors = [nodes[name] for name in dict.fromkeys(each.selector for each in followers.values())]
    traced = trace_samples(model, backend, samples, tail, selectors, settled)
    return Lineage(frozenset(discrete), frozenset(quantities), frozenset(decided), followers, traced)


def trace_steps(model: ir.Model, backend: Backend) -> Lineage:
    """Find the lineage of outputs that a script gathers over many steps. It has each output's kind, but no layout."""
    found = trace_outputs(model, backend, ())
    return Lineage(found.discrete, found.quantities, found.decided)


def _settled_origins(flow: walk.Flow, tail: Tail, output: ir.Value) -> list[ir.Value]:
    """The origins beside an output's decisions that no real number goes into, such as a prompt before a token."""
    origins = tail.origins(output)
    if not any(is_decision(value) for value in origins):
        return []
    indices = [walk.inputs_of(producer(value))[1] for value in tail.values(output) if made_by(value, {"Gather"})]
    if _depends_on_floats(flow, indices):  # real numbers then choose among the elements
        return []
    return [value for value in origins if holds_ids(value) and not _depends_on_floats(flow, [value])]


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


def _follower(flow: walk.Flow, output: ir.Value, selectors: list[ir.Node]) -> Follower | None:
    """Find the last of these selectors before an output. One with no matrix op between is preferred."""
    if not selectors:
        return None
    near = flow.upstream([output], lambda node: node not in selectors and not is_heavy(node))
    far = flow.upstream([output], lambda node: node not in selectors)
    for behind in (near, far):
        if (last := next((node for node in reversed(selectors) if node in behind), None)) is not None:
            may_be_padded, in_order = op(last) == "NonMaxSuppression", op(last) in THRESHOLDS
            return Follower(name_of(last), behind is near, may_be_padded, in_order)
    return None
