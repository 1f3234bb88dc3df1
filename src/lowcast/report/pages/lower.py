"""The page of `lower`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from lowcast.api.lowered import LowerResult
from lowcast.formats.floats import spell
from lowcast.formats.precisions import FULL, Precision
from lowcast.plan import Plan, half_part, named_precisions
from lowcast.report.page import Beside, Block, Fact, Facts, Notes, Page, Table, Views, count, db, percent, shares
from lowcast.report.pages.cost import cost_chart
from lowcast.report.pages.parts import (
    accuracy_facts,
    and_more,
    closeness,
    compute_type_tables,
    output_table,
    runtime_line,
    snapshot_blocks,
    speed_facts,
)
from lowcast.report.pages.survey import depth_chart, fault_diagram, layer_table, range_charts
from lowcast.report.pages.task import task_tables


def lower_page(result: LowerResult) -> Page:
    if result.sqnr_db is None:
        headline = f"Lowered to {result.precision} without data, so nothing was measured."
    else:
        which = "held-back sample" if result.held_back else "sample"
        measured = f"{closeness(result)} on {count(result.samples, which)}"
        if result.verdict != "pass" and result.runtime is not None:  # the runtime may be the reason
            measured += " in the emulator"
        headline = f"{result.precision}: {measured} (asked: {result.tolerance})."
    written = " and ".join(str(path) for path in (result.output, result.plan_file) if path)
    written += f", and the float32 export as {result.export_file}" if result.export_file else ""
    blocks: list[Block] = [lowering(result), written and f"Wrote {written}."]
    return Page(result.verdict, headline, blocks, f"lower {result._subject}")


def lowering(result: LowerResult) -> Views:
    """All but the verdict and the files written, for any page that holds a lowering."""
    macs = f"Multiply-adds: {shares(result.macs)}. " if result.macs else ""
    megabytes = f"{result.megabytes:,.1f} MB, " if result.megabytes >= 1 else ""
    brief: list[Block] = [
        *result.failures,
        f"{macs}Size: {megabytes}{result.size:.2f} of the source.",
        runtime_line(result.runtime),
        *task_tables(result.task),
        output_table(result.outputs, brief=8 if len(result.outputs) > 1 or result.verdict == "fail" else 0),
        _summary(result.plan),
        _main_exceptions(result.plan),
        *_search_tables(result),
        *snapshot_blocks(result.snapshot),
        *_compute_types(result.plan),
        *result.notes,
    ]
    return Views(brief, lambda: _in_full(result))


def _in_full(result: LowerResult) -> Iterator[Block]:
    survey = result._survey()
    yield Notes([*result.failures, str(survey.origin or "")], "bad")
    yield Facts([*accuracy_facts(result), *_cost_facts(result), *speed_facts(result.runtime)])
    yield runtime_line(result.runtime)
    yield Notes([*result.notes, *survey.notes], "second")
    yield from task_tables(result.task)
    charts = [depth_chart(survey, result.tolerance), *range_charts(survey)]
    aside: list[Block] = [fault_diagram(survey.surroundings, survey)]
    if result.sensitivity:
        done = [(f"{noun[0].upper()}{noun[1:]}s {what}", f"{number:,}") for number, noun, what in _tally(result.plan)]
        aside = [cost_chart(result, survey), *aside, Table("The plan", ("Decision", "Count"), done)]
    yield Beside(charts, aside)
    yield "" if result.sensitivity else _summary(result.plan)
    yield _main_exceptions(result.plan)
    yield layer_table(survey, _reasons(result.plan))
    yield output_table(result.outputs)
    details = [*snapshot_blocks(result.snapshot), *_compute_types(result.plan), _all_exceptions(result.plan)]
    for block in (*details, *_search_tables(result)):
        yield replace(block, folded=True) if isinstance(block, Table) else block


def _cost_facts(result: LowerResult) -> Iterator[Fact]:
    if result.macs:
        (most, share), *others = result.macs.items()
        yield Fact("Multiply-adds", percent(share), f"in {most}" + (f"; {shares(dict(others))}" if others else ""))
    yield Fact("Size", f"{result.size:.2f}\N{MULTIPLICATION SIGN}", "the source's")


def _search_tables(result: LowerResult) -> Iterator[Table]:
    curve = [(percent(point.macs), str(point.nodes), db(point.sqnr_db)) for point in result.curve]
    groups = [
        (group.nodes[0], str(len(group.nodes)), db(group.sqnr_db), "yes" if group.widened else "no")
        for group in sorted(result.sensitivity, key=lambda group: group.sqnr_db)
    ]
    yield Table("Most sensitive", ("From node", "Nodes", "Lowered alone", "Widened"), groups, brief=3)
    title = "Accuracy against cost, estimated from the worst samples"
    table = Table(title, ("Multiply-adds lowered", "Nodes", "SQNR"), curve)
    # Decibels say little to someone who has asked for a bound on the task alone.
    yield replace(table, brief=0) if result.tolerance.noise is None else table


def _compute_types(plan: Plan) -> Iterator[Table]:
    return compute_type_tables([(name, each.type, each.reason) for name, each in plan.compute.items()])


def _tally(plan: Plan) -> list[tuple[int, str, str]]:
    """How many of what had what done to them."""
    others = defaultdict(list)
    for name, choice in plan.nodes.items():
        if choice.precision not in (plan.precision, FULL):
            others[choice.precision].append(name)
    known = named_precisions(plan)
    done = (
        (plan.kept if plan.rest else (), "node", "not quantised"),
        (half_part(plan).kept, "node", "kept in float32"),
        *((names, "node", f"with {_spell(known[each])}") for each, names in others.items()),
        (plan.cuts, "node", "cut into ranges of tokens"),
        (plan.smoothing, "operand", "smoothed"),
        (plan.streams, "residual stream", "smoothed"),
        (half_part(plan).rescales, "matrix op", "rescaled"),
        (plan.masks, "mask", "given a safe value"),
        (plan.folds, "BatchNormalization", "folded"),
        (plan.fusions, "pattern", "fused into one op"),
    )
    return [(len(which), noun, what) for which, noun, what in done if which]


def _spell(precision: Precision) -> str:
    """Name what sets a rung apart from the others of its ladder."""
    weights, activations = precision.weights, precision.activations
    if precision.is_weight_only:
        return f"{weights.type} weights in blocks of {weights.block}"
    return f"dynamic {activations.type} activations" if activations.dynamic else f"{activations.type} activations"


def _summary(plan: Plan) -> str:
    done = ", ".join(f"{count(number, noun)} {what}" for number, noun, what in _tally(plan))
    return done and f"Plan: {done}."


def _main_exceptions(plan: Plan) -> Table:
    by_reason = defaultdict(list)
    for name, choice in plan.nodes.items():
        by_reason[choice].append(name)
    rows = [(name, "rescaled", entry.reason) for name, entry in half_part(plan).rescales.items()][:2]
    # Under a budget, most nodes have a reason for staying in the plan's own precision. They are no exceptions.
    ranked = sorted(by_reason, key=lambda choice: (choice.precision == plan.precision, -len(by_reason[choice])))
    rows += [(and_more(by_reason[choice]), choice.precision, choice.reason) for choice in ranked[:4]]
    return Table("Main exceptions", ("Node", "Precision", "Why"), rows)


def _all_exceptions(plan: Plan) -> Table:
    choices = {**plan.nodes, **half_part(plan).nodes}
    rows = [(name, choice.precision, choice.reason) for name, choice in choices.items()]
    rows += [(name, f"x 2^{e.first + e.second}", e.reason) for name, e in half_part(plan).rescales.items()]
    rows += [(name, f"cut to {spell(e.magnitude)}", e.reason) for name, e in plan.masks.items()]
    rows += [(name, "smoothed", entry.reason) for name, entry in plan.smoothing.items()]
    rows += [(name, "weights", entry.reason) for name, entry in plan.weights.items()]
    return Table("Every decision of the plan", ("Name", "Decision", "Why"), rows, brief=0)


def _reasons(plan: Plan) -> dict[str, str]:
    said = defaultdict(list)
    for part in filter(None, (plan, plan.rest)):
        for name, choice in part.nodes.items():
            said[name].append(choice.reason)
        for name, rescale in part.rescales.items():
            said[name].append(f"rescaled by 2^{rescale.first + rescale.second}: {rescale.reason}")
    for first, smoothing in plan.smoothing.items():
        for name in (first, *smoothing.also):
            said[name].append("smoothed")
    for name, computed in plan.compute.items():
        said[name].append(f"computes in {computed.type}: {computed.reason}")
    return {name: "; ".join(filter(None, dict.fromkeys(reasons))) for name, reasons in said.items()}
