"""Order a kernel's loops for the CPU, and write them as launches of cpu.h.

The innermost loop always walks along memory and is vectorised. Where that is a parallel axis, the serial loops go
around it, with a running total for each of its turns. Where it is a reduced axis, each lane of a vector keeps a total.
The outer loops count tiles, which threads share.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from lowcast.extensions.plugins.generate import indices
from lowcast.extensions.plugins.generate.fuse import Fused, fused
from lowcast.extensions.plugins.generate.loops import (
    ONE,
    POSITION,
    ZERO,
    Axis,
    Buffer,
    Expr,
    Stage,
    constant,
    expr,
    substituting,
    variable,
)
from lowcast.extensions.plugins.generate.printer import (
    COMBINERS,
    COSTLY,
    Printer,
    braced,
    c_type,
    stored_type,
    tables,
    unconditional_parts,
)
from lowcast.extensions.plugins.generate.simplify import coalesced

_SMALLEST_TILE = 1024  # elements, over which the cost of finding a tile's coordinates is spread
_SHORTEST_VECTOR = 8
_MOST_LANES = 64  # several vectors, so that an addition need not wait for the one before it
_TRANSPOSED_ROWS = 16  # a cache line of float32
_TRANSPOSED_COLUMNS = 128
_STEPS_OF_A_FUNCTION = 8
_STEPS_OF_A_LINE = 4096


@dataclass(frozen=True)
class Schedule:
    """The choices whose best values depend on the caches, and so are found by measurement."""

    tile: int | None
    """About how many elements fused stages work on at a time. With None, each stage runs by itself."""
    block: int
    """How many neighbouring elements advance together through a reduction, a scan or a chain of functions."""


SCHEDULES = (Schedule(tile=4096, block=2048), Schedule(tile=256, block=64), Schedule(tile=None, block=512))
"""The first is used where nothing is measured."""


def groups_of(stages: Sequence[Stage], results: Collection[Buffer], schedule: Schedule) -> list[Fused]:
    """The stages as launches, with the loops of each in their final order."""
    if schedule.tile is None:
        groups = [Fused((), (stage,)) for stage in stages]
    else:
        groups = fused(stages, results, schedule.tile)
    arranged = []
    for group in groups:
        inner = tuple(_blocked(coalesced(stage), schedule) for stage in group.stages)
        arranged.append(replace(group, stages=inner) if group.outer else _with_outer_loops(inner[0]))
    return arranged


def launch(group: Fused) -> list[str]:
    printer = Printer()
    lines = tables(group.stages)
    if group.local:
        lines.append("Scratch local(fault);")
        for buffer in group.local:
            kind, size = c_type(buffer.dtype), printer.text(indices.product(buffer.shape))
            lines.append(f"{kind}* const {buffer.name} = local.take<{kind}>({size});")
        lines.append("if (local.failed) return;")
    if _is_one_run(group):
        lines += _one_run(printer, group.outer[0], group.stages[0])
    else:
        tile = printer.coordinates("tile", group.outer)
        for stage in group.stages:
            tile += braced("", _nest(printer.within(), stage))
        lines += braced("for (Index tile = first; tile < last; ++tile)", tile)
    tiles = indices.product(axis.extent for axis in group.outer)
    steps = indices.product([tiles, reduce(indices.plus, map(_steps, group.stages))])
    head = f"device.launch({printer.text(tiles)}, {printer.text(steps)}, [=](Index first, Index last)"
    return braced(head, lines, ");")


def _vector_axis(stage: Stage) -> Axis | None:
    """The last parallel axis, unless the innermost serial loop walks memory better."""
    if not stage.axes or POSITION in stage.parts:
        return None
    column = stage.axes[-1]
    if not stage.serial or (stage.totals and indices.estimate([stage.serial[-1].extent]) < _SHORTEST_VECTOR):
        return column
    return column if _scattered(stage, column) <= _scattered(stage, stage.serial[-1]) else None


def _scattered(stage: Stage, axis: Axis) -> int:
    """How many of the stage's accesses jump about in memory as the axis is walked."""
    return sum(indices.stride(access, axis.counter) not in (ZERO, ONE, constant(-1)) for access in stage.elements)


