"""Restate TVM's module as a `Program`, so that nothing after this needs TVM.

Calls are followed into their functions, a reshape becomes another view of the same buffer, loops of one turn
disappear, and every index that comes from data is wrapped in a check of its range.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from lowcast.extensions.plugins.generate import loops
from lowcast.extensions.plugins.generate.importer import Imported
from lowcast.extensions.plugins.generate.indices import normal_form, product
from lowcast.extensions.plugins.generate.loops import (
    ONE,
    ZERO,
    Axis,
    Buffer,
    Expr,
    Program,
    Stage,
    Statement,
    Total,
    View,
    constant,
    expr,
    variable,
)
from lowcast.extensions.plugins.spec import UnsupportedError

Scope = dict[Any, Any]
"""What each of TVM's variables stands for: an expression, a view, or a list of views."""

_UNTRUSTED = ("element", "guarded")
"""An index that holds one of these is not kept in range by the bounds of any loop."""


def lift(imported: Imported) -> Program:
    main = imported.module["main"]
    # TVM's passes may have made new variables of the sizes, under the same names.
    names = {symbol.name for symbol in imported.symbols}
    symbols = (*imported.symbols, *_found_in(main, tirx.Var))
    scope: Scope = {each: variable(each.name) for each in symbols if each.name in names}
    lifter = _Lifter(imported.module)
    for index, parameter in enumerate(main.params):
        scope[parameter] = lifter.new_buffer(parameter.ty, scope, f"in{index}")
    for block in main.body.blocks:
        for binding in block.bindings:
            scope[binding.var] = lifter.value(binding.value, scope)
    results = lifter.value(main.body.body, scope)
    conditions = [*(lifter.expression(each, scope) for each in imported.conditions), *lifter.conditions]
    inputs = tuple(scope[parameter].buffer for parameter in main.params)
    return Program(inputs, tuple(lifter.stages), tuple(results), tuple(dict.fromkeys(conditions)))


