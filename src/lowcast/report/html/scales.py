"""Fit an axis to its values, with ticks at round numbers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from lowcast.report.page import Axis

_MOST_TICKS = {"count": 6, "share": 5, "linear": 7, "log": 9}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class Scale:
    """The range of an axis and the step between its ticks. On a logarithmic axis, all three are exponents."""

    axis: Axis
    low: float
    high: float
    step: float

    @classmethod
    def fitting(cls, axis: Axis, values: Iterable[float]) -> "Scale":
        """Return a scale that holds the finite values with some room at each end."""
        known = [value for value in (*values, *axis.covers) if math.isfinite(value)]
        if axis.scale == "log":
            known = [math.log10(value) for value in known if value > 0]
        low = min(known, default=0.0)
        high = max(known, default=0.0)
        least_step = 0.01 if axis.scale == "share" else 1
        step = _round_step(max((high - low) / _MOST_TICKS[axis.scale], least_step))
        if axis.scale == "count":
            return cls(axis, low - 1, high + 1, step)
        if axis.scale == "share":
            return cls(axis, max(low - step / 2, 0), min(high + step / 2, 1), step)
        room = max(step / 3, step - (high - low))
        return cls(axis, low - room, high + room, step)

    def share(self, value: float) -> float:
        """Return the value's position, from 0 at the low end to 1 at the high end."""
        if self.axis.scale == "log":
            value = math.log10(value) if value > 0 else self.low
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[tuple[float, str]]:
        """Return each tick's position, as `share` gives it, and its label."""
        first = math.ceil(self.low / self.step - 1e-9)
        last = math.floor(self.high / self.step + 1e-9)
        values = (index * self.step for index in range(first, last + 1))
        return [((value - self.low) / (self.high - self.low), self._label(value)) for value in values]

    def _label(self, value: float) -> str:
        if self.axis.scale == "log":
            return f"{10**value:,g}" if -2 <= value <= 3 else "10" + str(round(value)).translate(_SUPERSCRIPTS)
        return f"{value:.0%}" if self.axis.scale == "share" else f"{value:,.0f}"


def _round_step(least: float) -> float:
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
