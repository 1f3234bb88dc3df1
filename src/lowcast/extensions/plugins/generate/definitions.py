"""Ops that TVM lacks, gets wrong, or gives no parallel form with an open batch, as tensor expressions."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from tvm import te, tirx

from lowcast.extensions.plugins.generate.program import Expr, Stmt
from lowcast.extensions.plugins.generate.resize import resize
from lowcast.extensions.plugins.spec import UnsupportedError

Tensor = Any


Attributes = Mapping[str, Any]

DEFINITIONS: dict[str, Callable[..., Any]] = {"Resize": resize}
"""Each takes the attributes and then the operands: tensors, or Python values for those that are settings."""
_COMBINE = {"add": tirx.Add, "mul": tirx.Mul, "min": tirx.Min, "max": tirx.Max}


def _defines(*op_types: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DEFINITIONS.update(dict.fromkeys(op_types, function))
        return function

    return register


@_defines("Gather")
def _gather(attributes: Attributes, data: Tensor, indices: Tensor) -> Tensor:
    axis = _axis(attributes, data.ndim)
    end = axis + indices.ndim

    def element(*at: Expr) -> Expr:
        return data(*at[:axis], _wrapped(indices(*at[axis:end]), data.shape[axis]), *at[end:])

    return te.compute([*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]], element)


@_defines("GatherElements")
def _gather_elements(attributes: Attributes, data: Tensor, indices: Tensor) -> Tensor:
    return te.compute(indices.shape, lambda *at: data(*_redirected(data, indices, at, _axis(attributes, data.ndim))))


@_defines("GatherND")
def _gather_nd(attributes: Attributes, data: Tensor, indices: Tensor) -> Tensor:
    shared, lead = attributes.get("batch_dims", 0), indices.ndim - 1

    def element(*at: Expr) -> Expr:
        return data(*map(_guarded, at[:shared]), *_addressed(data.shape[shared:], indices, at[:lead]), *at[lead:])

    return te.compute([*indices.shape[:lead], *data.shape[shared + int(indices.shape[-1]) :]], element)


@_defines("Scatter", "ScatterElements")
def _scatter_elements(attributes: Attributes, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Updates collide only along the axis, so one thread takes each such line in order."""
    axis = _axis(attributes, data.ndim)

    def body(data: Tensor, indices: Tensor, updates: Tensor, result: Tensor) -> list[Stmt]:
        def update(*at: Expr) -> Stmt:
            return _update(attributes, result, _redirected(data, indices, at, axis), _load(updates, map(_guarded, at)))

        return [_copy(data, result), _nest(indices.shape, update, serial=[axis])]

    return _extern([data, indices, updates], [data], body)


