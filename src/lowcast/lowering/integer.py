"""Plan a quantised model: calibrate it, measure each node's sensitivity, and widen what the tolerance asks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.formats.floats import FLOAT16
from lowcast.graph import walk
from lowcast.graph.layers import is_table
from lowcast.graph.ops import BILINEAR, is_heavy, op
from lowcast.graph.opset import opset_of
from lowcast.graph.qdq import data_values, is_dequantiser
from lowcast.graph.walk import name_of
from lowcast.lowering.calibrate import Calibrator
from lowcast.lowering.half import outline
from lowcast.lowering.pins import Pinned
from lowcast.lowering.sensitivity import Scanner
from lowcast.lowering.structure import Structure
from lowcast.lowering.switches import Switches
from lowcast.lowering.widen import Group
from lowcast.passes.apply import opset_for, prepare
from lowcast.passes.placement import came_quantised, candidates, place
from lowcast.passes.quantise import Grids, precisions_of
from lowcast.passes.smooth import smooth
from lowcast.plan import FULL, Choice, Plan
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.profile import Profile, count_macs
from lowcast.runtime.tasks import Lazy
from lowcast.runtime.workload import first_call
from lowcast.support.errors import InputError
from lowcast.targets.scheme import Scheme

_UNSEEN = "no sample reaches it, or its input changes shape within a loop"


@dataclass(frozen=True)
class Recipe:
    calibration: str
    skipped: Collection[str]
    folds: bool = True
    """Whether BatchNormalization is folded."""


def integer_outline(source: ir.Model, precision: str, scheme: Scheme, pinned: Pinned) -> Plan:
    half, opset = outline(source, "fp16", pinned, lower_io=False), max(opset_of(source), opset_for(Plan(precision)))
    return Plan(precision, opset, folds=half.folds, masks=half.masks, scheme=scheme)


class IntegerPlanner:
    widest: tuple[str, ...]

    def __init__(
        self,
        source: ir.Model,
        base: Plan,
        recipe: Recipe,
        emulator: Emulator,
        pinned: Pinned,
        evaluator: Evaluator | None,
        tuning: Sequence[int],
    ) -> None:
        self.notes: list[str] = []
        self.halfway = "int16" if base.precision == "int8" and "int16" in emulator.target.precisions else None
        self.widest = (FULL,) if base.scheme.has_floats or self.halfway is None else (self.halfway, FULL)
        self._prepared = prepare(source, base)
        self._base = replace(base, nodes=self._decided(self._prepared, base, emulator, pinned))
        if evaluator is not None:
            calibrator = Calibrator(emulator, evaluator, tuning, recipe.calibration, recipe.skipped)
            self._base = calibrator.run(self._prepared, self._base)
            smooth(self._prepared, self._base.smoothing, base.scheme)
        self.prepared = Lazy.of(self._prepared)
        unseen = Choice(FULL, _UNSEEN if evaluator is not None else "there is no data to calibrate it on")
        self._base = replace(self._base, nodes={**self._base.nodes, **dict.fromkeys(self._uncalibrated(), unseen)})
        self.macs = count_macs(
            self._prepared, emulator, first_call(evaluator.workload, tuning[0]) if evaluator else None
        )
        self._free = [
            node
            for node in precisions_of(self._prepared, self._base)
            if node.name not in pinned.forced and not came_quantised(node)
        ]
        if not self._free and not pinned.forced and not any(map(is_dequantiser, walk.nodes(source.graph))):
            self.notes.append(f"Nothing in the model can take {base.precision}, so it stays in float32.")
        elif not self._free and not pinned.forced:
            self.notes.append("All that the target quantises was quantised already, and keeps its types and scales.")
        self.ranked: list[Group] = []
        self.curve: list[tuple[set[str], float]] = []
        if evaluator is not None and self._free:
            scanner = Scanner(Lazy(Switches, self.prepared, self._base, emulator), evaluator, tuning, self.costs())
            self.ranked = scanner.rank()
            if "refinement" not in recipe.skipped and recipe.calibration == "mse" and base.precision == "int8":
                self._base, self.ranked = scanner.refine(self._base, self.ranked)
            self.curve = scanner.curve(self.ranked)

    def _decided(self, model: ir.Model, base: Plan, emulator: Emulator, pinned: Pinned) -> dict[str, Choice]:
        nodes = candidates(model.graph, base.precision, base.scheme)
        for name in sorted(pinned.forced_by_name - set(map(name_of, nodes))):
            raise InputError(
                f"'{name}' cannot be forced into {base.precision}: the target does not quantise that node."
            )
        if idle := sorted((pinned.kept | pinned.forced) - set(map(name_of, nodes))):
            self.notes.append(
                f"The pin on '{idle[0]}' has no effect: the target gives that node no precision of its own."
            )
        choices = {}
        if base.scheme.placement == "everything" and self.halfway:
            # What 16-bit floats cannot hold, 8-bit integers cannot either.
            risks = Structure(walk.Flow(model.graph), Profile(), FLOAT16).at_risk()
            light = {node for node in nodes if not is_heavy(node)}
            choices = {name_of(node): Choice("int16", reason) for node, reason in risks if node in light}
        for node in nodes:
            if node.name in pinned.kept or node.name in pinned.forced:
                precision = FULL if node.name in pinned.kept else "int16" if node.name in pinned.in_int16 else None
                choices[name_of(node)] = Choice(precision or base.precision, "pinned by the user")
            if node.op_type in emulator.target.float32_ops:
                choices[name_of(node)] = Choice(FULL, f"the target has only a float32 {node.op_type}")
        return choices

    def _uncalibrated(self) -> list[str]:
        model, plan = self._prepared, self._base
        placement = place(model.graph, precisions_of(model, plan), plan.scheme, plan.precision)
        grids = Grids(model, plan, placement)
        operands = [(node, walk.inputs_of(node)[index], bits) for (node, index), bits in placement.operands.items()]
        operands = [each for each in operands if op(each[0]) in BILINEAR]
        if not plan.ranges:  # without data, only the model's own grids are known
            light = (node for node in precisions_of(model, plan) if op(node) not in BILINEAR and not is_table(node))
            operands += [(node, value, plan.precision) for node in light for value in data_values(node)]
        return [
            name_of(node)
            for node, value, bits in operands
            if not is_dequantiser(value.producer()) and grids.of(value, bits) is None
        ]

    def plan(self, widened: Mapping[str, Choice]) -> Plan:
        # A table has no activations to widen.
        tables = {name_of(node) for node in self._free if is_table(node)} if self._base.scheme.has_floats else set()
        chosen = {name: replace(each, precision=FULL) if name in tables else each for name, each in widened.items()}
        return replace(self._base, nodes={**self._base.nodes, **chosen})

    def units(self) -> list[str]:
        return list(map(name_of, self._free))

    def costs(self) -> dict[str, float]:
        """The share of multiply-adds; for a table, of its weights."""
        macs, weights = sum(self.macs.values()) or 1.0, sum(map(_weight_count, self._free)) or 1
        return {
            name_of(node): self.macs.get(name_of(node), 0.0) / macs
            + _weight_count(node) / weights * (0.5 if is_table(node) else 0.05)
            + 1e-4
            for node in self._free
        }

    def families(self) -> list[list[str]]:
        return [self.units()]


def _weight_count(node: ir.Node) -> int:
    return sum(value.const_value.size for value in walk.inputs_of(node) if value.const_value is not None)