def _inner_functions(stage: Stage, column: Axis) -> list[Expr]:
    """The costly functions in a map whose results go into another one.

    Each gets a pass of its own over a block. In one long chain, a CPU could not overlap the work of successive vectors.
    """
    if not stage.is_map:
        return []
    parts = unconditional_parts(stage.body[0].value)
    functions = [part for part in parts if part.kind in COSTLY and column.counter in part.variables]
    return [inner for inner in functions if any(inner in outer.parts[:-1] for outer in functions)]


def _blocked(stage: Stage, schedule: Schedule) -> Stage:
    """Split the axes that would otherwise outrun the cache. The vectorised axis stays last."""
    column = _vector_axis(stage)
    if column is None:
        return stage
    if stage.serial or _inner_functions(stage, column):
        return _split(stage, column, schedule.block)
    transposed = [access for access in stage.elements if indices.stride(access, column.counter) not in (ZERO, ONE)]
    for row in stage.axes[:-1]:
        if any(indices.stride(access, row.counter) is ONE for access in transposed):
            stage = _split(_split(stage, row, _TRANSPOSED_ROWS), column, _TRANSPOSED_COLUMNS)
            inner = [axis for axis in stage.axes if axis.counter in (row.counter, column.counter)]
            return replace(stage, axes=(*(axis for axis in stage.axes if axis not in inner), *inner))
    return stage


def _split(stage: Stage, axis: Axis, size: int) -> Stage:
    """Replace a loop by one over blocks of `size` and one within a block, which keeps the counter's name."""
    if axis.extent.kind == "constant" and axis.extent.value <= size:
        return stage
    blocks = Axis(variable(f"{axis.counter.value}_block"), indices.divided(axis.extent, size))
    start = indices.times(blocks.counter, constant(size))
    extent = constant(size)
    if not indices.is_multiple(axis.extent, size):
        extent = expr("Min", "int64", extent, expr("Sub", "int64", axis.extent, start))
    position = stage.axes.index(axis)
    axes = (*stage.axes[:position], blocks, Axis(axis.counter, extent), *stage.axes[position + 1 :])
    return replace(stage.changed(substituting({axis.counter: indices.plus(start, axis.counter)})), axes=axes)


def _with_outer_loops(stage: Stage) -> Fused:
    """For a stage that runs by itself, make tiles of as many outer axes as leave a tile enough to do."""
    column = _vector_axis(stage)
    if len(stage.axes) == 1 and not stage.serial:
        return Fused(stage.axes, (replace(stage, axes=()),))
    inner = len(stage.axes) if column is None else len(stage.axes) - 1
    # An axis within a block has no extent of its own, so it cannot count tiles.
    counters = {axis.counter for axis in stage.axes}
    inner = min([inner, *(at for at, axis in enumerate(stage.axes) if axis.extent.variables & counters)])
    while inner > 1 and indices.estimate([_steps(replace(stage, axes=stage.axes[inner - 1 :]))]) <= _SMALLEST_TILE:
        inner -= 1
    return Fused(stage.axes[:inner], (replace(stage, axes=stage.axes[inner:]),))


def _is_one_run(group: Fused) -> bool:
    """Whether each tile is a single element, so that the loop over tiles is the one to vectorise."""
    stage = group.stages[0]
    is_simple = stage.is_map and not stage.axes and POSITION not in stage.parts
    return is_simple and len(group.stages) == 1 and len(group.outer) == 1


def _one_run(printer: Printer, axis: Axis, stage: Stage) -> list[str]:
    name, source, target = axis.counter.value, stage.body[0].value, stage.body[0].target
    assert target is not None
    is_copy = source.kind == "element" and stored_type(source.buffer) == stored_type(target.buffer)
    if is_copy and all(indices.stride(access, axis.counter) is ONE for access in (source, target)):
        printer = printer.within({axis.counter: "first"})
        size = f"(last - first) * sizeof({stored_type(target.buffer)})"
        return [f"memcpy(&{printer.place(target)}, &{printer.place(source)}, {size});"]
    hoisted = printer.hoist(stage, [axis.counter])
    loop = braced(f"for (Index {name} = first; {name} < last; ++{name})", printer.body(stage))
    return [*hoisted, "LOWCAST_VECTORISE", *loop]


