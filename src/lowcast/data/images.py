"""Image files as pixels, the way a viewer shows them, and as a model's input.

An image is decoded, resized, normalised and laid out. What the user does not say follows from the input's shape and
type where that leaves one choice, and is an error where it does not. A note records each step.
"""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lowcast.data.signature import Decoded, Input
from lowcast.formats.arrays import Array, is_float
from lowcast.support.errors import InputError, one_line
from lowcast.support.files import PathLike, check_contents

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
COLOURS = ("RGB", "BGR", "GRAY")
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")  # Pillow hands some others to outside programs
_LONGEST_SIDE = 16384
_CHANNEL_AXES = {"NCHW": -3, "NHWC": -1}


class _Resized(NamedTuple):
    image: "Image"
    description: str


@dataclass(frozen=True)
class Images:
    """Image files as `data`: one file, a folder or an archive. Each becomes (pixel - mean) / std.

    What is left out follows from the model's input. A float input needs `mean`, `std` or `pixel_range`.
    """

    path: PathLike
    _: KW_ONLY
    resize: int | Sequence[int] | None = None
    """(height, width) to stretch to. One number scales the shorter side to it, and the centre is cut out."""
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    """One number, or one for each channel in the order of `colours`."""
    pixel_range: int | None = None
    """1 or 255: what white is before `mean` and `std` apply. Needed only where their sizes do not tell."""
    colours: str | None = None
    """RGB, BGR or GRAY."""
    layout: str | None = None
    """NCHW or NHWC."""

    def __post_init__(self) -> None:
        sides = _numbers(self.resize, "resize")
        mean = _numbers(self.mean, "mean")
        std = _numbers(self.std, "std")
        if len(sides) > 2 or any(side % 1 or not 0 < side <= _LONGEST_SIDE for side in sides):
            raise InputError(f"Give --resize as SIDE or HEIGHT WIDTH, whole numbers from 1 to {_LONGEST_SIDE:,}.")
        if any(each <= 0 for each in std) or len(mean) not in (0, 1, 3) or len(std) not in (0, 1, 3):
            raise InputError("Give --mean and --std as one number or three, with --std above 0.")
        for flag, word, known in (
            ("pixel-range", self.pixel_range, ("1", "255")),
            ("colours", self.colours, COLOURS),
            ("layout", self.layout, _CHANNEL_AXES),
        ):
            if word is not None and str(word).upper() not in known:
                raise InputError(f"Give --{flag} as one of {', '.join(known)}, not {word!r}.")

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def read_image(path: Path, wanted: Input, options: Images) -> Decoded:
    """Read one image as the input takes it."""
    shape = _fixed_sizes(wanted)
    layout = _layout(wanted, shape, options)
    sizes = dict(zip(layout[-len(shape) :], shape, strict=True))
    colours = (options.colours or ("GRAY" if sizes["C"] == 1 else "RGB")).upper()
    channels = 1 if colours == "GRAY" else 3
    if sizes["C"] not in (None, channels):
        raise InputError(f"The input '{wanted.name}' is {wanted}, which {colours} images in {layout} do not fit.")

    resized = _to_size(decode_image(path, colours), options, sizes["H"], sizes["W"])
    pixels, scaling = _normalised(_pixels(resized.image, colours), wanted, options)
    notes = [f"Images for '{wanted.name}' were read as {colours} in {layout}, {resized.description}, {scaling}."]
    if layout == "NCHW":
        pixels = pixels.transpose(2, 0, 1)
    if "N" in sizes:
        batch = sizes["N"] or 1
        pixels = np.broadcast_to(pixels, (batch, *pixels.shape))
        if batch > 1:
            notes.append(f"Each image was repeated to fill the model's batch of {batch}.")
    return Decoded(pixels, tuple(notes))


def read_pixels(path: Path, colours: str, *, ignore_alpha: bool = False) -> Array:
    """Read an image as uint8 in HWC, at its own size."""
    if colours not in COLOURS:
        raise InputError(f"Unknown colours '{colours}'. Use one of {', '.join(COLOURS)}.")
    return _pixels(decode_image(path, colours, ignore_alpha=ignore_alpha), colours)


def _numbers(given: object, flag: str) -> list[float]:
    try:
        numbers = [] if given is None else np.asarray(given, float).ravel().tolist()
    except (TypeError, ValueError):
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"Give --{flag} as numbers, not {given!r}.")
    return numbers


def _fixed_sizes(wanted: Input) -> list[int | None]:
    """Return the size of each axis, or None where it is open. An input of unknown rank is taken to have four."""
    declared = ("?",) * 4 if wanted.shape is None else wanted.shape
    if len(declared) not in (3, 4) or not (is_float(wanted.dtype) or wanted.dtype == np.uint8):
        raise InputError(f"The input '{wanted.name}' is {wanted}, which takes no image. Give arrays instead.")
    return [size if isinstance(size, int) else None for size in declared]


def _layout(wanted: Input, shape: list[int | None], options: Images) -> str:
    if options.layout is not None:
        return options.layout.upper()
    possible = [layout for layout, axis in _CHANNEL_AXES.items() if shape[axis] in (1, 3)]
    if not possible:
        possible = [layout for layout, axis in _CHANNEL_AXES.items() if shape[axis] is None]
    if len(possible) != 1:
        raise InputError(
            f"The input '{wanted.name}' is {wanted}, which does not show an axis of 1 or 3 channels alone. "
            "Give --layout NCHW or --layout NHWC."
        )
    return possible[0]


