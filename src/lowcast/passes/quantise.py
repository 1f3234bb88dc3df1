"""Write a plan's Q/DQ nodes and integer weights into a model."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.formats.floats import peak
from lowcast.formats.grids import FLOAT8, SMALLEST_SCALE, Grid, WeightFormat
from lowcast.graph import edit, walk
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.ops import BILINEAR, op
from lowcast.graph.qdq import dequantiser_behind, grid_of, inherited_grids, is_dequantiser, is_quantiser, passes_values
from lowcast.graph.walk import array_of, name_of
from lowcast.passes.placement import Placement, candidates, is_quantised_already, place
from lowcast.plan import FULL, Plan
from lowcast.support.errors import InputError
from lowcast.targets.scheme import Scheme

_HEADROOM = 2.0  # over the extremes seen; 16 bits can spare one
_MASK = 1e4  # stands for an infinity
_BIAS_LIMIT = 2.0**30  # half of int32, which leaves room for the products


def precisions_of(model: ir.Model, plan: Plan) -> dict[ir.Node, str]:
    chosen = {node: plan.precision_of(name_of(node)) for node in candidates(model.graph, plan.precision, plan.scheme)}
    return {node: precision for node, precision in chosen.items() if precision != FULL}


class Grids:
    """The grid of each activation under a plan: the model's own if it has one, or else from the plan's ranges."""

    def __init__(self, model: ir.Model, plan: Plan, placement: Placement) -> None:
        self._plan, self._placement = plan, placement
        self.inherited = inherited_grids(model.graph)

    def of(self, value: ir.Value, precision: str) -> Grid | None:
        if value in self.inherited:
            return self.inherited[value]
        if (array := array_of(value)) is not None:
            finite = np.nan_to_num(array, posinf=_MASK, neginf=-_MASK)
            return self._plan.scheme.grid(precision, float(finite.min(initial=0)), float(finite.max(initial=0)))
        group = (name_of(each) for each in self._placement.group(value) if each not in self._placement.clamped)
        if not (ranges := [self._plan.ranges[name] for name in group if name in self._plan.ranges]):
            return None
        if precision == "int16":
            ends = min(each.least for each in ranges) * _HEADROOM, max(each.most for each in ranges) * _HEADROOM
        else:
            ends = min(each.low for each in ranges), max(each.high for each in ranges)
        return self._plan.scheme.grid(precision, *ends)


def quantise(model: ir.Model, plan: Plan) -> None:
    editor = edit.Editor(model)
    for layer in filter(None, map(Layer.of, precisions_of(model, plan))):
        if (entry := plan.weights.get(name_of(layer.node))) is not None and entry.correction.any():
            layer.add_bias(editor, entry.correction)
    _Quantiser(model, plan).run()
    edit.prune(model.graph)


def weight_format(layer: Layer, plan: Plan) -> WeightFormat:
    """A layer with too few inputs for one block gets int8."""
    number_format = plan.scheme.weights(plan.precision)
    return (
        plan.scheme.weights("int8")
        if number_format.block > layer.weight.shape[1 - layer.output_axis]
        else number_format
    )


def stored_weight(layer: Layer, plan: Plan) -> tuple[Array, Grid]:
    """As the plan rounded it, or else to the nearest."""
    number_format = weight_format(layer, plan)
    grid = number_format.grid(layer.weight, layer.output_axis, 1 - layer.output_axis)
    if (entry := plan.weights.get(name_of(layer.node))) is None:
        values = number_format.nearest(layer.weight / grid.spread(grid.scale, layer.weight.shape))
    elif (values := entry.values).shape != layer.weight.shape:
        raise InputError(f"The plan's weights for '{layer.node.name}' have another shape. Was it made for this model?")
    return values.astype(grid.dtype, copy=False), grid


def stored_table(source: ir.Value, plan: Plan) -> tuple[Array, Grid]:
    """One scale for each row: tokens differ more than features do."""
    precision, tensor = "int16" if plan.precision == "int16" else "int8", source.const_value
    assert tensor is not None
    if (key := f"lowcast.{precision}") not in tensor.meta:  # kept for the next trial, as in `converted`
        number_format, table = Scheme().weights(precision), tensor.numpy()
        grid = number_format.grid(table, 0, 1)
        tensor.meta[key] = number_format.nearest(table / grid.scale[:, None]).astype(grid.dtype), grid
    stored: tuple[Array, Grid] = tensor.meta[key]
    return stored


class _Quantiser:
    def __init__(self, model: ir.Model, plan: Plan) -> None:
        self._model, self._plan, self._editor = model, plan, edit.Editor(model)
        self._precisions = precisions_of(model, plan)
        self._placement = place(model.graph, self._precisions, plan.scheme, plan.precision)
        self._made: dict[tuple[object, ...], ir.Value] = {}

    def run(self) -> None:
        # Everything is decided before anything is added, since added nodes change names and readers.
        grids, placement = Grids(self._model, self._plan, self._placement), self._placement
        results = {v: grids.of(v, bits) for v, bits in placement.results.items() if not is_quantised_already(v)}
        operands = {}
        for (node, index), precision in placement.operands.items():
            source = node.outputs[0] if passes_values(node) else walk.inputs_of(node)[index]
            if op(node) in BILINEAR and is_dequantiser(source.producer()):
                continue
            operands[node, index] = grids.of(source, precision)
            if operands[node, index] is None and op(node) in BILINEAR:
                raise InputError(
                    f"The plan has no range for '{source.name}', which '{node.name}' reads. Keep it in fp32."
                )
        for node in filter(is_table, self._precisions):
            self._table(node)
        for value, grid in results.items():
            if grid is not None:
                self._result(value, grid)
        for (node, index), grid in operands.items():
            if grid is not None:
                self._operand(node, index, grid)
        for node in walk.nodes(self._model.graph):
            if node in self._precisions and op(node) in BILINEAR:
                self._layer(node)
            elif op(node) in BILINEAR and self._plan.scheme.placement == "kernels":
                self._shield(node)

    def _result(self, value: ir.Value, grid: Grid) -> None:
        if value.is_graph_output() and value.producer() is not None:
            self._editor.follow_with(value, "float", lambda add: self._round_trip(add, value, grid))
            return
        readers = [use for use in value.uses() if not is_quantiser(use.node)]
        rounded = self._round_trip(self._editor.after(value), value, grid)
        for node, index in readers:
            node.replace_input_with(index, rounded)

    def _operand(self, node: ir.Node, index: int, grid: Grid) -> None:
        value = walk.inputs_of(node)[index]
        if is_dequantiser(value.producer()) and (own := grid_of(value.producer())) and own.same_as(grid):
            return
        key = value, node.graph, grid.dtype, grid.scale.item(), grid.zero.item()
        if key not in self._made:
            add, array = self._editor.before(node), array_of(value)
            made = self._round_trip(add, value, grid) if array is None else _unpack(add, grid.quantise(array), grid)
            self._made[key] = made
        node.replace_input_with(index, self._made[key])

    def _round_trip(self, add: edit.Cursor, value: ir.Value, grid: Grid) -> ir.Value:
        scale, zero = add.constant(grid.scale.astype(np.float32)), add.constant(grid.zero)
        if grid.dtype == FLOAT8 and (before := value.producer()) is not None and op(before) in ("Relu", "Clip"):
            value = add("Sum", value)  # ONNX Runtime would drop the Relu, as if the grid had no negative values
        stored = add("QuantizeLinear", value, scale, zero, type=zero.dtype)
        return add("DequantizeLinear", stored, scale, zero, type=ir.DataType.FLOAT)

    def _table(self, node: ir.Node) -> None:
        source, indices = walk.inputs_of(node)
        (values, grid), add = stored_table(source, self._plan), self._editor.before(node)
        if (source, "table") not in self._made:
            self._made[source, "table"] = self._editor.constant(values, f"{source.name}_stored", edit.graph_of(source))
        stored = self._made[source, "table"]
        if not self._plan.scheme.gather_integers:
            node.replace_input_with(0, _unpack(add, stored, grid))
            return
        # A runtime would otherwise dequantise the whole table on every run.
        node.replace_input_with(0, stored)
        rows, unit = node.outputs[0], Grid(np.ones((), np.float32), np.zeros((), grid.dtype))
        scales = add("Gather", grid.scale[:, None], indices)
        edit.set_type(rows, ir.DataType.from_numpy(grid.dtype))
        self._editor.follow_with(rows, "stored", lambda after: after("Mul", _unpack(after, rows, unit), scales))

    def _layer(self, node: ir.Node) -> None:
        layer, plan = Layer.of(node), self._plan
        if layer is not None and plan.scheme.placement == "kernels" and plan.precision == "int8":
            self._keep_apart(layer)
        weight_value, bias = walk.inputs_of(node)[1], array_of(walk.operand(node, 2))
        values, grid = stored_weight(layer, plan) if layer is not None else (None, grid_of(weight_value.producer()))
        given = grid_of(walk.inputs_of(node)[0].producer())
        step = given.scale.item() if given is not None and given.axis is None else None
        whole = bias is not None and bias.ndim == 1 and not {"alpha", "beta"} & node.attributes.keys()
        whole &= plan.scheme.integer_bias and plan.precision == "int8"
        if bias is None or step is None or grid is None or grid.block or not whole or len(bias) % grid.scale.size:
            bias = None
        if layer is not None and values is not None and grid is not None:
            if bias is not None and step is not None:
                values, grid = _with_room_for(bias / step, values, grid, plan.scheme.weights(plan.precision))
            key = weight_value, node.graph, grid.axis, grid.scale.tobytes()
            if key not in self._made:
                self._made[key] = _unpack(self._editor.before(node), values, grid)
            node.replace_input_with(1, self._made[key])
        if bias is not None and step is not None and grid is not None:
            scale = np.resize(grid.scale, bias.shape) * np.float32(step)
            if peak(bias / scale) < 2 * _BIAS_LIMIT:  # a model's own scales are kept, so its bias may not fit
                stored = np.rint(bias.astype(np.float64) / scale).astype(np.int32)
                scale = scale if grid.axis is not None else scale[0, ...]
                by_channel = Grid(scale, np.zeros(scale.shape, np.int32), 0 if grid.axis is not None else None)
                node.replace_input_with(2, _unpack(self._editor.before(node), stored, by_channel))

    def _keep_apart(self, layer: Layer) -> None:
        """ONNX Runtime merges a MatMul and its bias into a float Gemm where it knows the shapes. It ignores a Sum."""
        holder, shape = layer.bias_holder(), layer.node.outputs[0].shape
        open_inputs = any(value.shape is None or not value.shape.is_static() for value in self._model.graph.inputs)
        unknowable = open_inputs and (shape is None or (len(shape) > 2 and not shape.is_static()))
        if op(layer.node) == "MatMul" and holder is not None and not unknowable:
            holder[0].op_type = "Sum"

    def _shield(self, node: ir.Node) -> None:
        """ONNX Runtime quantises a float layer that it finds between Q/DQ pairs. A Sum of one input hides it."""
        if dequantiser_behind(node.inputs[0]) is not None and array_of(node.inputs[1]) is not None:
            node.replace_input_with(0, self._editor.before(node)("Sum", node.inputs[0]))


def _with_room_for(bias: Array, values: Array, grid: Grid, number_format: WeightFormat) -> tuple[Array, Grid]:
    """A dead channel has a tiny scale, at which its bias would not fit int32. Its scale grows until it does."""
    needed = np.abs(bias).reshape(-1, grid.scale.size).max(0) / _BIAS_LIMIT
    if (needed <= grid.scale).all():
        return values, grid
    roomy = replace(grid, scale=np.maximum(grid.scale, np.maximum(needed, SMALLEST_SCALE)).astype(np.float32))
    return number_format.nearest(values * grid.spread(grid.scale / roomy.scale, values.shape)).astype(grid.dtype), roomy


def _unpack(add: edit.Cursor, stored: Array | ir.Value, grid: Grid) -> ir.Value:
    attributes = ({} if grid.axis is None else {"axis": grid.axis}) | ({"block_size": grid.block} if grid.block else {})
    zero = None if grid.block else grid.zero  # as many zeros as scales would only take room
    return add(
        "DequantizeLinear", stored, grid.scale, *([] if zero is None else [zero]), type=ir.DataType.FLOAT, **attributes
    )
