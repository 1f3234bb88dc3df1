"""Find the weights in blocks that a target could not take as they are written. `rules.py` asks for each node."""

from collections.abc import Iterator

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.ops import op
from lowcast.graph.qdq import grid_of, is_dequantiser
from lowcast.targets.blocks import BlockScheme


def block_problems(node: ir.Node, scheme: BlockScheme) -> Iterator[str]:
    """Check the size of the blocks that a DequantizeLinear reads, and the ops that they are for."""
    grid = grid_of(node) if is_dequantiser(node) else None
    if grid is None or not grid.block or grid.axis is None:
        return
    if not scheme.takes_size(grid.block):
        yield f"it has blocks of {grid.block}, and the target takes {' or '.join(map(str, scheme.sizes))}"
    stored = walk.array_of(node.inputs[0])
    if stored is not None and not scheme.short_blocks and stored.shape[grid.axis] % grid.block:
        yield f"its {stored.shape[grid.axis]} inputs leave a short last block, and the target takes only whole ones"
    if not scheme.convolutions and any(op(reader) in ("Conv", "ConvTranspose") for reader in node.successors()):
        yield "it gives a convolution weights in blocks, which the target takes only for MatMul and Gemm"