def _to_size(image: "Image", options: Images, height: int | None, width: int | None) -> _Resized:
    """`height` and `width` are those that the model fixes."""
    sides = [int(side) for side in _numbers(options.resize, "resize")]
    if len(sides) == 1:
        return _scaled_and_cropped(image, sides[0], height or sides[0], width or sides[0])
    if len(sides) == 2:
        if height not in (None, sides[0]) or width not in (None, sides[1]):
            raise InputError(
                f"--resize {sides[0]} {sides[1]} is not the model's height and width, {height or 'any'} x "
                f"{width or 'any'}. Leave it out, or give one number to scale and then cut out the middle."
            )
        height, width = sides
    if height and width:
        return _Resized(_resized(image, height, width), f"stretched to {height} x {width}")
    if height:
        width = max(1, round(image.width * (height / image.height)))
        return _Resized(_resized(image, height, width), f"scaled to a height of {height}")
    if width:
        height = max(1, round(image.height * (width / image.width)))
        return _Resized(_resized(image, height, width), f"scaled to a width of {width}")
    return _Resized(image, "at their own sizes")


def _scaled_and_cropped(image: "Image", side: int, height: int, width: int) -> _Resized:
    """Scale the shorter side to `side`, and cut `height` x `width` out of the middle."""
    full_width, full_height = (side * length // min(image.size) for length in image.size)
    if max(height, width) > side or max(full_width, full_height) > 16 * _LONGEST_SIDE:
        raise InputError(f"With --resize {side}, an image does not fit {height} x {width}. Give HEIGHT WIDTH.")
    left = round((full_width - width) / 2)
    top = round((full_height - height) / 2)
    image = _resized(image, full_height, full_width).crop((left, top, left + width, top + height))
    return _Resized(image, f"scaled to a shorter side of {side} and cut to the middle {height} x {width}")


def _normalised(pixels: Array, wanted: Input, options: Images) -> tuple[Array, str]:
    """Return (pixel - mean) / std, and a description of that for the note."""
    mean = _numbers(options.mean, "mean")
    std = _numbers(options.std, "std")
    if wanted.dtype == np.uint8:
        if mean or std or options.pixel_range not in (None, 255):
            raise InputError(f"The input '{wanted.name}' takes uint8 pixels as they are. Leave out --mean and --std.")
        return pixels, "with pixels from 0 to 255"
    if max(len(mean), len(std)) > pixels.shape[2]:
        raise InputError("Grey images have one channel. Give --mean and --std as one number each.")
    white = int(options.pixel_range or _pixel_range(mean, std, wanted))
    mean = mean or [0]
    std = std or [1]
    values = (pixels / np.float32(255 / white) - np.asarray(mean, np.float32)) / np.asarray(std, np.float32)
    return values, f"with pixels from 0 to {white}, less {_spell(mean)}, over {_spell(std)}"


def _spell(numbers: list[float]) -> str:
    return " ".join(f"{number:g}" for number in numbers)


def _pixel_range(mean: list[float], std: list[float], wanted: Input) -> int:
    """A mean of 0.485 is for pixels up to 1, and one of 123.7 for those up to 255. A 0 or a 1 suits both."""
    ranges = {1 if abs(number) < 1 else 255 for number in (*mean, *std) if number not in (0, 1)}
    if len(ranges) == 1:
        return ranges.pop()
    if not mean and not std:
        raise InputError(
            f"The input '{wanted.name}' takes floats, and nothing says how pixels are scaled for it. Give the --mean "
            "and --std that it was trained with, or --pixel-range 1 or 255 for plain pixels."
        )
    raise InputError(
        "--mean and --std do not show whether they are for pixels from 0 to 1 or from 0 to 255. Give --pixel-range 1 "
        "or 255. Pixels are divided by --std, so a scale such as 0.017 must be inverted."
    )


def _resized(image: "Image", height: int, width: int) -> "Image":
    from PIL import Image

    return image.resize((width, height), Image.Resampling.BILINEAR)


def _pixels(image: "Image", colours: str) -> Array:
    pixels = np.atleast_3d(np.asarray(image))
    return np.array(pixels[..., ::-1] if colours == "BGR" else pixels, order="C")


def decode_image(path: Path, colours: str, *, ignore_alpha: bool = False) -> "Image":
    """Read an image upright and opaque, in RGB or in grey. `ignore_alpha` keeps hidden colours, as OpenCV does."""
    check_contents(path)
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError as error:
        raise InputError("Reading images needs Pillow. Install it with: pip install 'lowcast[images]'") from error
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as stored:
                image = _opaque(ImageOps.exif_transpose(stored), ignore_alpha)
                return image.convert("L" if colours == "GRAY" else "RGB")
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is not an image, or it is damaged. Fix or remove it.") from error
    except Exception as error:  # a damaged file can trip a decoder in many ways
        raise InputError(f"Cannot read the image {path}: {one_line(error).rstrip('.')}. Fix or remove it.") from error


def _opaque(image: "Image", ignore_alpha: bool) -> "Image":
    """Bring the image to eight bits a channel, and make it white where it was transparent unless that is ignored."""
    from PIL import Image

    if image.mode in ("I", "F") or image.mode.startswith("I;16"):  # Pillow would clip these at 255
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels are not 8-bit or 16-bit integers")
        return Image.fromarray(np.rint(values / 257).astype(np.uint8))
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    return image if ignore_alpha else Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
