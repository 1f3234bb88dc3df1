"""Pins: the nodes whose precision the user has decided."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import onnx_ir as ir

from lowcast.formats.precisions import FULL, LADDERS
from lowcast.graph import walk
from lowcast.graph.schemas import standard_op_types, touches_float32
from lowcast.graph.vendor import vendor_schemas
from lowcast.passes.widen import widened
from lowcast.plan import Plan
from lowcast.support.errors import InputError, did_you_mean, some_of

PINNED = "pinned by the user"
"""The reason that a plan gives."""


@dataclass(frozen=True)
class Pins:
    precisions: Mapping[str, str] = field(default_factory=dict)
    """The name of a precision for each pinned node."""
    named: frozenset[str] = frozenset()
    """The nodes that were forced by name. If one cannot obey, that is an error and not a note."""
    notes: tuple[str, ...] = ()
    results: Mapping[str, str] = field(default_factory=dict)
    """For some of the forced nodes, the name of another precision for their result."""

    @property
    def kept(self) -> set[str]:
        """The nodes that stay in float32."""
        return {name for name, precision in self.precisions.items() if precision == FULL}

    @property
    def forced(self) -> set[str]:
        return self.precisions.keys() - self.kept

    def overruled_in(self, plan: Plan) -> list[str]:
        """Return a note for each reason why the plan keeps in float32 a node that was forced."""
        by_reason = defaultdict(list)
        for name in sorted(self.forced & plan.kept):
            by_reason[plan.nodes[name].reason].append(f"'{name}'")
        return [f"Forcing {some_of(names)} has no effect: {reason}." for reason, names in by_reason.items()]

    def after_fusing(self, plan: Plan) -> "Pins":
        """Drop the pins on nodes that are fused away. The op that replaces them has the same pin, by its name."""
        gone = {node for name, fusion in plan.fusions.items() for node in fusion.nodes if node != name}
        precisions = {name: precision for name, precision in self.precisions.items() if name not in gone}
        return replace(self, precisions=precisions, named=self.named - gone)

    def over(self, weaker: Mapping[str, str]) -> "Pins":
        """Add pins for the nodes that have none yet."""
        return replace(self, precisions={**weaker, **self.precisions})


@dataclass(frozen=True)
class PinPatterns:
    """Pins as the user gives them. Node names may be globs, and a pin on a node wins over a pin on its op type."""

    keep_nodes: Collection[str] = ()
    keep_ops: Collection[str] = ()
    force_nodes: Collection[str] = ()
    force_ops: Collection[str] = ()

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def resolve(self, model: ir.Model, ladder: str) -> Pins:
        """Find the nodes that are meant. Forced ones get the first precision of the ladder."""
        op_types = {walk.name_of(node): node.op_type for node in walk.nodes(model.graph)}
        notes = _check_op_types([*self.keep_ops, *self.force_ops], set(op_types.values()))
        kept = _matching(self.keep_nodes, op_types)
        forced = _matching(self.force_nodes, op_types)
        if both := sorted(kept & forced) or sorted(set(self.keep_ops) & set(self.force_ops)):
            raise InputError(f"'{both[0]}' is both kept and forced. Drop one of the two pins.")
        by_op = dict.fromkeys(self.keep_ops, FULL) | dict.fromkeys(self.force_ops, ladder)
        precisions = {name: by_op[op_type] for name, op_type in op_types.items() if op_type in by_op}
        precisions |= dict.fromkeys(kept, FULL) | dict.fromkeys(forced, ladder)
        if self and LADDERS[ladder].start.is_quantised:  # 16-bit nodes are then widened, and can be pinned too
            model = widened(model)
        notes += self._idle(model, pinned_by_name=kept | forced)
        return Pins(precisions, frozenset(forced), tuple(notes))

    def resolve_each(self, models: Mapping[str, ir.Model], ladder: str) -> dict[str, Pins]:
        """Resolve the pins for each graph of one model. A name must match in some graph, and holds wherever it does."""
        names = {role: {walk.name_of(node) for node in walk.nodes(each.graph)} for role, each in models.items()}
        every = set().union(*names.values())
        matches = {pattern: _matching([pattern], every) for pattern in (*self.keep_nodes, *self.force_nodes)}
        resolved = {}
        for role, model in models.items():
            kept = [pattern for pattern in self.keep_nodes if matches[pattern] & names[role]]
            forced = [pattern for pattern in self.force_nodes if matches[pattern] & names[role]]
            resolved[role] = replace(self, keep_nodes=kept, force_nodes=forced).resolve(model, ladder)
        return resolved

    def _idle(self, model: ir.Model, pinned_by_name: set[str]) -> list[str]:
        """Return a note for each pin that matches some nodes, but decides the precision of none."""
        nodes = {walk.name_of(node): node for node in walk.nodes(model.graph)} if self else {}
        matches = {pattern: _matching([pattern], nodes) for pattern in (*self.keep_nodes, *self.force_nodes)}
        notes = []
        for op_type in (*self.keep_ops, *self.force_ops):
            names = {name for name, node in nodes.items() if node.op_type == op_type}
            if names - pinned_by_name:
                matches[op_type] = names
            elif names:
                notes.append(f"The pin on {op_type} has no effect: each such node has a pin of its own, which wins.")
        for pin, names in matches.items():
            if not any(touches_float32(nodes[name]) for name in names):
                notes.append(f"The pin on '{pin}' has no effect: no node that it matches computes in float32.")
        return notes


def _check_op_types(wanted: list[str], present: set[str]) -> list[str]:
    """Refuse an op type that does not exist, and return a note for each that the model lacks."""
    notes = []
    for op_type in wanted:
        if op_type in present:
            continue
        if op_type not in (known := standard_op_types() | {name for _, name in vendor_schemas()}):
            raise InputError(f"There is no op type '{op_type}'.{did_you_mean(op_type, known)}")
        notes.append(f"The model has no {op_type} node, so that pin has no effect.{did_you_mean(op_type, present)}")
    return notes


def _matching(patterns: Collection[str], names: Collection[str]) -> set[str]:
    found = set()
    for pattern in patterns:
        matches = {pattern} if pattern in names else {name for name in names if fnmatchcase(name, pattern)}
        if not matches:
            raise InputError(f"No node is named '{pattern}'.{did_you_mean(pattern, names)}")
        found |= matches
    return found
