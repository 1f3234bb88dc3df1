"""The interface that every backend has."""

from collections.abc import Callable
from typing import Protocol

import onnx_ir as ir

from lowcast.formats.arrays import Tensors

Runner = Callable[[Tensors], Tensors]
"""Runs one sample, or raises RunError. Types that NumPy lacks, such as bfloat16, come back as float32."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def open(self, model: ir.Model) -> Runner:
        """Make the model ready to run, without changing it, or raise RunError."""
        ...
