"""One session in which each node's quantisation is switched by inputs, so that a trial costs only a run."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array, Tensors
from lowcast.formats.grids import Grid
from lowcast.graph import edit, walk
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.ops import BILINEAR, op
from lowcast.graph.opset import at_opset
from lowcast.graph.qdq import data_inputs, passes_values
from lowcast.graph.walk import array_of, name_of
from lowcast.passes.apply import opset_for
from lowcast.passes.placement import clamp_after, is_quantised_already, place
from lowcast.passes.quantise import Grids, precisions_of, stored_table, stored_weight
from lowcast.plan import Plan
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.emulator import Emulator


@dataclass(frozen=True)
class Point:
    """A place where an activation is rounded."""

    tensor: str
    scale_port: str
    zero_port: str
    own: bool
    """False where the node only reads what was rounded before it."""


class Switches:
    def __init__(self, prepared: ir.Model, plan: Plan, emulator: Emulator) -> None:
        self._model = model = at_opset(prepared, opset_for(plan))
        self._editor, self._plan = edit.Editor(model), plan
        self.points: defaultdict[str, list[Point]] = defaultdict(list)
        self._off: Tensors = {}
        self._on: defaultdict[str, Tensors] = defaultdict(dict)
        precisions = precisions_of(model, plan)
        placement = place(model.graph, precisions, plan.scheme, plan.precision)
        grids = Grids(model, plan, placement)
        # An integer node needs its inputs rounded too, even if the nodes that write them are widened to float.
        reads = placement.operands | {
            (node, index): placement.results[read]
            for node in precisions
            for index in data_inputs(node)
            if op(node) not in BILINEAR and (read := node.inputs[index]) is not None and read in placement.results
        }
        operands = [
            (node, index, name_of(value), grids.of(value, precision))
            for (node, index), precision in reads.items()
            if not passes_values(node) and not is_quantised_already(value := walk.inputs_of(node)[index])
        ]
        made = {node: (node.outputs[0], clamp_after(node.outputs[0])) for node in precisions}
        owned = {
            node: next((value for value in values if value in placement.results), None) for node, values in made.items()
        }
        results = [
            (node, value, name_of(value), grids.of(value, placement.results[value]))
            for node, value in owned.items()
            if value is not None and not is_quantised_already(value)
        ]
        for node, value, name, grid in results:
            if grid is not None:
                self._editor.follow_with(value, "float", partial(self._rounding, node, value, name, grid, True))
        for node, index, name, grid in operands:
            if grid is not None:
                value = walk.inputs_of(node)[index]
                own, add = (node, index) in placement.operands, self._editor.before(node)
                node.replace_input_with(index, self._rounding(node, value, name, grid, own, add))
        for node in precisions:
            self._weights(node)
        edit.prune(model.graph)
        self._run = emulator.open(model)

    def with_only(self, nodes: Collection[str], grids: Mapping[Point, Grid] | None = None) -> Runner:
        """The model with just these nodes quantised, and perhaps with other grids."""
        feed = self._off | {port: array for name in nodes for port, array in self._on[name].items()}
        for point, grid in (grids or {}).items():
            feed |= {point.scale_port: grid.scale, point.zero_port: grid.zero}
        return lambda sample: self._run(sample | feed)

    def _port(self, node: ir.Node, off: Array, on: Array | None = None) -> ir.Value:
        name = self._editor.value_names.fresh(f"{node.name}_switch")
        self._model.graph.inputs.append(port := ir.val(name, ir.DataType.from_numpy(off.dtype), ir.Shape(off.shape)))
        self._off[name] = np.require(off, requirements="C")
        self._on[name_of(node)] |= {} if on is None else {name: np.require(on, requirements="C")}
        return port

    def _rounding(self, node: ir.Node, value: ir.Value, name: str, grid: Grid, own: bool, add: edit.Cursor) -> ir.Value:
        scale, zero = self._port(node, grid.scale), self._port(node, grid.zero)
        self.points[name_of(node)].append(Point(name, name_of(scale), name_of(zero), own))
        on, off = (ir.Graph([], [], nodes=[], name=branch) for branch in ("on", "off"))
        inside = self._editor.at_end(on, name)
        stored = inside("QuantizeLinear", value, scale, zero, type=zero.dtype)
        on.outputs.append(inside("DequantizeLinear", stored, scale, zero, type=value.dtype))
        off.outputs.append(self._editor.at_end(off, name)("Identity", value))
        flag = self._port(node, np.array(False), np.array(True))
        return add("If", flag, type=value.dtype, then_branch=on, else_branch=off)

    def _weights(self, node: ir.Node) -> None:
        if is_table(node):
            source = walk.inputs_of(node)[0]
            (values, grid), table = stored_table(source, self._plan), array_of(source)
            assert table is not None
            node.replace_input_with(0, self._port(node, table, grid.dequantise(values)))
        elif op(node) in BILINEAR and (layer := Layer.of(node)) is not None:
            (values, grid), entry = stored_weight(layer, self._plan), self._plan.weights.get(name_of(node))
            if entry is not None and entry.correction.any():
                bias = layer.add_bias(self._editor, entry.correction * 0)
                right = array_of(bias)
                assert right is not None
                bias.replace_all_uses_with(self._port(node, right, right + entry.correction))
            node.replace_input_with(1, self._port(node, layer.weight, grid.dequantise(values)))
