"""The page of `inspect`."""

from collections.abc import Iterator

from lowcast.api.inspect import InspectResult
from lowcast.data.signature import spell_shape
from lowcast.report.page import Block, Page, Table, count, shares
from lowcast.report.pages.parts import compute_type_tables, snapshot_blocks, spell_bytes

_COMMONEST_OPS = 12


def inspect_page(result: InspectResult) -> Page:
    ports = [
        (role, port.name, port.type + ("" if port.shape is None else spell_shape(port.shape)))
        for role, group in (("input", result.inputs), ("output", result.outputs))
        for port in group
    ]
    compute_types = [
        (each.node, f"{each.compute_type} for {each.input_type}", each.why) for each in result.compute_types
    ]
    blocks: list[Block] = [
        Table("Signature", ("", "Name", "Type"), ports, brief=12),
        *_census(result),
        *snapshot_blocks(result.snapshot),
        Table("Risky constants", ("Constant", "Why"), [(each.name, each.problem) for each in result.risky_constants]),
        Table(f"Not for {result.target}", ("Node", "Why"), [(each.name, each.problem) for each in result.violations]),
        *compute_type_tables(compute_types),
        Table("All ops", ("Op", "Nodes"), [(name, str(number)) for name, number in result.ops.items()], brief=0),
        *result.notes,
    ]
    size = f"{count(sum(result.ops.values()), 'node')} at opset {result.opset}"
    if result.violations:
        return Page("fail", f"{size}, with {count(len(result.violations), 'violation')} of the target's rules.", blocks)
    return Page("done", f"{size}.", blocks)


def _census(result: InspectResult) -> Iterator[str]:
    ops = [f"{number} {name}" for name, number in result.ops.items()]
    ending = ", ..." if len(ops) > _COMMONEST_OPS else "."
    yield f"Ops: {', '.join(ops[:_COMMONEST_OPS])}{ending}"
    tensors = ", ".join(f"{number} {name}" for name, number in result.types.items())
    yield f"Tensors: {tensors}."
    constants = ", ".join(f"{spell_bytes(size)} {name}" for name, size in result.weights.items())
    yield f"Constants: {constants or 'none'}."
    if result.total_macs:
        yield f"Multiply-adds: {result.total_macs:,}; {shares(result.macs)}."
