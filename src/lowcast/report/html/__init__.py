"""Show a page as one HTML file that needs nothing else, and is allowed to load nothing.

The style sheet and the script are inlined, and a Content-Security-Policy admits only those two, by their hashes.
"""

import base64
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from importlib import metadata, resources

from lowcast.report.html.charts import draw_chart
from lowcast.report.html.diagrams import draw_diagram
from lowcast.report.html.markup import Content, Markup, lines, tag, void
from lowcast.report.html.tables import draw_table
from lowcast.report.page import Beside, Block, Chart, Code, Diagram, Fact, Facts, Notes, Page, Table, Views


def as_html(page: Page) -> str:
    style = _resource("page.css")
    script = _resource("page.js")
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    head = tag(
        "head",
        void("meta", charset="utf-8"),
        void("meta", http_equiv="Content-Security-Policy", content=policy),
        void("meta", name="viewport", content="width=device-width, initial-scale=1"),
        void("link", rel="icon", href="data:,"),  # or a browser would ask the server for one
        tag("title", f"{page.verdict.upper()}: lowcast {page.subject}".strip()),
        tag("style", style),
        tag("script", script),
    )
    body = tag("body", tag("main", _page(page, itertools.count(1))), tag("footer", f"Measured by {_maker()}"))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _resource(name: str) -> Markup:
    return Markup(resources.files(__name__).joinpath(name).read_text("utf-8"))


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _maker() -> str:
    try:
        return f"lowcast {metadata.version('lowcast')}"
    except metadata.PackageNotFoundError:
        return "lowcast"


def _page(page: Page, numbers: Iterator[int]) -> Markup:
    """Draw a page. Rows that can be linked to take their ids from `numbers`, which nested pages share."""
    blocks = list(_in_full(page.blocks))
    anchors = {key: f"row-{next(numbers)}" for block in blocks if isinstance(block, Table) for key in block.keys}
    header = tag(
        "header",
        tag("p", tag("b", "lowcast"), " ", page.subject, class_="subject") if page.subject else "",
        tag("h1", tag("span", page.verdict, class_="verdict"), " ", page.headline),
        class_=page.verdict,
    )
    return tag("article", header, (_block(block, anchors, numbers) for block in blocks))


def _in_full(blocks: Iterable[Block]) -> Iterator[Block]:
    """Expand each block to its full view, and leave out those that have nothing to show."""
    for block in blocks:
        match block:
            case Views():
                yield from _in_full(block.full())
            case Beside():
                main = list(_in_full(block.main))
                aside = list(_in_full(block.aside))
                if main and aside:
                    yield Beside(main, aside)
                else:
                    yield from main + aside
            case Notes():
                if said := [line for line in block.lines if line]:
                    yield replace(block, lines=said)
            case Chart():
                if any(series.points for series in block.series):
                    yield block
            case "" | Table(rows=[]) | Diagram(boxes=[]) | Facts(items=[]):
                pass
            case _:
                yield block


def _block(block: Block, anchors: Mapping[str, str], numbers: Iterator[int]) -> Content:
    match block:
        case Page():
            return _page(block, numbers)
        case Beside(main, aside):
            columns = (tag("div", (_block(each, anchors, numbers) for each in side)) for side in (main, aside))
            return tag("div", columns, class_="beside")
        case Facts():
            return tag("dl", map(_fact, block.items), class_="facts")
        case Notes():
            return tag("ul", (tag("li", _with_commands(line)) for line in block.lines), class_=f"notes {block.tone}")
        case Code():
            return tag("section", tag("h2", block.title), tag("pre", lines(block.text.splitlines())), class_="card")
        case Table():
            return draw_table(block, anchors)
        case Chart():
            return draw_chart(block, anchors)
        case Diagram():
            return draw_diagram(block, anchors)
    assert isinstance(block, str)
    return tag("p", block)


def _with_commands(text: str) -> Iterator[str]:
    """Set each lowcast command that the text quotes in backticks as code."""
    parts = re.split(r"`(lowcast [^`]*)`", text)
    return (tag("code", part) if index % 2 else part for index, part in enumerate(parts))


def _fact(fact: Fact) -> Markup:
    return tag("div", tag("dt", fact.label), tag("dd", fact.value), tag("dd", fact.remark), class_=f"card {fact.tone}")
