"""How a target takes weights that have a scale for each block of inputs. generic.toml explains each field."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from lowcast.formats.format import Format
from lowcast.support.documents import AnyCase, Document, WholeNumber

INT8_ACCURACY = 4
"""The `accuracy_level` at which MatMulNBits rounds its input to int8, block by block."""
_PACKED_SIZES = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class BlockScheme(Document):
    storage: Annotated[Literal["qdq", "packed"], AnyCase] = "qdq"
    bits: tuple[Literal[4, 8], ...] = (4,)
    sizes: tuple[WholeNumber, ...] = ()
    short_blocks: bool = True
    convolutions: bool = True
    byte_scales: bool = False
    cut_vocabularies: bool = False
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0

    def __post_init__(self) -> None:
        if not all(0 < size < 2**31 for size in self.sizes):
            raise ValueError("each of 'sizes' must be above 0.")

    def offers(self, weights: Format) -> bool:
        """Whether the target has this width and this block size."""
        return weights.bits in self.bits and self.takes_size(weights.block)

    def takes_size(self, block: int) -> bool:
        return not self.sizes or block in self.sizes

    def packs(self, weights: Format) -> bool:
        """Whether matrices in this format are written for ONNX Runtime's own ops, and not as DequantizeLinear."""
        fits_kernels = weights.is_integer and weights.bits in (4, 8) and weights.block in _PACKED_SIZES
        return self.storage == "packed" and fits_kernels

    def adapt(self, weights: Format) -> Format:
        """Return the format with the nearest block size that the target takes."""
        if self.takes_size(weights.block):
            return weights
        return replace(weights, block=min(self.sizes, key=lambda size: abs(size - weights.block)))
