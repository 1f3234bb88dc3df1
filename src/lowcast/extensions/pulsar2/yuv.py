"""Camera frames to colour images, as graph nodes, and back in NumPy to make samples."""

import numpy as np
import onnx_ir as ir

from lowcast.extensions.pulsar2.schema import InputProcessor
from lowcast.formats.arrays import Array
from lowcast.graph.edit import Cursor, int64
from lowcast.support.errors import InputError

SEMI_PLANAR = {"YUV420SP": (0, 1), "YVU420SP": (1, 0)}
"""Where U and V are in a pair."""
PACKED = {"YUYV422": (0, 1), "UYVY422": (1, 0)}
"""Where luma and chroma are in a pixel."""
_BT601 = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])
_RANGES = {"FullRange": ([0, 128, 128], [1, 1, 1]), "LimitedRange": ([16, 128, 128], [255 / 219, 255 / 224, 255 / 224])}


class Frame:
    def __init__(self, entry: InputProcessor, colours: str, size: tuple[int, int]) -> None:
        self._format, (self._height, self._width) = entry.src_format, size
        if self._width % 2 or (self._height % 2 and self._format in SEMI_PLANAR) or colours == "GRAY":
            raise InputError(f"{self._format} needs a colour input of even size, not {colours} {size[0]}x{size[1]}.")
        if entry.csc_mode in _RANGES:
            black, gains = _RANGES[entry.csc_mode]
            self._matrix = (_BT601 * gains)[:: -1 if colours == "BGR" else 1]
            self._bias = -self._matrix @ black
        elif entry.csc_mode == "Matrix" and len(entry.csc_mat) == 12:
            table = np.reshape(entry.csc_mat, (3, 4))
            # The manual bounds the bias by 9, in units of 256, yet also has it in pixels.
            self._matrix, self._bias = table[:, :3], table[:, 3] * (256 if np.abs(table[:, 3]).max() < 9 else 1)
        else:
            raise InputError(f"{self._format} needs csc_mode FullRange or LimitedRange, or Matrix with 12 in csc_mat.")

    @property
    def shape(self) -> tuple[int, int, int]:
        return (
            (self._height * 3 // 2, self._width, 1) if self._format in SEMI_PLANAR else (self._height, self._width, 2)
        )

    def to_colours(self, add: Cursor, frame: ir.Value) -> ir.Value:
        """Batch x height x width x 3."""
        luma, *chroma = self._positions()
        pixels = add("Gather", add("Reshape", frame, int64(0, -1)), np.stack([luma, *chroma], -1), axis=1)
        mixed = add("MatMul", pixels, self._matrix.T.astype(np.float32))
        return add("Min", add("Relu", add("Add", mixed, self._bias.astype(np.float32))), np.float32(255))

    def from_colours(self, pixels: Array) -> Array:
        planes = (pixels - self._bias) @ np.linalg.pinv(self._matrix).T
        frame = np.zeros((len(pixels), np.prod(self.shape)))
        for channel, positions in enumerate(self._positions()):
            frame[:, positions] = planes[..., channel]
        return frame.reshape(-1, *self.shape)

    def _positions(self) -> tuple[Array, Array, Array]:
        """Of each pixel's Y, U and V in the flat frame."""
        row, column = np.indices((self._height, self._width), np.int64)
        if self._format in SEMI_PLANAR:
            pair, (u, v) = (self._height + row // 2) * self._width + column // 2 * 2, SEMI_PLANAR[self._format]
            return row * self._width + column, pair + u, pair + v
        pair, (luma, chroma) = (row * self._width + column // 2 * 2) * 2, PACKED[self._format]
        return (row * self._width + column) * 2 + luma, pair + chroma, pair + 2 + chroma
