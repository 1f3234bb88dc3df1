"""The page of `probe`."""

from collections.abc import Sequence

from lowcast.api.probe import ProbeResult
from lowcast.report.page import Block, Page, Table
from lowcast.targets.compute import INTEGER_INPUT, ComputeType


def probe_page(result: ProbeResult) -> Page:
    rows = [
        (kind, f"{unit.operands}, {unit.rounding}", unit.accumulator, _details(kind, unit, result.unknown))
        for kind, unit in result.compute_types.items()
    ]
    rounds = {True: "float16 is rounded between nodes.", False: "float16 is not rounded between nodes.", None: ""}
    blocks: list[Block] = [
        Table("Matrix ops", ("Inputs", "Operands", "Accumulator", "Also"), rows),
        rounds[result.rounds_between_nodes],
        f"Unknown: {', '.join(result.unknown)}." if result.unknown else "",
        *result.notes,
        f"Wrote {result.output}." if result.output else "",
    ]
    return Page("done", f"Probed {result.backend}.", blocks)


def _details(kind: str, unit: ComputeType, unknown: Sequence[str]) -> str:
    if kind != INTEGER_INPUT:
        return "flushes subnormals" if unit.flush_subnormals else "keeps subnormals"
    details = []
    if f"{kind}.saturation" not in unknown:
        details.append("saturates at 16 bits" if unit.saturation else "exact sums")
    if f"{kind}.ties" not in unknown:
        details.append(f"ties go {unit.ties}")
    return ", ".join(details)
