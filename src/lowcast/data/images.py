"""Image files as pixels, the way a viewer shows them."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lowcast.errors import InputError, one_line
from lowcast.numerics.arrays import Array

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
COLOURS = ("RGB", "BGR", "GRAY")
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")  # Pillow hands some others to outside programs


def read_pixels(path: Path, size: tuple[int, int] | None, colours: str) -> Array:
    """uint8, height x width x channels. `size` is (height, width); the image is stretched to it, bilinearly."""
    if colours not in COLOURS:
        raise InputError(f"Unknown colours '{colours}'. Use one of {', '.join(COLOURS)}.")
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError as error:
        raise InputError("Reading images needs Pillow. Install it with: pip install 'lowcast[images]'") from error
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as stored:
                image = _opaque(ImageOps.exif_transpose(stored)).convert("L" if colours == "GRAY" else "RGB")
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is not an image, or it is damaged. Fix or remove it.") from error
    except Exception as error:  # a damaged file can trip a decoder in many ways
        raise InputError(f"Cannot read the image {path}: {one_line(error).rstrip('.')}. Fix or remove it.") from error
    if size is not None:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image))
    return np.array(pixels[..., ::-1] if colours == "BGR" else pixels, order="C")


def _opaque(image: "Image") -> "Image":
    """Eight bits a channel, and white where it was transparent."""
    from PIL import Image

    if image.mode in ("I", "F") or image.mode.startswith("I;16"):  # Pillow would clip these at 255
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels are not 8-bit or 16-bit integers")
        return Image.fromarray(np.rint(values / 257).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
