"""Give the quantised readers of one weight the same integers on the same grid, so that one copy serves them all.

Layers whose output channels are the same elements of the weight take the widest format that any of them asks for. A
table follows the layers that it is tied to. Where layers cut the weight along different axes, it gets one scale.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from lowcast.formats.format import Format
from lowcast.formats.grids import Grid
from lowcast.formats.precisions import INT8_WEIGHTS, Precision
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.sharing import Reader, SharedWeight, shared_weights
from lowcast.graph.views import View
from lowcast.passes.grids import StoredWeights, stored_weights, weight_format
from lowcast.plan import Weights
from lowcast.targets.scheme import Scheme


@dataclass(frozen=True)
class SharedGrids:
    stored: dict[ir.Node, StoredWeights] = field(default_factory=dict)
    """What each layer and table that shares its weight with a layer reads, in its own layout."""
    unfitted: set[ir.Node] = field(default_factory=set)
    """The layers that do not get the integers which calibration chose, so that their bias correction is void."""
    floats: set[ir.Value] = field(default_factory=set)
    """The copies of each weight that some node reads in float. Such a weight is stored in float alone."""
    same_scales: list[list[ir.Node]] = field(default_factory=list)
    """Groups of readers whose channels are the same elements of one weight, so that their scales must stay equal."""


def shared_grids(
    graph: ir.Graph, precisions: Mapping[ir.Node, Precision], fitted: Mapping[ir.Node, Weights], scheme: Scheme
) -> SharedGrids:
    """Settle the shared weights of the nodes in `precisions`. `fitted` has the integers that calibration chose."""
    grids = SharedGrids()
    for weight in shared_weights(graph):
        readers = [reader for reader in weight.readers if reader.node in precisions and _axes(reader) is not None]
        layers = [reader for reader in readers if not is_table(reader.node)]
        if is_read_in_float(weight, precisions):
            grids.floats.update(copy.value for copy in weight.copies)
            grids.unfitted.update(reader.node for reader in layers)
        elif layers:
            _settle(grids, layers, readers, precisions, fitted, scheme)
    return grids


def is_read_in_float(weight: SharedWeight, precisions: Mapping[ir.Node, Precision]) -> bool:
    """Whether a node that is not quantised reads the weight."""
    return any(reader.node not in precisions for reader in weight.readers)


def _settle(
    grids: SharedGrids,
    layers: list[Reader],
    readers: list[Reader],
    precisions: Mapping[ir.Node, Precision],
    fitted: Mapping[ir.Node, Weights],
    scheme: Scheme,
) -> None:
    formats = {each.node: weight_format(Layer(each.node), precisions[each.node].weights, scheme) for each in layers}
    leader = max(layers, key=lambda reader: formats[reader.node].bits)
    wanted = formats[leader.node]
    if all(_cuts_alike(leader, reader, wanted) for reader in readers):
        entry = fitted.get(leader.node)
        stored = stored_weights(Layer(leader.node), wanted, entry)
        grids.same_scales.append([reader.node for reader in readers])
    else:
        entry = None
        stored = _with_one_scale(Layer(leader.node), scheme.adapt_weights(INT8_WEIGHTS) if wanted.block else wanted)
    first_copy = None
    for reader in readers:
        values = stored.values
        if reader.view != leader.view:
            first_copy = leader.view.inverse().apply(stored.values) if first_copy is None else first_copy
            values = reader.view.apply(first_copy)
        grids.stored[reader.node] = replace(stored, values=values, grid=_grid_for(reader, leader, stored.grid))
        own = fitted.get(reader.node)
        if own is not None and (entry is None or not np.array_equal(own.values, values)):
            grids.unfitted.add(reader.node)


@dataclass(frozen=True)
class _Axes:
    """The axes of a reader's own copy along which its output and its input channels lie."""

    outputs: int
    inputs: int


def _axes(reader: Reader) -> _Axes | None:
    """Return None if the node reads the weight as neither a layer's weight nor a table."""
    if reader.index == 0 and is_table(reader.node):
        return _Axes(0, 1)
    if reader.index == 1 and (layer := Layer.of(reader.node)) is not None:
        return _Axes(layer.output_axis, 1 - layer.output_axis)
    return None


def _cuts_alike(leader: Reader, reader: Reader, weights: Format) -> bool:
    """Whether each of the reader's scales would cover the same elements as one of the leader's."""
    theirs, mine = _axes(leader), _axes(reader)
    assert theirs is not None and mine is not None
    if reader.view == leader.view:
        return theirs == mine
    if weights.block and (len(leader.view.shape), len(reader.view.shape)) != (2, 2):
        return False
    return _axis_between(leader.view, reader.view, theirs.outputs) == mine.outputs


def _axis_between(start: View, end: View, axis: int) -> int | None:
    in_first_copy = start.inverse().axis_for(axis)
    return None if in_first_copy is None else end.axis_for(in_first_copy)


def _with_one_scale(layer: Layer, weights: Format) -> StoredWeights:
    scale = weights.grid_for_weights(layer.weight, layer.output_axis, 1 - layer.output_axis).scale.max()
    grid = Grid(np.asarray(scale), np.zeros((), weights.dtype))
    return StoredWeights(weights.nearest(layer.weight / scale).astype(weights.dtype), grid, weights)


def _grid_for(reader: Reader, leader: Reader, grid: Grid) -> Grid:
    """Return the leader's grid in the reader's layout. One scale is repeated for each channel, as kernels expect."""
    axes = _axes(reader)
    assert axes is not None
    if grid.block:
        if axes == _axes(leader):
            return grid
        return Grid(np.ascontiguousarray(grid.scale.T), np.ascontiguousarray(grid.zero.T), axes.inputs, grid.block)
    channels = reader.view.shape[axes.outputs]
    return Grid(np.resize(grid.scale, channels), np.resize(grid.zero, channels), axes.outputs)