def _nest(printer: Printer, stage: Stage) -> list[str]:
    """All the loops of a stage that lie within a tile."""
    column = _vector_axis(stage)
    if column is not None and (not stage.totals or _bound(column.extent)):
        return printer.loops(stage.axes[:-1], _across_columns(printer, stage, column))
    if stage.is_associative:
        return printer.loops(stage.axes, _in_lanes(printer, stage))
    return printer.loops(stage.axes, printer.in_order(stage))


def _across_columns(printer: Printer, stage: Stage, column: Axis) -> list[str]:
    """Run the serial loops around a vectorised parallel one. Each running total becomes an array."""

    def vectorised(lines: list[str]) -> list[str]:
        return ["LOWCAST_VECTORISE", *printer.loops([column], lines)]

    printer = printer.within({each.variable: f"{each.variable.value}[{column.counter.value}]" for each in stage.totals})
    inner = printer.within()
    hoisted = inner.hoist(stage, [column.counter])
    size = _bound(column.extent)
    passes = []
    for number, function in enumerate(_inner_functions(stage, column) if size else []):
        slot = f"pass{number}[{column.counter.value}]"
        scope = inner.within()
        passes.append(f"alignas(64) {c_type(function.dtype)} pass{number}[{size}];")
        passes += vectorised([*scope.declare_operands(function), f"{slot} = {scope.text(function)};"])
        inner.names[function] = slot
    updates = printer.loops(stage.serial, [*hoisted, *passes, *vectorised(inner.body(stage))])
    if not stage.totals:
        return updates
    arrays = [f"alignas(64) {c_type(each.variable.dtype)} {each.variable.value}[{size}];" for each in stage.totals]
    starts = [f"{printer.text(each.variable)} = {printer.text(each.start)};" for each in stage.totals]
    return [*arrays, *vectorised(starts), *updates, *vectorised(printer.results(stage))]


def _in_lanes(printer: Printer, stage: Stage) -> list[str]:
    """Reduce along the innermost serial loop with a total in each lane of a vector."""
    total, update, last = stage.totals[0], stage.body[0].value, stage.serial[-1]
    name, kind, start = total.variable.value, c_type(update.dtype), printer.text(total.start)
    combiner = COMBINERS[update.kind]
    # The power of 2 that is at most half the length, so that every lane takes two elements or more.
    lanes = min(1 << max(indices.estimate([last.extent]).bit_length() - 2, 0), _MOST_LANES)
    outer = printer.within()
    hoisted = outer.hoist(stage, [last.counter])
    inner = outer.within()
    term = [*inner.declare_operands(update.args[1]), f"return {inner.text(update.args[1])};"]
    call = f"reduce_in_lanes<{combiner}, {lanes}, {kind}>({start}, {printer.text(last.extent)}, "
    head = f"{name} = {combiner}::of({name}, {call}[&](Index {last.counter.value})"
    updates = printer.loops(stage.serial[:-1], [*hoisted, *braced(head, term, "));")])
    return [f"{kind} {name} = {start};", *updates, *printer.results(stage)]


def _bound(extent: Expr) -> int | None:
    """The largest value that the extent of a loop can have, if that is known."""
    limit = extent.args[0] if extent.kind == "Min" else extent
    return int(limit.value) if limit.kind == "constant" else None


def _steps(stage: Stage) -> Expr:
    """Roughly how much work a stage is, counted in elements moved."""
    loops = (*stage.axes, *stage.serial)
    extents = [constant(bound) if (bound := _bound(axis.extent)) else axis.extent for axis in loops]
    if POSITION in stage.parts:
        extents.append(constant(_STEPS_OF_A_LINE))
    functions = sum(part.kind in COSTLY for part in stage.parts)
    return indices.product([*extents, constant(1 + functions * _STEPS_OF_A_FUNCTION)])
