"""A plan: every decision about how to lower one model, each with its reason, as data that users can edit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from lowcast.formats.arrays import Array
from lowcast.formats.floats import HALF_FORMATS
from lowcast.support.files import PathLike
from lowcast.targets.scheme import QUANTISED, Scheme

FULL = "fp32"
PRECISIONS = (*HALF_FORMATS, *QUANTISED)


@dataclass(frozen=True)
class Choice:
    """The precision of one node. In an int8 plan, int16 means 16-bit activations with the same 8-bit weights."""

    precision: str
    reason: str = ""


@dataclass(frozen=True)
class Rescale:
    """A matrix op's operands are multiplied by these powers of two, and its result is divided back in float32."""

    first: int
    second: int
    reason: str = ""


@dataclass(frozen=True)
class Mask:
    """A constant's entries beyond `magnitude` are cut down to it, keeping their sign."""

    magnitude: float
    reason: str = ""


@dataclass(frozen=True)
class Computed:
    """The compute type of one matrix op, which is written into its metadata."""

    type: str
    reason: str = ""


@dataclass(frozen=True)
class Range:
    """What a tensor's 8-bit grid covers, and the extremes that were seen, from which a 16-bit grid follows."""

    low: float
    high: float
    least: float
    most: float
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Smoothing:
    """An operand of a matrix op becomes (x - shift) / factor, channel by channel, and the op makes up for it."""

    kind: str
    """'input' of a layer with weights, keys of attention 'scores', or attention 'values'."""
    factor: Array
    shift: Array
    also: tuple[str, ...] = ()
    """Other layers that read the same input."""
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Weights:
    """A layer's weights as they were rounded, and what is added to its bias to cancel their mean error."""

    values: Array
    correction: Array
    reason: str = ""


@dataclass(frozen=True)
class Plan:
    """Nodes take `precision` unless `nodes` says otherwise. Applying a plan needs no data."""

    precision: str
    opset: int = 0
    """The model is raised to this opset if it is older."""
    lower_io: bool = False
    folds: tuple[str, ...] = ()
    """BatchNormalization nodes to fold."""
    masks: Mapping[str, Mask] = field(default_factory=dict)
    rescales: Mapping[str, Rescale] = field(default_factory=dict)
    nodes: Mapping[str, Choice] = field(default_factory=dict)
    compute: Mapping[str, Computed] = field(default_factory=dict)
    scheme: Scheme = field(default_factory=Scheme)
    smoothing: Mapping[str, Smoothing] = field(default_factory=dict)
    ranges: Mapping[str, Range] = field(default_factory=dict)
    weights: Mapping[str, Weights] = field(default_factory=dict)
    rest: "Plan | None" = None
    """A 16-bit plan for what a quantised one leaves in float32."""

    def __post_init__(self) -> None:
        for name in TABLES:
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @property
    def kept(self) -> set[str]:
        """The nodes that stay in float32."""
        return {name for name, choice in self.nodes.items() if choice.precision == FULL}

    def precision_of(self, node: str) -> str:
        return self.nodes[node].precision if node in self.nodes else self.precision

    def to_dict(self) -> dict[str, Any]:
        """Without its arrays."""
        from lowcast.plan.files import as_document

        return as_document(self)

    def save(self, path: PathLike) -> None:
        """A quantised plan's arrays go beside it, with the suffix .npz."""
        from lowcast.plan.files import save_plan

        save_plan(self, Path(path))

    @classmethod
    def load(cls, path: PathLike) -> "Plan":
        from lowcast.plan.files import load_plan

        return load_plan(Path(path))


TABLES: dict[str, type] = {"masks": Mask, "rescales": Rescale, "nodes": Choice, "compute": Computed}
TABLES |= {"smoothing": Smoothing, "ranges": Range, "weights": Weights}
