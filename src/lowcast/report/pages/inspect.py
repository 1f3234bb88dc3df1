"""The page of `inspect`."""

from lowcast.api.inspect import InspectResult
from lowcast.data.signature import spell_shape
from lowcast.report.page import Block, Page, Table, count, shares
from lowcast.report.pages.parts import compute_type_tables, snapshot_blocks, spell_bytes


def inspect_page(result: InspectResult) -> Page:
    ports = [
        (role, port.name, port.type + ("" if port.shape is None else spell_shape(port.shape)))
        for role, group in (("input", result.inputs), ("output", result.outputs))
        for port in group
    ]
    ops = list(result.ops.items())
    blocks: list[Block] = [
        Table("Signature", ("", "Name", "Type"), ports, brief=12),
        "Ops: " + ", ".join(f"{number} {name}" for name, number in ops[:12]) + (", ..." if ops[12:] else "."),
        "Tensors: " + ", ".join(f"{number} {name}" for name, number in result.types.items()) + ".",
        "Constants: "
        + (", ".join(f"{spell_bytes(size)} {name}" for name, size in result.weights.items()) or "none")
        + ".",
        f"Multiply-adds: {result.total_macs:,}; {shares(result.macs)}." if result.total_macs else "",
        *snapshot_blocks(result.snapshot),
        Table("Risky constants", ("Constant", "Why"), [(each.name, each.problem) for each in result.risky_constants]),
        Table(f"Not for {result.target}", ("Node", "Why"), [(each.name, each.problem) for each in result.violations]),
        *compute_type_tables(
            [(each.node, f"{each.compute_type} for {each.input_type}", each.why) for each in result.compute_types]
        ),
        Table("All ops", ("Op", "Nodes"), [(name, str(number)) for name, number in ops], brief=0),
        *result.notes,
    ]
    headline = f"{count(sum(result.ops.values()), 'node')} at opset {result.opset}"
    if result.violations:
        return Page(
            "fail", f"{headline}, with {count(len(result.violations), 'violation')} of the target's rules.", blocks
        )
    return Page("done", f"{headline}.", blocks)
