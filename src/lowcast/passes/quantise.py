"""Write a plan's Q/DQ nodes and quantised weights into a model.

The pass needs a prepared float32 model at `opset_for(plan)`, and a range for each activation that a matrix op reads.
It leaves the model's own Q/DQ nodes and their scales as they are.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array, is_float
from lowcast.formats.floats import peak
from lowcast.formats.grids import SMALLEST_SCALE, Grid
from lowcast.formats.precisions import INT8_WEIGHTS, Precision
from lowcast.graph import edit, walk
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.ops import BILINEAR, op
from lowcast.graph.qdq import dequantiser_behind, grid_of, is_dequantiser, is_quantiser, passes_values
from lowcast.graph.schemas import first_opset_taking
from lowcast.graph.walk import array_of, name_of
from lowcast.graph.weights_only import weight_inputs
from lowcast.passes.dynamic import quantise_inputs_at_run_time
from lowcast.passes.ease_fusion import ease_fusion
from lowcast.passes.fuse_biases import fuse_biases
from lowcast.passes.grids import ActivationGrids, StoredWeights, fitted_for, stored_table, stored_weights, weight_format
from lowcast.passes.pack import pack
from lowcast.passes.placement import Placement, came_quantised, is_quantised_already, place, quantisable_nodes
from lowcast.passes.shared_grids import SharedGrids, shared_grids
from lowcast.passes.weights_only import suit_to_kernels
from lowcast.plan import Plan, Weights, default_precision, named_precisions, names_in_use
from lowcast.support.errors import InputError

_FIRST_OPSET_WITH_CHANNELS, _FIRST_OPSET_WITH_BLOCKS = 13, 21
_BIAS_LIMIT = 2.0**30  # half of int32, which leaves room for the products


def opset_for(plan: Plan) -> int:
    """The oldest opset whose Q/DQ nodes take every format that the plan uses."""
    known = named_precisions(plan)
    formats = [each for name in names_in_use(plan) for each in (known[name].weights, known[name].activations)]
    opsets = [0]
    for each in formats:
        if each.is_quantised:
            start = _FIRST_OPSET_WITH_BLOCKS if each.block else _FIRST_OPSET_WITH_CHANNELS
            opsets.append(first_opset_taking("DequantizeLinear", ir.DataType.from_numpy(each.dtype), start) or start)
    return max(opsets)


def quantised_nodes(model: ir.Model, plan: Plan) -> dict[ir.Node, Precision]:
    """The nodes that the plan quantises, in graph order, each with its precision."""
    known = named_precisions(plan)
    able = {
        name: set(quantisable_nodes(model.graph, known[name], plan.scheme))
        for name in names_in_use(plan)
        if known[name].is_quantised
    }
    nodes = walk.nodes(model.graph)
    if plan.scheme.has_floats:
        nodes = [node for node in nodes if node.name in plan.weights_only or not weight_inputs(node)]
    chosen = ((node, plan.precision_of(name_of(node))) for node in nodes)
    return {node: known[name] for node, name in chosen if node in able.get(name, ())}


def placement_of(model: ir.Model, plan: Plan) -> Placement:
    known, nodes = named_precisions(plan), quantised_nodes(model, plan)
    chosen = {node: plan.results[name_of(node)] for node in nodes if node.name in plan.results}
    results = {node.outputs[0]: known[choice.precision].activations for node, choice in chosen.items()}
    return place(model.graph, nodes, plan.scheme, default_precision(plan), results)


def quantise(model: ir.Model, plan: Plan) -> None:
    editor = edit.Editor(model)
    pack(editor, quantised_nodes(model, plan), plan)
    precisions = quantised_nodes(model, plan)
    fitted = {
        node: entry
        for node, precision in precisions.items()
        if (entry := fitted_for(plan, name_of(node), precision.weights)) is not None
    }
    weights_only = {node: each for node, each in precisions.items() if weight_inputs(node)}
    shared = SharedGrids()
    if plan.shares_weights:
        shared = shared_grids(model.graph, precisions, fitted, plan.scheme)
    fitted = {node: entry for node, entry in fitted.items() if node not in shared.unfitted}
    for node, entry in fitted.items():
        if (layer := Layer.of(node)) is not None and entry.correction.any():
            layer.add_bias(editor, entry.correction)
    newly_quantised = {node for node in precisions if not came_quantised(node)}
    _Quantiser(editor, plan, fitted, shared).run()
    if plan.scheme.placement == "kernels":
        suit_to_kernels(editor, weights_only)
    if plan.fuses_biases:
        fuse_biases(editor, [node for node in walk.nodes(model.graph) if node in newly_quantised])
    edit.prune(model.graph)


class _Quantiser:
    def __init__(self, editor: edit.Editor, plan: Plan, fitted: dict[ir.Node, Weights], shared: SharedGrids) -> None:
        self._shared = shared
        self._model, self._editor, self._plan, self._fitted = editor.model, editor, plan, fitted
        self._precisions = quantised_nodes(self._model, plan)
        self._reusable: dict[tuple[object, ...], ir.Value] = {}

    def run(self) -> None:
        # Everything is decided before anything is added, since added nodes change names and readers.
        results, operands = self._choose_grids()
        for readers in self._shared.same_scales:
            self._make_room_for_every_bias(readers, results, operands)
        for node in filter(is_table, self._precisions):
            if (node, 0) not in operands:  # with one scale, a table is quantised as any other constant is
                self._quantise_table(node)
        for value, grid in results.items():
            self._quantise_result(value, grid)
        for (node, index), grid in operands.items():
            self._quantise_operand(node, index, grid)
        for node in walk.nodes(self._model.graph):
            if op(node) in BILINEAR and node in self._precisions:
                self._quantise_weights_and_bias(node)
            elif op(node) in BILINEAR and self._plan.scheme.placement == "kernels":
                self._hide_from_runtime_quantiser(node)
            elif node in self._precisions:
                self._quantise_weights_alone(node)
        dynamic = [node for node, each in self._precisions.items() if each.activations.dynamic and op(node) in BILINEAR]
        quantise_inputs_at_run_time(self._editor, dynamic)
        if self._plan.scheme.placement == "kernels":
            ease_fusion(self._editor, [node for node in walk.nodes(self._model.graph) if node in self._precisions])

    def _choose_grids(self) -> tuple[dict[ir.Value, Grid], dict[tuple[ir.Node, int], Grid]]:
        placement = placement_of(self._model, self._plan)
        grids = ActivationGrids(self._model, self._plan, placement)
        results, operands = {}, {}
        for value, activations in placement.results.items():
            if not is_quantised_already(value) and (grid := grids.of(value, activations)) is not None:
                results[value] = grid
        for (node, index), activations in placement.operands.items():
            source = node.outputs[0] if passes_values(node) else walk.input_at(node, index)
            if op(node) in BILINEAR and is_dequantiser(source.producer()):
                continue
            if (grid := grids.of(source, activations)) is not None:
                operands[node, index] = grid
            elif op(node) in BILINEAR:
                raise InputError(
                    f"The plan has no range for '{source.name}', which '{node.name}' reads. Keep it in fp32."
                )
        return results, operands

    def _make_room_for_every_bias(
        self, readers: list[ir.Node], results: dict[ir.Value, Grid], operands: dict[tuple[ir.Node, int], Grid]
    ) -> None:
        """Grow a shared weight's scales for all its readers alike, or each would need integers of its own."""
        stored = self._shared.stored
        for node in readers:
            data = walk.input_at(node, 0)
            data_grid = operands.get((node, 0)) or results.get(data) or grid_of(data.producer())
            if (bias := self._bias_in_input_steps(node, data_grid, stored[node].grid)) is not None:
                stored.update({reader: _with_room_for(bias, stored[reader]) for reader in readers})

    def _quantise_result(self, value: ir.Value, grid: Grid) -> None:
        if value.is_graph_output() and value.producer() is not None:
            self._editor.follow_with(value, "float", lambda add: _round_trip(add, value, grid))
            return
        readers = [use for use in value.uses() if not is_quantiser(use.node)]
        rounded = _round_trip(self._editor.after(value), value, grid)
        for node, index in readers:
            node.replace_input_with(index, rounded)

    def _quantise_operand(self, node: ir.Node, index: int, grid: Grid) -> None:
        value = walk.input_at(node, index)
        if is_dequantiser(value.producer()) and (own := grid_of(value.producer())) and own.same_as(grid):
            return
        key = value, node.graph, grid.dtype, grid.scale.item(), grid.zero.item()
        if key not in self._reusable:
            add = self._editor.before(node)
            if (array := array_of(value)) is None:
                self._reusable[key] = _round_trip(add, value, grid)
            else:
                self._reusable[key] = _dequantise(add, grid.quantise(array), grid)
        node.replace_input_with(index, self._reusable[key])

    def _quantise_table(self, node: ir.Node) -> None:
        table, indices = walk.inputs_of(node)
        stored = self._shared.stored.get(node) or stored_table(table, self._precisions[node].weights)
        add = self._editor.before(node)
        if table in self._shared.floats:
            if not self._plan.scheme.has_floats:  # elsewhere, rounding rows that are stored as floats gains nothing
                node.replace_input_with(0, _weight_round_trip(add, table, stored.grid))
            return
        key = table, stored.format
        if key not in self._reusable:
            self._reusable[key] = self._editor.constant(stored.values, f"{table.name}_stored", edit.graph_of(table))
        can_gather = stored.format.is_integer and not stored.format.block
        if not (self._plan.scheme.gather_integers and can_gather):
            node.replace_input_with(0, _dequantise(add, self._reusable[key], stored.grid))
            return
        # Look up integer rows and their scales. A runtime would otherwise dequantise the whole table on every run.
        node.replace_input_with(0, self._reusable[key])
        rows = node.outputs[0]
        unscaled = Grid(np.ones((), np.float32), np.zeros((), stored.grid.dtype))
        scales = add("Gather", stored.grid.scale[:, None], indices)
        edit.set_type(rows, ir.DataType.from_numpy(stored.grid.dtype))
        self._editor.follow_with(rows, "stored", lambda after: after("Mul", _dequantise(after, rows, unscaled), scales))

    def _quantise_weights_and_bias(self, node: ir.Node) -> None:
        precision, layer = self._precisions[node], Layer.of(node)
        data_grid, weight_input = grid_of(walk.input_at(node, 0).producer()), walk.input_at(node, 1)
        if layer is None:
            weight_grid = grid_of(weight_input.producer())
            bias = self._bias_in_input_steps(node, data_grid, weight_grid)
        else:
            if self._plan.scheme.placement == "kernels" and precision.sums_in_int32:
                self._prevent_float_gemm(layer)
            weights = weight_format(layer, precision.weights, self._plan.scheme)
            stored = self._shared.stored.get(node) or stored_weights(layer, weights, self._fitted.get(node))
            if (bias := self._bias_in_input_steps(node, data_grid, stored.grid)) is not None:
                stored = _with_room_for(bias, stored)
            weight_grid = stored.grid
            key = weight_input, node.graph, weights, weight_grid.axis, weight_grid.scale.tobytes()
            if key not in self._reusable and weight_input in self._shared.floats:
                self._reusable[key] = _weight_round_trip(self._editor.before(node), weight_input, weight_grid)
            elif key not in self._reusable:
                self._reusable[key] = _dequantise(self._editor.before(node), stored.values, weight_grid)
            node.replace_input_with(1, self._reusable[key])
        if bias is not None and weight_grid is not None:
            self._quantise_bias(node, weight_grid)

    def _quantise_weights_alone(self, node: ir.Node) -> None:
        """Store the weights of an op that computes in float. A weight whose floats are stored anyway stays as it is."""
        for each in weight_inputs(node):
            value = node.inputs[each.index]
            weight = array_of(value)
            if weight is None or value in self._shared.floats:
                continue
            weights = self._precisions[node].weights
            if weights.block > weight.shape[each.input_axis]:
                weights = INT8_WEIGHTS
            grid = weights.grid_for_weights(weight, each.output_axis, each.input_axis)
            values = weights.nearest(weight / grid.spread(grid.scale, weight.shape)).astype(grid.dtype)
            node.replace_input_with(each.index, _dequantise(self._editor.before(node), values, grid))

    def _bias_in_input_steps(self, node: ir.Node, data: Grid | None, weights: Grid | None) -> Array | None:
        """The bias over the input's scale, if it is to be stored as int32 at the product of the operands' scales."""
        bias = array_of(walk.operand(node, 2))
        if not (self._plan.scheme.integer_bias and self._precisions[node].sums_in_int32):
            return None
        if bias is None or bias.ndim != 1 or {"alpha", "beta"} & node.attributes.keys():
            return None
        if data is None or data.axis is not None or weights is None or weights.block or len(bias) % weights.scale.size:
            return None
        return np.asarray(bias / data.scale.item())

    def _quantise_bias(self, node: ir.Node, weights: Grid) -> None:
        bias, data = array_of(walk.operand(node, 2)), grid_of(walk.inputs_of(node)[0].producer())
        assert bias is not None and data is not None
        scale = np.resize(weights.scale, bias.shape) * np.float32(data.scale.item())
        if peak(bias / scale) >= 2 * _BIAS_LIMIT:  # a model's own scales are kept, so its bias may not fit
            return
        stored = np.rint(bias.astype(np.float64) / scale).astype(np.int32)
        if weights.axis is None:
            grid = Grid(scale[0, ...], np.zeros((), np.int32))
        else:
            grid = Grid(scale, np.zeros(scale.shape, np.int32), axis=0)
        node.replace_input_with(2, _dequantise(self._editor.before(node), stored, grid))

    def _prevent_float_gemm(self, layer: Layer) -> None:
        """ONNX Runtime merges a MatMul and its bias into a float Gemm where it knows the shapes. It ignores a Sum."""
        holder, shape = layer.bias_holder(), layer.node.outputs[0].shape
        open_inputs = any(value.shape is None or not value.shape.is_static() for value in self._model.graph.inputs)
        unknowable = open_inputs and (shape is None or (len(shape) > 2 and not shape.is_static()))
        if op(layer.node) != "MatMul" or unknowable:
            return
        reader = walk.sole_reader(layer.node.outputs[0])
        is_matrix = shape is not None and len(shape) == 2  # to which a Gemm can add a computed tensor too
        if reader is not None and op(reader) == "Add" and (holder is not None or is_matrix):
            reader.op_type = "Sum"

    def _hide_from_runtime_quantiser(self, node: ir.Node) -> None:
        """ONNX Runtime quantises a float layer that it finds between Q/DQ pairs. A Sum of one input hides it."""
        if dequantiser_behind(node.inputs[0]) is not None and array_of(node.inputs[1]) is not None:
            node.replace_input_with(0, self._editor.before(node)("Sum", node.inputs[0]))


