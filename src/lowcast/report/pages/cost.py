"""What accuracy costs: the error at the outputs as more of a model is lowered."""

import math

from lowcast.api.lowered import LowerResult
from lowcast.diagnosis.survey import Survey
from lowcast.report.page import Axis, Chart, Point, Series, count, db, percent
from lowcast.report.pages.survey import asked


def cost_chart(result: LowerResult, survey: Survey) -> Chart:
    """Empty unless the search measured sensitivity."""
    points = [_point(each.macs, each.nodes, each.sqnr_db) for each in reversed(result.curve) if each.sqnr_db < math.inf]
    lowered = sum(share for node, share in survey.macs.items() if result.plan.precision_of(node) == result.precision)
    chosen = []
    if points and result.sqnr_db is not None:
        tip = "This plan", f"{percent(min(lowered, 1))} of the multiply-adds: {db(result.sqnr_db)}"
        chosen = [Point(lowered, result.sqnr_db, tip)]
    series = [
        Series("Estimated", "line", "first", points),
        Series("This plan", "rings", "good" if result.verdict == "pass" else "bad", chosen),
    ]
    return Chart(
        "Accuracy against cost",
        "From right to left, the nodes with most noise for their cost are widened. "
        "The line is estimated by adding up the noise that each group of nodes gave alone.",
        Axis(f"Multiply-adds in {result.precision}", "share"),
        Axis("SQNR in dB", "linear", below="NaN, inf", above="exact"),
        series if survey.macs else [],
        asked(result.tolerance),
    )


def _point(macs: float, nodes: int, level: float) -> Point:
    return Point(
        macs, level, (f"{count(nodes, 'node')} lowered", f"{percent(min(macs, 1))} of the multiply-adds: {db(level)}")
    )
