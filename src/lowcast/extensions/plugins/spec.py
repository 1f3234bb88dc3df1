"""What a plugin computes and on which shapes, and the code that was generated for it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.graph.skeleton import to_proto


class UnsupportedError(Exception):
    """No kernel can be generated. The message is a clause that says why."""


@dataclass(frozen=True)
class Port:
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()
    """Of an input. -1 is the first size that is given at run time, -2 the second, and so on."""
    is_real: bool = False
    """Whether it takes float32 and float16 alike."""

    @property
    def computed(self) -> str:
        return "float32" if self.dtype == np.float16 else self.dtype.name

    def stored(self, half: bool) -> np.dtype[Any]:
        return np.dtype(np.float16 if half else np.float32) if self.is_real else self.dtype


@dataclass(frozen=True)
class Spec:
    model: ir.Model
    """The nodes alone, in float32, under names that say only their position."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @property
    def has_real(self) -> bool:
        return any(port.is_real for port in self.inputs)

    @cached_property
    def digest(self) -> str:
        """Equal for nodes that one plugin can serve."""
        graph = to_proto(self.model).graph.SerializeToString(deterministic=True)
        ports = [(port.stored(half=False).name, port.shape, port.is_real) for port in (*self.inputs, *self.outputs)]
        return hashlib.sha256(graph + repr((ports, sorted(self.model.opset_imports.items()))).encode()).hexdigest()


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    launches: int
