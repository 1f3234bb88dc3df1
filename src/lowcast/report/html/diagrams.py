"""Draw a small graph as inline SVG, in layers from the top down.

This is Sugiyama's method in brief: each box gets a layer, a long edge gets a slot in each layer that it passes, and a
few sweeps move every slot towards the mean of its neighbours.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from unicodedata import east_asian_width

from lowcast.report.html.markup import Markup, figure, lines, tag
from lowcast.report.page import Box, Diagram, visible

_WIDTH = 188  # pixels, like all sizes here
_VALUE_WIDTH = 118
_HEIGHT = 56
_GAP = 14  # between the slots of a layer
_RISE = 26  # between layers
_LETTER = 7.1  # the width of one in a name
_SWEEPS = 4


@dataclass(eq=False)
class _Slot:
    """The place of a box or, without one, a place kept free for an edge that passes through a layer."""

    layer: int
    box: Box | None = None
    x: float = 0.0
    above: list["_Slot"] = field(default_factory=list)
    below: list["_Slot"] = field(default_factory=list)

    @property
    def width(self) -> int:
        if self.box is None:
            return 4
        return _VALUE_WIDTH if self.box.kind == "value" else _WIDTH

    @property
    def weight(self) -> int:
        """Nodes have their way over values and edges, which keeps a chain of them straight."""
        return 100 if self.box and self.box.kind != "value" else 1

    @property
    def y(self) -> int:
        return self.layer * (_HEIGHT + _RISE)


def draw_diagram(diagram: Diagram, anchors: Mapping[str, str]) -> Markup:
    slots = _slots(diagram.boxes)
    _arrange(slots)
    left = min(slot.x - slot.width / 2 for slot in slots) - 2
    right = max(slot.x + slot.width / 2 for slot in slots) + 2
    drawing = tag(
        "svg",
        (_edge(source, slot) for slot in slots for source in slot.above),
        (_box(slot.box, slot, anchors) for slot in slots if slot.box),
        class_="diagram",
        viewBox=f"{left:.0f} -2 {right - left:.0f} {max(slot.y for slot in slots) + _HEIGHT + 4}",
        width=right - left,
        role="group",
        aria_label=diagram.title,
    )
    return figure(diagram.title, diagram.caption, drawing)


def _slots(boxes: Sequence[Box]) -> list[_Slot]:
    """Give each box a slot below its sources, and link the slots, through empty ones where an edge skips a layer."""
    placed: list[_Slot] = []
    for box in boxes:
        placed.append(_Slot(max((placed[index].layer + 1 for index in box.sources), default=0), box))
    for index in reversed(range(len(boxes))):  # each sits just above its first reader, which keeps edges short
        readers = [slot.layer for slot, box in zip(placed, boxes, strict=True) if index in box.sources]
        if readers:
            placed[index].layer = min(readers) - 1
    for_edges = []
    for slot, box in zip(placed, boxes, strict=True):
        for index in box.sources:
            source = placed[index]
            passing = [_Slot(layer) for layer in range(source.layer + 1, slot.layer)]
            for_edges += passing
            for upper, lower in itertools.pairwise([source, *passing, slot]):
                upper.below.append(lower)
                lower.above.append(upper)
    return placed + for_edges


def _arrange(slots: Sequence[_Slot]) -> None:
    """Sweep down and up, moving each slot towards its neighbours in the layer before, as far as there is room."""
    layers = defaultdict[int, list[_Slot]](list)
    for slot in slots:
        layers[slot.layer].append(slot)
    for downwards in [True, False] * _SWEEPS:
        for layer in sorted(layers, reverse=not downwards):
            wish = {s: _centre((s.above if downwards else s.below) or [s]) for s in layers[layer]}
            row = sorted(layers[layer], key=wish.__getitem__)
            row[0].x = 0
            for before, slot in itertools.pairwise(row):
                slot.x = before.x + (before.width + slot.width) / 2 + _GAP
            shift = fmean((wish[slot] - slot.x for slot in row), [slot.weight for slot in row])
            for slot in row:
                slot.x += shift


def _centre(slots: Sequence[_Slot]) -> float:
    return fmean((slot.x for slot in slots), [slot.weight for slot in slots])


def _edge(source: _Slot, target: _Slot) -> Markup:
    # Edges that meet at a box reach it side by side.
    inlets = sorted(target.above, key=lambda slot: slot.x)
    x = target.x + (inlets.index(source) - (len(inlets) - 1) / 2) * min(28, target.width / len(inlets))
    start = source.y + _HEIGHT
    end = target.y - 6 if target.box else target.y  # room for the arrowhead
    middle = (start + end) / 2
    curve = f"M{source.x:.0f} {start}C{source.x:.0f} {middle} {x:.0f} {middle} {x:.0f} {end}"
    if target.box is None:
        return tag("path", d=f"{curve}v{_HEIGHT}", class_="edge")
    return tag("g", tag("path", d=curve, class_="edge"), tag("path", d=f"M{x:.0f} {end}h-4l4 6l4-6z", class_="arrow"))


def _box(box: Box, slot: _Slot, anchors: Mapping[str, str]) -> Markup:
    anchor = anchors.get(box.row)
    room = int(slot.width / _LETTER) - 1
    return tag(
        "a" if anchor else "g",
        tag("title", lines([box.title, box.name, box.remark])),
        tag("rect", x=slot.x - slot.width / 2, y=slot.y, width=slot.width, height=_HEIGHT, rx=7),
        tag("text", _shortened(box.title, room), x=slot.x, y=slot.y + 18, class_="title"),
        tag("text", _shortened(box.name, room), x=slot.x, y=slot.y + 33, class_="name"),
        tag("text", _shortened(box.remark, room + 4), x=slot.x, y=slot.y + 48, class_="remark"),
        class_=box.kind,
        href=anchor and f"#{anchor}",
    )


def _shortened(text: str, room: int) -> str:
    """Keep as much of the end of the text as fits into `room` columns, since exported names differ at their ends."""
    text = visible(text)
    widths = itertools.accumulate(2 if east_asian_width(letter) in ("W", "F") else 1 for letter in reversed(text))
    fitting = sum(width <= room for width in widths)
    return text if fitting == len(text) else "…" + text[1 - fitting :]
