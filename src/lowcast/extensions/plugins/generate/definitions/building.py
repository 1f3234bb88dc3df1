"""What the definitions share: reading attributes, marking indices, and writing loops by hand."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tvm import te, tirx

from lowcast.extensions.plugins.spec import UnsupportedError

# TVM has no type annotations.
Tensor = Any
Expr = Any
Stmt = Any
Attributes = Mapping[str, Any]


def axis_of(attributes: Attributes, rank: int, default: int = 0, name: str = "axis") -> int:
    return int(attributes.get(name, default)) % rank


def number(setting: Any, what: str) -> int:
    """A setting that is a scalar or has one element, and that must not depend on an open size."""
    only = setting[0] if isinstance(setting, list) else setting
    if not isinstance(only, int | float | tirx.IntImm):
        raise UnsupportedError(f"{what} is known only at run time")
    return int(only)


def index(value: int) -> Expr:
    return tirx.const(value, "int64")


def with_item(items: Sequence[Expr], axis: int, item: Expr) -> list[Expr]:
    """A shape or some coordinates, with another item at one axis."""
    return [item if position == axis else each for position, each in enumerate(items)]


def flat(coordinates: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The position of an element in a dense array."""
    return sum((at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(coordinates)), index(0))


def guarded(at: Expr) -> Expr:
    """Mark an index that only another tensor's shape keeps in range, to be checked like one that comes from data."""
    return tirx.call_pure_extern("int64", "guarded", at)


def trusted(at: Expr) -> Expr:
    """Mark an index that is read from a tensor, but that the definition itself has kept in range."""
    return tirx.call_pure_extern("int64", "trusted", at)


def wrapped(at: Expr, size: Expr) -> Expr:
    """An index that counts from the end if it is negative."""
    return tirx.call_pure_extern("int64", "wrapped", at.astype("int64"), size)


def writable(element: Expr) -> Expr:
    """Mark an element that a called function will change."""
    return tirx.call_extern(element.ty.dtype, "writable", element)


def previous(start: Expr) -> Expr:
    """What a serial loop stored in its last turn, or `start` in its first."""
    return tirx.call_extern(start.ty.dtype, "previous", start)


def line(element_at: Callable[[Expr], Expr]) -> Expr:
    """A function from a position to an element, as the algorithms of lines.h take it."""
    element = element_at(tirx.call_pure_extern("int64", "position"))
    return tirx.call_extern(element.ty.dtype, "line", element)


def is_within(coordinates: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    return tirx.all(*(tirx.all(at >= 0, at < size) for at, size in zip(coordinates, shape, strict=True)))


def load(source: Tensor, at: Iterable[Expr]) -> Expr:
    return source(*at) if isinstance(source, te.Tensor) else tirx.BufferLoad(source, list(at))


def nest(shape: Sequence[Expr], body: Callable[..., Stmt], serial: Sequence[int] = ()) -> Stmt:
    """Loops over a shape, with the parallel ones outside and the `serial` axes inside."""
    counters = [tirx.Var(f"i{axis}", "int64") for axis in range(len(shape))]
    loops = body(*counters)
    for axis in sorted(range(len(shape)), key=lambda axis: (axis in serial, axis), reverse=True):
        kind = tirx.ForKind.SERIAL if axis in serial else tirx.ForKind.PARALLEL
        loops = tirx.For(counters[axis], index(0), shape[axis], kind, loops)
    return loops


def from_nests(inputs: list[Tensor], like: list[Tensor], nests: Callable[..., list[Stmt]]) -> Tensor:
    """The result of loops that are written by hand.

    `nests` takes the inputs' buffers and then new ones with the shapes and types of `like`. The first of those is the
    result, and the others are scratch memory.
    """

    def statement(given: list[Tensor], made: list[Tensor]) -> Stmt:
        stages = nests(*given, *made)
        return tirx.SeqStmt(stages) if len(stages) > 1 else stages[0]

    results = te.extern([list(each.shape) for each in like], inputs, statement, dtype=[each.dtype for each in like])
    return results[0] if len(like) > 1 else results
