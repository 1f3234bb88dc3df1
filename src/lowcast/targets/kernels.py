"""What a target has no kernel for, and which stored types it can read. generic.toml explains each field.

A runtime registers a kernel for an op, a range of opsets and some element types. Most ops have all of theirs, so a
target lists the gaps.
"""

import math
import re
from dataclasses import dataclass
from functools import cache
from typing import Annotated

import onnx_ir as ir

from lowcast.support.documents import AnyCase, Document
from lowcast.support.errors import did_you_mean

_ENTRY = re.compile(r"(?P<op>[\w.]+)(?: +(?P<first>\d+)-(?P<last>\d*))?")
_STORED_TYPES = tuple(dtype.numpy().name for dtype in ir.DataType if re.match(r"U?INT|FLOAT[48]", dtype.name))


@dataclass(frozen=True)
class _Gap:
    op: str
    first_opset: int
    last_opset: float


@dataclass(frozen=True)
class MissingKernels(Document):
    """Each entry is an op, perhaps with the opsets concerned, as in "Det", "Clip 7-11" or "MaxPool 22-"."""

    any_type: tuple[str, ...] = ()
    float16: tuple[str, ...] = ()
    bfloat16: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _parsed(self.any_type + self.float16 + self.bfloat16)

    @property
    def ops(self) -> set[str]:
        """Every op that an entry names."""
        return {gap.op for gap in _parsed(self.any_type + self.float16 + self.bfloat16)}

    def lacks_op(self, op: str, opset: int) -> bool:
        """Whether the op has no kernel at all at this opset. A vendor's op is named with its domain."""
        return _is_listed(self.any_type, op, opset)

    def lacks_type(self, op: str, opset: int, dtype: ir.DataType) -> bool:
        """Whether the op has kernels at this opset, but none for this 16-bit float."""
        by_type = {ir.DataType.FLOAT16: self.float16, ir.DataType.BFLOAT16: self.bfloat16}
        return _is_listed(by_type.get(dtype, ()), op, opset)


@dataclass(frozen=True)
class Reads(Document):
    """The element types that Q/DQ nodes may store. An empty list leaves that to the target's precisions."""

    weights: tuple[Annotated[str, AnyCase], ...] = ()
    activations: tuple[Annotated[str, AnyCase], ...] = ()

    def __post_init__(self) -> None:
        for name in self.weights + self.activations:
            if name not in _STORED_TYPES:
                raise ValueError(f"'{name}' is no type that Q/DQ nodes store.{did_you_mean(name, _STORED_TYPES)}")


def _is_listed(entries: tuple[str, ...], op: str, opset: int) -> bool:
    return any(gap.op == op and gap.first_opset <= opset <= gap.last_opset for gap in _parsed(entries))


@cache
def _parsed(entries: tuple[str, ...]) -> list[_Gap]:
    gaps = []
    for entry in entries:
        match = _ENTRY.fullmatch(entry.strip())
        if match is None:
            raise ValueError(f"'{entry}' must be an op, perhaps with opsets, as in 'Det', 'Clip 7-11' or 'Elu 22-'.")
        gap = _Gap(match["op"], int(match["first"] or 0), float(match["last"] or math.inf))
        if gap.first_opset > gap.last_opset:
            raise ValueError(f"'{entry}' covers no opset. Give the earlier one first.")
        gaps.append(gap)
    return gaps
