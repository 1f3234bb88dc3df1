"""Find inputs that have been rounded to 8 bits before, as the pixels of an image have.

After normalising, each channel's values still lie on 256 evenly spaced levels. Any other grid rounds them a second
time. With the levels' own spacing as the smoothing factor, and one of them as the shift, rounding loses nothing.
"""

import numpy as np

from lowcast.lowering.calibration.channels import Channels
from lowcast.lowering.calibration.ranges import Fit

_FEWEST_STEPS, _MOST_STEPS = 64, 255
_SLACK = 0.01  # of a step, for the float32 arithmetic that normalised the values


def lattice_fit(channels: Channels, *, symmetric: bool) -> Fit | None:
    """Return the fit that puts every value exactly on the 8-bit grid, or None if there is none."""
    low, spans = channels.low, channels.high - channels.low
    gaps = np.diff(np.sort(channels.bulk, axis=0), axis=0)
    narrowest = gaps.min(0, initial=np.inf, where=gaps > spans / _MOST_STEPS * _SLACK)
    counts = np.rint(spans / narrowest)
    if not _FEWEST_STEPS <= counts.min() <= counts.max() <= _MOST_STEPS:
        return None
    steps = spans / counts
    levels = (channels.bulk - low) / steps
    if np.abs(levels - np.rint(levels)).max() > _SLACK:
        return None

    scale = float(np.exp(np.log(steps).mean()))
    below = np.ceil(counts / 2)
    # A symmetric grid takes its scale from 127 steps, and still holds one more below them.
    lowest = -127 if symmetric else -128
    return Fit(
        shift=low + below * steps,
        factor=steps / scale,
        low=lowest * scale,
        high=127 * scale,
        least=-float(below.max()) * scale,
        most=float((counts - below).max()) * scale,
        noise=0.0,
    )
