"""Show a page in a terminal, briefly."""

import re

import rich.table
from rich.console import Console
from rich.text import Text

from lowcast.report.page import Code, Page, Table

_COLOURS = {"pass": "green", "fail": "red", "error": "red", "unverified": "yellow"}
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str, style: str = "") -> Text:
    """Names come from users' files: they must neither count as markup nor steer the terminal."""
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text), style)


def show(page: Page, console: Console) -> None:
    badge = f"{page.verdict.upper()}  " if page.verdict in _COLOURS else ""
    console.print(
        Text.assemble((badge, f"bold {_COLOURS.get(page.verdict, '')}"), plain(page.headline)), soft_wrap=True
    )
    for block in page.blocks:
        if isinstance(block, Page):
            show(block, console)
            console.print()
        elif isinstance(block, Table):
            _show_table(block, console)
        elif isinstance(block, Code):
            console.print(plain(block.title, "bold"))
            console.print(plain("".join(f"  {line}\n" for line in block.text.splitlines())), soft_wrap=True, end="")
        elif block:
            console.print(plain(block), soft_wrap=True)


def _show_table(table: Table, console: Console) -> None:
    if not table.rows or not table.brief:
        return
    grid = rich.table.Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
    for column in table.columns:
        grid.add_column(column, overflow="fold")
    for row in table.rows[: table.brief]:
        grid.add_row(*(plain(cell.replace("\n", "\\n")) for cell in row))
    console.print(plain(table.title, "bold"))
    console.print(grid)
    if hidden := len(table.rows[table.brief :]):
        console.print(plain(f"  and {hidden:,} more, which --report lists", "dim"))
