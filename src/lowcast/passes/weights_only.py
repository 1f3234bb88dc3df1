"""Make the ops that have only their weights quantised run no slower in ONNX Runtime than they did in float.

The runtime never folds a DequantizeLinear, so it would widen such weights again on every run, which doubles the time of
a short sequence. An LSTM becomes its DynamicQuantizeLSTM, which multiplies integers. Any other op gets a Cast and a
Mul, which a session folds when it loads the model.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.formats.grids import Grid
from lowcast.formats.precisions import Precision
from lowcast.graph import edit, walk
from lowcast.graph.ops import op
from lowcast.graph.qdq import grid_of, is_dequantiser
from lowcast.graph.vendor import MICROSOFT

_LSTM_INPUTS = 8  # after which DynamicQuantizeLSTM takes the scale and the zero point of W, and then of R


@dataclass(frozen=True)
class _Stored:
    values: Array
    grid: Grid


def suit_to_kernels(editor: edit.Editor, precisions: Mapping[ir.Node, Precision]) -> None:
    """Rewrite these ops in place. It needs each to read its weights from a DequantizeLinear, and leaves any blocks."""
    for node, precision in precisions.items():
        stored = {index: found for index, value in enumerate(node.inputs) if (found := _stored_by_channel(value))}
        is_plain_lstm = op(node) == "LSTM" and not node.attributes.get_int("layout") and stored.keys() == {1, 2}
        if is_plain_lstm and precision.activations.is_coarse and precision.weights.dtype == np.int8:
            _as_integer_lstm(editor, node, stored)
            continue
        add = editor.before(node)
        for index, each in stored.items():
            widened = add.cast(add.constant(each.values), ir.DataType.FLOAT)
            node.replace_input_with(index, add("Mul", widened, each.grid.spread(each.grid.scale, each.values.shape)))


def _stored_by_channel(value: ir.Value | None) -> _Stored | None:
    """Return the constant behind a DequantizeLinear that has a scale for each channel and no offset."""
    node = None if value is None else value.producer()
    if node is None or not is_dequantiser(node):
        return None
    values, grid = walk.array_of(node.inputs[0]), grid_of(node)
    if values is None or grid is None or grid.axis is None or grid.block or grid.zero.any():
        return None
    return _Stored(values, grid)


def _as_integer_lstm(editor: edit.Editor, node: ir.Node, stored: Mapping[int, _Stored]) -> None:
    """DynamicQuantizeLSTM takes its weights as [directions, inputs, gates], and scales as [directions, gates]."""
    add = editor.before(node)
    node.domain, node.op_type, node.version = MICROSOFT, "DynamicQuantizeLSTM", None
    node.attributes.pop("layout", None)
    node.resize_inputs(_LSTM_INPUTS + 4)
    for index, first_parameter in ((1, _LSTM_INPUTS), (2, _LSTM_INPUTS + 2)):
        values, grid = stored[index].values, stored[index].grid
        node.replace_input_with(index, add.constant(np.ascontiguousarray(values.swapaxes(1, 2))))
        for place, parameter in enumerate((grid.scale, grid.zero), first_parameter):
            node.replace_input_with(place, add.constant(np.tile(parameter, (len(values), 1))))
    editor.model.opset_imports.setdefault(MICROSOFT, 1)
