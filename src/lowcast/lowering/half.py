"""Plan a model in float16 or bfloat16: prepare it, protect what is at risk, and widen more if the tolerance asks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.formats.floats import HALF_FORMATS, peak, spell
from lowcast.graph import walk
from lowcast.graph.ops import SHAPE_ONLY, is_heavy, op
from lowcast.graph.opset import at_opset, opset_of
from lowcast.graph.schemas import first_opset_taking, is_float32, touches_float32, why_not
from lowcast.graph.tensors import dtype_of
from lowcast.graph.walk import name_of
from lowcast.lowering.pins import Pinned
from lowcast.lowering.ranges import HEADROOM, Ranges
from lowcast.lowering.settle import is_neutral, settle
from lowcast.lowering.structure import Structure
from lowcast.lowering.widen import Group
from lowcast.passes.apply import prepare
from lowcast.passes.batchnorm import can_fold
from lowcast.passes.masks import find_masks
from lowcast.passes.tidy import tidy
from lowcast.plan import FULL, Choice, Mask, Plan, Rescale
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.profile import Profile, Profiler
from lowcast.runtime.tasks import Lazy
from lowcast.support.errors import InputError
from lowcast.targets import Target

_NEWEST_OPSET = 22  # the last that added a 16-bit type to a matrix op
_UNCHANGED_DB, _SAME_DB = 80.0, 0.5
_MASK_VALUES = {"fp16": 1e4, "bf16": 1e37}  # exp(-x) is 0, and a score can still be added


def outline(source: ir.Model, precision: str, pinned: Pinned, *, lower_io: bool) -> Plan:
    """The part of a plan that comes before any measurement: opset, folds and masks."""
    number_format, model = HALF_FORMATS[precision], source.clone()
    tidy(model)
    flow, opset = walk.Flow(model.graph), opset_of(model)
    needing = {"Cast"} | {node.op_type for node in flow.nodes if is_heavy(node) and node.name not in pinned.kept}
    opsets = (first_opset_taking(op_type, dtype_of(number_format), max(opset, 7)) for op_type in needing)
    masks = {}
    for value in find_masks(flow, number_format.largest / HEADROOM):
        if is_float32(value) and (array := walk.array_of(value)) is not None:
            masks[name_of(value)] = Mask(_MASK_VALUES[precision], f"a Softmax mask of magnitude {spell(peak(array))}")
    pins = pinned.kept | pinned.forced
    return Plan(
        precision,
        opset=_reachable(source, {each for each in opsets if each is not None and each <= _NEWEST_OPSET}),
        lower_io=lower_io,
        folds=tuple(name_of(node) for node in flow.nodes if can_fold(node) and node.name not in pins),
        masks=masks,
    )


def _reachable(source: ir.Model, wanted: set[int]) -> int:
    """The highest that ONNX's converter can raise the model to. Ops that need a higher one stay in float32."""
    for opset in sorted(wanted, reverse=True)[:-1]:
        with suppress(InputError):
            at_opset(source, opset)
            return opset
    return min(wanted, default=opset_of(source))