def _with_room_for(bias: Array, stored: StoredWeights) -> StoredWeights:
    """A dead channel has a tiny scale, at which its bias would not fit int32. Its scale grows until it does."""
    grid = stored.grid
    needed = np.abs(bias).reshape(-1, grid.scale.size).max(0) / _BIAS_LIMIT
    if (needed <= grid.scale).all():
        return stored
    roomy = replace(grid, scale=np.maximum(grid.scale, np.maximum(needed, SMALLEST_SCALE)).astype(np.float32))
    shrunk = stored.values * grid.spread(grid.scale / roomy.scale, stored.values.shape)
    return replace(stored, values=stored.format.nearest(shrunk).astype(grid.dtype), grid=roomy)


def _round_trip(add: edit.Cursor, value: ir.Value, grid: Grid) -> ir.Value:
    scale, zero = add.constant(grid.scale.astype(np.float32)), add.constant(grid.zero)
    if is_float(grid.dtype) and (before := value.producer()) is not None and op(before) in ("Relu", "Clip"):
        value = add("Sum", value)  # ONNX Runtime would drop the Relu, as if the grid had no negative values
    stored = add("QuantizeLinear", value, scale, zero, type=zero.dtype)
    return add("DequantizeLinear", stored, scale, zero, type=ir.DataType.FLOAT)


def _weight_round_trip(add: edit.Cursor, weight: ir.Value, grid: Grid) -> ir.Value:
    """Quantise a weight in the graph, where its floats have to be stored anyway. A runtime does so once, at load."""
    blocks = {"block_size": grid.block} if grid.block else {}
    dtype = ir.DataType.from_numpy(grid.dtype)
    stored = add("QuantizeLinear", weight, grid.scale, grid.zero, type=dtype, axis=grid.axis, **blocks)
    return _dequantise(add, stored, grid)


def _dequantise(add: edit.Cursor, stored: Array | ir.Value, grid: Grid) -> ir.Value:
    if grid.block:  # as many zero points as scales would only take room
        return add(
            "DequantizeLinear", stored, grid.scale, type=ir.DataType.FLOAT, axis=grid.axis, block_size=grid.block
        )
    axis = {} if grid.axis is None else {"axis": grid.axis}
    return add("DequantizeLinear", stored, grid.scale, grid.zero, type=ir.DataType.FLOAT, **axis)
