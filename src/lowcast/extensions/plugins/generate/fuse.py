"""Group consecutive stages so that the CPU runs them all on one tile of the data before it goes on to the next.

Stages can share a loop if each of its turns reads only what the same turn wrote. Softmax over axis 2, for example,
has four stages that share axes 0, 1 and 3. What passes between the stages then needs memory for one tile only, and
stays in the cache.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from lowcast.extensions.plugins.generate import indices
from lowcast.extensions.plugins.generate.loops import (
    ONE,
    Axis,
    Buffer,
    Expr,
    Stage,
    View,
    element,
    everywhere,
    substituting,
    variable,
)

_LARGEST_TILE = 1 << 18
"""In elements. A larger one leaves the cache anyway, and there would be too few to share among threads."""


@dataclass(frozen=True)
class Fused:
    """Stages that run one after another in each turn of the outer loops."""

    outer: tuple[Axis, ...]
    stages: tuple[Stage, ...]
    local: tuple[Buffer, ...] = ()
    """The buffers that hold one tile, and of which each thread has its own."""


@dataclass(frozen=True)
class _SharedLoop:
    axes: tuple[Axis, ...]
    """The loop in each stage of the group."""
    dimensions: dict[Buffer, int]
    """The dimension that it walks in each buffer that the group writes."""


def fused(stages: Sequence[Stage], results: Collection[Buffer], tile: int) -> list[Fused]:
    """Group the stages, with tiles of about `tile` elements. A stage that joins no other has no outer loops."""
    writers = Counter(buffer for stage in stages for buffer in stage.writes)
    groups, start = [], 0
    while start < len(stages):
        end, loops = start + 1, list[_SharedLoop]()
        while end < len(stages):
            longer = stages[start : end + 1]
            is_written_once = all(writers[buffer] == 1 for stage in longer for buffer in stage.writes)
            outer = _outer_loops(longer, tile) if is_written_once else []
            if not outer:
                break
            end, loops = end + 1, outer
        needed_later = {*results, *(buffer for stage in stages[end:] for buffer in stage.reads)}
        groups.append(_tiled(stages[start:end], loops, needed_later) if loops else Fused((), (stages[start],)))
        start = end
    return groups


def _outer_loops(stages: Sequence[Stage], tile: int) -> list[_SharedLoop]:
    """The outermost shared loops that cut the work down to a tile. Empty if they cannot."""
    work = max(indices.estimate(axis.extent for axis in (*stage.axes, *stage.serial)) for stage in stages)
    chosen: list[_SharedLoop] = []
    for axis in stages[0].axes:
        loop = _shared_loop(stages, axis)
        if loop is None or _is_vectorised(stages, loop):
            continue
        chosen.append(loop)
        work //= indices.estimate([axis.extent])
        if work <= tile:
            break
    return chosen if work <= _LARGEST_TILE else []


def _shared_loop(stages: Sequence[Stage], first: Axis) -> _SharedLoop | None:
    """Follow a loop of the first stage through the buffers that the stages pass on."""
    axes: list[Axis] = []
    dimensions: dict[Buffer, int] = {}
    views: dict[Buffer, View] = {}
    for stage in stages:
        passed = [each for each in stage.elements if each.buffer in dimensions]
        if any(each.value != views[each.buffer] for each in passed):
            return None
        counters = {each.args[dimensions[each.buffer]] for each in passed} if axes else {first.counter}
        axis = next((each for each in stage.axes if counters == {each.counter} and each.extent is first.extent), None)
        if axis is None:
            return None
        axes.append(axis)
        for access in (each for each in stage.elements if each.buffer in stage.writes):
            if axis.counter not in access.args or views.setdefault(access.buffer, access.value) != access.value:
                return None
            dimension = access.args.index(axis.counter)
            if dimensions.setdefault(access.buffer, dimension) != dimension:
                return None
    return _SharedLoop(tuple(axes), dimensions)


def _is_vectorised(stages: Sequence[Stage], loop: _SharedLoop) -> bool:
    """Whether the largest stage walks along memory with this loop, which must then stay innermost."""
    sizes = [indices.estimate(axis.extent for axis in (*stage.axes, *stage.serial)) for stage in stages]
    largest = sizes.index(max(sizes))
    stage, counter = stages[largest], loop.axes[largest].counter
    widest = max(stage.elements, key=lambda access: indices.estimate(access.value.shape))
    return indices.stride(widest, counter) is ONE


def _tiled(stages: Sequence[Stage], loops: Sequence[_SharedLoop], needed_later: Collection[Buffer]) -> Fused:
    """Take the shared loops out of the stages, and their dimensions out of the buffers that only these stages use."""
    outer = tuple(Axis(variable(f"outer{number}"), loop.axes[0].extent) for number, loop in enumerate(loops))
    local: dict[Buffer, Buffer] = {}

    def within_tile(part: Expr) -> Expr:
        if part.kind != "element" or part.buffer not in loops[0].dimensions or part.buffer in needed_later:
            return part
        shared = {loop.dimensions[part.buffer] for loop in loops}
        kept = [dimension for dimension in range(len(part.args)) if dimension not in shared]
        shape = tuple(part.value.shape[dimension] for dimension in kept)
        buffer = local.setdefault(part.buffer, replace(part.buffer, shape=shape))
        return element(View(buffer, shape), [part.args[dimension] for dimension in kept])

    inner = []
    for position, stage in enumerate(stages):
        renamed = {loop.axes[position].counter: axis.counter for loop, axis in zip(loops, outer, strict=True)}
        stage = stage.changed(substituting(renamed)).changed(everywhere(within_tile))
        inner.append(replace(stage, axes=tuple(axis for axis in stage.axes if axis.counter not in renamed)))
    return Fused(outer, tuple(inner), tuple(local.values()))
