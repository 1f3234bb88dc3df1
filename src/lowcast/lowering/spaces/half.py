"""The space of 16-bit floats. Rules first protect what is at risk; every other node may be 16 bits or float32."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.reach import macs_per_call
from lowcast.formats.floats import FloatFormat
from lowcast.formats.precisions import FULL, LADDERS
from lowcast.graph import walk
from lowcast.graph.ops import QUANTISERS, SHAPE_ONLY, is_heavy, op
from lowcast.graph.opset import opset_of
from lowcast.graph.qdq import dequantiser_behind, scales_integer_sums
from lowcast.graph.schemas import touches_float32, why_not
from lowcast.graph.tensors import dtype_of, weight_count
from lowcast.graph.walk import name_of
from lowcast.lowering.draft import Draft
from lowcast.lowering.pins import PINNED, Pins
from lowcast.lowering.request import Request
from lowcast.lowering.rules.borders import Borders, is_neutral
from lowcast.lowering.rules.overflow import Magnitudes
from lowcast.lowering.rules.structure import structural_risks
from lowcast.lowering.space import Space, Widened, blocks_of
from lowcast.passes.apply import float32_precisions, with_half_floats
from lowcast.plan import Choice, Plan, Rescale, half_part
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.profile import Profile, Profiler
from lowcast.runtime.tasks import Lazy
from lowcast.support.errors import InputError
from lowcast.targets import load_target


def half_space(draft: Draft, request: Request, evaluator: Evaluator | None, samples: Sequence[int]) -> Space:
    ladder = request.half_ladder
    assert ladder is not None
    half = LADDERS[ladder].start.activations.as_float
    model = draft.model.value
    flow = walk.Flow(model.graph)
    profile = Profile() if evaluator is None else _profile(draft.model, request.emulator.literal, evaluator, samples)
    pins = request.pins
    if request.rest is not None:  # what was forced is quantised by now
        pins = Pins(dict.fromkeys(pins.kept, FULL))
        draft = replace(draft, plan=replace(draft.plan, rest=Plan(ladder, lower_io=request.lower_io)))
    if evaluator is not None and evaluator.branches and not draft.macs:  # the held-back samples count too
        draft = replace(draft, macs=macs_per_call(model, request.emulator.literal, evaluator))
    tuning_macs = {node: total / profile.calls for node, total in profile.macs.items()}
    draft = replace(draft, macs=draft.macs or tuning_macs)

    in_float32 = float32_precisions(draft.plan)
    quantised = {name for name in draft.quantised if draft.plan.precision_of(name) not in in_float32}
    floats = [node for node in flow.nodes if _touches_floats(node) and node.name not in quantised]
    kept = _unable_or_pinned(floats, half, opset_of(model), request, pins, draft.quantised)
    forced = {node for node in floats if node.name in pins.forced and node not in kept}
    at_risk, rescales = _protect(flow, profile, half, set(floats) - forced)
    kept = at_risk | kept
    planner = _Planner(
        draft.plan, ladder, floats, kept, forced, rescales, Borders(flow, floats, forced, request.lower_io)
    )

    free = [node for node in floats if node not in kept and node not in forced]
    noisy = [node for node in free if not is_neutral(node)]
    return Space(
        draft,
        options={name_of(node): request.target.rungs(ladder) for node in free},
        costs=_costs(noisy, floats, profile),
        plan=planner.plan,
        apply=partial(with_half_floats, quantised=quantised),
        blocks=blocks_of(draft, request.emulator.for_half_floats, evaluator),
        forced=pins.forced,
        # Matrix ops go apart from the rest, which is far cheaper to widen.
        families=[[name_of(node) for node in noisy if is_heavy(node) == heavy] for heavy in (True, False)],
        runs_in_onnxruntime=ladder in load_target("ort-cpu").precisions,
        cheap_to_rebuild=True,
    )


@dataclass(frozen=True)
class _Planner:
    base: Plan
    ladder: str
    floats: list[ir.Node]
    kept: Mapping[ir.Node, str]
    """The nodes that stay in float32 whatever the search chooses, each with the reason."""
    forced: set[ir.Node]
    rescales: Mapping[str, Rescale]
    borders: Borders

    def plan(self, widened: Widened) -> Plan:
        wide = dict(self.kept)
        wide |= {node: widened[name_of(node)].reason for node in self.floats if node.name in widened}
        narrow = [node for node in self.floats if node not in wide]
        wide |= dict.fromkeys(self.borders.better_left_wide(narrow), "lies amid float32 nodes")
        choices = dict(half_part(self.base).nodes)
        for node in self.floats:
            name = name_of(node)
            if op(node) in QUANTISERS and self.base.rest is not None:
                continue  # it is float32 by rule, and an entry would go stale when the user edits its layer
            if node in wide:
                choices.setdefault(name, Choice(FULL, wide[node]))
            elif node in self.forced:
                choices[name] = Choice(self.ladder, PINNED)
        wide_names = set(map(name_of, wide))
        rescales = {name: entry for name, entry in self.rescales.items() if name not in wide_names}
        if self.base.rest is None:
            return replace(self.base, nodes=choices, rescales=rescales)
        return replace(self.base, rest=replace(self.base.rest, nodes=choices, rescales=rescales))


def _touches_floats(node: ir.Node) -> bool:
    return touches_float32(node) and op(node) not in SHAPE_ONLY


def _profile(model: Lazy[ir.Model], emulator: Emulator, evaluator: Evaluator, samples: Sequence[int]) -> Profile:
    def measure() -> Profile:
        return Profile.pooled(
            evaluator.map_calls(Lazy(Profiler, model, emulator.for_tasks), samples, "Measuring ranges")
        )

    depends_on = "profile", model, emulator, evaluator.shared_workload, samples
    return evaluator.executor.remember(measure, depends_on, (Profile,))


def _unable_or_pinned(
    floats: list[ir.Node], half: FloatFormat, opset: int, request: Request, pins: Pins, ours: Collection[str]
) -> dict[ir.Node, str]:
    """The nodes that cannot take the format, or that the user keeps in float32, each with the reason.

    `ours` are the nodes that this lowering has quantised.
    """
    kept, pinned = {}, pins.kept
    for node in floats:
        obstacle = why_not(node, dtype_of(half), opset)
        if obstacle is None and not request.target.has_kernel(op(node), opset, dtype_of(half)):
            obstacle = f"the target has no 16-bit {node.op_type}"
        came_quantised = node.name not in ours and is_heavy(node) and dequantiser_behind(walk.operand(node, 1))
        if obstacle is None and request.rest and came_quantised:
            obstacle = "the model came with it quantised"
        if obstacle is None and scales_integer_sums(node):
            obstacle = "it is part of an integer kernel"
        if obstacle is not None and node.name in pins.named:
            raise InputError(f"'{node.name}' cannot be forced into {half.name}: {obstacle}.")
        if obstacle is not None or node.name in pinned:
            kept[node] = obstacle or PINNED
    return kept


def _protect(
    flow: walk.Flow, profile: Profile, half: FloatFormat, open_nodes: set[ir.Node]
) -> tuple[dict[ir.Node, str], dict[str, Rescale]]:
    """Return the nodes that the rules keep in float32, with reasons, and the matrix ops that are rescaled instead."""
    kept: dict[ir.Node, str] = {}
    rescales = {}
    magnitudes = Magnitudes(flow, profile, half)
    for node, reason in magnitudes.nodes_out_of_range():
        if (repair := magnitudes.rescale(node, reason)) is not None:
            rescales[name_of(node)] = repair
        elif node in open_nodes:
            kept.setdefault(node, reason)
    for node, reason in structural_risks(flow, profile, half):
        if node in open_nodes:
            kept.setdefault(node, reason)
    return kept, rescales


def _costs(nodes: list[ir.Node], among: list[ir.Node], profile: Profile) -> dict[str, float]:
    """What widening each node costs: mostly its share of the arithmetic, then of the weights and of the traffic."""
    measures: list[tuple[float, Callable[[ir.Node], float]]] = [
        (1.0, lambda node: profile.macs.get(name_of(node), 0.0)),
        (0.5, weight_count),
        (0.1, lambda node: sum(profile.sizes.get(name_of(value), 0.0) for value in node.outputs)),
        (0.01, lambda node: 1.0),
    ]
    costs = dict.fromkeys(map(name_of, nodes), 0.0)
    for importance, measure in measures:
        total = sum(map(measure, among)) or 1.0
        for node in nodes:
            costs[name_of(node)] += importance * measure(node) / total
    return costs