@_defines("ScatterND")
def _scatter_nd(attributes: Attributes, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    lead, depth = indices.ndim - 1, int(indices.shape[-1])
    rows, shape = indices.shape[:lead], [*indices.shape[:lead], *data.shape[depth:]]

    def body(data: Tensor, indices: Tensor, updates: Tensor, result: Tensor, winners: Tensor) -> list[Stmt]:
        def slot(at: Sequence[Expr]) -> list[Expr]:
            return _addressed(data.shape, indices, at[:lead])

        def turn(at: Sequence[Expr]) -> Expr:
            flat = reduce(lambda total, pair: total * pair[0] + pair[1], zip(rows, at, strict=False), _int(0))
            return flat.astype("int32")

        def update(*at: Expr) -> Stmt:
            return _update(attributes, result, [*slot(at), *at[lead:]], _load(updates, map(_guarded, at)))

        def claim(*at: Expr) -> Stmt:
            return tirx.Evaluate(tirx.call_extern("int32", "keep_largest", _load(winners, slot(at)), turn(at)))

        if attributes.get("reduction", "none") != "none":
            return [_copy(data, result), _nest(shape, update, serial=range(lead))]
        # Where indices repeat, the last update wins, as it does in order.
        return [
            _copy(data, result),
            _nest(rows, lambda *at: tirx.BufferStore(winners, tirx.const(0, "int32"), slot(at))),
            _nest(rows, claim),
            _nest(shape, lambda *at: tirx.IfThenElse(tirx.EQ(_load(winners, slot(at)), turn(at)), update(*at), None)),
        ]

    return _extern([data, indices, updates], [data, te.placeholder(data.shape[:depth], "int32")], body)


@_defines("OneHot")
def _one_hot(attributes: Attributes, indices: Tensor, classes: Any, values: Tensor) -> Tensor:
    axis, depth = _axis(attributes, indices.ndim + 1, -1), _int(_number(classes))

    def element(*at: Expr) -> Expr:
        hot = tirx.EQ(_wrapped(indices(*at[:axis], *at[axis + 1 :]), depth), at[axis].astype("int64"))
        return tirx.Select(hot, values(1), values(0))

    return te.compute([*indices.shape[:axis], depth, *indices.shape[axis:]], element)


def _scan(
    combine: Callable[[Expr, Expr], Expr], start: int, attributes: Attributes, data: Tensor, along: Any
) -> Tensor:
    axis, step = _number(along) % data.ndim, -1 if attributes.get("reverse") else 1

    def body(data: Tensor, result: Tensor) -> list[Stmt]:
        def advance(*at: Expr) -> Stmt:
            position, nothing = at[axis] if step > 0 else data.shape[axis] - 1 - at[axis], tirx.const(start, data.dtype)
            here, before = ([*at[:axis], each, *at[axis + 1 :]] for each in (position, position - step))
            if attributes.get("exclusive"):
                total = tirx.if_then_else(at[axis] > 0, combine(_load(result, before), _load(data, before)), nothing)
            else:
                total = combine(tirx.if_then_else(at[axis] > 0, _load(result, before), nothing), _load(data, here))
            return tirx.BufferStore(result, total, here)

        return [_nest(data.shape, advance, serial=[axis])]

    return _extern([data], [data], body)


DEFINITIONS["CumSum"] = lambda *arguments: _scan(tirx.Add, 0, *arguments)
DEFINITIONS["CumProd"] = lambda *arguments: _scan(tirx.Mul, 1, *arguments)


@_defines("ReverseSequence")
def _reverse_sequence(attributes: Attributes, data: Tensor, lengths: Tensor) -> Tensor:
    batch, time = _axis(attributes, 2, 1, "batch_axis"), _axis(attributes, 2, 0, "time_axis")

    def element(*at: Expr) -> Expr:
        length = lengths(_guarded(at[batch]))
        return data(*at[:time], tirx.Select(at[time] < length, length - 1 - at[time], at[time]), *at[time + 1 :])

    return te.compute(data.shape, element)


@_defines("LpNormalization")
def _lp_normalization(attributes: Attributes, x: Tensor) -> Tensor:
    axis, squares = _axis(attributes, x.ndim, -1), attributes.get("p", 2) == 2
    along = te.reduce_axis((0, x.shape[axis]))

    def total(*at: Expr) -> Expr:
        each = x(*at[:axis], along, *at[axis:])
        return te.sum(each * each if squares else tirx.abs(each), along)

    def element(*at: Expr) -> Expr:
        norm = totals(*at[:axis], *at[axis + 1 :])
        return tirx.Select(tirx.EQ(norm, tirx.const(0, x.dtype)), norm, x(*at) / (tirx.sqrt(norm) if squares else norm))

    totals = te.compute([*x.shape[:axis], *x.shape[axis + 1 :]], total)
    return te.compute(x.shape, element)


@_defines("IsInf")
def _is_inf(attributes: Attributes, x: Tensor) -> Tensor:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if attributes.get(name, 1)]
    ends = [tirx.const(sign * math.inf, x.dtype) for sign in signs]
    return te.compute(x.shape, lambda *at: reduce(tirx.Or, (tirx.EQ(x(*at), end) for end in ends), tirx.const(False)))


