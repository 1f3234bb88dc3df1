"""What an x86 kernel without VNNI loses from a sum of uint8 x int8 products.

Its instruction, VPMADDUBSW, adds each two neighbouring products and clips that pair to 16 bits. The emulation computes
the exact sum, and then adds what the clipping changes in each pair.
"""

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph.edit import Cursor, int64
from lowcast.runtime.arithmetic.matrices import INT64, Product

_INT16_BOUNDS = (np.float32(-(2**15)), np.float32(2**15 - 1))
_LARGEST_SAFE_PAIR = 128  # of two weights' sum: 255 times that still fits into 16 bits


def loss_with_constant_weights(add: Cursor, data: ir.Value, weights: Array) -> ir.Value | None:
    """Return what clipping adds to `data @ weights`, as int32, or None if no pair can be clipped.

    The weights are a matrix, or one for each group. Few of their pairs can saturate, so only those are computed.
    """
    grouped = weights.reshape(-1, *weights.shape[-2:]).swapaxes(1, 2)
    groups, outputs, length = grouped.shape
    even = grouped[..., : length // 2 * 2 : 2]
    odd = grouped[..., 1::2]
    group, output, pair = np.nonzero(np.abs(even + odd) > _LARGEST_SAFE_PAIR)
    if not len(pair):
        return None
    is_grouped = weights.ndim == 3
    if is_grouped:  # lay the groups side by side
        data = add("Reshape", add("Transpose", data, perm=(0, 2, 1, 3)), int64(0, 0, -1))
    first_terms = group * length + 2 * pair
    even_products = add("Mul", add("Gather", data, first_terms, axis=-1), even[group, output, pair])
    odd_products = add("Mul", add("Gather", data, first_terms + 1, axis=-1), odd[group, output, pair])
    running = add("CumSum", _clipping_loss(add, add("Add", even_products, odd_products)), np.int64(-1))

    def loss_before(index: Array) -> ir.Value:
        return add("Mul", add("Gather", running, np.maximum(index - 1, 0), axis=-1), (index > 0).astype(np.int32))

    # The pairs are in the order of their outputs, so each output's loss is a difference of running sums.
    starts = np.searchsorted(group * outputs + output, np.arange(groups * outputs + 1))
    loss = add("Sub", loss_before(starts[1:]), loss_before(starts[:-1]))
    if is_grouped:
        loss = add("Transpose", add("Reshape", loss, int64(0, 0, groups, outputs)), perm=(0, 2, 1, 3))
    return loss


def loss_with_any_weights(add: Cursor, product: Product) -> ir.Value:
    """Return what clipping adds to a product, as int32, by computing every pair of terms."""
    length = add("Slice", add("Shape", product.data, type=INT64), int64(-1), int64(2**62))
    paired_length = add("Mul", add("Div", length, int64(2)), int64(2))

    def every_other_term(start: int) -> ir.Value:
        data = add("Slice", product.data, int64(start), paired_length, int64(-1), int64(2))
        weights = add("Slice", product.weights, int64(start), paired_length, int64(-2), int64(2))
        return add("Mul", add("Unsqueeze", data, int64(-1)), add("Unsqueeze", weights, int64(-3)))

    pairs = add("Add", every_other_term(0), every_other_term(1))
    return add("ReduceSum", _clipping_loss(add, pairs), int64(-2), keepdims=0)


def _clipping_loss(add: Cursor, pairs: ir.Value) -> ir.Value:
    return add.cast(add("Sub", add("Clip", pairs, *_INT16_BOUNDS), pairs), ir.DataType.INT32)