@dataclass
class _Lifter:
    module: Any
    stages: list[Stage] = field(default_factory=list)
    conditions: list[Expr] = field(default_factory=list)
    _numbers: Iterator[int] = field(default_factory=count)
    _from_data: set[Expr] = field(default_factory=set)
    """The variables whose values were read from tensors."""

    def new_buffer(self, kind: Any, scope: Scope, name: str = "") -> View:
        shape = self._shape(kind, scope)
        return View(Buffer(name or f"tmp{next(self._numbers)}", _dtype_of(kind), shape), shape)

    def value(self, item: Any, scope: Scope) -> Any:
        """The view, or the list of views, that a value of the main function stands for."""
        if isinstance(item, relax.Var):
            return scope[item]
        if isinstance(item, relax.Tuple):
            return [self.value(each, scope) for each in item.fields]
        if isinstance(item, relax.TupleGetItem):
            return self.value(item.tuple_value, scope)[item.index]
        if isinstance(item, tvm.ir.GenericConst):
            view = self.new_buffer(item.ty, scope, f"table{next(self._numbers)}")
            view.buffer.table = item.value.numpy()
            return view
        name = getattr(getattr(item, "op", None), "name", type(item).__name__)
        if name != "relax.call_tir":
            raise UnsupportedError(f"TVM leaves part of it ({name}) to its own runtime")
        function = self.module[item.args[0]]
        given = [
            self.expression(each, scope) if isinstance(each.ty, tvm.ir.PrimType) else self.value(each, scope)
            for each in item.args[1].fields
        ]
        if isinstance(item.ty, relax.TupleType):
            results = [self.new_buffer(kind, scope) for kind in item.ty_args[0].fields]
            self._call(function, [*given, *results])
            return results
        if _is_reshape(item.args[0].name_hint):
            source = next(each for each in given if isinstance(each, View))
            return self._reshaped(source, self._shape(item.ty, scope))
        result = self.new_buffer(item.ty, scope)
        self._call(function, [*given, result])
        return result

    def expression(self, item: Any, scope: Scope) -> Expr:
        if isinstance(item, tirx.Var):
            meaning: Expr = scope[item]
            return meaning
        if isinstance(item, tirx.IntImm | tirx.FloatImm):
            return constant(item.value, _dtype_of(item.ty))
        if isinstance(item, tvm.ir.TensorLoad):
            return self._element(item.source, item.indices, scope)
        kind, operands = _operation(item)
        if kind == "position":
            return loops.POSITION
        return expr(kind, _dtype_of(item.ty), *(self.expression(each, scope) for each in operands))

    def _reshaped(self, source: View, shape: tuple[Expr, ...]) -> View:
        if product(shape) is not product(source.shape):  # TVM takes it for granted that they are equal
            self.conditions.append(expr("EQ", "bool", product(shape), product(source.shape)))
        return View(source.buffer, shape)

    def _shape(self, kind: Any, scope: Scope) -> tuple[Expr, ...]:
        shape = getattr(kind, "shape", None)
        if not isinstance(shape, Sequence | relax.ShapeExpr):
            raise UnsupportedError("TVM cannot tell the shape of a result from those of the inputs")
        return tuple(self._index(size, scope) for size in shape)

    def _index(self, item: Any, scope: Scope) -> Expr:
        return normal_form(self.expression(item, scope))

    def _call(self, function: Any, arguments: list[Any]) -> None:
        scope: Scope = dict(zip(function.params, arguments, strict=True))
        for parameter, argument in list(scope.items()):
            if isinstance(argument, View):
                for own, size in zip(parameter.ty.shape, argument.shape, strict=True):
                    if isinstance(own, tirx.Var):
                        scope.setdefault(own, size)
        for block in _found_in(function.body, tvm.s_tir.SBlock):
            scope |= {buffer: self.new_buffer(buffer.ty, scope) for buffer in block.alloc_buffers}
        if any(store.buffer not in scope for store in _found_in(function.body, tirx.BufferStore)):
            raise UnsupportedError("TVM leaves part of it to its own runtime, as where data decides a shape")
        self.stages += [self._stage(nest, dict(scope)) for nest in _nests(function.body)]

    def _stage(self, nest: Any, scope: Scope) -> Stage:
        axes, serial = list[Axis](), list[Axis]()
        while isinstance(nest, tirx.For):
            first, extent = self._index(nest.min, scope), self._index(nest.extent, scope)
            counter = ZERO
            if extent is not ONE:
                is_parallel = not serial and _is_parallel(nest)
                counter = variable(f"{'i' if is_parallel else 'k'}{next(self._numbers)}")
                (axes if is_parallel else serial).append(Axis(counter, extent))
            scope[nest.loop_var] = normal_form(expr("Add", "int64", first, counter))
            nest = nest.body
        starts = []
        if isinstance(nest, tvm.s_tir.SBlockRealize):
            for each, value in zip(nest.block.iter_vars, nest.iter_values, strict=True):
                scope[each.var] = self.expression(value, scope)
            if nest.block.init is not None:
                starts = _found_in(nest.block.init, tirx.BufferStore)
            nest = nest.block.body
        totals = tuple(self._total(start, scope) for start in starts)
        scope |= {start.buffer: total.variable for start, total in zip(starts, totals, strict=True)}
        return self._with_carry(Stage(tuple(axes), tuple(serial), tuple(self._statements(nest, scope)), totals))

    def _with_carry(self, stage: Stage) -> Stage:
        """Give a scan, which uses the value that it stored last, a running total to hold that value."""
        previous = next((part for part in stage.parts if part.kind == "previous"), None)
        if previous is None:
            return stage
        total = Total(variable(f"total{next(self._numbers)}", previous.dtype), previous.args[0], None)
        (store,) = stage.changed(loops.substituting({previous: total.variable})).body
        body = (Statement(store.value, total.variable), Statement(total.variable, store.target))
        return replace(stage, body=body, totals=(total,))

    def _total(self, store: Any, scope: Scope) -> Total:
        result = self._element(store.buffer, store.indices, scope)
        start = self.expression(store.value, scope)
        # TVM starts a maximum from the lowest finite number, which is wrong for a row of minus infinities.
        if start.kind == "constant" and abs(start.value) >= float(np.finfo(np.float32).max) * 0.99:
            start = constant(start.value * math.inf, start.dtype)
        return Total(variable(f"total{next(self._numbers)}", result.dtype), start, result)

    def _statements(self, item: Any, scope: Scope) -> list[Statement]:
        match type(item).__name__:
            case "SeqStmt":
                return [statement for each in item.seq for statement in self._statements(each, scope)]
            case "AttrStmt":
                return self._statements(item.body, scope)
            case "Evaluate":
                return [Statement(self.expression(item.value, scope))]
            case "BufferStore":
                return [Statement(self.expression(item.value, scope), self._element(item.buffer, item.indices, scope))]
            case "Bind":
                value = self.expression(item.value, scope)
                scope[item.var] = variable(f"bound{next(self._numbers)}", _dtype_of(item.var.ty))
                if self._is_from_data(value):
                    self._from_data.add(scope[item.var])
                return [Statement(value, scope[item.var])]
            case "IfThenElse" if item.else_case is None and isinstance(item.then_case, tirx.BufferStore):
                (store,) = self._statements(item.then_case, scope)
                return [replace(store, condition=self.expression(item.condition, scope))]
        raise UnsupportedError(f"TVM nests {type(item).__name__} in a way that lowcast cannot write as C++")

    def _element(self, buffer: Any, indices: Sequence[Any], scope: Scope) -> Expr:
        view = scope[buffer]
        if isinstance(view, Expr):  # a running total
            return view
        checked = [
            self._checked(self._index(each, scope), size) for each, size in zip(indices, view.shape, strict=True)
        ]
        table = view.buffer.table
        if table is not None and product(view.shape) is ONE and all(index is ZERO for index in checked):
            return constant(table.item(), view.buffer.dtype)
        return loops.element(view, checked)

    def _checked(self, index: Expr, size: Expr) -> Expr:
        if index.kind == "trusted" or not self._is_from_data(index):
            return index
        if size.kind != "constant" or size is ZERO:  # an index out of range is replaced by 0, which must be in range
            self.conditions.append(expr("LT", "bool", ZERO, size))
        return expr("checked", "int64", index, size)

    def _is_from_data(self, value: Expr) -> bool:
        return any(part.kind in _UNTRUSTED or part in self._from_data for part in value.parts)


