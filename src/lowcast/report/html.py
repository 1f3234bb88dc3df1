"""Show a page as one HTML file that needs nothing else."""

from html import escape

from lowcast.report.page import Block, Code, Page, Table

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 75rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.25rem } h2 { font-size: 1rem; margin: 1.5rem 0 .25rem }
.verdict { color: white; background: #666; border-radius: .25rem; padding: .1rem .5rem; text-transform: uppercase }
.pass { background: #18794e } .fail, .error { background: #c62828 } .unverified { background: #946800 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem .75rem .2rem 0; border-bottom: 1px solid #8884 }
td:first-child { overflow-wrap: anywhere } th { position: sticky; top: 0; background: Canvas }
pre { background: #8882; padding: .75rem; overflow-x: auto }
"""


def as_html(page: Page) -> str:
    head = f'<meta charset="utf-8"><title>lowcast: {escape(page.verdict)}</title><style>{_STYLE}</style>'
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{_render(page)}</body></html>\n'


def _render(block: Block) -> str:
    if isinstance(block, Page):
        badge = f'<span class="verdict {escape(block.verdict)}">{escape(block.verdict)}</span>'
        return f"<h1>{badge} {escape(block.headline)}</h1>\n" + "".join(map(_render, block.blocks))
    if isinstance(block, Code):
        return f"<h2>{escape(block.title)}</h2><pre>{escape(block.text)}</pre>\n"
    if isinstance(block, Table):
        header = "".join(f"<th>{escape(column)}</th>" for column in block.columns)
        rows = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>\n" for row in block.rows)
        return f"<h2>{escape(block.title)}</h2><table><tr>{header}</tr>\n{rows}</table>\n" if rows else ""
    return f"<p>{escape(block)}</p>\n" if block else ""
