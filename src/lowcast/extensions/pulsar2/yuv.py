"""Convert a camera's YUV frames to colour images, as graph nodes, and back in NumPy to make samples.

Every format is handled alike: a table of indices says where each pixel's Y, U and V lie in the flat frame, and an
affine map turns those three into colours.
"""

import numpy as np
import onnx_ir as ir

from lowcast.extensions.pulsar2.schema import InputProcessor
from lowcast.formats.arrays import Array
from lowcast.graph.edit import Cursor, int64
from lowcast.support.errors import InputError

_SEMI_PLANAR = {"YUV420SP": (0, 1), "YVU420SP": (1, 0)}
"""Formats with a plane of luma and then one of chroma pairs, each with the places of U and V in a pair."""
_PACKED = {"YUYV422": (0, 1), "UYVY422": (1, 0)}
"""Formats with two bytes for each pixel, each with the places of luma and of chroma, which is U and V in turn."""
YUV_FORMATS = frozenset(_SEMI_PLANAR | _PACKED)
_BT601 = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])
_RANGES = {"FullRange": ([0, 128, 128], [1, 1, 1]), "LimitedRange": ([16, 128, 128], [255 / 219, 255 / 224, 255 / 224])}
"""For each csc_mode, the Y, U and V of black, and the gain of each."""


class Frame:
    """The layout and the colour conversion of the frames that one input is given."""

    def __init__(self, entry: InputProcessor, colours: str, size: tuple[int, int]) -> None:
        self._format = entry.src_format
        self._height, self._width = size
        if self._width % 2 or (self._height % 2 and self._format in _SEMI_PLANAR) or colours == "GRAY":
            raise InputError(f"{self._format} needs a colour input of even size, not {colours} {size[0]}x{size[1]}.")
        if entry.csc_mode in _RANGES:
            black, gains = _RANGES[entry.csc_mode]
            to_rgb = _BT601 * gains
            self._matrix = to_rgb[::-1] if colours == "BGR" else to_rgb
            self._bias = -self._matrix @ black
        elif entry.csc_mode == "Matrix" and len(entry.csc_mat) == 12:
            table = np.reshape(entry.csc_mat, (3, 4))
            self._matrix = table[:, :3]
            # The manual bounds the bias by 9, in units of 256, yet also has it in pixels.
            self._bias = table[:, 3] * (256 if np.abs(table[:, 3]).max() < 9 else 1)
        else:
            raise InputError(f"{self._format} needs csc_mode FullRange or LimitedRange, or Matrix with 12 in csc_mat.")

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one frame, without the batch axis."""
        if self._format in _SEMI_PLANAR:
            return self._height * 3 // 2, self._width, 1
        return self._height, self._width, 2

    def to_colours(self, add: Cursor, frame: ir.Value) -> ir.Value:
        """Add the nodes that turn frames into [batch, height, width, 3] images, clipped to 0..255."""
        pixels = add("Gather", add("Reshape", frame, int64(0, -1)), np.stack(self._positions(), -1), axis=1)
        mixed = add("MatMul", pixels, self._matrix.T.astype(np.float32))
        return add("Min", add("Relu", add("Add", mixed, self._bias.astype(np.float32))), np.float32(255))

    def from_colours(self, pixels: Array) -> Array:
        """Return frames that give these images, as nearly as pixels that share their chroma allow."""
        planes = (pixels - self._bias) @ np.linalg.pinv(self._matrix).T
        frame = np.zeros((len(pixels), np.prod(self.shape)))
        for channel, positions in enumerate(self._positions()):
            frame[:, positions] = planes[..., channel]
        return frame.reshape(-1, *self.shape)

    def _positions(self) -> list[Array]:
        """Return the indices of each pixel's Y, of its U and of its V in the flat frame."""
        row, column = np.indices((self._height, self._width), np.int64)
        pixel = row * self._width + column
        even_column = column // 2 * 2  # two neighbours share their chroma
        if self._format in _SEMI_PLANAR:
            u, v = _SEMI_PLANAR[self._format]
            pair = (self._height + row // 2) * self._width + even_column
            return [pixel, pair + u, pair + v]
        luma, chroma = _PACKED[self._format]
        pair = (row * self._width + even_column) * 2
        return [pixel * 2 + luma, pair + chroma, pair + 2 + chroma]
