"""What the pages of several commands have in common."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from lowcast.api.compare import CompareResult
from lowcast.api.lowered import LowerResult
from lowcast.evaluate.figures import Figures
from lowcast.evaluate.snapshot import Snapshot
from lowcast.formats.floats import spell
from lowcast.report.page import Fact, Table, Tone, db, fixed, percent

FIGURE_COLUMNS = ("SQNR", "Cosine", "Largest error", "NaN", "Inf")


def figure_cells(each: Figures) -> tuple[str, ...]:
    sqnr = "other shape" if each.wrong_shapes else db(each.sqnr_db)
    return sqnr, fixed(each.cosine), spell(each.largest_error), f"{each.nans:,}", f"{each.infs:,}"


def output_table(outputs: Sequence[Figures], brief: int = 8) -> Table:
    rows = [(each.name, *figure_cells(each), "-" if each.top1 is None else percent(each.top1)) for each in outputs]
    return Table("Outputs", ("Output", *FIGURE_COLUMNS, "Top-1"), rows, brief)


def closeness(result: LowerResult | CompareResult) -> str:
    if result.sqnr_db == -math.inf:
        return "an output has NaN, infinity or another shape" if math.isnan(result.cosine or 0) else "pure noise"
    metric = "" if result.metric is None else f", metric {result.metric:.6g}"
    return (
        "identical outputs" if result.sqnr_db == math.inf else f"{db(result.sqnr_db)}, cosine {fixed(result.cosine)}"
    ) + metric


def accuracy_facts(result: LowerResult | CompareResult) -> Iterator[Fact]:
    """The worst output's figures, each in the colour of how it meets its own bound."""
    if result.sqnr_db is None:
        return
    bounds = result.tolerance
    cosine = "broken" if result.cosine is None or math.isnan(result.cosine) else fixed(result.cosine)
    yield _bounded("SQNR", db(result.sqnr_db), result.sqnr_db, bounds.min_sqnr, " dB")
    yield _bounded("Cosine", cosine, result.cosine, bounds.min_cosine)
    if result.metric is not None:
        yield _bounded("Your metric", f"{result.metric:.6g}", result.metric, bounds.min_metric)


def _bounded(label: str, text: str, figure: float | None, bound: float | None, unit: str = "") -> Fact:
    if figure is None or bound is None:
        return Fact(label, text, "of the worst output")
    tone: Tone = "good" if figure >= bound else "bad"
    return Fact(label, text, f"asked: {bound:g}{unit}", tone)


def snapshot_blocks(snapshot: Snapshot | None) -> Iterator[str | Table]:
    if snapshot is not None:
        ops, tensors = (
            ", ".join(f"{n:,} {state}" for state, n in each.items()) for each in (snapshot.ops, snapshot.tensors)
        )
        yield f"Ops: {ops}. Tensors: {tensors}."
        left = ", ".join(f"{len(names)} {op_type}" for op_type, names in snapshot.in_float.items())
        yield f"Left in float: {left}." if left else "Nothing computes in float."
        yield Table(
            "Nodes in float", ("Op", "Nodes"), [(k, ", ".join(v)) for k, v in snapshot.in_float.items()], brief=0
        )


def compute_type_tables(rows: list[tuple[str, str, str]]) -> Iterator[Table]:
    groups = defaultdict(list)
    for name, *decision in rows:
        groups[tuple(decision)].append(name)
    summary = [(and_more(names), *decision) for decision, names in groups.items()]
    yield Table("Compute types", ("Node", "Computes in", "Why"), rows if len(rows) <= 8 else summary)
    yield Table("Each node's compute type", ("Node", "Computes in", "Why"), rows if len(rows) > 8 else [], brief=0)


def and_more(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def spell_bytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size:,} bytes"
