"""Fallback: the nodes that ONNX Runtime ran on the CPU, because the provider that was asked for did not take them.

A default session does that without a word, so a result may say nothing about the provider that it is named after.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lowcast.graph.ops import QUANTISERS
from lowcast.runtime.backends.ort import CPU
from lowcast.support.errors import some_of


@dataclass(frozen=True)
class Fallback:
    backend: str = ""
    nodes: Mapping[str, str] = field(default_factory=dict)
    """The op type of each node that ran on the CPU. Nodes that the runtime fused or added have the names it gave."""
    is_total: bool = False
    """Whether the provider took no node at all, so that nothing was learnt about it."""

    @classmethod
    def of(cls, backend: str, assigned: Sequence[Mapping[str, str]]) -> "Fallback":
        """Read the runtime's own record, which gives the `provider`, `name` and `op` of each node."""
        on_cpu = [node for node in assigned if node["provider"] == CPU]
        nodes = {node["name"] or f"{node['op']} {place}": node["op"] for place, node in enumerate(on_cpu, 1)}
        return cls(backend, nodes, is_total=bool(on_cpu) and len(on_cpu) == len(assigned))

    @classmethod
    def of_graphs(cls, fallbacks: Sequence["Fallback"]) -> "Fallback":
        """Join those of a model's graphs. If the provider took no node of one, the model was not checked there."""
        if not fallbacks:
            return cls()
        total = [each for each in fallbacks if each.is_total]
        nodes = {name: op_type for each in total or fallbacks for name, op_type in each.nodes.items()}
        return cls(fallbacks[0].backend, nodes, is_total=bool(total))

    @property
    def notes(self) -> list[str]:
        """A sentence that names the nodes, if there are any."""
        if not self.nodes:
            return []
        # Q/DQ nodes mostly follow the op that was refused, so they come last.
        names = sorted(self.nodes, key=lambda name: self.nodes[name] in QUANTISERS)
        listed = some_of(f"'{name}' ({self.nodes[name]})" for name in names)
        if self.is_total:
            return [f"{self.backend} took no node, so it was not checked. The CPU ran {listed}."]
        return [f"{self.backend} left {len(self.nodes)} of the nodes to the CPU: {listed}."]
