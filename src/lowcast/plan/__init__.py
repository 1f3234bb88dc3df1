"""A plan: every decision about how to lower one model, each with its reason, as data that users can edit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.formats.floats import FLOAT32
from lowcast.formats.precisions import FULL, LADDERS, Precision, precisions_within
from lowcast.support.documents import AnyCase, Document, WholeNumber
from lowcast.support.errors import InputError, did_you_mean
from lowcast.support.files import PathLike
from lowcast.targets.scheme import Scheme

_LARGEST_EXPONENT = 126  # of a normal float32


@dataclass(frozen=True)
class Choice(Document):
    """The precision of one node, by a name that `Plan.formats` defines."""

    precision: Annotated[str, AnyCase]
    reason: str = ""


@dataclass(frozen=True)
class Dimensions(Document):
    """New names for the axes of one input or output. An axis whose name is empty stays as it is."""

    names: tuple[str, ...]
    reason: str = ""


@dataclass(frozen=True)
class Cut(Document):
    """A lookup or a head becomes one node for each range of tokens. `at` holds the first token of each later range."""

    at: tuple[WholeNumber, ...]
    reason: str = ""


@dataclass(frozen=True)
class Shape(Document):
    """The fixed shape of one input or output."""

    sizes: tuple[WholeNumber, ...]
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Constant(Document):
    """What a computed tensor holds on every run, once the shapes are fixed."""

    values: Array


@dataclass(frozen=True)
class Fusion(Document):
    """The nodes that spell out an activation or a norm become one `op`, which takes the name of the last."""

    op: str
    nodes: tuple[str, ...] = ()
    """For the reader. The pattern is found again from its last node."""
    reason: str = ""


@dataclass(frozen=True)
class Rescale(Document):
    """A matrix op's operands are multiplied by these powers of two, and its result is divided back in float32."""

    first: WholeNumber
    second: WholeNumber
    reason: str = ""

    def __post_init__(self) -> None:
        if max(abs(self.first), abs(self.second), abs(self.first + self.second)) > _LARGEST_EXPONENT:
            raise ValueError("the exponents are beyond float32's range.")


@dataclass(frozen=True)
class Mask(Document):
    """A constant's entries beyond `magnitude` are cut down to it, keeping their sign."""

    magnitude: float
    reason: str = ""

    def __post_init__(self) -> None:
        if not 0 < self.magnitude <= FLOAT32.largest:
            raise ValueError("the magnitude must be above 0, and within float32's range.")


@dataclass(frozen=True)
class Computed(Document):
    """The compute type of one matrix op. It takes the place of the `sums` of that node's precision."""

    type: str
    reason: str = ""


@dataclass(frozen=True)
class Range(Document):
    """What calibration found for one activation."""

    low: float
    high: float
    """The range that an 8-bit grid covers, which may clip."""
    least: float
    most: float
    """The extremes that were seen, from which a wider grid follows."""
    reason: str = ""
    split: bool = False
    """Whether matrix ops also read what the 8-bit grid leaves over, in a second product."""


@dataclass(frozen=True, eq=False)
class Smoothing(Document):
    """An operand becomes (x - shift) / factor, channel by channel, and the op makes up for it."""

    kind: Annotated[Literal["input", "scores", "values", "sum"], AnyCase]
    """The input of a layer with weights, the keys of attention scores, attention's values, or a residual Add's two."""
    factor: Array
    shift: Array
    also: tuple[str, ...] = ()
    """Other layers that read the same input."""
    reason: str = ""


@dataclass(frozen=True, eq=False)
class StreamSmoothing(Document):
    """A residual stream is divided by a factor for each channel, and the nodes that read it make up for that."""

    factor: Array
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Weights(Document):
    """A layer's weights as they were rounded for one precision, and the correction to its bias."""

    values: Array
    correction: Array
    reason: str = ""
    scales: Array = field(default_factory=lambda: np.zeros(0, np.float32))
    """Of weights in blocks. If there are none, the scales are those that just cover the source's weights."""
    precision: Annotated[str, AnyCase] = ""
    """What they were rounded for, if that is not the plan's own precision."""


