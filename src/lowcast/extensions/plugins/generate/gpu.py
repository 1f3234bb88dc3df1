"""Map a kernel's loops onto a GPU's threads, and write them as launches of gpu.h.

Neighbouring threads take neighbouring elements, so that their loads coalesce. In a map, each thread moves four
elements with one vector load and one vector store. A sum, product, minimum or maximum is shared among a team of
threads. Any other serial loop is run by one thread.
"""

from dataclasses import replace

from lowcast.extensions.plugins.generate import indices
from lowcast.extensions.plugins.generate.loops import ONE, ZERO, Axis, Expr, Stage
from lowcast.extensions.plugins.generate.printer import (
    COMBINERS,
    Printer,
    braced,
    c_type,
    narrowed,
    stored_type,
    tables,
    unconditional_parts,
)
from lowcast.extensions.plugins.generate.simplify import coalesced

_PACK = 4  # kPack in gpu.h


def launch(stage: Stage) -> list[str]:
    stage = coalesced(stage)
    if stage.is_associative:
        return _shared_reduction(stage)
    if stage.is_map and stage.axes and indices.is_multiple(stage.axes[-1].extent, _PACK):
        target = stage.body[0].target
        if target is not None and indices.stride(target, stage.axes[-1].counter) is ONE:
            return _packed_map(stage, target)
    printer = Printer()
    return _for_each_thread(stage, [*printer.coordinates("at", stage.axes), *printer.in_order(stage)])


def _for_each_thread(stage: Stage, lines: list[str]) -> list[str]:
    return braced(f"device.launch({_count(stage.axes)}, [=] LOWCAST_KERNEL(Index at)", [*tables([stage]), *lines], ");")


def _count(axes: tuple[Axis, ...]) -> str:
    return Printer().text(indices.product(axis.extent for axis in axes))


def _packed_map(stage: Stage, target: Expr) -> list[str]:
    column, value = stage.axes[-1], stage.body[0].value
    packs = replace(stage, axes=(*stage.axes[:-1], Axis(column.counter, indices.divided(column.extent, _PACK))))
    at_start = Printer({column.counter: f"({column.counter.value} * kPack)"})
    in_lane = at_start.within({column.counter: f"({column.counter.value} * kPack + lane)"})
    lines = at_start.coordinates("at", packs.axes)
    loads = [part for part in unconditional_parts(value) if part.kind == "element"]
    for number, load in enumerate(each for each in loads if indices.stride(each, column.counter) is ONE):
        lines.append(f"const auto pack{number} = load_pack(&{at_start.place(load)});")
        in_lane.names[load] = f"{c_type(load.dtype)}(pack{number}.lanes[lane])"
    each_lane = in_lane.declare_operands(value)
    each_lane.append(f"result.lanes[lane] = {narrowed(target.buffer, in_lane.text(value))};")
    lines.append(f"Pack<{stored_type(target.buffer)}> result;")
    lines += braced("for (int lane = 0; lane < kPack; ++lane)", each_lane)
    lines.append(f"store_pack(&{at_start.place(target)}, result);")
    return _for_each_thread(packs, lines)


def _shared_reduction(stage: Stage) -> list[str]:
    """The team's threads take turns in the innermost serial loop."""
    printer = Printer()
    total, update, last = stage.totals[0], stage.body[0].value, stage.serial[-1]
    name, kind, counter = total.variable.value, c_type(update.dtype), last.counter.value
    length, coordinates = printer.text(last.extent), printer.coordinates("at", stage.axes)
    share = braced(f"for (Index {counter} = first; {counter} < {length}; {counter} += step)", printer.body(stage))
    partial = [
        *tables([stage]),
        *coordinates,
        f"{kind} {name} = {printer.text(total.start)};",
        *printer.loops(stage.serial[:-1], share),
        f"return {name};",
    ]
    contiguous = all(indices.stride(access, last.counter) in (ZERO, ONE) for access in stage.elements)
    arguments = f"{_count(stage.axes)}, {length}, {str(contiguous).lower()}"
    return [
        f"device.reduce<{COMBINERS[update.kind]}, {kind}>({arguments},",
        *braced(f"[=] LOWCAST_KERNEL(Index at, int first, int step) -> {kind}", partial, ","),
        *braced(f"[=] LOWCAST_KERNEL(Index at, {kind} {name})", [*coordinates, *printer.results(stage)], ");"),
    ]
