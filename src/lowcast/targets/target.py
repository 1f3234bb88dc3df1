"""A target: which precisions some hardware takes, where it wants Q/DQ nodes, and how it computes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from lowcast.formats.precisions import FULL, LADDERS, Precision
from lowcast.support.documents import Document, WholeNumber
from lowcast.targets.blocks import INT8_ACCURACY
from lowcast.targets.caveats import Caveats
from lowcast.targets.compute import BUILT_IN, ComputeType, Support
from lowcast.targets.kernels import MissingKernels, Reads
from lowcast.targets.ops import Limit
from lowcast.targets.scheme import Scheme


def _usual_precisions() -> tuple[str, ...]:
    """Little hardware can find ranges at run time, so a target has dynamic formats only if it lists them."""
    return tuple(name for name, ladder in LADDERS.items() if not ladder.start.activations.dynamic)


@dataclass(frozen=True)
class Target(Document):
    """generic.toml explains each field."""

    name: str
    description: str = ""
    backend: str = ""
    precisions: tuple[str, ...] = field(default_factory=_usual_precisions)
    float32_ops: tuple[str, ...] = ()
    flush_subnormals: bool = False
    rounds_between_nodes: bool = True
    float32_is_float16: bool = False
    explicit_defaults: bool = False
    max_opset: WholeNumber = 0
    unknown: tuple[str, ...] = ()
    fuse: tuple[str, ...] = ()
    static_shapes: bool = False
    limits: tuple[Limit, ...] = ()
    quantisation: Scheme = field(default_factory=Scheme)
    inputs: Mapping[str, Support] = field(default_factory=dict)
    op_inputs: Mapping[str, Mapping[str, Support]] = field(default_factory=dict)
    compute_types: Mapping[str, ComputeType] = field(default_factory=dict)
    missing_kernels: MissingKernels = field(default_factory=MissingKernels)
    reads: Reads = field(default_factory=Reads)
    caveats: Caveats = field(default_factory=Caveats)

    def __post_init__(self) -> None:
        if self.max_opset < 0:
            raise ValueError("'max_opset' must be an opset's number, or 0 for any.")

    @property
    def known_compute_types(self) -> dict[str, ComputeType]:
        """The built-in compute types, and those that this target defines."""
        return BUILT_IN | dict(self.compute_types)

    def has_kernel(self, op: str, opset: int, half: ir.DataType) -> bool:
        """Whether the op can run here in that 16-bit float. A vendor's op is named with its domain."""
        missing = self.missing_kernels
        if missing.lacks_op(op, opset) or missing.lacks_type(op, opset, half):
            return False
        return op.rpartition(".")[2] not in self.float32_ops

    def takes_opset(self, opset: int) -> bool:
        return not self.max_opset or opset <= self.max_opset

    def offers(self, name: str, rung: Precision) -> bool:
        """Whether a node may take this rung of a ladder. For weights in blocks, the width and the size decide."""
        return self.quantisation.blocks.offers(rung.weights) if rung.is_weight_only else name in self.precisions

    @property
    def _multiplies_blocks_as_integers(self) -> bool:
        """Whether weights in blocks still get an integer kernel, which makes them a rung for quantised activations."""
        scheme = self.quantisation
        return scheme.placement == "kernels" and scheme.blocks.accuracy_level == INT8_ACCURACY

    def ladder_for_generation(self, ladder: str) -> str:
        """What `--precision ladder` means here for a model that generates."""
        other = LADDERS[ladder].for_generation
        has_kernels = self.quantisation.blocks.accuracy_level == INT8_ACCURACY
        return other if other and has_kernels and self.offers(other, LADDERS[other].start) else ladder

    def rungs(self, ladder: str) -> tuple[str, ...]:
        """The precisions that a node may take here under `--precision ladder`, cheapest first."""
        offered = [name for name, rung in LADDERS[ladder].wider.items() if self.offers(name, rung)]
        if not LADDERS[ladder].start.is_weight_only and not self._multiplies_blocks_as_integers:
            offered = [name for name in offered if not LADDERS[ladder].wider[name].is_weight_only]
        return (ladder, *offered, FULL)
