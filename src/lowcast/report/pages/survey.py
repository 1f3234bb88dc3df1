"""A model node by node: its error along the depth, its ranges, the table of layers and the graph around a fault."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lowcast.diagnosis.storage import Storage
from lowcast.diagnosis.surroundings import MOST_DRAWN, Surroundings
from lowcast.diagnosis.survey import Measured, Survey, SurveyedNode
from lowcast.evaluate.agreement import decibels
from lowcast.evaluate.tolerance import Tolerance
from lowcast.formats.floats import FLOAT32, spell
from lowcast.report.page import Axis, Box, Chart, Diagram, Point, Series, Table, db, percent

_NEGLIGIBLE_DB = 100.0  # what float32's own rounding leaves; plotted, it would squeeze the rest
_SMALLEST_PLOTTED = 1e-12
_LARGEST_PLOTTED = 1e12  # masks lie far beyond
_MAGNITUDE = Axis("Magnitude", "log", below="< 10⁻¹²", above="> 10¹²")


class _Stored(NamedTuple):
    """A measured node whose result has a known range, with its place along the depth."""

    place: int
    node: SurveyedNode
    found: Measured
    storage: Storage


def depth_chart(survey: Survey, tolerance: Tolerance | None) -> Chart:
    """Plot each node's own and total error in the order of running."""
    total, own, breaking, origin = (list[Point]() for _ in range(4))
    levels = [found.total.sqnr_db for _, _, found in _charted(survey)]
    ceiling = _NEGLIGIBLE_DB if min(levels, default=0) < _NEGLIGIBLE_DB - 20 else math.inf
    for place, node, found in _charted(survey):
        tip = _tip(node, f"Own: {db(found.own_sqnr_db)}. With inherited: {db(found.total.sqnr_db)}.")
        if found.total.sqnr_db < ceiling:
            total.append(Point(place, found.total.sqnr_db, tip, node.name))
        if found.own_sqnr_db is not None and found.own_sqnr_db < ceiling:
            group = own if found.own_sqnr_db > -math.inf else breaking
            group.append(Point(place, found.own_sqnr_db, tip, node.name))
        if node.is_origin:
            level = found.total.sqnr_db if found.own_sqnr_db is None else found.own_sqnr_db
            origin.append(Point(place, level, tip, node.name))
    series = [
        Series("With inherited", "line", "first", total),
        Series("Own", "dots", "second", own),
        Series("Breaks by itself", "dots", "bad", breaking),
        Series(_origin_label(survey), "rings", "bad", origin),
    ]
    left_out = "exact results" if math.isinf(ceiling) else f"results over {ceiling:.0f} dB"
    caption = (
        "A node's own error is what it gives when all its inputs are right. "
        f"From {_worst(survey.samples)}, without masks and {left_out}."
    )
    axis = Axis("SQNR in dB; lower is worse", "linear", below="NaN, inf", above="exact")
    return Chart("Error along the depth", caption, _depth(survey), axis, series, asked(tolerance))


def asked(tolerance: Tolerance | None) -> list[tuple[str, float]]:
    """A tolerance as a line on an axis of decibels."""
    if tolerance is None or not tolerance.noise:
        return []
    level = decibels(tolerance.noise)
    if tolerance.min_cosine is None:
        return [(f"asked: {tolerance.min_sqnr:g} dB", level)]
    return [(f"asked: about {level:.0f} dB", level)]


def range_charts(survey: Survey) -> Iterator[Chart]:
    """Plot results against the limits of their types: one chart for each narrow float type, and one for all grids."""
    stored = [
        _Stored(place, node, found, found.storage)
        for place, node, found in _charted(survey)
        if found.storage and found.peak
    ]
    floats = [each for each in stored if not each.storage.grid]
    for storage in dict.fromkeys(each.storage for each in floats if each.storage.high < FLOAT32.largest):
        yield _float_chart(survey, storage, floats)
    if grids := [each for each in stored if each.storage.grid]:
        yield _grid_chart(survey, grids)


def _float_chart(survey: Survey, narrow: Storage, held: Sequence[_Stored]) -> Chart:
    inside, wide, outside = (list[Point]() for _ in range(3))
    for place, node, found, storage in held:
        point = _peak(place, node, found)
        if storage != narrow:
            wide.append(point)
        elif found.out_of_range:
            outside.append(point)
        else:
            inside.append(point)
    others = " or ".join(sorted({storage.type for *_, storage in held} - {narrow.type}))
    series = [
        Series(f"In {narrow.type}", "dots", "first", inside),
        Series(f"In {others}", "dots", "second", wide),
        Series("Overflows", "dots", "bad", outside),
    ]
    limits = [("largest", narrow.high), ("smallest normal", narrow.finest)]
    near = [(f"{name}: {spell(level)}", level) for name, level in limits if math.isfinite(_plotted(level))]
    caption = "The largest magnitude that each result should reach, apart from masks."
    if not near:
        caption += f" {narrow.type} spans {spell(narrow.finest)} to {spell(narrow.high)}, far beyond this axis."
    return Chart(f"Values against {narrow.type}'s range", caption, _depth(survey), _MAGNITUDE, series, near)