class HalfPlanner:
    """Completes an outline for the model that was prepared by it."""

    def __init__(self, prepared: Lazy[ir.Model], base: Plan, profile: Profile, target: Target, pinned: Pinned) -> None:
        self.prepared, self._base, self.profile = prepared, base, profile
        self.widest: tuple[str, ...] = (FULL,)
        self.halfway: str | None = None
        self.macs, self.notes = profile.macs, list[str]()
        self.ranked, self.curve = list[Group](), list[tuple[set[str], float]]()
        self._flow = walk.Flow(prepared.value.graph)
        self._format = HALF_FORMATS[base.precision]
        self._kept: dict[ir.Node, str] = {}
        self._rescales: dict[str, Rescale] = {}
        self._floats = [node for node in self._flow.nodes if touches_float32(node) and op(node) not in SHAPE_ONLY]
        self._forced = {node for node in self._floats if node.name in pinned.forced}
        for node in self._floats:
            obstacle = why_not(node, dtype_of(self._format), opset_of(prepared.value))
            if obstacle is None and node.op_type in target.float32_ops:
                obstacle = f"the target has no 16-bit {node.op_type}"
            if obstacle is not None and node.name in pinned.forced_by_name:
                raise InputError(f"'{node.name}' cannot be forced into {self._format.name}: {obstacle}.")
            if obstacle is not None or node.name in pinned.kept:
                self._kept[node] = obstacle or "pinned by the user"
                self._forced.discard(node)
        self._protect()

    def _protect(self) -> None:
        ranges, floats = Ranges(self._flow, self.profile, self._format), set(self._floats) - self._forced
        for node, reason in ranges.at_risk():
            if (repair := ranges.repair(node, reason)) is not None:
                self._rescales[name_of(node)] = repair
            elif node in floats:
                self._kept.setdefault(node, reason)
        for node, reason in Structure(self._flow, self.profile, self._format).at_risk():
            if node in floats:
                self._kept.setdefault(node, reason)

    def plan(self, widened: Mapping[str, Choice]) -> Plan:
        kept = self._kept | {node: widened[name_of(node)].reason for node in self._floats if node.name in widened}
        narrow = [node for node in self._floats if node not in kept]
        kept |= dict.fromkeys(settle(self._flow, narrow, self._forced, self._base.lower_io), "lies amid float32 nodes")
        choices = {
            name_of(node): Choice(FULL, kept[node])
            if node in kept
            else Choice(self._base.precision, "pinned by the user")
            for node in self._floats
            if node in kept or node in self._forced
        }
        wide = set(map(name_of, kept))
        rescales = {name: entry for name, entry in self._rescales.items() if name not in wide}
        return replace(self._base, rescales=rescales, nodes=choices)

    def units(self) -> list[str]:
        return [name_of(node) for node in self._free_nodes()]

    def _free_nodes(self) -> list[ir.Node]:
        return [node for node in self._floats if node not in self._kept and node not in self._forced]

    def costs(self) -> dict[str, float]:
        """Shares of the arithmetic, the weights and the traffic."""
        free = [node for node in self._free_nodes() if not is_neutral(node)]
        measures = (
            (1.0, lambda node: self.profile.macs.get(name_of(node), 0.0)),
            (0.5, lambda node: sum(v.const_value.size for v in walk.inputs_of(node) if v.const_value is not None)),
            (0.1, lambda node: sum(self.profile.sizes.get(name_of(value), 0.0) for value in node.outputs)),
            (0.01, lambda node: 1.0),
        )
        costs = dict.fromkeys(map(name_of, free), 0.0)
        for weight, measure in measures:
            total = sum(map(measure, self._floats)) or 1.0
            for node in free:
                costs[name_of(node)] += weight * measure(node) / total
        return costs

    def families(self) -> list[list[str]]:
        """Matrix ops apart from the rest, since the rest is far cheaper to widen."""
        chosen = [node for node in self._free_nodes() if not is_neutral(node)]
        return [[name_of(node) for node in chosen if is_heavy(node) == heavy] for heavy in (True, False)]


def with_safe_masks(
    source: ir.Model, base: Plan, emulator: Emulator, evaluator: Evaluator | None, notes: list[str]
) -> Plan:
    """Without its masks, if softening them changes an output in float32."""
    if evaluator is None or not base.masks:
        return base
    softened = evaluator.score(emulator.later(prepare(source, base)), activity="Checking the masks").sqnr_db
    # The source itself may fall short of a reference that another framework computed.
    if softened >= _UNCHANGED_DB or softened >= evaluator.score(emulator.later(source)).sqnr_db - _SAME_DB:
        return base
    notes.append("Masks keep their values, since smaller ones change the output, as where a whole row is masked.")
    return replace(base, masks={})


def half_planner(
    source: ir.Model, base: Plan, emulator: Emulator, pinned: Pinned, evaluator: Evaluator | None, tuning: Sequence[int]
) -> HalfPlanner:
    """A planner that has seen the ranges on the tuning samples."""
    prepared = Lazy.of(model := prepare(source, base))
    if evaluator is None:
        return HalfPlanner(prepared, base, Profile(), emulator.target, pinned)
    profile = evaluator.executor.remember(
        lambda: Profile.pooled(evaluator.map_calls(Lazy(Profiler, prepared, emulator), tuning, "Measuring ranges")),
        ("profile", prepared, emulator, evaluator.shared_workload, tuning),
        (Profile,),
    )
    planner = HalfPlanner(prepared, base, profile, emulator.target, pinned)
    inner = [node for node in walk.nodes(model.graph) if node.graph is not model.graph]
    if idle := [node for node in inner if is_float32(node.outputs[0]) and node.outputs[0].name not in profile.sizes]:
        planner.notes.append(
            f"No tuning sample reaches '{idle[0].name}'{f' and {len(idle) - 1} other nodes' if idle[1:] else ''}, "
            "so only structural rules protect that branch. Add a sample that takes it."
        )
    return planner
