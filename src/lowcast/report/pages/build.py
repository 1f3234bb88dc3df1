"""The page of `build`."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from lowcast.api.build import BuildResult
from lowcast.extensions.pulsar2.analysis import COLUMNS, table_cells
from lowcast.report.page import Block, Page, Table, Views, count, db, fixed
from lowcast.report.pages.lower import lowering
from lowcast.support.errors import some_of


def build_page(result: BuildResult) -> Page:
    worst_first = sorted(result.layers, key=lambda layer: -1 if math.isnan(layer.cosine) else layer.cosine)
    blocks: list[Block] = [
        lowering(result.lowered),
        _selections(result),
        Table(f"Precision analysis, {result.analysis}, worst first", COLUMNS, table_cells(worst_first)),
        *(f"{check.name} {'passes' if check.passed else 'fails'}. {check.detail}" for check in result.checks),
        _idle_fields_table(result),
        *result.notes,
        f"Wrote {', '.join(map(str, result.files))}.",
    ]
    return Page(result.verdict, _headline(result), blocks, f"build {result.lowered._subject}")


def _headline(result: BuildResult) -> str:
    lowered = result.lowered
    if result.cosine is None:
        headline = "Built from the model's own scales. Without calibration data, its accuracy was not measured."
    else:
        samples = count(lowered.samples, "held-back sample" if lowered.held_back else "sample")
        figures = f"{db(result.sqnr_db)}, cosine {fixed(result.cosine)}"
        headline = f"Built: {figures} on {samples} (asked: {lowered.tolerance})."
    if failed := [check.name for check in result.checks if not check.passed]:
        headline += f" It fails {' and '.join(failed)}."
    return headline


def _selections(result: BuildResult) -> Views:
    """A terminal names the first few nodes of each entry, and HTML all of them."""

    def table(spell: Callable[[Sequence[str]], str]) -> Table:
        rows = [
            (str(index), each.selector, each.data_type, spell(each.nodes) or "none", str(len(each.overruled) or ""))
            for index, each in enumerate(result.layer_configs)
        ]
        return Table("layer_configs", ("Entry", "Selects", "Type", "Nodes", "Overruled"), rows, brief=20)

    return Views([table(some_of)], lambda: [table(", ".join)])


def _idle_fields_table(result: BuildResult) -> Table:
    fields_by_reason = defaultdict(list)
    for name, why in result.no_effect.items():
        fields_by_reason[why].append(name)
    rows = [(", ".join(names), why) for why, names in fields_by_reason.items()]
    return Table("No effect here", ("Fields", "Why"), rows, brief=len(rows))
