"""`inspect`: what a model is made of, and what in it low precision would put at risk."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.api.command import command
from lowcast.api.shared import arithmetic_notes, emulator_for
from lowcast.data.samples import DataSource, Samples
from lowcast.data.signature import declared_shape
from lowcast.evaluate.rules import broken_rules
from lowcast.evaluate.snapshot import Snapshot, mac_shares, snapshot_of
from lowcast.evaluate.verdict import Measurement, Verdict, verdict_of
from lowcast.formats.arrays import is_float
from lowcast.formats.floats import FLOAT16, peak, spell
from lowcast.graph import walk
from lowcast.graph.infer import type_name
from lowcast.graph.load import ModelSource, load
from lowcast.graph.ops import is_heavy, op
from lowcast.graph.opset import opset_of
from lowcast.graph.unknown import unknown_op_notes
from lowcast.graph.walk import name_of
from lowcast.lowering.rules.structure import lost_magnitude
from lowcast.passes.compute_types import set_compute_types
from lowcast.passes.tidy import tidy
from lowcast.runtime.arithmetic.rewrite import compute_types_of
from lowcast.runtime.profile import count_macs, mean_macs
from lowcast.support.files import PathLike
from lowcast.targets.resolver import Setting


@dataclass(frozen=True)
class Port:
    name: str
    type: str
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class Finding:
    name: str
    """The constant or node."""
    problem: str


@dataclass(frozen=True)
class NodeComputeType:
    node: str
    input_type: str
    compute_type: str
    why: str


@dataclass(frozen=True)
class InspectResult:
    verdict: Verdict
    """ "fail" if the model breaks a rule of the target, and otherwise "unverified": no accuracy was measured."""
    target: str
    opset: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    ops: Mapping[str, int]
    """Nodes by op type."""
    types: Mapping[str, int]
    """Computed tensors by element type."""
    weights: Mapping[str, int]
    """Bytes of constants by element type."""
    macs: Mapping[str, float]
    """The share of multiply-adds by operand type."""
    total_macs: int | None
    risky_constants: tuple[Finding, ...]
    violations: tuple[Finding, ...]
    """What the target cannot run."""
    compute_types: tuple[NodeComputeType, ...]
    snapshot: Snapshot | None
    """Of a quantised model."""
    notes: tuple[str, ...]


@command
def inspect(
    model: ModelSource,
    *,
    data: DataSource | None = None,
    target: PathLike = "generic",
    compute_type: Setting | None = None,
    node_compute_types: Mapping[str, str] | None = None,
) -> InspectResult:
    """Describe a model. Multiply-adds are counted on the first sample of `data`, or else on made-up inputs.

    In a model with branches or loops they are the mean over all the samples.
    """
    emulator, source = emulator_for(target, compute_type), load(model).model
    hardware = emulator.target
    overridden = set_compute_types(source, node_compute_types or {})
    picked = compute_types_of(source, emulator.resolver).items() if emulator.resolver else ()
    graph, nodes = source.graph, walk.nodes(source.graph)
    samples = None if data is None else Samples(data, source)
    macs = mean_macs(source, emulator.literal, samples) if samples else count_macs(source, emulator.literal, None)
    counted = bool(macs) or not any(map(is_heavy, nodes))
    notes = [*unknown_op_notes(source), *(samples.notes if samples else ()), *arithmetic_notes(emulator, source)]
    notes += overridden
    if not counted:
        notes.append("Multiply-adds were not counted, as the model did not run. Give a sample with --data.")
    elif (
        macs and data is None and not all(value.shape is not None and value.shape.is_static() for value in graph.inputs)
    ):
        notes.append(
            "Multiply-adds are for made-up sizes of the open axes. Give --data to count them on a real sample."
        )
    weights: Counter[str] = Counter()
    for value in walk.constants(graph):
        weights[type_name(value.dtype)] += value.const_value.nbytes if value.const_value is not None else 0
    violations = tuple(Finding(name_of(node), problem) for node, problem in broken_rules(source, hardware))
    return InspectResult(
        verdict=verdict_of(
            [Measurement.counting("broken rules", violations), Measurement.missing("No accuracy is measured.")]
        ),
        target=hardware.name,
        opset=opset_of(source),
        inputs=tuple(map(_port, graph.inputs)),
        outputs=tuple(map(_port, graph.outputs)),
        ops=dict(Counter(map(op, nodes)).most_common()),
        types=dict(Counter(type_name(value.dtype) for node in nodes for value in walk.outputs_of(node)).most_common()),
        weights=dict(weights.most_common()),
        macs=mac_shares(source, macs, hardware.quantisation),
        total_macs=round(sum(macs.values())) if counted else None,
        risky_constants=tuple(_risky_constants(source)),
        violations=violations,
        compute_types=tuple(
            NodeComputeType(name_of(node), kind, chosen.name, chosen.why) for node, (kind, chosen) in picked
        ),
        snapshot=snapshot_of(source),
        notes=tuple(notes),
    )


def _port(value: ir.Value) -> Port:
    return Port(name_of(value), type_name(value.dtype), declared_shape(value))


def _risky_constants(model: ir.Model) -> Iterator[Finding]:
    tidy(model := model.clone())
    for value in walk.constants(model.graph):
        array = walk.array_of(value)
        if array is None or not is_float(array.dtype) or not array.size:
            continue
        readers = [use.node for use in value.uses() if not op(use.node).endswith("uantizeLinear")]
        if np.isnan(array.max()):
            yield Finding(name_of(value), "holds NaN")
        elif (largest := peak(array)) > FLOAT16.largest:
            yield Finding(name_of(value), f"holds {spell(largest)}, over float16's {spell(FLOAT16.largest)}")
        elif array.dtype.itemsize == 2 and (largest == FLOAT16.largest or np.isinf(array).any()):
            yield Finding(
                name_of(value), f"sits at the limit of {array.dtype.name}: was it clamped, or did it overflow?"
            )
        elif 0 < largest < FLOAT16.smallest_normal and any(is_heavy(n) and value in n.inputs[:2] for n in readers):
            yield Finding(name_of(value), f"peaks at only {spell(largest)}, where float16 loses digits")
        elif tiny := max((lost_magnitude(node, value, FLOAT16) for node in readers), default=0.0):
            yield Finding(name_of(value), f"holds {spell(tiny)}, under float16's {spell(FLOAT16.smallest_normal)}")
