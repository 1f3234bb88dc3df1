"""A target: which precisions some hardware takes, where it wants Q/DQ nodes, and how it computes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lowcast.formats.precisions import FULL, LADDERS
from lowcast.support.documents import Document
from lowcast.targets.compute import BUILT_IN, ComputeType, Support
from lowcast.targets.scheme import Scheme


@dataclass(frozen=True)
class Target(Document):
    """generic.toml explains each field."""

    name: str
    description: str = ""
    backend: str = ""
    precisions: tuple[str, ...] = field(default_factory=lambda: tuple(LADDERS))
    float32_ops: tuple[str, ...] = ()
    flush_subnormals: bool = False
    rounds_between_nodes: bool = True
    unknown: tuple[str, ...] = ()
    quantisation: Scheme = field(default_factory=Scheme)
    inputs: Mapping[str, Support] = field(default_factory=dict)
    compute_types: Mapping[str, ComputeType] = field(default_factory=dict)

    @property
    def known_compute_types(self) -> dict[str, ComputeType]:
        """The built-in compute types, and those that this target defines."""
        return BUILT_IN | dict(self.compute_types)

    def rungs(self, ladder: str) -> tuple[str, ...]:
        """The precisions that a node may take here under `--precision ladder`, cheapest first."""
        offered = [name for name in LADDERS[ladder].wider if name in self.precisions]
        return (ladder, *offered, FULL)
