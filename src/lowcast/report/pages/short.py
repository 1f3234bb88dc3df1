"""The pages that take a few lines."""

from dataclasses import replace

from lowcast.api.demo import DemoResult
from lowcast.api.extract import ExtractResult
from lowcast.api.run import RunResult
from lowcast.report.page import Block, Page, Views, count
from lowcast.report.pages.compare import compare_page
from lowcast.report.pages.lower import lower_page
from lowcast.support.errors import LowcastError


def error_page(error: LowcastError) -> Page:
    return Page("error", str(error))


def extract_page(result: ExtractResult) -> Page:
    written = ", ".join(str(path) for path in (result.output, result.inputs_folder, result.outputs_folder) if path)
    ports = f"Inputs: {', '.join(result.inputs) or 'none'}. Outputs: {', '.join(result.outputs)}."
    blocks = [ports, *result.notes]
    if written:
        blocks.append(f"Wrote {written}.")
    return Page("done", f"Cut out {count(len(result.nodes), 'node')}.", blocks)


def run_page(result: RunResult) -> Page:
    written = f"Wrote {count(len(result.files), 'file')} to {result.files[0].parent}." if result.files else ""
    return Page(
        "done", f"Ran {count(result.samples, 'sample')} on the {result.backend} backend.", [*result.notes, written]
    )


def demo_page(result: DemoResult) -> Page:
    plain = compare_page(result.plain)
    blocks: list[Block] = [
        "1. With every node in float16, as a plain converter writes it:",
        replace(plain, blocks=[Views([str(result.plain.origin or "")], lambda: plain.blocks)]),
        "2. Lowered by lowcast:",
        lower_page(result.lowered),
    ]
    return Page("done", f"Built a small Transformer and samples for it in {result.output}.", blocks)
