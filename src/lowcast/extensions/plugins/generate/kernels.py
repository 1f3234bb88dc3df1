"""A program as one C++ struct, whose launches run on the CPU or the GPU alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import onnx_ir as ir
import tvm
from tvm import tirx

from lowcast.extensions.plugins.generate.expressions import Inlined, Printer, c_type, literal, product, shape_text
from lowcast.extensions.plugins.generate.importer import import_model
from lowcast.extensions.plugins.generate.program import (
    Expr,
    Program,
    Scope,
    Stage,
    Stmt,
    Storage,
    dtype_of,
    found_in,
    reduces_over,
    rough_count,
    stored_by,
)
from lowcast.extensions.plugins.spec import Kernel, Port, Spec, UnsupportedError

_LARGEST_TABLE = 1 << 16  # elements


def generate(name: str, spec: Spec, model: ir.Model) -> Kernel:
    """`model` computes what the spec's does, perhaps with other ops."""
    imported = import_model(model, spec.inputs)
    program = Program.of(imported.module, imported.symbols)
    writer, symbols = _Writer(program), {each: each.name for each in imported.symbols}
    body = list(writer.run(spec, len(symbols)))
    conditions = [shape_text(each, symbols) for each in imported.conditions]
    conditions += [
        f"{shape_text(*size)} > 0" for size in writer.printer.guarded if not isinstance(size[0], tirx.IntImm)
    ]
    outputs = [(port, [0] * len(result.shape)) for port, result in zip(spec.outputs, program.results, strict=True)]
    ports = [_port(port, shape) for port, shape in (*((port, port.shape) for port in spec.inputs), *outputs)]
    shapes = [
        f"dims[{port}][{axis}] = {shape_text(size, result.scope)};"
        for port, result in enumerate(program.results)
        for axis, size in enumerate(result.shape)
    ]
    members = [
        f'static constexpr const char* name = "{name}";',
        f"static constexpr int inputs = {len(spec.inputs)}, outputs = {len(spec.outputs)};",
        f"static constexpr bool has_real = {str(spec.has_real).lower()};",
        "",
        *_braced("static const Port* ports()", [f"static const Port all[] = {{{', '.join(ports)}}};", "return all;"]),
        "",
        "template <class Math, class Size>",
        *_braced("static void output_shapes(Math& math, const Size* sizes, Size (*dims)[kMaxRank])", shapes),
        "",
        *_braced(
            "static bool accepts(Arithmetic& math, const Index* sizes)",
            [f"return {' && '.join(dict.fromkeys(conditions)) or 'true'};"],
        ),
        "",
        "template <class Real>",
        *_braced("static void run(Device& device, const Index* sizes, const void* const* in, void* const* out)", body),
    ]
    lines = [
        f"// {', '.join(node.op_type for node in spec.model.graph)}",
        *_braced(f"struct Plugin_{name}", members, ";"),
    ]
    return Kernel(name, "\n".join(lines) + "\n", writer.launches)


