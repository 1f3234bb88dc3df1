"""Tell which of a target's limits hold for a node, in a float32 model or in one with Q/DQ nodes.

The search and `inspect` both ask here, so a lowering stays within exactly the rules that it is checked against.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.layers import Layer
from lowcast.graph.ops import QUANTISERS, only_moves, op
from lowcast.graph.qdq import dequantiser_behind, grid_of
from lowcast.passes.propagate import Fact, Sizes, propagate
from lowcast.targets.ops import WITH_CONSTANT, Limit


class Limits:
    def __init__(self, model: ir.Model, limits: Sequence[Limit]) -> None:
        self._model, self._limits = model, limits

    def on(self, node: ir.Node) -> list[Limit]:
        """The limits that name the node's op and whose conditions it meets. A size that is open meets none."""
        return [limit for limit in self._limits if op(node) in limit.ops and self._meets(node, limit)]

    def _meets(self, node: ir.Node, limit: Limit) -> bool:
        if not _follows(node, limit.after):
            return False
        if limit.scales_by_channel and not _has_scales_by_channel(node):
            return False
        if limit.inner_axis and node.attributes.get_int("axis", -1) in (-1, len(self._input_shape(node)) - 1):
            return False
        if limit.rank_above and len(self._input_shape(node)) <= limit.rank_above:
            return False
        if limit.grouped and node.attributes.get_int("group", 1) == 1:
            return False
        if (limit.channels_below or limit.taps_above) and not _kernel_meets(self._input_shape(node, 1), limit):
            return False
        return not limit.shape or _matches(self._input_shape(node), limit.shape)

    def _input_shape(self, node: ir.Node, index: int = 0) -> Sizes:
        source = walk.operand(node, index)
        if source is None:
            return ()
        if source.shape is not None and source.shape.is_static():
            return tuple(source.shape.numpy())
        return self._facts.get(source, Fact()).shape or ()

    @cached_property
    def _facts(self) -> dict[ir.Value, Fact]:
        return propagate(self._model)


def _follows(node: ir.Node, ops: Sequence[str]) -> bool:
    if not ops:
        return True
    feeders = filter(None, (_origin(value).producer() for value in walk.inputs_of(node)))
    return any(_is_step(feeder, ops[-1]) and _follows(feeder, ops[:-1]) for feeder in feeders)


def _is_step(node: ir.Node, step: str) -> bool:
    if op(node) != step.removesuffix(WITH_CONSTANT):
        return False
    return not step.endswith(WITH_CONSTANT) or any(_origin(each).is_initializer() for each in walk.inputs_of(node))


def _origin(value: ir.Value) -> ir.Value:
    """The tensor as it was before it was moved and rounded."""
    while (node := value.producer()) is not None and (only_moves(node) or node.op_type in QUANTISERS):
        value = walk.inputs_of(node)[0]
    return value


def _has_scales_by_channel(node: ir.Node) -> bool:
    """Weights that are still in float would get them."""
    grid = grid_of(dequantiser_behind(walk.operand(node, 1)))
    return Layer.of(node) is not None if grid is None else grid.axis is not None


def _kernel_meets(weight_shape: Sizes, limit: Limit) -> bool:
    """A convolution's weights have two axes of channels, and then those of its kernel."""
    sizes = [size for size in weight_shape if isinstance(size, int)]
    if len(sizes) < max(len(weight_shape), 3):
        return False
    if limit.channels_below and min(sizes[:2]) >= limit.channels_below:
        return False
    return math.prod(sizes[2:]) > limit.taps_above


def _matches(shape: Sizes, wanted: Sequence[int]) -> bool:
    leading, trailing = shape[: -len(wanted)], shape[-len(wanted) :]
    if len(trailing) < len(wanted) or any(size != 1 for size in leading):
        return False
    return all(each in (-1, size) for size, each in zip(trailing, wanted, strict=True))
