"""Estimate what each weight adds to a model's error, from far fewer trials than there are weights.

Errors add up, and a deep model repeats one block. So there is a trial for each block, and one for each role that a
weight can have within a block. Each weight's own noise is then scaled until the sums agree with both sets of trials,
which statisticians call raking. A weight without such a role has a trial to itself.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.ops import op
from lowcast.lowering.sensitivity import BREAKS_WITH_OTHERS
from lowcast.support import progress

_MOST_SINGLE_TRIALS = 32
_MOST_BLOCKS = 32
_FEWEST_IN_ROLE = 3
_RAKINGS = 20
_LEAST = 1e-30  # an estimate of zero could never be scaled


def divergences(
    nodes: Sequence[ir.Node], own_noises: Sequence[float], trial: Callable[[Sequence[ir.Node]], float]
) -> list[float]:
    """Return what each node's weight adds to the error that `trial` measures. The nodes are in graph order.

    `own_noises` are what each weight adds to its own node's result. Only their ratios within a role matter.
    """
    by_role: dict[object, list[int]] = {}
    for index, node in enumerate(nodes):
        by_role.setdefault(_role_of(node), []).append(index)
    roles = [members for members in by_role.values() if len(members) >= _FEWEST_IN_ROLE]
    if len(nodes) <= _MOST_SINGLE_TRIALS:
        roles = []
    repeated = sorted(index for members in roles for index in members)
    blocks = _runs(repeated, min(max(map(len, roles), default=0), _MOST_BLOCKS))
    singles = _runs(sorted(set(range(len(nodes))) - set(repeated)), _MOST_SINGLE_TRIALS)

    groups = [*roles, *blocks, *singles]
    measured = [trial([nodes[index] for index in group]) for group in progress.track(groups, "Measuring divergence")]
    estimates = np.maximum(np.array(own_noises, np.float64), _LEAST)
    for _ in range(_RAKINGS):
        for group, total in zip(groups, measured, strict=True):
            finite = max(total, _LEAST) if math.isfinite(total) else BREAKS_WITH_OTHERS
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
