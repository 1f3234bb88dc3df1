"""Ops that move elements: gathers, scatters, and their kin."""

from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from lowcast.extensions.plugins.generate.definitions.building import (
    Attributes,
    Expr,
    Stmt,
    Tensor,
    axis_of,
    flat,
    from_nests,
    guarded,
    index,
    is_within,
    load,
    nest,
    number,
    with_item,
    wrapped,
    writable,
)
from lowcast.extensions.plugins.spec import UnsupportedError

_COMBINE = {"add": tirx.Add, "mul": tirx.Mul, "min": tirx.Min, "max": tirx.Max}


def gather(attributes: Attributes, data: Tensor, indices: Tensor) -> Tensor:
    axis = axis_of(attributes, data.ndim)
    end = axis + indices.ndim

    def element(*at: Expr) -> Expr:
        return data(*at[:axis], wrapped(indices(*at[axis:end]), data.shape[axis]), *at[end:])

    return te.compute([*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]], element)


def gather_elements(attributes: Attributes, data: Tensor, indices: Tensor) -> Tensor:
    axis = axis_of(attributes, data.ndim)
    return te.compute(indices.shape, lambda *at: data(*_redirected(data, indices, at, axis)))


def gather_nd(attributes: Attributes, data: Tensor, indices: Tensor) -> Tensor:
    shared, lead = attributes.get("batch_dims", 0), indices.ndim - 1

    def element(*at: Expr) -> Expr:
        return data(*map(guarded, at[:shared]), *_addressed(data.shape[shared:], indices, at[:lead]), *at[lead:])

    return te.compute([*indices.shape[:lead], *data.shape[shared + int(indices.shape[-1]) :]], element)


