"""Ops that work on whole lines or matrices of a tensor: scans, selection, norms and determinants."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from lowcast.extensions.plugins.generate.definitions.building import (
    Attributes,
    Expr,
    Stmt,
    Tensor,
    axis_of,
    from_nests,
    index,
    line,
    load,
    nest,
    number,
    previous,
    trusted,
    with_item,
    writable,
)
from lowcast.extensions.plugins.spec import UnsupportedError

_LARGEST_MATRIX = 32  # rows; each thread holds a copy in float64


def cum_sum(attributes: Attributes, data: Tensor, axis: Any) -> Tensor:
    return _scan(attributes, data, number(axis, "the axis") % data.ndim, tirx.Add, 0)


def cum_prod(attributes: Attributes, data: Tensor, axis: Any) -> Tensor:
    return _scan(attributes, data, number(axis, "the axis") % data.ndim, tirx.Mul, 1)


def log_cum_sum_exp(attributes: Attributes, data: Tensor) -> Tensor:
    def log_add_exp(a: Expr, b: Expr) -> Expr:
        gap = tirx.Select(tirx.EQ(a, b), tirx.const(0, data.dtype), tirx.abs(a - b))  # equal infinities differ by NaN
        return tirx.max(a, b) + tirx.log1p(tirx.exp(-gap))

    return _scan(attributes, data, axis_of(attributes, data.ndim), log_add_exp, -math.inf)


def arg_max(attributes: Attributes, data: Tensor) -> Tensor:
    beats = tirx.GE if attributes.get("select_last_index") else tirx.GT
    return _position_of_best(attributes, data, beats, tirx.min_value(data.dtype))


def arg_min(attributes: Attributes, data: Tensor) -> Tensor:
    beats = tirx.LE if attributes.get("select_last_index") else tirx.LT
    return _position_of_best(attributes, data, beats, tirx.max_value(data.dtype))


def top_k(attributes: Attributes, data: Tensor, count: Any = None) -> list[Tensor]:
    """One thread finds the positions in each line, and the values are then gathered. The result is always sorted."""
    axis, k = axis_of(attributes, data.ndim, -1), index(number(attributes.get("k", count), "TopK's k"))
    shape = with_item(data.shape, axis, k)

    def nests(data: Tensor, positions: Tensor) -> list[Stmt]:
        def select(*at: Expr) -> Stmt:
            values = line(lambda position: load(data, with_item(at, axis, position)))
            found = line(lambda position: writable(load(positions, with_item(at, axis, position))))
            largest = index(attributes.get("largest", 1))
            return tirx.Evaluate(tirx.call_extern("int32", "top_k", k, largest, data.shape[axis], values, found))

        return [nest(with_item(shape, axis, index(1)), select)]

    positions = from_nests([data], [te.placeholder(shape, "int64")], nests)
    return [te.compute(shape, lambda *at: data(*with_item(at, axis, trusted(positions(*at))))), positions]


def det(_: Attributes, x: Tensor) -> Tensor:
    size = number(x.shape[-1], "the size of Det's matrices")
    if not 0 < size <= _LARGEST_MATRIX:
        raise UnsupportedError(f"it is a Det of matrices that do not have 1 to {_LARGEST_MATRIX} rows")

    def element(*at: Expr) -> Expr:
        values = line(lambda position: x(*at, position // size, position % size))
        return tirx.call_extern(x.dtype, "determinant", index(size), values)

    return te.compute(x.shape[:-2], element)


def lp_normalization(attributes: Attributes, x: Tensor) -> Tensor:
    axis, squares = axis_of(attributes, x.ndim, -1), attributes.get("p", 2) == 2
    along = te.reduce_axis((0, x.shape[axis]))

    def total(*at: Expr) -> Expr:
        each = x(*at[:axis], along, *at[axis:])
        return te.sum(each * each if squares else tirx.abs(each), along)

    totals = te.compute([*x.shape[:axis], *x.shape[axis + 1 :]], total)

    def element(*at: Expr) -> Expr:
        total = totals(*at[:axis], *at[axis + 1 :])
        norm = tirx.sqrt(total) if squares else total
        return tirx.Select(tirx.EQ(total, tirx.const(0, x.dtype)), total, x(*at) / norm)

    return te.compute(x.shape, element)


def _position_of_best(attributes: Attributes, data: Tensor, beats: Callable[[Expr, Expr], Expr], worst: Expr) -> Tensor:
    """A NaN beats nothing, and a line in which nothing beats `worst` gives 0. TVM's own would give -1 for it."""
    axis = axis_of(attributes, data.ndim)
    along = te.reduce_axis((0, data.shape[axis]))

    def better(best: Sequence[Expr], new: Sequence[Expr]) -> tuple[Expr, Expr]:
        """Each candidate is a position and a value."""
        wins = beats(new[1], best[1])
        return tirx.Select(wins, new[0], best[0]), tirx.Select(wins, new[1], best[1])

    def best_in_line(*at: Expr) -> Expr:
        search = te.comm_reducer(better, lambda *_: (index(0), worst))
        return search((along.var.astype("int64"), data(*at[:axis], along, *at[axis:])), axis=along)

    others = [*data.shape[:axis], *data.shape[axis + 1 :]]
    positions, _ = te.compute(others, best_in_line)
    if attributes["keepdims"]:
        return te.compute(with_item(data.shape, axis, index(1)), lambda *at: positions(*at[:axis], *at[axis + 1 :]))
    return te.compute(others, lambda *at: positions(*at))


def _scan(
    attributes: Attributes, data: Tensor, axis: int, combine: Callable[[Expr, Expr], Expr], start: float
) -> Tensor:
    """Each element combines the result before it with its own input, or with the one before if it is exclusive."""
    step = -1 if attributes.get("reverse") else 1

    def nests(data: Tensor, result: Tensor) -> list[Stmt]:
        def advance(*at: Expr) -> Stmt:
            position = at[axis] if step > 0 else data.shape[axis] - 1 - at[axis]
            here, before = with_item(at, axis, position), with_item(at, axis, position - step)
            nothing = tirx.const(start, data.dtype)
            if attributes.get("exclusive"):
                total = tirx.if_then_else(at[axis] > 0, combine(previous(nothing), load(data, before)), nothing)
            else:
                total = combine(previous(nothing), load(data, here))
            return tirx.BufferStore(result, total, here)

        return [nest(data.shape, advance, serial=[axis])]

    return from_nests([data], [data], nests)
