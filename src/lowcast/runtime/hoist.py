"""Carry a value out of If, Loop and Scan bodies to the main graph, where the observer can make it an output."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk

Pooling = Literal["ReduceMax", "ReduceSum"]


class Hoister:
    def __init__(self, editor: edit.Editor, nesting: walk.Nesting) -> None:
        self._editor, self._nesting = editor, nesting
        self._main = editor.model.graph

    def output_of(self, value: ir.Value) -> str:
        """Make the value an output, and return that output's name.

        From a subgraph it comes flat, with one iteration after another. It is empty if the subgraph did not run.
        """
        assert value.dtype is not None
        if value.graph is not self._main:
            absent = np.zeros(0, value.dtype.numpy())
            while value.graph is not self._main:
                value = self._hand_out(self._flattened(value), absent)
            value = self._flattened(value)
        if not value.is_graph_output():
            self._main.outputs.append(value)
        return walk.name_of(value)

    def pooled(self, scalar: ir.Value, pooling: Pooling) -> ir.Value:
        """Bring a float32 scalar to the main graph, pooled over iterations. It is 0 if it was never computed."""
        while scalar.graph is not self._main:
            scalar = self._hand_out(scalar, np.zeros((), np.float32))
            scalar = self._editor.after(scalar)(pooling, scalar, keepdims=0)
        return scalar

    def output_of_all(self, scalars: Sequence[ir.Value]) -> str:
        """Stack scalars into one output, since ONNX Runtime looks through its outputs for each tensor that it makes."""
        add = self._editor.at_end(self._main, "observed")
        sequence = add("SequenceConstruct", *scalars)
        sequence.type = ir.SequenceType(ir.TensorType(ir.DataType.FLOAT))
        return self.output_of(add("ConcatFromSequence", sequence, type=ir.DataType.FLOAT, axis=0, new_axis=1))

    def _flattened(self, value: ir.Value) -> ir.Value:
        return self._editor.at_end(edit.graph_of(value), "observed")("Reshape", value, edit.int64(-1))

    def _hand_out(self, value: ir.Value, absent: np.ndarray) -> ir.Value:
        """Pass a value out of its subgraph: as one more result of an If, or stacked over a loop's iterations."""
        body = edit.graph_of(value)
        owner = self._nesting.around(value)[0]
        for branch in walk.subgraphs(owner):
            add = self._editor.at_end(branch, "observed")
            branch.outputs.append(value if branch is body else add("Identity", absent))
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in owner.attributes:
                owner.attributes[name] = ir.AttrInt64s(name, [*owner.attributes[name].as_ints(), 0])
        owner.resize_outputs(len(owner.outputs) + 1)
        result = owner.outputs[-1]
        result.name, result.type = self._editor.value_names.fresh("observed"), value.type
        return result
