"""Calibrate for the layers that will read 16-bit activations, on a target without floats.

Smoothing for 8-bit activations moves an input's outliers into the weights, which stay in 8 bits however far the layer
is widened. So a layer that will be wide is smoothed mainly for its weights. That holds for one that is planned wide
from the start, and for one whose outliers are so large that its weights cannot take them.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lowcast.lowering.draft import Draft
from lowcast.lowering.opsets import rungs_within_opset
from lowcast.lowering.request import Request
from lowcast.lowering.space import plan_with_precisions
from lowcast.plan import Choice, Smoothing, named_precisions

_LARGEST_FACTOR = 64.0  # over the usual one; it leaves the other weights of an output channel about one bit


def calibrated_for_widths(draft: Draft, request: Request, calibrated: Callable[[Draft, Request], Draft]) -> Draft:
    """Calibrate, and do so again if that shows layers which must start in the wider integers."""
    _, *wider, _ = rungs_within_opset(request)
    if not wider:
        return calibrated(draft, request)
    first = calibrated(draft, _knowing_wide_layers(draft, request, wider[0]))
    strained = [
        name
        for leader, entry in first.plan.smoothing.items()
        for name in (leader, *entry.also)
        if _strains_weights(entry) and name not in draft.plan.nodes
    ]
    if not strained or not request.widen:
        return first
    wide = Choice(wider[0], "its input has outliers that are too large to move into 8-bit weights")
    draft = replace(draft, plan=plan_with_precisions(draft.plan, dict.fromkeys(strained, wide)))
    return calibrated(draft, _knowing_wide_layers(draft, request, wider[0]))


def _knowing_wide_layers(draft: Draft, request: Request, wide: str) -> Request:
    known = named_precisions(draft.plan)
    layers = frozenset(name for name, choice in draft.plan.nodes.items() if known[choice.precision] == known[wide])
    return replace(request, recipe=replace(request.recipe, finer_inputs=layers))


def _strains_weights(entry: Smoothing) -> bool:
    return bool(entry.factor.max() > _LARGEST_FACTOR * np.median(entry.factor))
