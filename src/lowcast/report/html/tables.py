"""Draw a table as HTML. It is complete as it stands; the script adds sorting, searching and paging."""

import re
from collections.abc import Mapping, Sequence

from lowcast.report.html.markup import Content, Markup, tag, void
from lowcast.report.page import Table

_NUMBER = re.compile(r"(-?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?)(?: dB|%)?")
_WORDS = {"exact": "Infinity", "broken": "-Infinity", "other shape": "-Infinity", "-": "", "": ""}
"""The cells that a column of numbers may also hold, each with what it sorts as."""
_PHRASE = 32  # characters, beyond which a column of sentences may wrap
_NAME = 48  # the same for a column of names


def draw_table(table: Table, anchors: Mapping[str, str]) -> Markup:
    kinds = [_kind(cells) for cells in zip(*table.rows, strict=True)]
    header = tag("tr", (tag("th", name, class_=kind) for name, kind in zip(table.columns, kinds, strict=True)))
    places = {key: index for index, key in enumerate(table.keys)}  # an input and a node may share a name
    ids = {index: anchors[key] for key, index in places.items()}
    rows = (
        tag(
            "tr",
            map(_cell, row, kinds),
            id=ids.get(index),
            class_="bad" if index in table.marked else None,
        )
        for index, row in enumerate(table.rows)
    )
    grid = tag("div", tag("table", tag("thead", header), tag("tbody", rows)), class_="scroll", tabindex=0)
    caption = tag("p", table.caption, class_="caption") if table.caption else ""
    if table.folded:
        summary = tag("summary", tag("h2", table.title), tag("span", f" {len(table.rows):,}", class_="caption"))
        return tag("details", summary, caption, grid, class_="card table")
    return tag("section", tag("h2", table.title), caption, grid, class_="card table")


def _cell(text: str, kind: str | None) -> Markup:
    content: Content = text
    if kind == "path" and len(text) > _NAME:  # exported names read best when they break at a slash
        content = [(part, void("wbr")) for part in re.split("(?<=/)", text)]
    return tag("td", content, class_=kind, data_order=_order(text) if kind == "number" else None)


def _kind(cells: Sequence[str]) -> str | None:
    """Return the style sheet's class for a column with these cells."""
    if all(_order(cell) is not None for cell in cells):
        return "number"
    if any(len(cell) > _PHRASE and " " in cell for cell in cells):
        return "prose"
    return "path" if max(map(len, cells)) > _NAME else None


def _order(text: str) -> str | None:
    """Return the number that a cell sorts as, for JavaScript: empty if it has no figure, and None for words."""
    return number[1].replace(",", "") if (number := _NUMBER.fullmatch(text)) else _WORDS.get(text)
