"""The page of `lower`."""

from collections import defaultdict
from collections.abc import Iterator

from lowcast.commands.lower import LowerResult
from lowcast.numerics.formats import spell
from lowcast.plan import Plan
from lowcast.report.page import Block, Page, Table, count, db, percent, shares
from lowcast.report.pages.parts import (
    and_more,
    closeness,
    compute_type_tables,
    output_table,
    snapshot_blocks,
)


def lower_page(result: LowerResult) -> Page:
    if result.verdict == "unverified":
        headline = f"Lowered to {result.precision} by structural rules alone. Without data, nothing was measured."
    else:
        which = "held-back sample" if result.held_back else "sample"
        headline = (
            f"{result.precision}: {closeness(result)} on {count(result.samples, which)} (asked: {result.tolerance})."
        )
    macs = f"Multiply-adds: {shares(result.macs)}. " if result.macs else ""
    sensitivity = [
        (group.nodes[0], str(len(group.nodes)), db(group.sqnr_db), "yes" if group.widened else "no")
        for group in sorted(result.sensitivity, key=lambda group: group.sqnr_db)
    ]
    curve = [(percent(point.macs), str(point.nodes), db(point.sqnr_db)) for point in result.curve]
    written = " and ".join(str(path) for path in (result.output, result.plan_file) if path)
    written += f", and the float32 export as {result.export_file}" if result.export_file else ""
    blocks: list[Block] = [
        f"{macs}Size: {result.size:.2f} of the source.",
        output_table(result.outputs, brief=8 if len(result.outputs) > 1 or result.verdict == "fail" else 0),
        *_plan(result.plan),
        Table("Most sensitive", ("From node", "Nodes", "Lowered alone", "Widened"), sensitivity, brief=3 * bool(curve)),
        Table("Accuracy against cost, on the worst samples", ("Multiply-adds lowered", "Nodes", "SQNR"), curve),
        *snapshot_blocks(result.snapshot),
        *compute_type_tables([(name, each.type, each.reason) for name, each in result.plan.compute.items()]),
        *result.notes,
        f"Wrote {written}." if written else "",
    ]
    return Page(result.verdict, headline, blocks)


def _plan(plan: Plan) -> Iterator[str | Table]:
    wide = [name for name, choice in plan.nodes.items() if choice.precision == "int16" != plan.precision]
    done = {
        f"{count(len(plan.kept), 'node')} kept in float32": plan.kept,
        f"{count(len(wide), 'node')} with 16-bit activations": wide,
        f"{count(len(plan.smoothing), 'operand')} smoothed": plan.smoothing,
        f"{count(len(plan.rescales), 'matrix op')} rescaled": plan.rescales,
        f"{count(len(plan.masks), 'mask')} given a safe value": plan.masks,
        f"{count(len(plan.folds), 'BatchNormalization')} folded": plan.folds,
    }
    if any(done.values()):
        yield f"Plan: {', '.join(what for what, any_ in done.items() if any_)}."
    by_reason = defaultdict(list)
    for name, choice in plan.nodes.items():
        by_reason[choice.precision, choice.reason].append(name)
    rows = [(name, "rescaled", entry.reason) for name, entry in plan.rescales.items()][:2]
    for (precision, reason), names in sorted(by_reason.items(), key=lambda item: -len(item[1]))[:4]:
        rows.append((and_more(names), precision, reason))
    yield Table("Main exceptions", ("Node", "Precision", "Why"), rows)
    everything = [(name, choice.precision, choice.reason) for name, choice in plan.nodes.items()]
    everything += [(name, f"x 2^{e.first + e.second}", e.reason) for name, e in plan.rescales.items()]
    everything += [(name, f"cut to {spell(e.magnitude)}", e.reason) for name, e in plan.masks.items()]
    everything += [(name, "smoothed", entry.reason) for name, entry in plan.smoothing.items()]
    everything += [(name, "weights", entry.reason) for name, entry in plan.weights.items()]
    yield Table("All exceptions", ("Name", "Decision", "Why"), everything, brief=0)
