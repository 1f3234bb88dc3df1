"""The page of `rebatch`: the new signature and the rewritten nodes, or the node that stands in the way."""

from lowcast.api.rebatch import RebatchResult
from lowcast.report.page import Block, Page, Table, count, db


def rebatch_page(result: RebatchResult) -> Page:
    if result.verdict != "pass":
        return Page("fail", f"Not rebatched. {result.cause}", result.notes)
    signature = [("input", name, shape) for name, shape in result.input_shapes.items()]
    signature += [("output", name, shape) for name, shape in result.output_shapes.items()]
    rewritten = [(name,) for name in result.rewritten]
    blocks: list[Block] = [
        Table("Signature", ("", "Name", "Shape"), signature),
        Table(f"Rewrote {count(len(rewritten), 'node')}", ("Node",), rewritten, brief=3),
        *result.notes,
    ]
    if result.output:
        blocks.append(f"Wrote {result.output}.")
    if not result.batches:
        return Page("pass", "The model runs at those sizes, with the source's results.", blocks)
    sizes = " and ".join(map(str, result.batches))
    return Page("pass", f"At batch {sizes}, each row is the source's: {db(result.sqnr_db)}.", blocks)