def scatter_elements(attributes: Attributes, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Updates collide only along the axis, so one thread takes each such line in order."""
    axis = axis_of(attributes, data.ndim)

    def nests(data: Tensor, indices: Tensor, updates: Tensor, result: Tensor) -> list[Stmt]:
        def update(*at: Expr) -> Stmt:
            value = load(updates, _guarded_unless_equal(at, indices.shape, updates.shape))
            return _update(attributes, result, _redirected(data, indices, at, axis), value)

        return [_copy(data, result), nest(indices.shape, update, serial=[axis])]

    return from_nests([data, indices, updates], [data], nests)


def scatter_nd(attributes: Attributes, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Where indices repeat, the last update wins. So each first claims its slot, and only the winners write."""
    lead, depth = indices.ndim - 1, int(indices.shape[-1])
    rows = indices.shape[:lead]
    shape = [*rows, *data.shape[depth:]]

    def nests(data: Tensor, indices: Tensor, updates: Tensor, result: Tensor, winners: Tensor) -> list[Stmt]:
        def slot(at: Sequence[Expr]) -> list[Expr]:
            return _addressed(data.shape, indices, at[:lead])

        def turn(at: Sequence[Expr]) -> Expr:
            return flat(at[:lead], rows).astype("int32")

        def update(*at: Expr) -> Stmt:
            value = load(updates, _guarded_unless_equal(at, shape, updates.shape))
            return _update(attributes, result, [*slot(at), *at[lead:]], value)

        def claim(*at: Expr) -> Stmt:
            return tirx.Evaluate(tirx.call_extern("int32", "keep_largest", writable(load(winners, slot(at))), turn(at)))

        if attributes.get("reduction", "none") != "none":
            return [_copy(data, result), nest(shape, update, serial=range(lead))]
        return [
            _copy(data, result),
            nest(rows, lambda *at: tirx.BufferStore(winners, tirx.const(0, "int32"), slot(at))),
            nest(rows, claim),
            nest(shape, lambda *at: tirx.IfThenElse(tirx.EQ(load(winners, slot(at)), turn(at)), update(*at), None)),
        ]

    return from_nests([data, indices, updates], [data, te.placeholder(data.shape[:depth], "int32")], nests)


def tensor_scatter(attributes: Attributes, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    axis = axis_of(attributes, cache.ndim, -2)

    def nests(*buffers: Tensor) -> list[Stmt]:
        past, news, result = buffers[0], buffers[1], buffers[-1]

        def write(*at: Expr) -> Stmt:
            position = at[axis] if starts is None else at[axis] + load(buffers[2], [guarded(at[0])])
            if attributes.get("mode") == "circular":
                position = tirx.floormod(position, past.shape[axis])
            target = with_item(_guarded_unless_equal(at, news.shape, past.shape), axis, guarded(position))
            return tirx.BufferStore(result, load(news, at), target)

        return [_copy(past, result), nest(news.shape, write, serial=[axis])]

    return from_nests([cache, update] if starts is None else [cache, update, starts], [cache], nests)


def one_hot(attributes: Attributes, indices: Tensor, classes: Any, values: Tensor) -> Tensor:
    axis, depth = axis_of(attributes, indices.ndim + 1, -1), index(number(classes, "OneHot's depth"))

    def element(*at: Expr) -> Expr:
        is_hot = tirx.EQ(wrapped(indices(*at[:axis], *at[axis + 1 :]), depth), at[axis].astype("int64"))
        return tirx.Select(is_hot, values(1), values(0))

    return te.compute([*indices.shape[:axis], depth, *indices.shape[axis:]], element)


def reverse_sequence(attributes: Attributes, data: Tensor, lengths: Tensor) -> Tensor:
    batch, time = axis_of(attributes, 2, 1, "batch_axis"), axis_of(attributes, 2, 0, "time_axis")

    def element(*at: Expr) -> Expr:
        length = lengths(guarded(at[batch]))
        return data(*with_item(at, time, tirx.Select(at[time] < length, length - 1 - at[time], at[time])))

    return te.compute(data.shape, element)


def center_crop_pad(attributes: Attributes, data: Tensor, sizes: list[Any]) -> Tensor:
    axes = [axis % data.ndim for axis in attributes.get("axes", range(data.ndim))]
    shape = list(data.shape)
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = index(0) + size

    def element(*at: Expr) -> Expr:
        source = list(at)
        for axis in axes:
            excess = data.shape[axis] - shape[axis]
            source[axis] += tirx.max(excess, 0) // 2 - tirx.max(-excess, 0) // 2
        inside = is_within([source[axis] for axis in axes], [data.shape[axis] for axis in axes])
        return tirx.if_then_else(inside, data(*source), tirx.const(0, data.dtype))

    return te.compute(shape, element)


def _guarded_unless_equal(at: Sequence[Expr], walked: Sequence[Expr], indexed: Sequence[Expr]) -> list[Expr]:
    """The counters of loops over one shape, as indices into another. Where the sizes are equal, they need no check."""
    sizes = zip(at, walked, indexed, strict=True)
    return [each if str(extent) == str(size) else guarded(each) for each, extent, size in sizes]


def _redirected(data: Tensor, indices: Tensor, at: Sequence[Expr], axis: int) -> list[Expr]:
    """The coordinates `at`, with the one along the axis taken from the indices."""
    others = _guarded_unless_equal(at, indices.shape, data.shape)
    return with_item(others, axis, wrapped(load(indices, at), data.shape[axis]))


def _addressed(sizes: Sequence[Expr], indices: Tensor, row: Sequence[Expr]) -> list[Expr]:
    """The coordinates that one row of the indices holds."""
    return [wrapped(load(indices, [*row, index(axis)]), sizes[axis]) for axis in range(int(indices.shape[-1]))]


def _update(attributes: Attributes, result: Tensor, at: Sequence[Expr], value: Expr) -> Stmt:
    reduction = attributes.get("reduction", "none")
    if reduction == "none":
        return tirx.BufferStore(result, value, list(at))
    if reduction not in _COMBINE:
        raise UnsupportedError(f"it scatters with the reduction '{reduction}'")
    return tirx.BufferStore(result, _COMBINE[reduction](load(result, at), value), list(at))


def _copy(source: Tensor, target: Tensor) -> Stmt:
    return nest(source.shape, lambda *at: tirx.BufferStore(target, load(source, at), list(at)))
