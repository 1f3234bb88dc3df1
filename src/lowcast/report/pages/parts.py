"""What the pages of several commands have in common."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from lowcast.api.compare import CompareResult
from lowcast.api.lowered import LowerResult
from lowcast.evaluate.figures import Figures, RuntimeFigures
from lowcast.evaluate.snapshot import Snapshot
from lowcast.formats.floats import spell
from lowcast.report.page import Fact, Table, Tone, db, fixed, percent
from lowcast.report.pages.task import task_facts, task_phrase

FIGURE_COLUMNS = ("SQNR", "Cosine", "Largest error", "NaN", "Inf")
_SAME_SPEED = 1.03  # a smaller ratio of times is noise
_FEW_NODES = 8  # which are listed one by one


def figure_cells(each: Figures) -> tuple[str, ...]:
    """Spell one tensor's figures in the order of `FIGURE_COLUMNS`."""
    sqnr = "other shape" if each.wrong_shapes else db(each.sqnr_db)
    return sqnr, fixed(each.cosine), spell(each.largest_error), f"{each.nans:,}", f"{each.infs:,}"


def output_table(outputs: Sequence[Figures], brief: int = 8) -> Table:
    rows = [(each.name, *figure_cells(each), "-" if each.top1 is None else percent(each.top1)) for each in outputs]
    return Table("Outputs", ("Output", *FIGURE_COLUMNS, "Top-1"), rows, brief)


def closeness(result: LowerResult | CompareResult) -> str:
    """Say in a phrase, for a headline, how near the worst output is to its reference."""
    if result.sqnr_db == -math.inf:
        is_broken = result.cosine is not None and math.isnan(result.cosine)
        return "an output has NaN, infinity or another shape" if is_broken else "pure noise"
    if result.sqnr_db == math.inf:
        phrase = "outputs that differ" if result.failures else "identical outputs"
    else:
        phrase = f"{db(result.sqnr_db)}, cosine {fixed(result.cosine)}"
    if result.task is not None and (of_task := task_phrase(result.task)):
        phrase = of_task if result.tolerance.noise is None else f"{of_task}, {phrase}"
    return phrase if result.metric is None else f"{phrase}, metric {result.metric:.6g}"


def accuracy_facts(result: LowerResult | CompareResult) -> Iterator[Fact]:
    """Yield the worst output's figures, each in a colour that shows whether it meets its own bound."""
    if result.sqnr_db is None:
        return
    bounds = result.tolerance
    yield from task_facts(result.task, bounds)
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


def runtime_line(runtime: RuntimeFigures | None) -> str:
    """Say in a sentence how the model did in the real runtime, or nothing if it was not measured there."""
    if runtime is None or runtime.sqnr_db is None:
        return ""
    speed = "" if runtime.speedup is None else f", and {speed_in_words(runtime.speedup)}"
    return f"In {runtime.backend} on this machine: {db(runtime.sqnr_db)}{speed}."


def speed_in_words(speedup: float) -> str:
    if speedup >= _SAME_SPEED:
        return f"{speedup:.2f} times as fast as the source"
    if speedup > 1 / _SAME_SPEED:
        return "no faster than the source"
    return f"SLOWER than the source, at {speedup:.2f} of its speed"


def speed_facts(runtime: RuntimeFigures | None) -> Iterator[Fact]:
    if runtime is None or runtime.speedup is None:
        return
    value = f"{runtime.speedup:.2f}\N{MULTIPLICATION SIGN}"
    if runtime.speedup > 1 / _SAME_SPEED:
        yield Fact("Speed", value, f"the source's, in {runtime.backend}")
    else:
        yield Fact("Speed", value, f"slower than the source in {runtime.backend}", "bad")


def snapshot_blocks(snapshot: Snapshot | None) -> Iterator[str | Table]:
    """Tell how much of a model is quantised. A model without Q/DQ nodes has no snapshot, and gets no blocks."""
    if snapshot is None:
        return
    ops = ", ".join(f"{number:,} {state}" for state, number in snapshot.ops.items())
    tensors = ", ".join(f"{number:,} {kind}" for kind, number in snapshot.tensors.items())
    yield f"Ops: {ops}. Tensors: {tensors}."
    left = ", ".join(f"{len(names)} {op_type}" for op_type, names in snapshot.in_float.items())
    yield f"Left in float: {left}." if left else "Nothing computes in float."
    rows = [(op_type, ", ".join(names)) for op_type, names in snapshot.in_float.items()]
    yield Table("Nodes in float", ("Op", "Nodes"), rows, brief=0)


def compute_type_tables(rows: list[tuple[str, str, str]]) -> Iterator[Table]:
    """Tabulate rows of node, compute type and reason. Many nodes are summed up first, and listed only in HTML."""
    columns = ("Node", "Computes in", "Why")
    if len(rows) <= _FEW_NODES:
        yield Table("Compute types", columns, rows)
        return
    nodes_by_decision = defaultdict(list)
    for name, compute_type, why in rows:
        nodes_by_decision[compute_type, why].append(name)
    summary = [(and_more(names), *decision) for decision, names in nodes_by_decision.items()]
    yield Table("Compute types", columns, summary)
    yield Table("Each node's compute type", columns, rows, brief=0)


def and_more(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def spell_bytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size:,} bytes"
