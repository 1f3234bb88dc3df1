"""The page of `plugin`."""

from lowcast.api.plugin import PluginResult
from lowcast.report.page import Block, Page, Table, count, db
from lowcast.report.pages.parts import and_more


def plugin_page(result: PluginResult) -> Page:
    rows = [
        (each.name, and_more(each.nodes), ", ".join(each.inputs), str(each.launches), _batches(each.batches))
        for each in result.plugins
    ]
    refusals = Table("No plugin", ("Nodes", "Why"), [(and_more(each.nodes), each.why) for each in result.refused])
    if not result.plugins:
        return Page("fail", "No plugin was delivered.", [refusals, *result.notes])
    swapped = "" if result.sqnr_db is None else f" The swapped model in it, against the source: {db(result.sqnr_db)}."
    blocks: list[Block] = [
        Table("Plugins", ("Name", "Nodes", "Inputs", "Launches", "Verified at batch"), rows),
        refusals,
        f"ONNX Runtime: {result.onnxruntime_status}.{swapped}",
        f"CUDA kernels: {result.cuda_status}.",
        f"TensorRT: {result.tensorrt_status}.",
        "A plugin without a batch takes only the shapes shown. `lowcast rebatch` opens one that is baked in."
        * any(not each.batches for each in result.plugins),
        *result.notes,
        f"Wrote {result.output}.",
    ]
    return Page(result.verdict, f"{count(len(rows), 'plugin')} verified on the CPU against the oracle.", blocks)


def _batches(sizes: tuple[int, ...]) -> str:
    return ", ".join(map(str, sizes)) or "-"