def _elementwise(formula: Callable[[Expr], Expr]) -> Callable[[Attributes, Tensor], Tensor]:
    return lambda _, x: te.compute(x.shape, lambda *at: formula(x(*at)))


def _softplus(x: Expr) -> Expr:
    return tirx.max(x, tirx.const(0, x.ty.dtype)) + tirx.log1p(tirx.exp(-tirx.abs(x)))


DEFINITIONS["Softplus"] = _elementwise(_softplus)
DEFINITIONS["Mish"] = _elementwise(lambda x: x * tirx.tanh(_softplus(x)))
DEFINITIONS["Log1p"] = _elementwise(tirx.log1p)
DEFINITIONS["Expm1"] = _elementwise(lambda x: tirx.call_pure_extern(x.ty.dtype, "expm1", x))


def _axis(attributes: Attributes, rank: int, default: int = 0, name: str = "axis") -> int:
    return int(attributes.get(name, default)) % rank


def _number(setting: Any) -> int:
    return int(setting[0] if isinstance(setting, list) else setting)


def _int(number: int) -> Expr:
    return tirx.const(number, "int64")


def _guarded(index: Expr) -> Expr:
    """An index that only another tensor's shape keeps in range, to be checked like one that comes from data."""
    return tirx.call_pure_extern("int64", "guarded", index)


def _wrapped(index: Expr, size: Expr) -> Expr:
    return tirx.call_pure_extern("int64", "wrapped", index.astype("int64"), size)


def _load(source: Tensor, at: Any) -> Expr:
    return source(*at) if isinstance(source, te.Tensor) else tirx.BufferLoad(source, list(at))


def _redirected(data: Tensor, indices: Tensor, at: Sequence[Expr], axis: int) -> list[Expr]:
    return [_wrapped(_load(indices, at), data.shape[k]) if k == axis else _guarded(each) for k, each in enumerate(at)]


def _addressed(sizes: Sequence[Expr], indices: Tensor, row: Sequence[Expr]) -> list[Expr]:
    return [_wrapped(_load(indices, [*row, _int(k)]), sizes[k]) for k in range(int(indices.shape[-1]))]


def _update(attributes: Attributes, result: Tensor, at: Sequence[Expr], value: Expr) -> Stmt:
    if (reduction := attributes.get("reduction", "none")) not in ("none", *_COMBINE):
        raise UnsupportedError(f"it scatters with the reduction '{reduction}'")
    combine = _COMBINE.get(reduction)
    return tirx.BufferStore(result, value if combine is None else combine(_load(result, at), value), list(at))


def _copy(source: Tensor, target: Tensor) -> Stmt:
    return _nest(source.shape, lambda *at: tirx.BufferStore(target, _load(source, at), list(at)))


def _nest(shape: Sequence[Expr], body: Callable[..., Stmt], serial: Sequence[int] = ()) -> Stmt:
    """Loops over a shape: the parallel ones outside, and the `serial` axes inside."""
    counters = [tirx.Var(f"i{axis}", "int64") for axis in range(len(shape))]
    nest = body(*counters)
    for axis in sorted(range(len(shape)), key=lambda axis: (axis in serial, axis), reverse=True):
        kind = tirx.ForKind.SERIAL if axis in serial else tirx.ForKind.PARALLEL
        nest = tirx.For(counters[axis], _int(0), shape[axis], kind, nest)
    return nest


def _extern(inputs: list[Tensor], like: list[Tensor], body: Callable[..., list[Stmt]]) -> Tensor:
    """The first of the results, which have the shapes and types of `like`."""

    def statement(given: list[Tensor], made: list[Tensor]) -> Stmt:
        stages = body(*given, *made)
        return tirx.SeqStmt(stages) if stages[1:] else stages[0]

    results = te.extern([list(each.shape) for each in like], inputs, statement, dtype=[each.dtype for each in like])
    return results[0] if like[1:] else results
