"""Decide which residual streams to smooth, and by how much, for a target without floats.

A stream's contrast is its largest value over the size of its ordinary rows. Smoothing moves part of that contrast
from the stream into the tensor between each pair of norms, and the factors are chosen to make the two about equal.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.formats.arrays import Array
from lowcast.graph.opset import at_opset
from lowcast.graph.walk import name_of
from lowcast.lowering.draft import Draft
from lowcast.lowering.opsets import rungs_within_opset
from lowcast.lowering.request import Request
from lowcast.passes.streams import ADDED_OP, Stream, find_streams, smooth_streams
from lowcast.plan import Choice, StreamSmoothing
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.observer import Observer
from lowcast.runtime.tasks import Lazy
from lowcast.runtime.workload import first_call
from lowcast.support.errors import InputError
from lowcast.targets.ops import FUSED_SINCE

_MOST_SAMPLES = 8
_HARMLESS_CONTRAST = 256.0  # which leaves ordinary rows about 7 of 16 bits
_ACCUMULATION = 4.0  # the stream's rounding errors add up from layer to layer, and those between the norms do not
_LEAST_FACTOR = 2.0


def with_smoothed_streams(draft: Draft, request: Request, evaluator: Evaluator, samples: Sequence[int]) -> Draft:
    """Return the draft with its streams smoothed, and with their nodes in the widest integers, where that pays."""
    target, model, opset = request.target, draft.model.value, FUSED_SINCE[ADDED_OP]
    can_smooth = not target.quantisation.has_floats and ADDED_OP in target.fuse and target.takes_opset(opset)
    streams = find_streams(model.graph) if can_smooth and request.recipe.uses("smoothing") else {}
    contrasts = _contrasts(model, streams, request.emulator.literal, evaluator, samples) if streams else {}
    entries = {name: entry for name, contrast in contrasts.items() if (entry := _smoothing_for(contrast))}
    if not entries:
        return draft
    try:
        smoothed = at_opset(model, opset)
    except InputError as error:
        return draft.noting(f"The residual stream has outliers, but could not be smoothed. {error}")
    unsmoothed = {node.name for node in smoothed.graph}
    smooth_streams(smoothed, entries, target.quantisation)

    added = [node for node in smoothed.graph if node.name not in unsmoothed]
    own = [node for name in entries for node in (*streams[name].adders, *streams[name].norms)]
    widest = Choice(rungs_within_opset(request)[-2], "part of a residual stream with outliers")
    nodes = {**dict.fromkeys(map(name_of, [*own, *added]), widest), **draft.plan.nodes}
    plan = replace(draft.plan, streams=entries, opset=max(draft.plan.opset, opset), nodes=nodes)
    return replace(draft, plan=plan, model=Lazy.of(smoothed))


def _contrasts(
    model: ir.Model, streams: dict[str, Stream], emulator: Emulator, evaluator: Evaluator, samples: Sequence[int]
) -> dict[str, Array]:
    """For each stream, the greatest contrast that each channel has in any tensor that a norm reads."""
    tensors = {name_of(norm.inputs[0]): name for name, each in streams.items() for norm in each.norms if norm.inputs[0]}
    observer = Observer(model, emulator, tensors, outputs=False)
    contrasts = {name: np.zeros(stream.channels, np.float32) for name, stream in streams.items()}
    for index in samples[:: math.ceil(len(samples) / _MOST_SAMPLES)]:
        observed = observer.observe(first_call(evaluator.workload, index)).tensors
        for tensor, name in tensors.items():
            rows = observed[tensor].reshape(-1, streams[name].channels)
            sizes = np.sqrt(np.square(rows, dtype=np.float64).mean(1))
            if sizes.any() and np.isfinite(sizes).all():
                contrasts[name] = np.maximum(contrasts[name], np.abs(rows).max(0) / np.median(sizes[sizes > 0]))
    return contrasts


def _smoothing_for(contrast: Array) -> StreamSmoothing | None:
    """Between the norms, a huge row's contrast is the largest factor times the root of the number of channels."""
    peak = float(contrast.max())
    largest_factor = math.sqrt(_ACCUMULATION * peak / math.sqrt(len(contrast)))
    if peak < _HARMLESS_CONTRAST or largest_factor < _LEAST_FACTOR:
        return None
    factor = np.maximum(contrast * largest_factor / peak, 1).astype(np.float32)
    reason = f"{np.count_nonzero(factor > 1)} of its channels reach up to {peak:.0f} times the size of an ordinary row"
    return StreamSmoothing(factor, reason)