@dataclass(frozen=True)
class Plan(Document):
    """How to lower one model. Applying a plan needs no data."""

    precision: Annotated[str, AnyCase]
    """The precision of every node that can take it, unless `nodes` says otherwise."""
    opset: WholeNumber = 0
    """The model is raised to this opset if it is older."""
    lower_io: bool = False
    folds: tuple[str, ...] = ()
    """The BatchNormalization nodes to fold."""
    masks: Mapping[str, Mask] = field(default_factory=dict)
    rescales: Mapping[str, Rescale] = field(default_factory=dict)
    nodes: Mapping[str, Choice] = field(default_factory=dict)
    compute: Mapping[str, Computed] = field(default_factory=dict)
    scheme: Scheme = field(default_factory=Scheme)
    smoothing: Mapping[str, Smoothing] = field(default_factory=dict)
    ranges: Mapping[str, Range] = field(default_factory=dict)
    weights: Mapping[str, Weights] = field(default_factory=dict)
    rest: "Plan | None" = None
    """The 16-bit choices for the nodes that are not quantised, whether they cannot be or `nodes` has them in fp32."""
    formats: Mapping[str, Precision] = field(default_factory=dict)
    """The formats of each precision that the plan names. A built-in name always means what `scheme` makes of it.

    A plan without any is a plan of version 1.
    """
    dimensions: Mapping[str, Dimensions] = field(default_factory=dict)
    widens: tuple[str, ...] = ()
    """The source's 16-bit float types that become float32 first, everywhere but at its inputs and outputs."""
    stores_matrices_in: str = ""
    """One of `widens`, to which the weight matrices that are not quantised are rounded again."""
    views: tuple[str, ...] = ()
    """The nodes that only rearrange a weight, and are folded into it."""
    unfused: tuple[str, ...] = ()
    """The fused ops and Einsums that are taken apart, so that the matrix op or the table in each can be quantised."""
    weights_only: tuple[str, ...] = ()
    """The recurrent and fused ops that take only the weight format of their precision, and compute in float."""
    shares_weights: bool = False
    """Whether a weight that several nodes read is stored once. If not, each reader is lowered by itself."""
    fusions: Mapping[str, Fusion] = field(default_factory=dict)
    explicit_defaults: bool = False
    """Whether attributes that have their default values are written out."""
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    constants: Mapping[str, Constant] = field(default_factory=dict)
    results: Mapping[str, Choice] = field(default_factory=dict)
    """The quantised nodes whose result takes the activations of another precision than their operands do."""
    streams: Mapping[str, StreamSmoothing] = field(default_factory=dict)
    fuses_biases: bool = False
    """Whether a static int8 MatMul and the bias after it are written as ONNX Runtime's MatMulIntegerToFloat."""
    cuts: Mapping[str, Cut] = field(default_factory=dict)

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
        """The plan as its JSON file holds it, without its arrays."""
        from lowcast.plan.files import as_document

        return as_document(self)

    def save(self, path: PathLike) -> None:
        """Write the plan as JSON. A quantised plan's arrays go beside it, with the suffix .npz."""
        from lowcast.plan.files import save_plan

        save_plan(self, Path(path))

    @classmethod
    def load(cls, path: PathLike) -> "Plan":
        from lowcast.plan.files import load_plan

        return load_plan(Path(path))


TABLES = (
    "formats",
    "dimensions",
    "shapes",
    "constants",
    "fusions",
    "cuts",
    "masks",
    "rescales",
    "nodes",
    "results",
    "compute",
    "streams",
    "smoothing",
    "ranges",
    "weights",
)
"""The fields of a plan that map names to entries."""


def built_in_precisions(plan: Plan) -> dict[str, Precision]:
    """What each built-in name means under the plan's scheme."""
    if plan.precision not in LADDERS:
        hint = did_you_mean(plan.precision, LADDERS)
        raise InputError(f"A plan's precision must be one of {', '.join(LADDERS)}, not '{plan.precision}'.{hint}")
    return {name: plan.scheme.adapt(each) for name, each in precisions_within(plan.precision).items()}


def named_precisions(plan: Plan) -> dict[str, Precision]:
    """Every precision that a node of this plan may name."""
    return dict(plan.formats) | built_in_precisions(plan)


def default_precision(plan: Plan) -> Precision:
    return named_precisions(plan)[plan.precision]


def names_in_use(plan: Plan) -> list[str]:
    """The names of the precisions that the plan gives to any node, starting with its own."""
    names = [plan.precision, *(choice.precision for choice in (*plan.nodes.values(), *plan.results.values()))]
    if plan.rest is not None:
        names += names_in_use(plan.rest)
    return list(dict.fromkeys(names))


def with_formats(plan: Plan) -> Plan:
    """Return the plan with the formats of every precision that it uses spelled out, as version 2 has them."""
    known = named_precisions(plan)
    return replace(plan, formats={name: known[name] for name in (*names_in_use(plan), *plan.formats) if name in known})


def half_part(plan: Plan) -> Plan:
    """The part of a plan that says which nodes, inputs and outputs take 16-bit floats."""
    return plan.rest or plan
