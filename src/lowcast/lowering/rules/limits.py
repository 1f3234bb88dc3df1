"""Keep a quantised lowering within the target's limits, by narrowing what each node may take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.formats.precisions import FULL
from lowcast.graph.walk import name_of
from lowcast.lowering.opsets import rungs_within_opset
from lowcast.lowering.request import Request
from lowcast.passes.limits import Limits
from lowcast.plan import Choice, Plan
from lowcast.targets.ops import Limit


@dataclass(frozen=True)
class Limited:
    """A node that cannot take every rung of the ladder."""

    instead: Mapping[str, Choice]
    """What it takes in place of each rung that is ruled out."""
    options: tuple[str, ...]
    """What it takes on each rung."""


def limited_rungs(model: ir.Model, nodes: Sequence[ir.Node], request: Request) -> dict[str, Limited]:
    """Find the limited nodes, by name. A pin wins over a limit, and the result then gets a note."""
    limits, rungs = Limits(model, request.target.limits), rungs_within_opset(request)
    found = {}
    for node in nodes:
        if node.name not in request.pins.precisions and (instead := _substitutes(limits.on(node), rungs)):
            options = tuple(instead[rung].precision if rung in instead else rung for rung in rungs)
            found[name_of(node)] = Limited(instead, options)
    return found


def choices_within(limited: Mapping[str, Limited], plan: Plan) -> dict[str, Choice]:
    """Return a new choice for each node whose precision in the plan is ruled out."""
    planned = {name: plan.precision_of(name) for name in limited}
    return {name: each.instead[planned[name]] for name, each in limited.items() if planned[name] in each.instead}


def _substitutes(limits: Sequence[Limit], rungs: Sequence[str]) -> dict[str, Choice]:
    """A rung that is ruled out gives way to the next quantised one above it, or else below it, or else to float32."""
    quantised = rungs[:-1]
    reasons = {rung: limit.reason for limit in limits for rung in quantised if limit.rules_out(rung)}
    instead = {}
    for rung, reason in reasons.items():
        at = quantised.index(rung)
        nearest = [*quantised[at:], *reversed(quantised[:at])]
        instead[rung] = Choice(next((each for each in nearest if each not in reasons), FULL), reason)
    return instead
