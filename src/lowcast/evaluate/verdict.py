"""The verdict. Every command states what it found as measurements, and `verdict_of` alone decides what they mean."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["pass", "fail", "unverified", "error"]
"""A command that could not run raises instead, and its report says "error"."""


@dataclass(frozen=True)
class Measurement:
    """How much of some error was found, and how much of it is allowed."""

    what: str
    """The quantity. For one that could not be measured, a sentence that says why."""
    error: float | None
    """None if it could not be measured."""
    allowed: float = 0.0
    feared: float | None = None
    """What unseen samples may well show, if the criterion can tell. A search then leaves room for that."""
    finding: str = ""
    """A sentence for the user if it fails, where the headline's figures do not show why."""

    @classmethod
    def counting(cls, what: str, problems: Sized) -> "Measurement":
        """Something of which there must be none, such as faults or broken rules."""
        return cls(what, len(problems))

    @classmethod
    def missing(cls, why: str) -> "Measurement":
        return cls(why, None)

    def fails(self, margin: float = 1.0) -> bool:
        """Whether the error, multiplied by `margin`, is more than is allowed. An error of NaN always is."""
        if self.error is None:
            return False
        if margin > 1 and self.feared is not None:
            return not self.feared <= self.allowed
        return not self.error * margin <= self.allowed


def verdict_of(measurements: Iterable[Measurement], margin: float = 1.0) -> Verdict:
    """One failure fails. A pass needs at least one measurement, and none missing.

    A search gives a `margin` above 1 to leave room for inputs that it has not seen.
    """
    measurements = list(measurements)
    if any(each.fails(margin) for each in measurements):
        return "fail"
    if not measurements or any(each.error is None for each in measurements):
        return "unverified"
    return "pass"


def findings_of(measurements: Iterable[Measurement]) -> tuple[str, ...]:
    """A sentence for each failure that names a part, a sample or a kind of output."""
    return tuple(dict.fromkeys(each.finding for each in measurements if each.finding and each.fails()))


def reasons_unverified(measurements: Iterable[Measurement]) -> list[str]:
    """A sentence for each thing that could not be measured."""
    return [each.what for each in measurements if each.error is None]
