"""Show a page in a terminal, briefly."""

from collections.abc import Iterable

import rich.table
from rich.console import Console
from rich.text import Text

from lowcast.report.page import Beside, Block, Code, Notes, Page, Table, Views, visible

_COLOURS = {"pass": "green", "fail": "red", "error": "red", "unverified": "yellow"}


def plain(text: str, style: str = "") -> Text:
    """Return one line that counts neither as markup nor as a command to the terminal."""
    return Text(visible(text), style)


def show(page: Page, console: Console) -> None:
    badge = f"{page.verdict.upper()}  " if page.verdict in _COLOURS else ""
    headline = Text.assemble((badge, f"bold {_COLOURS.get(page.verdict, '')}"), plain(page.headline))
    console.print(headline, soft_wrap=True)
    _show_blocks(page.blocks, console)


def _show_blocks(blocks: Iterable[Block], console: Console) -> None:
    for block in blocks:
        match block:
            case Page():
                show(block, console)
                console.print()
            case Table():
                _show_table(block, console)
            case Code(title, text):
                console.print(plain(title, "bold"))
                _show_blocks([f"  {line}" for line in text.splitlines()], console)
            case Views(inner) | Notes(inner):
                _show_blocks(inner, console)
            case Beside(main, aside):
                _show_blocks([*main, *aside], console)
            case str() if block:
                console.print(plain(block), soft_wrap=True)


def _show_table(table: Table, console: Console) -> None:
    if not table.rows or not table.brief:
        return
    grid = rich.table.Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
    for column in table.columns:
        grid.add_column(plain(column), overflow="fold")
    for row in table.rows[: table.brief]:
        grid.add_row(*map(plain, row))
    console.print(plain(table.title, "bold"))
    console.print(grid)
    if hidden := len(table.rows[table.brief :]):
        console.print(plain(f"  and {hidden:,} more, which --report lists", "dim"))
