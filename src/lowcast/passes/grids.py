"""The grid that each activation and each weight has under a plan."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from lowcast.data.writers import storable
from lowcast.formats.arrays import Array
from lowcast.formats.format import Format
from lowcast.formats.grids import Grid
from lowcast.formats.precisions import INT8_WEIGHTS
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.ops import op
from lowcast.graph.qdq import data_values, inherited_grids, passes_values
from lowcast.graph.walk import array_of, inputs_of, name_of
from lowcast.passes.placement import Placement
from lowcast.plan import Plan, Range, Weights, named_precisions
from lowcast.support.errors import InputError
from lowcast.targets.blocks import BlockScheme
from lowcast.targets.scheme import Scheme

_HEADROOM = 2.0  # over the extremes that were seen; a wide grid can spare a bit
_FINITE_MASK = 1e4  # stands for an infinity in a constant


class ActivationGrids:
    """An activation keeps the grid that the model's own Q/DQ nodes give it. Any other comes from the plan's ranges."""

    def __init__(self, model: ir.Model, plan: Plan, placement: Placement) -> None:
        self._ranges, self._placement = plan.ranges, placement
        self._scheme = plan.scheme
        self._inherited = inherited_grids(model.graph)

    def of(self, value: ir.Value, activations: Format) -> Grid | None:
        """None if the plan has no range for the tensor, or for any that shares its grid."""
        if value in self._inherited:
            return self._inherited[value]
        if (array := array_of(value)) is not None:
            is_finite = np.isfinite(array).all()
            finite = array if is_finite else np.nan_to_num(array, posinf=_FINITE_MASK, neginf=-_FINITE_MASK)
            return activations.grid_for_range(float(finite.min(initial=0)), float(finite.max(initial=0)))
        if (prescribed := self._prescribed(value, activations)) is not None:
            return prescribed
        if (found := self.range_of(value)) is None:
            return None
        if activations.is_coarse:
            return activations.grid_for_range(found.low, found.high)
        return activations.grid_for_range(found.least * _HEADROOM, found.most * _HEADROOM)

    def _prescribed(self, value: ir.Value, activations: Format) -> Grid | None:
        """The grid that the target ties to the node behind the tensor, whatever calibration has seen."""
        if not self._scheme.fixed_grids and self._scheme.table_scales == "row":
            return None
        node = value.producer()
        if node is not None and _only_passes_on(node):
            writers = [each.producer() for each in self._placement.group(value)]
            sources = [each for each in writers if each is None or not _only_passes_on(each)]
            node = sources[0] if len(sources) == 1 else None
        if node is None:
            return None
        if self._scheme.table_scales == "tensor" and is_table(node):
            return self.of(inputs_of(node)[0], activations)
        return self._scheme.fixed_grid(op(node), activations.dtype)

    def range_of(self, value: ir.Value) -> Range | None:
        """The range that covers every tensor on this one's grid."""
        if value in self._inherited:
            low, high = self._inherited[value].extent
            return Range(low, high, low, high)
        names = (name_of(each) for each in self._placement.group(value) if each not in self._placement.clamped)
        ranges = [self._ranges[name] for name in names if name in self._ranges]
        if not ranges:
            return None
        return Range(
            low=min(each.low for each in ranges),
            high=max(each.high for each in ranges),
            least=min(each.least for each in ranges),
            most=max(each.most for each in ranges),
        )


def _only_passes_on(node: ir.Node) -> bool:
    """Whether all that the node gives comes from computed tensors on its own grid."""
    brings_values = op(node) == "Pad" or any(value.const_value is not None for value in data_values(node))
    return passes_values(node) and not brings_values


@dataclass(frozen=True)
class StoredWeights:
    values: Array
    grid: Grid
    format: Format


def weight_format(layer: Layer, wanted: Format, scheme: Scheme) -> Format:
    """The format that the layer's weights get. Where the target cannot take them in blocks, it is int8 by channel."""
    if not wanted.block:
        return wanted
    takes_op = layer.weight.ndim == 2 or scheme.blocks.convolutions
    if takes_op and fits_blocks(layer.weight.shape[1 - layer.output_axis], wanted, scheme.blocks):
        return wanted
    return scheme.adapt_weights(INT8_WEIGHTS)


def fits_blocks(inputs: int, weights: Format, scheme: BlockScheme) -> bool:
    """Whether that many inputs fill one block at least, and leave no short one that the target would refuse."""
    return inputs >= weights.block and (scheme.short_blocks or inputs % weights.block == 0)


def fitted_for(plan: Plan, node: str, weights: Format) -> Weights | None:
    """Return the node's weights from the plan, if they were rounded for this format. In another they are of no use."""
    entry = plan.weights.get(node)
    if entry is None:
        return None
    rounded_for = named_precisions(plan).get(entry.precision or plan.precision)
    if rounded_for is None or rounded_for.weights != weights:
        return None
    # A plan of version 1 does not say what they were rounded for, and its `precision` may have been edited.
    in_file, wanted_in_file = (storable(np.zeros(0, dtype)).dtype for dtype in (entry.values.dtype, weights.dtype))
    return entry if in_file == wanted_in_file else None


def stored_weights(layer: Layer, weights: Format, fitted: Weights | None) -> StoredWeights:
    """The layer's weights as calibration `fitted` them, or else rounded to the nearest."""
    grid = weights.grid_for_weights(layer.weight, layer.output_axis, 1 - layer.output_axis)
    if fitted is None:
        values = weights.nearest(layer.weight / grid.spread(grid.scale, layer.weight.shape))
    elif fitted.values.shape == layer.weight.shape and not fitted.scales.size:
        values = fitted.values
    elif fitted.values.shape == layer.weight.shape and fitted.scales.shape == grid.scale.shape:
        values, grid = fitted.values, replace(grid, scale=fitted.scales.astype(np.float32))
    else:
        raise InputError(f"The plan's weights for '{layer.node.name}' have another shape. Was it made for this model?")
    return StoredWeights(values.astype(grid.dtype, copy=False), grid, weights)


def stored_table(table: ir.Value, weights: Format) -> StoredWeights:
    """An embedding table in integers of at least 8 bits. Each row has a scale, as tokens differ more than features."""
    rows = INT8_WEIGHTS if weights.is_coarse else Format(weights.type, "channel")
    tensor = table.const_value
    assert tensor is not None
    key = f"lowcast.rows.{rows.type}"
    if key not in tensor.meta:  # clones share their tensors, so the next trial finds this
        grid = rows.grid_for_weights(tensor.numpy(), 0, 1)
        values = rows.nearest(tensor.numpy() / grid.scale[:, None]).astype(grid.dtype)
        tensor.meta[key] = StoredWeights(values, grid, rows)
    stored: StoredWeights = tensor.meta[key]
    return stored