def _operation(item: Any) -> tuple[str, list[Any]]:
    """The name and the operands of an operator or a call."""
    kind = type(item).__name__
    if isinstance(item, tvm.ir.Call):
        name = item.op.name.rpartition(".")[2]
        return (item.args[0].value, list(item.args)[1:]) if name.endswith("_extern") else (name, list(item.args))
    if kind == "Cast":
        return kind, [item.value]
    if kind == "Select":
        return kind, [item.condition, item.true_value, item.false_value]
    if kind in ("Not", "BitwiseNot"):
        return kind, [item.a]
    if not hasattr(item, "b"):
        raise UnsupportedError(f"TVM uses {kind}, which lowcast cannot write as C++")
    return kind, [item.a, item.b]


def _is_reshape(function_name: str) -> bool:
    """TVM names each function after its op, with a number if the name is taken."""
    return function_name.rstrip("0123456789") in ("reshape", "expand_dims", "squeeze", "flatten")


def _is_parallel(loop: Any) -> bool:
    """TVM's own nests hold a block that says which of its axes are reduced. Those of `definitions` mark their loops."""
    blocks = _found_in(loop, tvm.s_tir.SBlockRealize)
    if not blocks:
        return bool(loop.kind == tirx.ForKind.PARALLEL)
    bindings = (pair for each in blocks for pair in zip(each.block.iter_vars, each.iter_values, strict=True))
    return not any(axis.iter_type != axis.DataPar and loop.loop_var.same_as(value) for axis, value in bindings)


def _nests(statement: Any) -> Iterator[Any]:
    if isinstance(statement, tirx.SeqStmt):
        yield from (nest for each in statement.seq for nest in _nests(each))
    elif isinstance(statement, tirx.AttrStmt):
        yield from _nests(statement.body)
    elif isinstance(statement, tvm.s_tir.SBlockRealize) and not statement.block.iter_vars:
        yield from _nests(statement.block.body)
    else:
        yield statement


def _dtype_of(kind: Any) -> str:
    return _dtype_of(kind.dtype) if hasattr(kind, "dtype") else str(kind)


def _found_in(root: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, lambda item: found.append(item) if isinstance(item, kind) else None)
    return found
