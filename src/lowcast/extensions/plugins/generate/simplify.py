"""Rewrite stages so that they touch less memory and compute less, whichever device runs them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, pairwise

from lowcast.extensions.plugins.generate import indices
from lowcast.extensions.plugins.generate.loops import (
    ZERO,
    Axis,
    Buffer,
    Expr,
    Stage,
    Statement,
    View,
    element,
    everywhere,
    substituting,
)
from lowcast.extensions.plugins.generate.printer import COSTLY, unconditional_parts


def simplified(stages: Sequence[Stage], results: Collection[Buffer]) -> list[Stage]:
    """The same results, from stages with no array that only passes values on, and no costly function repeated."""
    numbers = count()
    return [each for stage in _inlined(stages, results) for each in _with_repeats_factored_out(stage, numbers)]


def coalesced(stage: Stage) -> Stage:
    """The stage with flat indices, and with one loop wherever two walk memory as one would."""
    stage = _flat(stage)
    for loops in ("axes", "serial"):
        for outer, inner in pairwise(getattr(stage, loops)):
            if _walk_as_one(stage, outer, inner):
                merged = Axis(inner.counter, indices.product([outer.extent, inner.extent]))
                kept = tuple(merged if axis == inner else axis for axis in getattr(stage, loops) if axis != outer)
                stage = replace(stage, axes=kept) if loops == "axes" else replace(stage, serial=kept)
                return coalesced(stage.changed(substituting({outer.counter: ZERO})))
    return stage


def _flat(stage: Stage) -> Stage:
    return stage.changed(everywhere(lambda part: indices.flattened(part) if part.kind == "element" else part))


def _walk_as_one(stage: Stage, outer: Axis, inner: Axis) -> bool:
    """Whether the two counters occur only in indices, and there only as `outer * inner.extent + inner`."""
    if {outer.counter, inner.counter} & _used_as_values(stage.expressions):
        return False
    for access in stage.elements:
        far, near = indices.stride(access, outer.counter), indices.stride(access, inner.counter)
        if far is None or near is None or far is not indices.product([near, inner.extent]):
            return False
    return True


def _used_as_values(roots: Iterable[Expr]) -> set[Expr]:
    """All that occurs in the expressions outside the indices of elements."""
    found, waiting = set[Expr](), list(roots)
    while waiting:
        part = waiting.pop()
        if part not in found and part.kind != "element":
            found.add(part)
            waiting += part.args
    return found


def _inlined(stages: Sequence[Stage], results: Collection[Buffer]) -> list[Stage]:
    """Going backwards, move each map into the one stage that reads it, unless that would compute elements twice."""
    later: list[Stage] = []
    for stage in reversed(stages):
        readers = [each for each in later if each.reads & stage.writes]
        is_result = any(buffer in results for buffer in stage.writes)
        if not readers and not is_result:
            continue
        is_only_writer = sum(bool(each.writes & stage.writes) for each in stages) == 1
        if len(readers) == 1 and is_only_writer and not is_result and (merged := _computed_in(readers[0], stage)):
            later[later.index(readers[0])] = merged
        else:
            later.insert(0, stage)
    return later


def _computed_in(reader: Stage, producer: Stage) -> Stage | None:
    """The reader with the producer's formula in place of each of its elements, if that is possible and no dearer."""
    if not producer.is_map:
        return None
    reads = [each for each in reader.elements if each.buffer in producer.writes]
    turns = indices.estimate(axis.extent for axis in (*reader.axes, *reader.serial))
    is_free = producer.body[0].value.kind == "constant"
    if not is_free and len(reads) * turns > indices.estimate(axis.extent for axis in producer.axes):
        return None
    if any(_formula_at(producer, each) is None for each in reads):
        return None

    def in_place(part: Expr) -> Expr:
        is_read = part.kind == "element" and part.buffer in producer.writes
        return (_formula_at(producer, part) if is_read else None) or part

    return reader.changed(everywhere(in_place))


def _formula_at(producer: Stage, access: Expr) -> Expr | None:
    """What a map stores at an element. Through a view of another shape, that is known only if the map has one axis."""
    target = producer.body[0].target
    assert target is not None
    if target.value != access.value:
        producer, access = coalesced(producer), indices.flattened(access)
        target = producer.body[0].target
        assert target is not None
    counters = [index for index in target.args if index is not ZERO]
    if counters != [axis.counter for axis in producer.axes]:
        return None
    given = {counter: index for counter, index in zip(target.args, access.args, strict=True) if counter is not ZERO}
    dropped = [index for counter, index in zip(target.args, access.args, strict=True) if counter is ZERO]
    if any(part.kind == "checked" for index in dropped for part in index.parts):
        return None  # an index out of range would go unnoticed
    return substituting(given)(producer.body[0].value)


def _with_repeats_factored_out(stage: Stage, numbers: Iterator[int]) -> list[Stage]:
    """Give a stage of its own to a costly function that depends on only some axes, as the logarithm in LogSoftmax."""
    if not stage.is_map:
        return [stage]
    for part in reversed(unconditional_parts(stage.body[0].value)):
        axes = tuple(axis for axis in stage.axes if axis.counter in part.variables)
        if part.kind in COSTLY and 0 < len(axes) < len(stage.axes):
            shape = tuple(axis.extent for axis in axes)
            buffer = Buffer(f"factor{next(numbers)}", part.dtype, shape)
            stored = element(View(buffer, shape), [axis.counter for axis in axes])
            factor = Stage(axes, (), (Statement(part, stored),))
            return [factor, *_with_repeats_factored_out(stage.changed(substituting({part: stored})), numbers)]
    return [stage]
