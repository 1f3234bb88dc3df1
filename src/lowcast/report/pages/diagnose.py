"""The page of `diagnose`."""

from collections.abc import Sequence

from lowcast.commands.diagnose import DiagnoseResult
from lowcast.faults.finding import Fault
from lowcast.report.page import Block, Code, Page, count


def diagnose_page(result: DiagnoseResult) -> Page:
    blocks: list[Block] = []
    for fault in result.faults:
        nodes = ", ".join(fault.nodes[:6]) + (f" and {len(fault.nodes) - 6} more" if fault.nodes[6:] else "")
        blocks += [
            f"Nodes: {nodes}" if nodes else "",
            fault.detail + (f" Seen on {fault.sample}." if fault.sample else ""),
            *(Code(title, "\n".join(lines[:12])) for title, lines in _listings(fault).items() if lines),
        ]
    written = ", ".join(map(str, result.reproducers))
    launches = f"The backend was launched {count(result.launches, 'time')}. " if result.launches else ""
    blocks += [*result.notes, (launches + (f"Wrote {written}." if written else "")).strip()]
    if not result.faults:
        stages = " or ".join(result.checked)
        where = f" with {result.backend}" if result.launches else ""
        return Page("pass", f"No {stages} fault on {count(result.samples, 'sample')}{where}.", blocks)
    first = result.faults[0]
    what = {"graph": "The graph itself", "kernel": f"A kernel of {result.backend}", "pass": "An optimisation"}[
        first.stage
    ]
    if first.passes:
        what = " with ".join(first.passes) + (f", which brings in {', '.join(first.kernels)}," if first.kernels else "")
    others = f" There are {len(result.faults)} separate faults." if result.faults[1:] else ""
    return Page("fail", f"{what} is at fault: {first.cause}.{others}", blocks)


def _listings(fault: Fault) -> dict[str, Sequence[str]]:
    before = "Before" if fault.after else "Smallest failing graph"
    return {before: fault.before, "After": fault.after, "Workaround": fault.workaround.splitlines()}
