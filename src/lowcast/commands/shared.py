"""What several commands check or return alike."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from lowcast.errors import InputError
from lowcast.files import check_writable
from lowcast.measure.score import Metric
from lowcast.measure.tolerance import Tolerance

Verdict = Literal["pass", "fail", "unverified", "error"]

_DEFAULT_MIN_METRIC = 0.99


def tolerance_of(
    min_sqnr: float | None, min_cosine: float | None, metric: Metric | None, min_metric: float | None
) -> Tolerance:
    if metric is None and min_metric is not None:
        raise InputError("--min-metric needs a metric to apply to. Give --metric MODULE:FUNCTION.")
    if metric is not None and not callable(metric):
        raise InputError(f"The metric must be a function of two dicts of outputs, not {metric!r}.")
    return Tolerance(min_sqnr, min_cosine, _DEFAULT_MIN_METRIC if metric and min_metric is None else min_metric)


def check_outputs(outputs: Iterable[Path | None], inputs: Sequence[Path]) -> None:
    for path in outputs:
        if path is not None:
            check_writable(path, inputs)
