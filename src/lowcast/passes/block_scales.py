"""Let a DequantizeLinear of weights in blocks give 16-bit floats itself, where a Cast after it would.

Runtimes fuse such a node with the MatMul that reads it, but not through a Cast. The scales also take half the room.
"""

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.ops import op
from lowcast.graph.qdq import grid_of, is_dequantiser


def narrow_block_scales(model: ir.Model) -> None:
    """Edit a typed model in place. Scales that the narrower type cannot hold exactly stay as they are."""
    editor = edit.Editor(model)
    for node in filter(is_dequantiser, walk.nodes(model.graph)):
        grid, cast = grid_of(node), walk.sole_reader(node.outputs[0])
        if grid is None or cast is None or op(cast) != "Cast":
            continue
        # Emulating a convolution's 16-bit sums takes the shape of its weights.
        node.outputs[0].shape = cast.outputs[0].shape = walk.inputs_of(node)[0].shape
        if not grid.block:
            continue
        dtype = cast.outputs[0].dtype
        if dtype not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) or "output_dtype" in node.attributes:
            continue
        with np.errstate(over="ignore"):
            narrow = grid.scale.astype(dtype.numpy())
        if np.array_equal(narrow.astype(np.float32), grid.scale):
            editor.set_operand(node, 1, narrow)
            edit.set_type(node.outputs[0], dtype)
            edit.bypass(cast)
    edit.drop_unused_constants(model.graph)
