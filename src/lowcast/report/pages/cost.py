"""What accuracy costs: the error at the outputs as more of a model is lowered."""

import math
from collections.abc import Iterator

from lowcast.api.lowered import LowerResult
from lowcast.diagnosis.survey import Survey
from lowcast.evaluate.agreement import decibels
from lowcast.report.page import Axis, Chart, Point, Series, count, db, percent
from lowcast.report.pages.survey import asked

_BROKEN_DB = -200.0  # the search gives a huge noise to groups that break only together


def cost_chart(result: LowerResult, survey: Survey) -> Chart:
    """Empty unless the search measured sensitivity."""
    if result.curve:
        points = [_point(each.macs, each.nodes, each.sqnr_db) for each in result.curve]
        name, how = "Measured", "measured on the worst tuning samples"
    else:
        points = list(_estimates(result, survey))
        name, how = "Estimated", "estimated by adding up the noise that each group of nodes gave alone"
    lowered = sum(share for node, share in survey.macs.items() if result.plan.precision_of(node) == result.precision)
    chosen = []
    if points and result.sqnr_db is not None:
        tip = "This plan", f"{percent(min(lowered, 1))} of the multiply-adds: {db(result.sqnr_db)}"
        chosen = [Point(lowered, result.sqnr_db, tip)]
    series = [
        Series(name, "line", "first", points),
        Series("This plan", "rings", "good" if result.verdict == "pass" else "bad", chosen),
    ]
    return Chart(
        "Accuracy against cost",
        f"From right to left, the nodes with most noise for their cost are widened. The line is {how}.",
        Axis(f"Multiply-adds in {result.precision}", "share"),
        Axis("SQNR in dB", "linear", below="NaN, inf", above="exact"),
        series if survey.macs else [],
        asked(result.tolerance),
    )


def _estimates(result: LowerResult, survey: Survey) -> Iterator[Point]:
    """Rounding errors are nearly independent, so their noises add up."""
    macs, nodes, noise = 0.0, 0, 0.0
    for group in reversed(result.sensitivity):
        macs, nodes = macs + sum(survey.macs.get(name, 0.0) for name in group.nodes), nodes + len(group.nodes)
        noise += 10 ** (-group.sqnr_db / 10) if group.sqnr_db > _BROKEN_DB else math.inf
        if noise:
            yield _point(macs, nodes, decibels(noise))


def _point(macs: float, nodes: int, level: float) -> Point:
    return Point(
        macs, level, (f"{count(nodes, 'node')} lowered", f"{percent(min(macs, 1))} of the multiply-adds: {db(level)}")
    )
