"""GPTQ for weights in blocks, with each block's scales searched when its turn comes.

Inputs are rounded one at a time, and those that are left make up for the errors so far. That moves their weights, so
scales that were searched beforehand would no longer fit. Whole blocks therefore take turns, the one with the largest
input first, and within a block the inputs go by size too. Blocks stay consecutive, so a runtime needs no index.
"""

from dataclasses import dataclass

import numpy as np

from lowcast.formats.arrays import Array
from lowcast.formats.blocks import Blocked, BlockScales
from lowcast.formats.format import Format
from lowcast.support.threads import map_concurrently, sharing_blas_threads

_OUTPUTS_AT_A_TIME = 2048  # which keeps a block in the processor's cache


@dataclass(frozen=True)
class Feedback:
    """What the second moments of an input say about rounding the weights that multiply it."""

    order: Array
    """The inputs, from the last to be rounded to the first."""
    spans: list[slice]
    """Where each block lies in that order."""
    shares: Array
    """[input, input]: how much of the error of each input that was rounded before it an input can make up for."""
    costs: Array
    """The energy of each input that none of the inputs which are rounded after it can stand in for."""

    @classmethod
    def of(cls, hessian: Array, block: int) -> "Feedback":
        energy = hessian.diagonal()
        blocks = [start + np.argsort(energy[start : start + block]) for start in range(0, len(energy), block)]
        blocks.sort(key=lambda inputs: energy[inputs[-1]])
        order = np.concatenate(blocks)
        ends = np.cumsum([len(inputs) for inputs in blocks])
        spans = [slice(end - len(inputs), end) for end, inputs in zip(ends, blocks, strict=True)]
        factor = np.linalg.cholesky(hessian.take(order, 0).take(order, 1))
        pivots = factor.diagonal().copy()
        factor /= pivots
        return cls(order, spans, np.ascontiguousarray(factor.T, np.float32), np.square(pivots, dtype=np.float32))


def round_with_feedback(matrix: Array, feedback: Feedback, weights: Format, *, signed: bool, search: bool) -> Blocked:
    """Round an [inputs, outputs] matrix so that its product with such inputs changes least."""

    def round_outputs(start: int) -> Blocked:
        some = matrix[feedback.order, start : start + _OUTPUTS_AT_A_TIME]
        return _round(np.ascontiguousarray(some), feedback, BlockScales(some, weights, signed=signed), search=search)

    with sharing_blas_threads():
        parts = list(map_concurrently(round_outputs, range(0, matrix.shape[1], _OUTPUTS_AT_A_TIME)))
    return Blocked(np.hstack([part.values for part in parts]), np.hstack([part.scales for part in parts]), weights)


def _round(exact: Array, feedback: Feedback, chooser: BlockScales, *, search: bool) -> Blocked:
    """`exact` has its inputs in the feedback's order, and the result has them in their own."""
    weights, shares = chooser.format, feedback.shares
    low, high = weights.bounds
    values = np.empty(exact.shape, np.int8)
    errors = np.empty_like(exact)
    all_scales = np.empty((len(feedback.spans), exact.shape[1]), np.float32)
    for span in reversed(feedback.spans):
        end = span.stop
        wanted = exact[span] + shares[span, end:] @ errors[end:]
        scales = chooser.searched(wanted, feedback.costs[span]) if search else chooser.covering(wanted)
        all_scales[feedback.order[span.start] // weights.block] = scales
        for at in reversed(range(span.start, end)):
            owed = shares[at, at + 1 : end] @ errors[at + 1 : end]
            steps = np.rint(np.minimum(np.maximum((wanted[at - span.start] + owed) / scales, low), high))
            values[feedback.order[at]] = steps
            errors[at] = exact[at] - steps * scales
    return Blocked(values, all_scales, weights)
