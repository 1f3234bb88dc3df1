"""Measure what rounding each weight does to the model's answers, while all the others stay in float32.

One session takes the weights as inputs, so a trial only swaps arrays. A deep model has too many weights for a trial
each. But errors add up, and such a model repeats one block. So there is a trial for each block, and one for each role
that a weight can have within a block. Each weight's own noise is then scaled until the sums agree with both sets of
trials, which statisticians call raking.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Tensors
from lowcast.graph import walk
from lowcast.graph.ops import op
from lowcast.lowering.sensitivity import BREAKS_WITH_OTHERS
from lowcast.support import progress

_MOST_SINGLE_TRIALS = 32
_MOST_BLOCKS = 32
_FEWEST_IN_ROLE = 3
_RAKINGS = 20


@dataclass(frozen=True)
class Rounded:
    """One weight, ready to be tried."""

    node: ir.Node
    arrays: Callable[[], Tensors]
    """Gives its rounded contents in float32, by the name of each constant that holds it."""
    noise: float
    """What it adds to the node's own result. Only the ratios among the weights of one role matter."""


def divergences(weights: Sequence[Rounded], trial: Callable[[Sequence[Rounded]], float]) -> list[float]:
    """Return what each weight adds to the error that `trial` measures. The weights are in graph order."""
    by_role: dict[object, list[int]] = {}
    for index, weight in enumerate(weights):
        by_role.setdefault(_role_of(weight.node), []).append(index)
    roles = [members for members in by_role.values() if len(members) >= _FEWEST_IN_ROLE]
    if len(weights) <= _MOST_SINGLE_TRIALS:
        roles = []
    repeated = sorted(index for members in roles for index in members)
    blocks = _runs(repeated, min(max(map(len, roles), default=0), _MOST_BLOCKS))
    singles = _runs(sorted(set(range(len(weights))) - set(repeated)), _MOST_SINGLE_TRIALS)

    groups = [*roles, *blocks, *singles]
    measured = [trial([weights[index] for index in group]) for group in progress.track(groups, "Measuring divergence")]
    estimates = np.array([weight.noise or 1.0 for weight in weights])
    for _ in range(_RAKINGS):
        for group, total in zip(groups, measured, strict=True):
            finite = max(total, 1e-30) if math.isfinite(total) else BREAKS_WITH_OTHERS
            estimates[group] *= finite / estimates[group].sum()
    return list(estimates.tolist())


def _role_of(node: ir.Node) -> object:
    """What the weights with one role share: their shape, the ops around them, and their turn to read their input."""
    data, weight = walk.inputs_of(node)[:2]
    fellows = [use.node for use in data.uses() if op(use.node) == op(node)]
    readers = sorted({op(use.node) for use in node.outputs[0].uses()})
    return op(node), str(weight.shape), fellows.index(node), len(fellows), *readers


def _runs(indices: list[int], count: int) -> list[list[int]]:
    """Cut the indices into at most `count` runs of neighbours."""
    return [run.tolist() for run in np.array_split(indices, min(count, len(indices)))] if indices else []
