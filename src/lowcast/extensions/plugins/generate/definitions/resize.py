"""Resize with any axis open, as one pass for each axis that changes.

Small stages first work out each axis's taps: where a result reads, and with what weight. The passes only add them up.
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
from tvm import te, tirx

from lowcast.extensions.plugins.generate.definitions.building import Attributes, Expr, Tensor, index, trusted, with_item
from lowcast.extensions.plugins.spec import UnsupportedError

_FINEST = 1024  # the denominator of a scale that is exact
_TAPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}


def resize(attributes: Attributes, x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None) -> Tensor:
    plain = attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch" and not attributes.get("antialias")
    if not plain or attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize" or "int" in str(x.dtype):
        raise UnsupportedError("it is a Resize that crops, antialiases, keeps the aspect ratio or takes integers")
    axes = [axis % x.ndim for axis in attributes.get("axes", range(x.ndim))]
    wanted = dict(zip(axes, sizes or scales or (), strict=True))
    result = te.compute(x.shape, lambda *at: x(*at))
    # The pass along the last axis must gather, so it goes first, while an enlarged image is still small.
    for axis in sorted(wanted, reverse=True):
        old = x.shape[axis]
        new = index(0) + (wanted[axis] if sizes else _scaled(old, wanted[axis]))
        is_unchanged = str(old) == str(new) if sizes else wanted[axis] == 1
        if not is_unchanged:
            scale = _wide(new) / _wide(old) if sizes else _wide(wanted[axis])
            result = _along(result, axis, *_taps(attributes, old, new, scale, x.dtype))
    return result


def _along(x: Tensor, axis: int, positions: Tensor, weights: Tensor | None) -> Tensor:
    def element(*at: Expr) -> Expr:
        taps = range(int(positions.shape[0]))
        values = [x(*with_item(at, axis, trusted(positions(tap, at[axis])))) for tap in taps]
        if weights is None:
            return values[0]
        return reduce(tirx.Add, (values[tap] * weights(tap, at[axis]) for tap in taps))

    return te.compute(with_item(x.shape, axis, positions.shape[1]), element)


def _scaled(size: Expr, scale: float) -> Expr:
    """Ten times 0.7 is 7 in ONNX Runtime, and 6 by ONNX's rule. A scale that can fall out like that is refused."""
    numerator, denominator = Fraction(scale).as_integer_ratio()
    if isinstance(size, tirx.IntImm):
        is_disputed = int(np.float32(size.value * scale)) != int(size.value * scale)
    else:
        is_disputed = denominator > _FINEST
    if is_disputed:
        raise UnsupportedError(f"runtimes disagree on the size that a scale of {scale:g} gives; export it with sizes")
    return size if scale == 1 else size * numerator // denominator


def _wide(number: Any) -> Expr:
    return tirx.const(number, "float64") if isinstance(number, int | float) else number.astype("float64")


def _taps(attributes: Attributes, old: Expr, new: Expr, scale: Expr, dtype: Any) -> tuple[Tensor, Tensor]:
    """Where each result reads along the axis, and with what weight. Nearest has no weights."""
    mode = attributes.get("mode", "nearest")
    offsets = _TAPS[mode]

    def source(at: Expr) -> Expr:
        kind = attributes.get("coordinate_transformation_mode", "half_pixel")
        return _coordinate(kind, _wide(at), _wide(old), _wide(new), scale)

    def position(tap: Expr, at: Expr) -> Expr:
        first = _nearest(attributes.get("nearest_mode"), source(at)) if mode == "nearest" else tirx.floor(source(at))
        return tirx.max(tirx.min(first.astype("int64") + tap + offsets[0], old - 1), index(0))

    def weight(offset: Expr, at: Expr) -> Expr:
        place = tirx.floor(source(at)) + _wide(offset)
        distance = tirx.abs(place - source(at))
        share = 1 - distance if mode == "linear" else _cubic(distance, attributes.get("cubic_coeff_a", -0.75))
        outside = tirx.Or(place < 0, place >= _wide(old))
        return tirx.Select(outside, _wide(0), share) if attributes.get("exclude_outside") else share

    def share(tap: Expr, at: Expr) -> Expr:
        total = sum(weight(offset, at) for offset in offsets) if attributes.get("exclude_outside") else 1
        return (weight(tap + offsets[0], at) / total).astype(dtype)

    shape: Sequence[Expr] = [index(len(offsets)), new]
    return te.compute(shape, position), None if mode == "nearest" else te.compute(shape, share)


def _coordinate(kind: str, at: Expr, old: Expr, new: Expr, scale: Expr) -> Expr:
    exact, centred = scale * old, (at + 0.5) / scale - 0.5
    return {
        "asymmetric": at / scale,
        "align_corners": tirx.Select(exact > 1, at * (old - 1) / tirx.max(exact - 1, _wide(1e-9)), _wide(0)),
        "half_pixel": centred,
        "half_pixel_symmetric": old / 2 * (1 - new / exact) + centred,
        "pytorch_half_pixel": tirx.Select(new > 1, centred, _wide(0)),
        "tf_half_pixel_for_nn": (at + 0.5) / scale,
    }[kind]


def _nearest(rule: str | None, place: Expr) -> Expr:
    if rule in ("floor", "ceil"):
        return getattr(tirx, rule)(place)
    return tirx.floor(place + 0.5) if rule == "round_prefer_ceil" else tirx.ceil(place - 0.5)


def _cubic(distance: Expr, a: float) -> Expr:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return tirx.Select(distance <= 1, near, ((distance - 5) * distance + 8) * distance * a - 4 * a)