def _grid_chart(survey: Survey, held: Sequence[_Stored]) -> Chart:
    bars = [Point(place, _plotted(max(-s.low, s.high)), (), base=_plotted(s.finest)) for place, _, _, s in held]
    peaks = [(found.out_of_range, _peak(place, node, found)) for place, node, found, _ in held]
    series = [
        Series("Grid", "bars", "plain", bars),
        Series("Fits", "dots", "first", [point for clipped, point in peaks if not clipped]),
        Series("Clipped", "dots", "second", [point for clipped, point in peaks if clipped]),
    ]
    caption = (
        "A bar runs from a grid's step to its furthest value, and a dot is the largest magnitude that the result "
        "should reach. Calibration may clip a few values to make the steps finer."
    )
    return Chart("Values against their grids", caption, _depth(survey), _MAGNITUDE, series)


def _peak(place: int, node: SurveyedNode, found: Measured) -> Point:
    tip = _tip(node, f"From {spell(found.low)} to {spell(found.high)}; {_holder(found.storage)}.")
    return Point(place, _plotted(found.peak), tip, node.name)


def _plotted(magnitude: float) -> float:
    """A magnitude beyond the axis becomes infinite, which is drawn at the axis's end."""
    if magnitude < _SMALLEST_PLOTTED:
        return -math.inf
    return math.inf if magnitude > _LARGEST_PLOTTED else magnitude


def _holder(storage: Storage | None) -> str:
    if storage is not None and storage.grid:
        return f"its {storage.type} grid spans {spell(storage.low)} to {spell(storage.high)}"
    return f"{storage.type} ends at {spell(storage.high)}" if storage else ""


def layer_table(survey: Survey, reasons: Mapping[str, str] | None = None) -> Table:
    """List every node, with the `reasons` for its precision if there are any. Empty columns are left out."""
    rows = []
    for place, node in enumerate(survey.nodes, 1):
        row = {"#": str(place), "Node": node.name, "Op": node.op, "Precision": node.precision}
        if node.name in survey.macs:
            row["Multiply-adds"] = percent(survey.macs[node.name])
        if node.measured:
            row |= _figures(node.measured)
        reason = reasons.get(node.name) if reasons else None
        row["Why"] = "; ".join(filter(None, [reason, *_remarks(survey, node)]))
        rows.append(row)
    order = ("#", "Node", "Op", "Precision", "Multiply-adds", "Own", "With inherited", "Peak", "Why")
    columns = [name for name in order if any(row.get(name) for row in rows)]
    caption = f"Figures are from {_worst(survey.samples)}, and count the casts and Q/DQ pairs of a node's result."
    return Table(
        "Layers",
        ["Remarks" if name == "Why" and reasons is None else name for name in columns],
        [[row.get(name, "-") for name in columns] for row in rows],
        brief=0,
        caption=caption if survey.samples else "",
        keys=[node.name for node in survey.nodes],
        marked={index for index, node in enumerate(survey.nodes) if node.is_origin},
    )


def _figures(found: Measured) -> dict[str, str]:
    total = "other shape" if found.total.wrong_shapes else db(found.total.sqnr_db)
    return {"Own": db(found.own_sqnr_db), "With inherited": total, "Peak": spell(found.peak)}


def _remarks(survey: Survey, node: SurveyedNode) -> Iterator[str]:
    if node.is_origin and survey.origin:
        yield f"{_origin_label(survey).lower()}: {survey.origin.cause}"
    if (found := node.measured) is None or (storage := found.storage) is None:
        return
    if found.out_of_range:
        yield f"reaches {spell(found.high if found.high > storage.high else found.low)}, but {_holder(storage)}"
    elif not storage.holds(found.low, found.high):
        yield "a mask, which may saturate"
    for number, what in ((found.total.nans, "NaN"), (found.total.infs, "infinite")):
        if number:
            yield f"{number:,} {what}"


def fault_diagram(around: Surroundings, survey: Survey | None) -> Diagram:
    survey = survey or Survey()
    rows = {node.name for node in survey.nodes}
    own = {each.node: each.own_sqnr_db for each in survey.tensors}
    boxes = []
    for each in around:
        is_node = each.kind != "value"
        level = own.get(each.name) if is_node else None
        remark = each.type if level is None else f"{each.type}, own: {db(level)}"
        row = each.name if is_node and each.name in rows else ""
        boxes.append(Box(each.op, each.name, remark, each.sources, each.kind, row))
    faults = sum(each.kind == "fault" for each in around)
    caption = "Only the nearest neighbours are drawn"
    if faults >= MOST_DRAWN:
        caption += f", and at most {faults} nodes at fault"
    blameless = survey.origin is not None and not survey.origin.decisive
    return Diagram("Around the largest error" if blameless else "Around the fault", f"{caption}.", boxes)


def _charted(survey: Survey) -> Iterator[tuple[int, SurveyedNode, Measured]]:
    """The nodes to plot, each with its place. A mask would drown the rest, so it is plotted only if it does harm."""
    for place, node in enumerate(survey.nodes, 1):
        if (found := node.measured) and (not found.mask or node.is_origin or found.own_sqnr_db == -math.inf):
            yield place, node, found


def _depth(survey: Survey) -> Axis:
    return Axis("Node, in the order of running", "count", (1, len(survey.nodes)))


def _tip(node: SurveyedNode, figures: str) -> tuple[str, ...]:
    return node.name, f"{node.op} in {node.precision}", figures


def _origin_label(survey: Survey) -> str:
    return "Origin" if survey.origin and survey.origin.decisive else "Most harmful"


def _worst(samples: int) -> str:
    return "the worst sample" if samples == 1 else f"the {samples} worst samples"
