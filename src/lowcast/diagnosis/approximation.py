"""Tell the errors that an approximate backend makes by design from its faults.

An NPU requantises with a few bits of multiplier, looks functions up in tables, and holds floats in 16 bits. So its
results are a little off nearly everywhere, and only an error beyond that shows a fault. The bounds here are a few
times the largest that healthy kernels gave in QNN's simulator.
"""

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.formats.grids import limits
from lowcast.graph.qdq import dequantiser_behind, grid_of, is_quantiser
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.backends.remote import Remote

_SHARE_OF_RANGE = {1: 1 / 128, 2: 1 / 1024}
"""The root mean square error, by the bytes of the integer type: 2 steps of 8 bits, or 64 steps of 16."""
_SHARE_OF_FLOATS = 0.01  # 40 dB

NOTE = (
    "This backend approximates by design. Errors of up to 2 steps in 8 bits, 64 steps in 16 bits and 1% in floats, "
    "as root mean squares, were taken for its rounding."
)


def is_approximation(backend: Backend, value: ir.Value | None, exact: Array, got: Array) -> bool:
    """Whether the backend approximates, and what it gave for the tensor is as near the exact value as it ever is."""
    if not isinstance(backend, Remote) or not backend.approximates:
        return False
    if value is None or exact.shape != got.shape or not exact.size:
        return False
    producer = value.producer()
    grid = grid_of(producer if is_quantiser(producer) else dequantiser_behind(value))
    if grid is not None and grid.dtype.itemsize in _SHARE_OF_RANGE:
        low, high = limits(grid.dtype) if is_quantiser(producer) else grid.extent
        allowed = (high - low) * _SHARE_OF_RANGE[grid.dtype.itemsize]
    elif exact.dtype.kind == "f":
        allowed = _SHARE_OF_FLOATS * _root_mean_square(exact)
    else:
        return False
    return _root_mean_square(exact.astype(np.float64) - got) <= allowed


def _root_mean_square(array: Array) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).mean()))
