"""The page of `compare`: outputs and inner nodes for two models, or a table for two sets of checkpoints."""

import math
from collections.abc import Iterator, Sequence

from lowcast.api.compare import CompareResult
from lowcast.diagnosis.damage import TensorFigures
from lowcast.formats.floats import spell
from lowcast.report.page import (
    Axis,
    Beside,
    Block,
    Chart,
    Fact,
    Facts,
    Notes,
    Page,
    Point,
    Series,
    Table,
    Views,
    count,
    db,
)
from lowcast.report.pages.parts import (
    FIGURE_COLUMNS,
    accuracy_facts,
    closeness,
    figure_cells,
    output_table,
    speed_facts,
    speed_in_words,
)
from lowcast.report.pages.survey import asked, depth_chart, fault_diagram, layer_table, range_charts
from lowcast.report.pages.task import task_tables


def compare_page(result: CompareResult) -> Page:
    if result.checkpoints:
        return _checkpoints(result)
    where = _where(result)
    headline = f"{closeness(result)} on {count(result.samples, 'sample')} in {where} (asked: {result.tolerance})."
    brief: list[Block] = [
        *result.failures,
        str(result.origin or ""),
        _speed(result),
        *task_tables(result.task),
        output_table(result.outputs),
        _largest_errors(result.tensors if result.verdict == "fail" else ()),
        *result.notes,
    ]
    blocks = [Views(brief, lambda: _in_full(result))]
    return Page(result.verdict, headline[0].upper() + headline[1:], blocks, f"compare {result._subject}")


def _speed(result: CompareResult) -> str:
    if result.runtime is None or result.runtime.speedup is None:
        return ""
    return f"There the candidate is {speed_in_words(result.runtime.speedup)}."


def _where(result: CompareResult) -> str:
    return "the emulator" if result.backend == "emulator" else result.backend


def _in_full(result: CompareResult) -> Iterator[Block]:
    survey = result._survey
    origin = result.origin
    yield Notes([*result.failures, str(origin or "")], "bad")
    facts = [*accuracy_facts(result), Fact("Samples", f"{result.samples:,}", f"run in {_where(result)}")]
    facts += speed_facts(result.runtime)
    if origin is not None and origin.decisive:
        facts.append(Fact("Cause", origin.cause, f"in {origin.op}", "bad"))
    yield Facts(facts)
    elsewhere = f"The figures of inner nodes come from the emulator, not from {result.backend}."
    yield Notes([*result.notes, elsewhere if result.backend != "emulator" and survey.tensors else ""], "second")
    yield from task_tables(result.task)
    charts = [depth_chart(survey, result.tolerance), *range_charts(survey)]
    yield Beside(charts, [fault_diagram(survey.surroundings, survey)])
    yield layer_table(survey)
    yield output_table(result.outputs)


def _largest_errors(tensors: Sequence[TensorFigures]) -> Table:
    def own(each: TensorFigures) -> float:
        return math.inf if each.own_sqnr_db is None else each.own_sqnr_db

    worst = sorted((each for each in tensors if own(each) < math.inf), key=own)[:5]
    rows = [(each.node, each.op, db(each.own_sqnr_db), db(each.sqnr_db)) for each in worst]
    return Table("Largest own errors", ("Node", "Op", "Own", "With inherited"), rows)


def _checkpoints(result: CompareResult) -> Page:
    found = result.checkpoints
    rows = [
        (
            each.name,
            each.candidate,
            f"{each.paired_by} {each.layout}".strip(),
            *figure_cells(each),
            "" if each.passed else "bad",
        )
        for each in found
    ]
    columns = ("Reference", "Candidate", "Paired by", *FIGURE_COLUMNS, "")
    headline = f"{count(len(rows), 'checkpoint')} agree (asked: {result.tolerance})."
    bad = [index for index, each in enumerate(found) if not each.passed]
    start = min(bad, default=len(rows))
    if result.first_bad is not None:
        good = "none is good before it" if result.last_good is None else f"the last good one is '{result.last_good}'"
        headline = f"The first bad checkpoint is '{result.first_bad}'; {good} (asked: {result.tolerance})."
    near = Table("Checkpoints", columns, rows[max(start - 3, 0) : start + 3])
    every = Table("Checkpoints", columns, rows, keys=[each.name for each in found], marked=set(bad))
    said = [Notes(result.failures, "bad"), Notes(result.notes, "second")]
    views = Views([*result.failures, near, *result.notes], lambda: [*said, _checkpoint_chart(result), every])
    return Page(result.verdict, headline, [views], "compare checkpoints")


def _checkpoint_chart(result: CompareResult) -> Chart:
    points = [
        Point(
            place, each.sqnr_db, (each.name, f"{db(each.sqnr_db)}, off by up to {spell(each.largest_error)}"), each.name
        )
        for place, each in enumerate(result.checkpoints, 1)
    ]
    series = [
        Series("Checkpoint", "line", "first", points),
        Series("First bad", "rings", "bad", [point for point in points if point.row == result.first_bad]),
    ]
    axis = Axis("SQNR in dB; lower is worse", "linear", below="NaN, inf", above="exact")
    order = Axis("Checkpoint, in the order of saving", "count")
    return Chart("Error along the depth", "", order, axis, series, asked(result.tolerance))
