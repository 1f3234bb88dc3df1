"""Find the layers that one entry of `layer_configs` names: by node, by op type, or by a range of tensors."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir

from lowcast.extensions.pulsar2.fused import OTHER_NAMES, FusedLayer
from lowcast.extensions.pulsar2.schema import EVERY_TENSOR, LayerConfig
from lowcast.graph import walk
from lowcast.graph.schemas import standard_op_types
from lowcast.graph.walk import name_of
from lowcast.support.errors import InputError, did_you_mean, some_of

_VENDOR_NAME = re.compile(r"op_\d+:")  # as Pulsar2 calls the nodes and tensors that its own passes make
_UNRECOGNISED = ("GroupNormalization", "InverseSigmoid", "Mish", "RotaryEmbedding", "SpatialTransformer")
"""Types on Pulsar2's list of ops that an exporter may spell out, and for which lowcast has no pattern."""


class Rank(IntEnum):
    """The kinds of selector. Where two select one layer, the higher wins."""

    RANGE = 0
    TYPE = 1
    NAME = 2


@dataclass(frozen=True)
class Match:
    """What one entry selects, before it is weighed against the others."""

    rank: Rank
    selector: str
    """The entry's names, types or range, for a reader."""
    layers: frozenset[FusedLayer]
    """Only those that can be given a type."""
    misses: tuple[str, ...]
    """A clause for each part of the selector that reaches no such layer, with the reason."""


class Selector:
    """Matches entries against one model."""

    def __init__(self, model: ir.Model, layers: Sequence[FusedLayer]) -> None:
        self._flow = walk.Flow(model.graph)
        self._layers = layers
        self._by_node = {name: layer for layer in layers for name in layer.nodes}

    def match(self, entry: LayerConfig, where: str) -> Match:
        """Resolve an entry, whose place in the config is `where`. A name or a type that cannot exist is an error."""
        names = [name for name in (entry.layer_name, *entry.layer_names) if name]
        op_types = [op_type for op_type in (entry.op_type, *entry.op_types) if op_type]
        ends = entry.start_tensor_names, entry.end_tensor_names
        selectors = [each for each in (names, op_types, any(ends)) if each]
        if len(selectors) != 1 or any(ends) != all(ends):
            raise InputError(f"{where} needs one of: layer names, op types, or both start and end tensor names.")
        if names:
            return self._by_names(names, where)
        if op_types:
            return self._by_types(op_types, where)
        return self._by_range(*ends, where)

    def _by_names(self, names: list[str], where: str) -> Match:
        misses = _vendors_own(names, self._by_node, where, "node")
        found = {name: self._by_node[name] for name in names if name in self._by_node}
        by_reason = defaultdict(list)
        for name, layer in found.items():
            if layer.why_no_type:
                by_reason[layer.why_no_type].append(f"'{name}'")
        misses += [f"{some_of(idle, len(idle))} gets no type, since {why}" for why, idle in by_reason.items()]
        return Match(Rank.NAME, some_of(names), _able(list(found.values())), tuple(misses))

    def _by_types(self, op_types: list[str], where: str) -> Match:
        known = {*standard_op_types(), *OTHER_NAMES.values(), *_UNRECOGNISED}
        known |= {node.op_type for node in self._flow.nodes}
        spellings = {each.lower(): each for each in known}
        found: set[FusedLayer] = set()
        misses = []
        for written in op_types:
            if (op_type := spellings.get(written.lower())) is None:
                raise InputError(f"{where}: there is no op type '{written}'.{did_you_mean(written, known)}")
            able = _able([layer for layer in self._layers if layer.has_type(op_type)])
            found |= able
            if not able:
                misses.append(self._why_none_of(op_type))
        return Match(Rank.TYPE, ", ".join(op_types), frozenset(found), tuple(misses))

    def _why_none_of(self, op_type: str) -> str:
        if reasons := dict.fromkeys(layer.why_no_type for layer in self._layers if layer.has_type(op_type)):
            return f"no {op_type} gets a type, since {' or '.join(reasons)}"
        hosts = {self._by_node[name_of(node)].op_type for node in self._flow.nodes if node.op_type == op_type}
        if hosts:
            return f"after fusing, every {op_type} is part of a {' or a '.join(sorted(hosts))}"
        if op_type in _UNRECOGNISED:
            return f"the model has no {op_type} node, and lowcast does not recognise one that is spelled out"
        return f"the model has no {op_type}"

    def _by_range(self, starts: Sequence[str], ends: Sequence[str], where: str) -> Match:
        """Select what lies on a path from a start to an end. A fused layer counts if any of its nodes does."""
        flow = self._flow
        values = {name_of(value): value for value in walk.values(flow.graph)}
        misses = _vendors_own([name for name in (*starts, *ends) if name != EVERY_TENSOR], values, where, "tensor")
        last = [values[name] for name in ends if name in values]
        if EVERY_TENSOR in ends:
            last.extend(flow.graph.outputs)
        nodes = set(flow.upstream(last, lambda _: True))
        if EVERY_TENSOR not in starts:
            nodes &= set(flow.downstream([values[name] for name in starts if name in values], lambda _: True))
        able = _able([self._by_node[name_of(node)] for node in nodes])
        if nodes and not able:
            misses.append("nothing in its range computes on float activations")
        elif not nodes and not misses:
            misses.append("no path leads from its start to its end")
        return Match(Rank.RANGE, f"{some_of(starts)} to {some_of(ends)}", able, tuple(misses))


def _able(layers: list[FusedLayer]) -> frozenset[FusedLayer]:
    return frozenset(layer for layer in layers if not layer.why_no_type)


def _vendors_own(names: Sequence[str], known: Collection[str], where: str, kind: str) -> list[str]:
    """Return a clause for each name that only Pulsar2's optimised graph has, and refuse any other unknown one."""
    unknown = [name for name in names if name not in known]
    for name in unknown:
        if not _VENDOR_NAME.match(name):
            raise InputError(f"{where} names '{name}', but the model has no such {kind}.{did_you_mean(name, known)}")
    return [f"'{name}' exists only in Pulsar2's own graph, so name the ONNX {kind} instead" for name in unknown]
