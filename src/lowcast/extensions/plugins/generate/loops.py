"""A kernel as plain values: stages of loops over buffers, with statements and expressions inside them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from lowcast.formats.arrays import Array


@dataclass(eq=False)
class Buffer:
    """A dense array: an input, an output, a table of constants, or scratch memory."""

    name: str
    dtype: str
    """The type in which its elements are computed."""
    shape: tuple["Expr", ...]
    table: Array | None = None
    stored_as: str | None = None
    """The C++ type of its elements in memory, where that may be narrower than `dtype`."""


@dataclass(frozen=True)
class View:
    """A buffer's memory under some shape. A Reshape is only another view."""

    buffer: Buffer
    shape: tuple["Expr", ...]


@dataclass(frozen=True, eq=False)
class Expr:
    """An operation on other expressions. Make one with `expr`, which gives equal expressions the same identity."""

    kind: str
    """ "constant", "variable", "element", or the name of an operator or a function."""
    dtype: str
    args: tuple["Expr", ...]
    """The operands, or an element's indices."""
    value: Any
    """A constant's number, a variable's name, or an element's view."""

    @cached_property
    def parts(self) -> tuple["Expr", ...]:
        """Every distinct expression within this one, operands first and itself last."""
        return (*dict.fromkeys(part for arg in self.args for part in arg.parts), self)

    @cached_property
    def variables(self) -> frozenset["Expr"]:
        return frozenset(part for part in self.parts if part.kind == "variable")

    @property
    def buffer(self) -> Buffer:
        view: View = self.value
        return view.buffer


_EXISTING: WeakValueDictionary[object, Expr] = WeakValueDictionary()


def expr(kind: str, dtype: str, *args: Expr, value: Any = None) -> Expr:
    exact_value = value.hex() if isinstance(value, float) else value  # which tells 0.0 from -0.0
    return _EXISTING.setdefault((kind, dtype, args, exact_value), Expr(kind, dtype, args, value))


def constant(number: float, dtype: str = "int64") -> Expr:
    return expr("constant", dtype, value=number)


def variable(name: str, dtype: str = "int64") -> Expr:
    return expr("variable", dtype, value=name)


def element(view: View, indices: Iterable[Expr]) -> Expr:
    return expr("element", view.buffer.dtype, *indices, value=view)


ZERO = constant(0)
ONE = constant(1)
POSITION = variable("position")
"""The parameter of a line: an expression that is handed to an algorithm of lines.h as a function."""

Change = Callable[[Expr], Expr]


def everywhere(change: Change) -> Change:
    """Extend a change of one expression to all that lies within another, from the operands up."""
    done: dict[Expr, Expr] = {}

    def changed(root: Expr) -> Expr:
        for part in root.parts:
            if part not in done:
                done[part] = change(expr(part.kind, part.dtype, *(done[arg] for arg in part.args), value=part.value))
        return done[root]

    return changed


def substituting(replacements: Mapping[Expr, Expr]) -> Change:
    return everywhere(lambda part: replacements.get(part, part))


@dataclass(frozen=True)
class Axis:
    """A loop whose counter runs from 0 up to its extent."""

    counter: Expr
    extent: Expr


@dataclass(frozen=True)
class Statement:
    value: Expr
    target: Expr | None = None
    """An element, a running total, or a variable that this declares. Without one, the value is a call."""
    condition: Expr | None = None

    @property
    def expressions(self) -> list[Expr]:
        return [each for each in (self.value, self.target, self.condition) if each is not None]

    def changed(self, change: Change) -> "Statement":
        return Statement(
            change(self.value), self.target and change(self.target), self.condition and change(self.condition)
        )


@dataclass(frozen=True)
class Total:
    """The running total of a reduction or a scan. It has the computing type, however narrow the stored result is."""

    variable: Expr
    start: Expr
    result: Expr | None
    """The element that gets a reduction's total in the end."""

    def changed(self, change: Change) -> "Total":
        return Total(self.variable, change(self.start), self.result and change(self.result))


@dataclass(frozen=True)
class Stage:
    """One nest of loops. On a GPU it is one launch."""

    axes: tuple[Axis, ...]
    """The loops whose turns are independent."""
    serial: tuple[Axis, ...]
    """The loops within those that carry a dependence, as those of a reduction, a scan or a scatter do."""
    body: tuple[Statement, ...]
    totals: tuple[Total, ...] = ()

    @cached_property
    def expressions(self) -> list[Expr]:
        ends = [each for total in self.totals for each in (total.start, total.result) if each is not None]
        return [*(each for statement in self.body for each in statement.expressions), *ends]

    @cached_property
    def parts(self) -> list[Expr]:
        return list(dict.fromkeys(part for each in self.expressions for part in each.parts))

    @cached_property
    def elements(self) -> list[Expr]:
        """Every distinct element that the stage reads or writes."""
        return [part for part in self.parts if part.kind == "element"]

    @cached_property
    def writes(self) -> set[Buffer]:
        targets = [statement.target for statement in self.body if statement.target is not None]
        targets += [total.result for total in self.totals if total.result is not None]
        targets += [part.args[0] for part in self.parts if part.kind == "writable"]
        return {target.buffer for target in targets if target.kind == "element"}

    @cached_property
    def reads(self) -> set[Buffer]:
        return {part.buffer for each in self._operands() for part in each.parts if part.kind == "element"}

    def _operands(self) -> Iterator[Expr]:
        for statement in self.body:
            yield statement.value
            yield from statement.target.args if statement.target else ()
            yield statement.condition or ONE
        yield from (total.start for total in self.totals)

    @property
    def is_map(self) -> bool:
        """Whether each turn stores one element and does nothing else."""
        only = self.body[0]
        stores = only.target is not None and only.target.kind == "element" and only.condition is None
        return stores and len(self.body) == 1 and not self.serial and not self.reads & self.writes

    @property
    def is_associative(self) -> bool:
        """Whether it is a sum, product, minimum or maximum, whose elements may be combined in any order."""
        if len(self.totals) != 1 or len(self.body) != 1 or len(self.serial) == 0 or self.body[0].condition:
            return False
        update, total = self.body[0].value, self.totals[0]
        if update.kind not in ("Add", "Mul", "Min", "Max") or update.args[0] is not total.variable:
            return False
        # Each partial total begins at the start, which a sum or a product must then not count twice.
        repeatable = update.kind in ("Min", "Max") or total.start.value == {"Add": 0, "Mul": 1}[update.kind]
        return repeatable and total.variable not in update.args[1].variables

    def changed(self, change: Change) -> "Stage":
        return replace(
            self,
            body=tuple(statement.changed(change) for statement in self.body),
            totals=tuple(total.changed(change) for total in self.totals),
        )


@dataclass(frozen=True)
class Program:
    inputs: tuple[Buffer, ...]
    stages: tuple[Stage, ...]
    results: tuple[View, ...]
    conditions: tuple[Expr, ...]
    """What must hold of the sizes that are given at run time."""
