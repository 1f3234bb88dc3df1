"""Where a Reshape or an Unsqueeze may put the batch.

Such a node can keep the rows apart on any of several axes, and only a later node shows which was meant. So the
choices are listed, the likeliest first, and `follow` comes back for another when it gets stuck.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from lowcast.extensions.batching.layout import Layout
from lowcast.extensions.batching.repairs import grow_sizes
from lowcast.extensions.batching.site import Batch, Repair, Site, one_hot
from lowcast.extensions.batching.squeezed import keeping_batch_first, reshape_onto_axis, restore_batch
from lowcast.formats.arrays import Array
from lowcast.graph.edit import Editor
from lowcast.graph.ops import op


@dataclass(frozen=True)
class Placement:
    """One place for the batch in a node's result, with the repairs that may put it there."""

    axis: int
    repairs: Sequence[Repair]
    added: bool = False
    """Whether the batch is a new axis, which the source's result lacks."""

    def describes(self, layout: Layout | None) -> bool:
        return layout is not None and layout.axis == self.axis and layout.added == self.added


def has_placements(site: Site) -> bool:
    """Whether the node decides where the batch goes."""
    if op(site.node) == "Unsqueeze":
        return site.operands[0].is_squeezed
    return op(site.node) == "Reshape" and 0 in site.layouts and site.contents(1) is not None


def of_unsqueeze(site: Site, home: int) -> list[Placement]:
    """Any new axis may be the batch coming back, above all the one at `home`, where it was squeezed away."""
    axes = [axis % len(site.result_shape) for axis in site.axes() or ()]
    axes.sort(key=lambda axis: (axis != home, axis))
    restoring = [Placement(axis, [partial(restore_batch, site, axis)]) for axis in axes]
    return [*restoring, Placement(0, keeping_batch_first(site), added=True)]


def of_reshape(site: Site, present: Layout | None, *, may_add_axis: bool) -> list[Placement]:
    """An axis of its own is best. Failing that, the batch shares an axis, though seldom the last, which holds features.

    `present` is where the node puts the batch without a repair, if it runs.
    """
    data, shape = site.operands[0], site.result_shape
    axes = _axes_that_keep_order(site.layouts[0].stretches(data.shape), shape, site.old)
    own = [Placement(axis, _ways_to_say(site, axis)) for axis in axes if shape[axis] == site.old]
    shared = [Placement(axis, _ways_to_say(site, axis)) for axis in reversed(axes) if shape[axis] != site.old]
    shared.sort(key=lambda each: each.axis == len(shape) - 1)
    # At batch 1 a Reshape can move the batch to any axis of size 1. For more rows, that takes a Transpose.
    ones = [axis for axis, size in enumerate(shape) if size == site.old == 1 and axis not in axes]
    moved = [Placement(axis, [partial(reshape_onto_axis, site, axis)]) for axis in ones]
    in_front = [Placement(0, keeping_batch_first(site), added=True)]

    if data.is_squeezed:
        return [*own, *moved, *in_front, *shared]
    has_own_axis = data.shape[site.layouts[0].axis] == site.old
    placements = [*own, *shared, *moved] if has_own_axis else [*own, *moved, *shared]
    if not own:
        placements.sort(key=lambda each: not each.describes(present))
    return [*placements, *in_front] if may_add_axis and not own else placements


def _axes_that_keep_order(stretches: int, shape: Sequence[int], old: int) -> list[int]:
    """The axes of a shape that can hold a batch whose rows each lie in that many stretches of memory."""
    if not stretches or 0 in shape:
        return []
    axes = []
    for axis in range(len(shape)):
        before = math.prod(shape[:axis])
        if stretches % before == 0 and before * shape[axis] % (stretches * old) == 0:
            axes.append(axis)
    return axes


def _ways_to_say(site: Site, axis: int) -> list[Repair]:
    """Repairs that make one size of a Reshape's target follow the batch."""
    target = site.contents(1)
    assert target is not None
    marks = one_hot(axis, len(target))
    ways: list[Repair] = []
    if site.operands[1].is_constant:  # "the rest" and "as it was" keep the graph free of shape arithmetic
        if -1 not in target:
            ways.append(partial(_set_target, np.where(marks, -1, target)))
        if not site.node.attributes.get_int("allowzero"):
            ways.append(partial(_set_target, np.where(marks, 0, target)))
    if target[axis] > 0:
        ways.append(partial(grow_sizes, 1, marks))
    return ways


def _set_target(target: Array, editor: Editor, node: ir.Node, batch: Batch) -> None:
    editor.set_operand(node, 1, target)
