"""Names for the arrays that pass between layers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]
"""One sample's inputs or outputs, by name."""


def is_float(dtype: np.dtype[Any]) -> bool:
    # NumPy does not count bfloat16 and the float8 types as floating.
    return "float" in dtype.name


def is_numeric(array: Array) -> bool:
    return array.dtype.kind not in "OSUc"
