"""Make inner values outputs of the model, even from inside If, Loop and Scan."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.ops import CONTROL_FLOW, op

Pooling = Literal["ReduceMax", "ReduceSum"]


class Exposer:
    def __init__(self, editor: edit.Editor) -> None:
        self._editor = editor
        self._top = editor.model.graph
        self._owners = walk.owners(self._top)

    def enclosing(self, item: ir.Value | ir.Node) -> list[ir.Node]:
        """The control-flow nodes around a value or node, innermost first."""
        owner = self._owners.get(edit.graph_of(item))
        return [] if owner is None else [owner, *self.enclosing(owner)]

    def can_reach(self, value: ir.Value) -> bool:
        return isinstance(value.type, ir.TensorType) and all(op(node) in CONTROL_FLOW for node in self.enclosing(value))

    def repeats(self, value: ir.Value) -> bool:
        return any(op(node) != "If" for node in self.enclosing(value))

    def tensor(self, value: ir.Value) -> str:
        """The output that holds the value. From a subgraph it comes flat, with every iteration; empty if never run."""
        assert value.dtype is not None
        absent = np.zeros(0, value.dtype.numpy())
        while value.graph is not self._top:
            flat = self._editor.at_end(edit.graph_of(value), "exposed")("Reshape", value, edit.int64(-1))
            value = self._hand_out(flat, absent)
            if value.graph is self._top:
                value = self._editor.at_end(self._top, "exposed")("Reshape", value, edit.int64(-1))
        return self._output(value)

    def pooled(self, scalar: ir.Value, pooling: Pooling) -> ir.Value:
        """A float32 scalar in the main graph, pooled over iterations; 0 if it was never computed."""
        while scalar.graph is not self._top:
            scalar = self._hand_out(scalar, np.zeros((), np.float32))
            scalar = self._editor.after(scalar)(pooling, scalar, keepdims=0)
        return scalar

    def vector(self, scalars: Sequence[ir.Value]) -> str:
        """One output for all, since ONNX Runtime looks through its outputs for each tensor that it makes."""
        add = self._editor.at_end(self._top, "exposed")
        sequence = add("SequenceConstruct", *scalars)
        sequence.type = ir.SequenceType(ir.TensorType(ir.DataType.FLOAT))
        return self._output(add("ConcatFromSequence", sequence, type=ir.DataType.FLOAT, axis=0, new_axis=1))

    def _output(self, value: ir.Value) -> str:
        if not value.is_graph_output():
            self._top.outputs.append(value)
        return walk.name_of(value)

    def _hand_out(self, value: ir.Value, absent: np.ndarray) -> ir.Value:
        """Pass a value out of its subgraph: as one more result of an If, or stacked over a loop's iterations."""
        body = edit.graph_of(value)
        owner = self._owners[body]
        for branch in walk.subgraphs(owner):
            add = self._editor.at_end(branch, "exposed")
            branch.outputs.append(value if branch is body else add("Identity", absent))
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in owner.attributes:
                owner.attributes[name] = ir.AttrInt64s(name, [*owner.attributes[name].as_ints(), 0])
        owner.resize_outputs(len(owner.outputs) + 1)
        result = owner.outputs[-1]
        result.name, result.type = self._editor.value_names.fresh("exposed"), value.type
        return result
