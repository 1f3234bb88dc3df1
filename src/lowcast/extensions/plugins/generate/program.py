"""TVM's module as one flat list of loop nests over named arrays."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from lowcast.extensions.plugins.spec import UnsupportedError
from lowcast.formats.arrays import Array

Expr = Any
Stmt = Any


@dataclass(eq=False)
class Storage:
    name: str
    dtype: str
    shape: Sequence[Expr]
    scope: "Scope"
    """In which the shape is to be read."""
    table: Array | None = None
    is_input: bool = False
    writers: list["Stage"] = field(default_factory=list)
    readers: list["Stage"] = field(default_factory=list)
    """Once for each place that reads it, apart from a reduction's own running total."""


Scope = dict[Any, Any]
"""What each of TVM's variables stands for: a Storage, C++ text, or an expression with its own scope."""


@dataclass(eq=False)
class Stage:
    """One launch."""

    parallel: list[Stmt]
    """The outer loops, whose turns are independent."""
    body: Stmt
    scope: Scope


@dataclass
class Program:
    stages: list[Stage] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    results: list[Storage] = field(default_factory=list)

    @classmethod
    def of(cls, module: Any, symbols: Sequence[Expr]) -> "Program":
        program, main = cls(), module["main"]
        # Passes may have made new variables of the symbols.
        names = {symbol.name for symbol in symbols}
        scope: Scope = {each: each.name for each in (*symbols, *found_in(main, tirx.Var)) if each.name in names}
        for index, parameter in enumerate(main.params):
            scope[parameter] = program._tensor(parameter.ty, scope, f"in{index}")
            scope[parameter].is_input = True
        for binding in (binding for block in main.body.blocks for binding in block.bindings):
            scope[binding.var] = program._value(binding.value, module, scope)
        program.results = program._value(main.body.body, module, scope)
        return program

    def _value(self, item: Expr, module: Any, scope: Scope) -> Any:
        if isinstance(item, relax.Var):
            return scope[item]
        if isinstance(item, relax.Tuple):
            return [self._value(each, module, scope) for each in item.fields]
        if isinstance(item, relax.TupleGetItem):
            return self._value(item.tuple_value, module, scope)[item.index]
        if isinstance(item, tvm.ir.GenericConst):
            storage = self._tensor(item.ty, scope, f"table{len(self.storages)}")
            storage.table = item.value.numpy()
            return storage
        if not isinstance(item, relax.Call) or getattr(item.op, "name", "") != "relax.call_tir":
            what = getattr(getattr(item, "op", None), "name", type(item).__name__)
            raise UnsupportedError(f"TVM leaves part of it ({what}) to its own runtime")
        kinds = item.ty_args[0].fields if isinstance(item.ty, relax.TupleType) else [item.ty]
        results = [self._tensor(kind, scope) for kind in kinds]
        given = [
            (each, scope) if isinstance(each.ty, tvm.ir.PrimType) else self._value(each, module, scope)
            for each in item.args[1].fields
        ]
        self._call(module[item.args[0]], [*given, *results])
        return results if isinstance(item.ty, relax.TupleType) else results[0]

    def _tensor(self, kind: Any, scope: Scope, name: str = "") -> Storage:
        if not isinstance(shape := getattr(kind, "shape", None), Sequence | relax.ShapeExpr):
            raise UnsupportedError("TVM cannot tell the shape of a result from those of the inputs")
        self.storages.append(Storage(name or f"tmp{len(self.storages)}", dtype_of(kind), list(shape), scope))
        return self.storages[-1]

    def _call(self, function: Any, arguments: list[Any]) -> None:
        scope: Scope = dict(zip(function.params, arguments, strict=True))
        for parameter, storage in list(scope.items()):
            for own, size in (
                zip(parameter.ty.shape, storage.shape, strict=True) if isinstance(storage, Storage) else ()
            ):
                if isinstance(own, tirx.Var):
                    scope.setdefault(own, (size, storage.scope))
        for block in found_in(function.body, tvm.s_tir.SBlock):
            scope |= {buffer: self._tensor(buffer.ty, scope) for buffer in block.alloc_buffers}
        for nest in _nests(function.body):
            self.stages.append(stage := _stage(nest, scope))
            written = [store.buffer for store in found_in(nest, tirx.BufferStore)]
            totals = {buffer for block in blocks_in(nest) if block.block.init for buffer in stored_by(block.block)}
            if not scope.keys() >= set(written):
                raise UnsupportedError("TVM leaves part of it to its own runtime, as where data decides a shape")
            for buffer in dict.fromkeys(written):
                scope[buffer].writers.append(stage)
            for load in (each for each in found_in(nest, tvm.ir.TensorLoad) if each.source not in totals):
                scope[load.source].readers.append(stage)


def dtype_of(kind: Any) -> str:
    return dtype_of(kind.dtype) if hasattr(kind, "dtype") else str(kind)


def found_in(root: Any, kind: type) -> list[Any]:
    """Once for each place."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, lambda item: found.append(item) if isinstance(item, kind) else None)
    return found


def blocks_in(root: Stmt) -> list[Stmt]:
    return found_in(root, tvm.s_tir.SBlockRealize)


def stored_by(block: Stmt) -> list[Any]:
    return list(dict.fromkeys(store.buffer for store in found_in(block.body, tirx.BufferStore)))


def reduces_over(loop: Stmt) -> bool:
    bound = (
        (each, value) for b in blocks_in(loop) for each, value in zip(b.block.iter_vars, b.iter_values, strict=True)
    )
    return any(each.iter_type != each.DataPar and loop.loop_var.same_as(value) for each, value in bound)


def rough_count(extents: Sequence[Expr]) -> int:
    """Their product, with a guess for each that is open."""
    return math.prod(int(each) if isinstance(each, tirx.IntImm) else 16 for each in extents)


def _nests(statement: Stmt) -> Iterator[Stmt]:
    if isinstance(statement, tirx.SeqStmt):
        yield from (nest for each in statement.seq for nest in _nests(each))
    elif isinstance(statement, tirx.AttrStmt):
        yield from _nests(statement.body)
    elif isinstance(statement, tvm.s_tir.SBlockRealize) and not statement.block.iter_vars:
        yield from _nests(statement.block.body)
    else:
        yield statement


def _stage(nest: Stmt, scope: Scope) -> Stage:
    parallel, from_blocks = [], bool(blocks_in(nest))
    while isinstance(nest, tirx.For) and (
        not reduces_over(nest) if from_blocks else nest.kind == tirx.ForKind.PARALLEL
    ):
        parallel.append(nest)
        nest = nest.body
    return Stage(parallel, nest, scope)
