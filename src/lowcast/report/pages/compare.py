"""The page of `compare`."""

import math
from collections.abc import Iterator, Sequence

from lowcast.commands.compare import CompareResult
from lowcast.faults.damage import TensorFigures
from lowcast.numerics.formats import spell
from lowcast.report.page import Block, Page, Table, count, db
from lowcast.report.pages.parts import (
    FIGURE_COLUMNS,
    closeness,
    figure_cells,
    output_table,
)


def compare_page(result: CompareResult) -> Page:
    if result.checkpoints:
        return _checkpoints(result)
    where = "the emulator" if result.backend == "emulator" else result.backend
    headline = f"{closeness(result)} on {count(result.samples, 'sample')} in {where} (asked: {result.tolerance})."
    blocks: list[Block] = [
        str(result.origin or ""),
        output_table(result.outputs),
        *tensor_tables(result.tensors, brief=5 if result.verdict == "fail" else 0),
        *result.notes,
    ]
    return Page(result.verdict, headline[0].upper() + headline[1:], blocks)


def _checkpoints(result: CompareResult) -> Page:
    rows = [
        (
            each.name,
            each.candidate,
            f"{each.paired_by} {each.layout}".strip(),
            *figure_cells(each),
            "" if each.passed else "bad",
        )
        for each in result.checkpoints
    ]
    columns = ("Reference", "Candidate", "Paired by", *FIGURE_COLUMNS, "")
    headline = f"{count(len(rows), 'checkpoint')} agree (asked: {result.tolerance})."
    start = next((index for index, each in enumerate(result.checkpoints) if not each.passed), len(rows))
    if result.first_bad is not None:
        good = "none is good before it" if result.last_good is None else f"the last good one is '{result.last_good}'"
        headline = f"The first bad checkpoint is '{result.first_bad}'; {good} (asked: {result.tolerance})."
    near = Table("Checkpoints", columns, rows[max(start - 3, 0) : start + 3])
    return Page(result.verdict, headline, [near, Table("All checkpoints", columns, rows, brief=0), *result.notes])


def tensor_tables(tensors: Sequence[TensorFigures], brief: int) -> Iterator[Table]:
    def own(each: TensorFigures) -> float:
        return math.inf if each.own_sqnr_db is None else each.own_sqnr_db

    worst = sorted((each for each in tensors if own(each) < math.inf), key=own)[:brief]
    columns = ("Node", "Op", "Own", "With inherited")
    yield Table("Largest own errors", columns, [(t.node, t.op, db(t.own_sqnr_db), db(t.sqnr_db)) for t in worst])
    rows = [(t.node, t.op, t.name, db(t.own_sqnr_db), *figure_cells(t), spell(t.peak)) for t in tensors]
    yield Table("Tensors", ("Node", "Op", "Tensor", "Own", *FIGURE_COLUMNS, "Peak"), rows, brief=0)
