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
    """An input or an output of a plugin."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()
    """An input's shape. The open size number n, which is given at run time, stands as ~n: that is -1, -2 and so on."""
    is_real: bool = False
    """Whether it takes float32 and float16 alike."""

    @property
    def computed(self) -> str:
        """The type in which kernels hold its values."""
        return "float32" if self.dtype == np.float16 else self.dtype.name

    def stored(self, half: bool) -> np.dtype[Any]:
        """Its type in memory, when the plugin is called with float16 or with float32."""
        if not self.is_real:
            return self.dtype
        return np.dtype(np.float16 if half else np.float32)


@dataclass(frozen=True)
class Spec:
    """All that a kernel is generated from."""

    model: ir.Model
    """The nodes alone, in float32, under names that say only their position."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @property
    def has_real(self) -> bool:
        return any(port.is_real for port in self.inputs)

    @property
    def open_sizes(self) -> int:
        """How many sizes are given at run time."""
        return len({size for port in self.inputs for size in port.shape if size < 0})

    @cached_property
    def digest(self) -> str:
        """A hash that is equal for nodes that one plugin can serve."""
        graph = to_proto(self.model).graph.SerializeToString(deterministic=True)
        ports = [(port.stored(half=False).name, port.shape, port.is_real) for port in (*self.inputs, *self.outputs)]
        return hashlib.sha256(graph + repr((ports, sorted(self.model.opset_imports.items()))).encode()).hexdigest()


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    """The C++ of a struct called Plugin_NAME."""
    launches: int
    """How many launches it takes on a GPU."""
