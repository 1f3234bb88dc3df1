"""The page of `build`."""

from collections import defaultdict

from lowcast.api.build import BuildResult
from lowcast.extensions.pulsar2.analysis import COLUMNS, table_cells
from lowcast.report.page import Block, Page, Table, count, db, fixed
from lowcast.report.pages.lower import lowering


def build_page(result: BuildResult) -> Page:
    lowered, missed = result.lowered, [check.name for check in result.checks if not check.passed]
    if result.cosine is None:
        headline = "Built from the model's own scales. Without calibration data, its accuracy was not measured."
    else:
        samples = count(lowered.samples, "held-back sample" if lowered.held_back else "sample")
        headline = (
            f"Built: {db(result.sqnr_db)}, cosine {fixed(result.cosine)} on {samples} (asked: {lowered.tolerance})."
        )
    reasons = defaultdict(list)
    for name, why in result.no_effect.items():
        reasons[why].append(name)
    worst = sorted(result.layers, key=lambda layer: layer.cosine if layer.cosine == layer.cosine else -1)
    blocks: list[Block] = [
        lowering(lowered),
        Table(f"Precision analysis, {result.analysis}, worst first", COLUMNS, table_cells(worst)),
        *(f"{check.name} {'passes' if check.passed else 'fails'}. {check.detail}" for check in result.checks),
        Table("No effect here", ("Fields", "Why"), [(", ".join(v), why) for why, v in reasons.items()], len(reasons)),
        *result.notes,
        f"Wrote {', '.join(map(str, result.files))}.",
    ]
    return Page(
        result.verdict,
        headline + (f" It fails {' and '.join(missed)}." if missed else ""),
        blocks,
        f"build {lowered._subject}",
    )
