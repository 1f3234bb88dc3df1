"""Draw a chart as inline SVG.

Horizontal positions are percentages, so a chart fills any width while its text keeps its size. Infinite values go into
a band above or below the axis.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from lowcast.report.html.markup import Markup, figure, lines, tag
from lowcast.report.html.scales import Scale
from lowcast.report.page import Chart, Point, Series

_HEIGHT = 180  # pixels, like all heights here
_BAND = 22  # beyond either end of the axis, for infinities
_MARGIN = 40  # for the labels below
_STRIPS = 300  # across; of the points in one, only the extremes are drawn


def draw_chart(chart: Chart, anchors: Mapping[str, str]) -> Markup:
    plot = _Plot(chart, anchors)
    shown = [(series, plot.thinned(series.points)) for series in chart.series if series.points]
    legend = (tag("li", series.name, class_=f"{series.mark} {series.tone}") for series, _ in shown)
    drawing = tag(
        "svg",
        plot.axes(),
        plot.limits(),
        (plot.marks(series, points) for series, points in shown),
        class_="chart",
        height=plot.floor + _MARGIN,
        role="img",
        aria_label=chart.title,
    )
    caption = chart.caption
    if any(len(points) < len(series.points) for series, points in shown):
        caption += " Where points crowd, the highest and the lowest are drawn."
    key = tag("ul", tag("li", chart.y.title, class_="unit"), legend, class_="legend")
    return figure(chart.title, caption, key, drawing)


class _Plot:
    """A chart's scales, and the parts of its drawing. As in SVG, y grows downwards."""

    def __init__(self, chart: Chart, anchors: Mapping[str, str]) -> None:
        self._chart = chart
        self._anchors = anchors
        points = [point for series in chart.series for point in series.points]
        heights = {*(point.y for point in points), *(point.base for point in points if point.base is not None)}
        self._across = Scale.fitting(chart.x, (point.x for point in points))
        self._up = Scale.fitting(chart.y, [*heights, *(level for _, level in chart.limits)])
        self._bands = [end for end in (math.inf, -math.inf) if end in heights]
        self._top = 8
        if math.inf in heights:
            self._top += _BAND + 4
        self.floor = self._top + _HEIGHT
        if -math.inf in heights:
            self.floor += _BAND + 8

    def thinned(self, points: Sequence[Point]) -> Sequence[Point]:
        """Of a great many points, keep only the highest and the lowest in each vertical strip."""
        if len(points) <= 2 * _STRIPS:
            return points
        strips = defaultdict[tuple[int, float], list[Point]](list)
        for point in points:
            band = 0.0 if math.isfinite(point.y) else point.y
            strips[int(self._across.share(point.x) * _STRIPS), band].append(point)
        kept = {id(pick(strip, key=lambda point: point.y)) for strip in strips.values() for pick in (min, max)}
        return [point for point in points if id(point) in kept]

    def axes(self) -> Iterator[Markup]:
        for end in self._bands:
            y = self._y(end)
            label = self._chart.y.above if end > 0 else self._chart.y.below
            yield tag("rect", y=y - _BAND / 2 + 2, width="100%", height=_BAND - 4, rx=3, class_="band")
            yield tag("text", label, x=-8, y=y + 4, text_anchor="end")
        for share, label in self._up.ticks():
            y = round(self._top + (1 - share) * _HEIGHT) + 0.5
            yield tag("line", x2="100%", y1=y, y2=y, class_="grid")
            yield tag("text", label, x=-8, y=y + 4, text_anchor="end")
        for share, label in self._across.ticks():
            yield tag("text", label, x=f"{share:.2%}", y=self.floor + 17, text_anchor="middle")
        yield tag("text", self._chart.x.title, x="50%", y=self.floor + 34, text_anchor="middle")

    def limits(self) -> Iterator[Markup]:
        for label, level in self._chart.limits:
            y = self._y(level)
            # The label takes the emptiest of the line's four corners.
            end, middle = min(itertools.product((0, 1), (y - 9, y + 10)), key=lambda corner: self._crowd(*corner))
            text = tag("text", label, x=f"{end:.0%}", y=middle + 4, text_anchor="end" if end else None)
            yield tag("g", tag("line", x2="100%", y1=y, y2=y), text, class_="limit")

    def _crowd(self, end: int, y: float) -> float:
        """Count the points that a label would hide at this height, at the left (0) or the right (1) end."""
        if not 0 < y < self.floor:
            return math.inf
        points = (point for series in self._chart.series for point in series.points)
        return sum(abs(self._across.share(p.x) - end) < 0.25 and abs(self._y(p.y) - y) < 9 for p in points)

    def marks(self, series: Series, points: Sequence[Point]) -> Markup:
        look = f"{series.mark} {series.tone}"
        line = ""
        if series.mark == "line":
            line = self._line(points)
            if len(points) > 30:  # on a long line, points are only there to be pointed at
                look += " quiet"
        radius = self._radius(series)
        return tag("g", line, (self._mark(point, radius) for point in points), class_=look)

    def _radius(self, series: Series) -> float:
        if series.mark == "rings":
            return 7
        number = sum(len(each.points) for each in self._chart.series)
        if number < 60:
            return 3.5
        return 2.6 if number < 400 else 2

    def _line(self, points: Sequence[Point]) -> Markup:
        """Join the points, with a gap at each infinity. A path takes no percentages, so it is stretched to fit."""
        steps = []
        command = "M"
        for point in points:
            if math.isfinite(point.y):
                steps.append(f"{command}{self._across.share(point.x) * 1000:.1f} {self._y(point.y):.1f}h0")
                command = "L"
            else:
                command = "M"
        stretch = {"viewBox": f"0 0 1000 {self.floor}", "preserveAspectRatio": "none"}
        return tag("svg", tag("path", d="".join(steps)), height=self.floor, **stretch)

    def _mark(self, point: Point, radius: float) -> Markup:
        x = f"{self._across.share(point.x):.2%}"
        y = self._y(point.y)
        if point.base is not None:
            return tag("line", x1=x, x2=x, y1=self._y(point.base), y2=y)
        beyond = None if math.isfinite(point.y) else "beyond"
        dot = tag("circle", tag("title", lines(point.tip)), cx=x, cy=y, r=radius, class_=beyond)
        anchor = self._anchors.get(point.row)
        return tag("a", dot, href=f"#{anchor}", tabindex=-1) if anchor else dot

    def _y(self, value: float) -> float:
        if math.isinf(value):
            return _BAND / 2 if value > 0 else self.floor - _BAND / 2
        return self._top + (1 - self._up.share(value)) * _HEIGHT
