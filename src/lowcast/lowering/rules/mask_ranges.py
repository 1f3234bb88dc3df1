"""Bring attention masks into the range of the scores that they silence, for a target without floats.

An integer Add works at the coarser of its operands' scales, so beside a mask of -10000 the scores lose their digits.
Once the scores have been calibrated, each mask is cut to their span, which silences them just as well. The tensors
that carry it get room for it, even if no sample had a masked position.
"""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from lowcast.formats.floats import peak
from lowcast.graph import walk
from lowcast.graph.ops import op
from lowcast.graph.schemas import is_float32
from lowcast.graph.walk import array_of, name_of
from lowcast.lowering.draft import Draft
from lowcast.passes.masks import MASK_THRESHOLD, find_masks, soften_masks
from lowcast.plan import Mask, Range
from lowcast.runtime.tasks import Lazy


def with_masks_in_range(draft: Draft) -> Draft:
    """Return a calibrated draft with smaller masks, in its model and in its plan."""
    model = draft.model.value.clone()
    masks, ranges = dict(draft.plan.masks), dict(draft.plan.ranges)
    calibrated = {name: _without_mask(found) for name, found in ranges.items()}
    changed: dict[str, Range] = {}
    for constant, path in find_masks(walk.Flow(model.graph), MASK_THRESHOLD, infinite=True).items():
        gains = _gains_along(constant, path)
        magnitude = _silencing_magnitude(gains, calibrated)
        array = array_of(constant)
        if array is None or not is_float32(constant) or not 0 < magnitude < MASK_THRESHOLD:
            continue
        masks[name_of(constant)] = Mask(magnitude, "a Softmax mask, cut to the span of the scores")
        for value, gain in gains.items():
            name = name_of(value)
            # A Softmax's own input needs no room: masked scores saturate, and its range ends far below the others.
            if name in calibrated and not all(op(use.node) == "Softmax" for use in value.uses()):
                room = magnitude * gain
                own = calibrated[name]
                so_far = changed.get(name, own)
                low = min(so_far.least, own.least - room)
                high = max(so_far.most, room if array.max() > MASK_THRESHOLD else 0.0)
                changed[name] = Range(low, high, low, high, "with room for the mask")
    if masks == draft.plan.masks:
        return draft
    soften_masks(model, masks, infinite=True)
    return replace(draft, plan=replace(draft.plan, masks=masks, ranges=ranges | changed), model=Lazy.of(model))


def _without_mask(found: Range) -> Range:
    """Calibration leaves a mask's values out of a range, unless the tensor holds nothing else."""
    return Range(0.0, 0.0, 0.0, 0.0) if max(-found.least, found.most) >= MASK_THRESHOLD else found


def _gains_along(constant: ir.Value, path: list[ir.Node]) -> dict[ir.Value, float]:
    """The factor by which the mask has been scaled, in each tensor on its way. Each node follows one that feeds it."""
    gains = {constant: 1.0}
    for node in path:
        inputs = walk.inputs_of(node)
        gain = max(gains[value] for value in inputs if value in gains)
        for factor in (array_of(value) for value in inputs if value not in gains):
            if op(node) == "Mul" and factor is not None:
                gain *= peak(factor)
        gains |= dict.fromkeys(node.outputs, gain)
    return gains


def _silencing_magnitude(gains: Mapping[ir.Value, float], ranges: Mapping[str, Range]) -> float:
    """The least mask that takes the highest score to the bottom of its range, or 0 if no scores have a range."""
    spans = [(ranges[name_of(value)], gain) for value, gain in gains.items() if value.name in ranges]
    return float(round(max(((found.most - found.least) / gain for found, gain in spans), default=0.0)))
