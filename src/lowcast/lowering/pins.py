"""The nodes whose precision the user has decided."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.schemas import standard_op_types
from lowcast.support.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Pins:
    """Node names may be globs. A pin on a node wins over a pin on its op type."""

    keep_nodes: Collection[str] = ()
    keep_ops: Collection[str] = ()
    force_nodes: Collection[str] = ()
    force_ops: Collection[str] = ()

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def resolve(self, model: ir.Model) -> "Pinned":
        types = {walk.name_of(node): node.op_type for node in walk.nodes(model.graph)}
        notes = []
        for op_type in (*self.keep_ops, *self.force_ops):
            if op_type not in types.values():
                if op_type not in (known := standard_op_types()):
                    raise InputError(f"There is no op type '{op_type}'.{did_you_mean(op_type, known)}")
                notes.append(f"The model has no {op_type} node, so that pin has no effect.")
        keep, force = (_matching(patterns, types) for patterns in (self.keep_nodes, self.force_nodes))
        for name in sorted(keep & force) + sorted({*self.keep_ops} & {*self.force_ops}):
            raise InputError(f"'{name}' is both kept and forced. Drop one of the two pins.")
        by_op = {name: op_type for name, op_type in types.items() if name not in keep | force}
        keep |= {name for name, op_type in by_op.items() if op_type in self.keep_ops}
        named = frozenset(force)
        force |= {name for name, op_type in by_op.items() if op_type in self.force_ops}
        return Pinned(frozenset(keep), frozenset(force), named, tuple(notes))


@dataclass(frozen=True)
class Pinned:
    kept: frozenset[str] = frozenset()
    forced: frozenset[str] = frozenset()
    forced_by_name: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()
    in_int16: frozenset[str] = frozenset()
    """Those of the forced nodes that take 16-bit activations in an int8 plan."""

    def over(self, kept: frozenset[str], forced: frozenset[str]) -> "Pinned":
        """With weaker pins added, for the nodes that have none yet."""
        return replace(self, kept=self.kept | (kept - self.forced), forced=self.forced | (forced - self.kept))


def _matching(patterns: Collection[str], names: Collection[str]) -> set[str]:
    found = set()
    for pattern in patterns:
        matches = {pattern} if pattern in names else {name for name in names if fnmatchcase(name, pattern)}
        if not matches:
            raise InputError(f"No node is named '{pattern}'.{did_you_mean(pattern, names)}")
        found |= matches
    return found
