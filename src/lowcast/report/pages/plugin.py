"""The page of `plugin`."""

from collections.abc import Sequence

from lowcast.api.plugin import Plugin, PluginResult
from lowcast.report.page import Block, Page, Table, count, db
from lowcast.report.pages.parts import and_more


def plugin_page(result: PluginResult) -> Page:
    refusals = Table("No plugin", ("Nodes", "Why"), [(and_more(each.nodes), each.why) for each in result.refused])
    if not result.plugins:
        return Page("fail", "No plugin was delivered.", [refusals, *result.notes])
    swapped = "" if result.sqnr_db is None else f" The swapped model in it, against the source: {db(result.sqnr_db)}."
    blocks: list[Block] = [
        Table("Plugins", ("Name", "Nodes", "Inputs", "Launches", "Verified at batch"), list(map(_row, result.plugins))),
        _times(result.plugins),
        refusals,
        f"ONNX Runtime: {result.onnxruntime_status}.{swapped}",
        f"CUDA kernels: {result.cuda_status}.",
        f"TensorRT: {result.tensorrt_status}.",
    ]
    if any(not each.batches for each in result.plugins):
        blocks.append(
            "A plugin without a batch takes only the shapes shown. `lowcast rebatch` opens one that is baked in."
        )
    blocks += [*result.notes, f"Wrote {result.output}."]
    headline = f"{count(len(result.plugins), 'plugin')} verified on the CPU against the oracle."
    return Page(result.verdict, headline, blocks)


def _row(plugin: Plugin) -> list[str]:
    batches = ", ".join(map(str, plugin.batches)) or "-"
    return [plugin.name, and_more(plugin.nodes), ", ".join(plugin.inputs), str(plugin.launches), batches]


def _times(plugins: Sequence[Plugin]) -> Table:
    rows = []
    for each in plugins:
        if each.milliseconds is not None:
            original = "does not run" if each.original_milliseconds is None else f"{each.original_milliseconds:.3f}"
            rows.append((each.name, f"{each.milliseconds:.3f}", original))
    return Table("Time in ONNX Runtime, on one thread", ("Name", "Plugin ms", "Original ms"), rows)
