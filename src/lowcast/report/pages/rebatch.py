"""The page of `rebatch`."""

from lowcast.api.rebatch import RebatchResult
from lowcast.report.page import Block, Page, Table, count, db


def rebatch_page(result: RebatchResult) -> Page:
    if result.verdict != "pass":
        return Page("fail", f"Not rebatched. {result.cause}", result.notes)
    sides = {"input": result.input_shapes, "output": result.output_shapes}
    blocks: list[Block] = [
        Table("Signature", ("", "Name", "Shape"), [(role, *port) for role in sides for port in sides[role].items()]),
        Table(f"Rewrote {count(len(result.rewritten), 'node')}", ("Node",), [(n,) for n in result.rewritten], brief=3),
        *result.notes,
        f"Wrote {result.output}." if result.output else "",
    ]
    if not result.batches:
        return Page("pass", "The model runs at those sizes, with the source's results.", blocks)
    sizes = " and ".join(map(str, result.batches))
    return Page("pass", f"At batch {sizes}, each row is the source's: {db(result.sqnr_db)}.", blocks)
