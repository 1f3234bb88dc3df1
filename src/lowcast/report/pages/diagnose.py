"""The page of `diagnose`: each fault in brief for the terminal, and with charts and a diagram in full."""

from collections.abc import Iterator

from lowcast.api.diagnose import DiagnoseResult
from lowcast.diagnosis.finding import Fault, Stage
from lowcast.report.page import Beside, Block, Code, Fact, Facts, Notes, Page, Views, count, visible
from lowcast.report.pages.survey import depth_chart, fault_diagram, layer_table, range_charts

_STAGES: dict[Stage, str] = {"graph": "Graph", "pass": "Passes", "kernel": "Kernels"}
_BRIEF_NODES = 6
_BRIEF_LINES = 12


def diagnose_page(result: DiagnoseResult) -> Page:
    brief: list[Block] = []
    for fault in result.faults:
        brief += [_nodes(fault, _BRIEF_NODES), _detail(fault), *_listings(fault, _BRIEF_LINES)]
    closing = []
    if result.launches:
        closing.append(f"The backend was launched {count(result.launches, 'time')}.")
    if result.reproducers:
        closing.append(f"Wrote {', '.join(map(str, result.reproducers))}.")
    blocks: list[Block] = [Views([*brief, *result.notes], lambda: _in_full(result)), " ".join(closing)]
    return Page(result.verdict, _headline(result), blocks, f"diagnose {result._subject}")


def _headline(result: DiagnoseResult) -> str:
    if not result.faults:
        where = f" with {result.backend}" if result.launches else ""
        if result.verdict != "pass":
            return f"No fault was found on {count(result.samples, 'sample')}{where}, but not all could be judged."
        return f"No {' or '.join(result.checked)} fault on {count(result.samples, 'sample')}{where}."
    others = f" There are {len(result.faults)} separate faults." if len(result.faults) > 1 else ""
    return _accusation(result.faults[0], result.backend) + others


def _accusation(fault: Fault, backend: str) -> str:
    what = {"graph": "The graph itself", "kernel": f"A kernel of {backend}", "pass": "An optimisation"}[fault.stage]
    if fault.passes:
        what = " with ".join(fault.passes)
        if fault.kernels:
            what += f", which brings in {', '.join(fault.kernels)},"
    return f"{what} is at fault: {fault.cause}."


def _in_full(result: DiagnoseResult) -> Iterator[Block]:
    samples = Fact("Samples", f"{result.samples:,}", f"for {result.backend}" if result.launches else "")
    yield Facts([*(_stage(result, stage) for stage in _STAGES), samples])
    for fault in result.faults:
        if len(result.faults) > 1:
            yield Page("fail", _accusation(fault, result.backend), list(_fault(fault)))
        else:
            yield from _fault(fault)
    yield Notes(result.notes, "second")


def _stage(result: DiagnoseResult, stage: Stage) -> Fact:
    if causes := dict.fromkeys(fault.cause for fault in result.faults if fault.stage == stage):
        return Fact(_STAGES[stage], "at fault", ", ".join(causes), "bad")
    if stage in result.checked and result.verdict == "unverified":
        return Fact(_STAGES[stage], "no fault found", "not all could be judged")
    if stage in result.checked:
        return Fact(_STAGES[stage], "no fault found", tone="good")
    return Fact(_STAGES[stage], "not checked")


def _fault(fault: Fault) -> Iterator[Block]:
    survey = fault._survey
    yield Notes([_detail(fault), _nodes(fault, len(fault.nodes))], "bad")
    charts = [depth_chart(survey, None), *range_charts(survey)] if survey else []
    yield Beside([*charts, *_listings(fault, None)], [fault_diagram(fault._surroundings, survey)])
    if survey is not None:
        yield layer_table(survey)


def _nodes(fault: Fault, most: int) -> str:
    others = f" and {len(fault.nodes) - most} more" if fault.nodes[most:] else ""
    return f"Nodes: {', '.join(fault.nodes[:most])}{others}" if fault.nodes else ""


def _detail(fault: Fault) -> str:
    return fault.detail + (f" Seen on {fault.sample}." if fault.sample else "")


def _listings(fault: Fault, most: int | None) -> list[Code]:
    before = "Before" if fault.after else "Smallest failing graph"
    listings = {before: fault.before, "After": fault.after, "Workaround": fault.workaround.splitlines()}
    return [Code(title, "\n".join(map(visible, lines[:most]))) for title, lines in listings.items() if lines]