@dataclass
class _Writer:
    program: Program
    printer: Printer = field(default_factory=Printer)
    launches: int = 0
    _numbers: Iterator[int] = field(default_factory=count)
    _stored_as: dict[Storage, str] = field(default_factory=dict)

    def run(self, spec: Spec, symbols: int) -> Iterator[str]:
        yield from (f"const Index size{index} = sizes[{index}];" for index in range(symbols))
        yield "int* const fault = device.fault();"
        inputs = [each for each in self.program.storages if each.is_input]
        for index, (storage, port) in enumerate(zip(inputs, spec.inputs, strict=True)):
            self._declare(storage, port)
            yield f"const {_stored(port)}* const in{index} = static_cast<const {_stored(port)}*>(in[{index}]);"
        placed, copies = set[Storage](), []
        for index, (storage, port) in enumerate(zip(self.program.results, spec.outputs, strict=True)):
            yield f"{_stored(port)}* const out{index} = static_cast<{_stored(port)}*>(out[{index}]);"
            own = bool(storage.writers) and storage.dtype == port.computed and storage not in placed
            if own and self.program.results.count(storage) == 1 and not storage.readers:
                storage.name = f"out{index}"
                self._declare(storage, port)
            else:
                kind, size = c_type(storage.dtype), self._count(storage)
                if own:
                    yield f"{kind}* const {storage.name} = working_copy<{kind}>(device, out{index}, {size});"
                copies.append((index, storage, port, own))
            placed |= {storage} if own else set()
        stages = [stage for stage in self.program.stages if not self._inline(stage)]
        for storage in self.program.storages:
            if storage.writers and storage not in placed and storage not in self.printer.inlined:
                kind = c_type(storage.dtype)
                yield f"{kind}* const {storage.name} = device.scratch<{kind}>({self._count(storage)});"
        for stage in stages:
            yield from self._stage(stage)
        for index, storage, port, own in copies:
            value = f"float({storage.name}[i])" if storage in self.printer.narrow else f"{storage.name}[i]"
            lines = [f"for (Index i = begin; i < end; ++i) out{index}[i] = {_stored(port)}({value});"]
            launch = self._launch("1", self._count(storage), 1, lines, counts=not own)
            yield from (
                _braced(f"if (!std::is_same<{_stored(port)}, {c_type(storage.dtype)}>::value)", launch)
                if own
                else launch
            )

    def _declare(self, storage: Storage, port: Port) -> None:
        if port.is_real or port.dtype == np.float16:
            self.printer.narrow.add(storage)
            self._stored_as[storage] = _stored(port)

    def _count(self, storage: Storage) -> str:
        return product(self.printer.texts(storage.shape, storage.scope))

    def _inline(self, stage: Stage) -> bool:
        """Whether the stage's elements are left for their one reader to compute."""
        realised = stage.body
        if not isinstance(realised, tvm.s_tir.SBlockRealize) or realised.block.init is not None:
            return False
        store, counters = realised.block.body, [each.var for each in realised.block.iter_vars]
        if not isinstance(store, tirx.BufferStore) or len(store.indices) != len(counters):
            return False
        storage = stage.scope[store.buffer]
        plain = all(index.same_as(counter) for index, counter in zip(store.indices, counters, strict=True))
        if not plain or len(storage.readers) != 1 or len(storage.writers) != 1 or storage in self.program.results:
            return False
        reader = storage.readers[0]
        reads = rough_count([loop.extent for loop in (*reader.parallel, *found_in(reader.body, tirx.For))])
        if reads > rough_count(storage.shape):
            return False
        self.printer.inlined[storage] = Inlined(counters, store.value, stage.scope)
        return True

    def _stage(self, stage: Stage) -> list[str]:
        """The innermost parallel loop stays a loop, which a CPU vectorises and a GPU gives one turn for each thread."""
        scope, lines, loops = dict(stage.scope), [], list[str]()
        for loop in stage.parallel:
            extent = self.printer.text(loop.extent, scope)
            scope[loop.loop_var] = "0" if extent == "1" else f"i{len(loops)}"
            loops += [] if extent == "1" else [extent]
        *outer, columns = loops or ["1"]
        for axis in range(len(outer)):
            turn = f"row / ({product(outer[axis + 1 :])})" if outer[axis + 1 :] else "row"
            lines.append(f"const Index i{axis} = {turn}{f' % {outer[axis]}' if axis else ''};")
        column, cost = f"i{len(outer)}", rough_count([loop.extent for loop in found_in(stage.body, tirx.For)])
        self.printer.column, self.printer.hoisted = column, {}
        body = self._lines(stage.body, scope)
        lines += [f"const Index {name} = {text};" for text, name in self.printer.hoisted.items()]
        lines += _braced(f"for (Index {column} = begin; {column} < end; ++{column})", body)
        return self._launch(product(outer), columns, cost, lines)

    def _launch(self, rows: str, columns: str, cost: int, lines: list[str], *, counts: bool = True) -> list[str]:
        self.launches += counts
        tables = [_table(each) for each in self.program.storages if each.table is not None]
        used = [table for name, table in tables if any(f"{name}[" in line for line in lines)]
        head = f"device.launch({rows}, {columns}, {cost}, [=] LOWCAST_KERNEL(Index row, Index begin, Index end)"
        return _braced(head, used + lines, ");")

    def _lines(self, statement: Stmt, scope: Scope) -> list[str]:
        text = self.printer.text
        match type(statement).__name__:
            case "SeqStmt":
                return [line for each in statement.seq for line in self._lines(each, scope)]
            case "AttrStmt":
                return self._lines(statement.body, scope)
            case "Evaluate":
                return [f"{text(statement.value, scope)};"]
            case "Bind":
                name, value = f"v{next(self._numbers)}", text(statement.value, scope)
                scope[statement.var] = self.printer.bound(statement.value, scope, name)
                return [f"const {c_type(dtype_of(statement.var.ty))} {name} = {value};"]
            case "BufferStore":
                return [self._store(statement.buffer, statement.indices, text(statement.value, scope), scope)]
            case "IfThenElse":
                head = f"if ({text(statement.condition, scope)})"
                with self.printer.conditionally():
                    otherwise = _braced("else", self._lines(statement.else_case, scope)) if statement.else_case else []
                    return _braced(head, self._lines(statement.then_case, scope)) + otherwise
            case "For":
                return self._reduction(statement, scope) if reduces_over(statement) else self._loop(statement, scope)
            case "SBlockRealize":
                self._enter(statement, scope)
                return self._lines(statement.block.body, scope)
        raise UnsupportedError(f"TVM uses {type(statement).__name__}, which lowcast cannot write as C++")

    def _store(self, buffer: Expr, indices: Sequence[Expr], value: str, scope: Scope) -> str:
        kind = self._stored_as.get(scope[buffer])
        return f"{self.printer.element(buffer, indices, scope)} = {value if kind is None else f'{kind}({value})'};"

    def _enter(self, realised: Stmt, scope: Scope) -> None:
        for each, value in zip(realised.block.iter_vars, realised.iter_values, strict=True):
            scope[each.var] = value, scope

    def _loop(self, loop: Stmt, scope: Scope) -> list[str]:
        name, first, extent = f"k{next(self._numbers)}", *self.printer.texts([loop.min, loop.extent], scope)
        scope[loop.loop_var] = self.printer.bound(loop.min + loop.extent, scope, name)
        body = self._loop(loop.body, scope) if isinstance(loop.body, tirx.For) else self._lines(loop.body, scope)
        return _braced(
            f"for (Index {name} = {first}; {name} < {'' if first == '0' else f'{first} + '}{extent}; ++{name})", body
        )

    def _reduction(self, loop: Stmt, scope: Scope) -> list[str]:
        """Running totals live in registers of the computing type, however the result is stored."""
        realised = loop
        while isinstance(realised, tirx.For):
            realised = realised.body
        if not isinstance(realised, tvm.s_tir.SBlockRealize) or realised.block.init is None:
            raise UnsupportedError("TVM nests a reduction in a way that lowcast cannot write as C++")
        self._enter(realised, scope)
        starts, totals = found_in(realised.block.init, tirx.BufferStore), stored_by(realised.block)
        names = {buffer: f"total{next(self._numbers)}" for buffer in totals}
        lines = [f"{c_type(dtype_of(s.buffer.ty))} {names[s.buffer]} = {self._start(s.value, scope)};" for s in starts]
        lines += self._loop(loop, scope | names)
        return lines + [self._store(each.buffer, each.indices, names[each.buffer], scope) for each in starts]

    def _start(self, value: Expr, scope: Scope) -> str:
        """TVM starts a maximum from the lowest finite number, which is wrong for a row of minus infinities."""
        if isinstance(value, tirx.FloatImm) and abs(value.value) >= float(np.finfo(np.float32).max) * 0.99:
            return literal(value.value * np.inf, dtype_of(value.ty))
        return self.printer.text(value, scope)


def _braced(head: str, lines: Sequence[str], tail: str = "") -> list[str]:
    return [f"{head} {{", *(f"  {line}" if line else "" for line in lines), f"}}{tail}"]


def _stored(port: Port) -> str:
    return "Real" if port.is_real else "Half" if port.dtype == np.float16 else c_type(port.dtype.name)


def _port(port: Port, shape: Sequence[int]) -> str:
    floats = {"float16": "Half", "float32": "Float", "float64": "Double"}
    kind = "Real" if port.is_real else floats.get(port.dtype.name, port.dtype.name.capitalize())
    return f"{{k{kind}, {{{len(shape)}, {{{', '.join(map(str, shape))}}}}}}}"


def _table(storage: Storage) -> tuple[str, str]:
    assert storage.table is not None
    if storage.table.size > _LARGEST_TABLE:
        raise UnsupportedError(f"it needs a table of {storage.table.size:,} constants")
    values = ", ".join(literal(each, storage.dtype) for each in storage.table.ravel().tolist()) or "0"
    return storage.name, f"static const {c_type(storage.dtype)} {storage.name}[] = {{{values}}};"
