"""Write expressions and statements as C++ that compiles for the CPU and under nvcc."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from lowcast.extensions.plugins.generate import indices
from lowcast.extensions.plugins.generate.loops import POSITION, ZERO, Axis, Buffer, Expr, Stage, Statement, expr
from lowcast.extensions.plugins.spec import UnsupportedError

_C_TYPES = {"float32": "float", "float64": "double", "bool": "bool", "int64": "Index"}
_C_TYPES |= {name: f"{name}_t" for name in ("int8", "int16", "int32", "uint8", "uint16", "uint32", "uint64")}
_LARGEST_TABLE = 1 << 16  # elements
# fmt: off
_INFIX = {
    "Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">",
    "GE": ">=", "And": "&&", "Or": "||", "BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^",
}
_FUNCTIONS = frozenset({
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "cos", "cosh", "erf", "exp", "exp2", "expm1",
    "fabs", "floor", "fmod", "log", "log1p", "log2", "nearbyint", "pow", "round", "rsqrt", "sigmoid", "sin", "sinh",
    "sqrt", "tan", "tanh", "trunc",
})
_SIZE_OPERATIONS = {
    "Add": "add", "Sub": "subtract", "Mul": "multiply", "FloorDiv": "divide", "Div": "divide", "Min": "least",
    "Max": "most", "LT": "less", "EQ": "equal", "And": "multiply",
}
# fmt: on
COSTLY = _FUNCTIONS - {"ceil", "fabs", "floor", "nearbyint", "round", "trunc"}
"""The functions that take many instructions, and so are worth scheduling around."""
_ELEMENTARY = ("erf", "exp", "expm1", "log", "log1p", "sigmoid", "tanh")
"""The functions that elementary.h has for float32."""

# In these templates, {0} is the first operand and {type} is the result's C++ type.
_TEMPLATES = {
    "Cast": "{type}({0})",
    "Not": "!{0}",
    "Min": "least<{type}>({0}, {1})",
    "Max": "most<{type}>({0}, {1})",
    "Select": "({0} ? {1} : {2})",
    "if_then_else": "({0} ? {1} : {2})",
    "reinterpret": "bits_as<{type}>({0})",
    "rsqrt": "(1 / sqrt({0}))",
    "sigmoid": "(1 / (1 + exp(-{0})))",
    "round": "nearbyint({0})",
    "isnan": "({0} != {0})",
    "checked": "checked({0}, {1}, fault)",
    "wrapped": "wrapped({0}, {1})",
    "keep_largest": "keep_largest({0}, {1})",
    "top_k": "top_k<{0}, {1}>({2}, {3}, {4})",
    "determinant": "{type}(determinant<{0}>({1}))",
    "line": "[&](Index position) -> decltype(auto) {{ return {0}; }}",
    **dict.fromkeys(("likely", "guarded", "trusted"), "{0}"),
}
_FLOAT_TEMPLATES = {
    "Min": "minimum<{type}>({0}, {1})",
    "Max": "maximum<{type}>({0}, {1})",
    "Mod": "fmod({0}, {1})",
    "FloorDiv": "floor({0} / {1})",
    "FloorMod": "({0} - floor({0} / {1}) * {1})",
}
_INTEGER_TEMPLATES = {
    "Div": "quotient<{type}>({0}, {1})",
    "Mod": "rest<{type}>({0}, {1})",
    "FloorDiv": "floor_quotient<{type}>({0}, {1})",
    "FloorMod": "floor_rest<{type}>({0}, {1})",
    "BitwiseNot": "{type}(~{0})",
    # C++ leaves a shift by the type's width or more undefined.
    "LShift": "{type}(uint64_t({1}) < 8 * sizeof({type}) ? {type}({0}) << {1} : 0)",
    "RShift": "{type}(uint64_t({1}) < 8 * sizeof({type}) ? {type}({0}) >> {1} : -({0} < 0))",
}
COMBINERS = {"Add": "Sum", "Mul": "Product", "Min": "Least", "Max": "Most"}
"""The struct of runtime.h for each way to reduce."""


@dataclass(frozen=True)
class Printer:
    """Writes code for one C++ scope, and knows which expressions already have a name in it."""

    names: dict[Expr, str] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=count)

    def within(self, names: dict[Expr, str] | None = None) -> "Printer":
        """A printer for an inner scope, which knows some more names."""
        return replace(self, names=self.names | (names or {}))

    def text(self, item: Expr) -> str:
        if item in self.names:
            return self.names[item]
        if item.kind == "constant":
            return literal(item.value, item.dtype)
        if item.kind == "variable":
            return str(item.value)
        if item.kind == "element":
            return f"float({self.place(item)})" if item.buffer.stored_as else self.place(item)
        if item.kind == "writable":
            return self.place(item.args[0])
        return _template(item).format(*map(self.text, item.args), type=c_type(item.dtype))

    def place(self, access: Expr) -> str:
        """An element as it lies in memory."""
        position, size = indices.offset(access), indices.product(access.value.shape)
        return f"{access.buffer.name}[LOWCAST_AT({self._sum(position)}, {self.text(size)})]"

    def store(self, access: Expr, value: str) -> str:
        return f"{self.place(access)} = {narrowed(access.buffer, value)};"

    def declare(self, items: Iterable[Expr]) -> list[str]:
        """Compute the expressions into constants, by which the rest of this scope will refer to them."""
        lines = []
        for item in items:
            if item not in self.names and item.kind not in ("constant", "variable"):
                name = f"v{next(self._numbers)}"
                lines.append(f"const {c_type(item.dtype)} {name} = {self.text(item)};")
                self.names[item] = name
        return lines

    def declare_operands(self, value: Expr) -> list[str]:
        """Name what a value uses twice, and both sides of each Select, which then needs no branch."""
        uses = Counter(arg for part in value.parts if part.kind != "element" for arg in part.args)
        sides = {arg for part in value.parts if part.kind == "Select" for arg in part.args[1:]}
        needed = unconditional_parts(value, known=self.names)
        return self.declare(part for part in needed if uses[part] > 1 or part in sides)

    def hoist(self, stage: Stage, counters: Collection[Expr]) -> list[str]:
        """Load and check, ahead of some loops, what is the same in all their turns. Compilers dare not."""
        assigned = {each.target for each in stage.body if each.target and each.target.kind == "variable"}
        varying = {*counters, *assigned}
        always = [each for statement in stage.body for each in _always_evaluated(statement)]
        return self.declare(
            part
            for each in always
            for part in unconditional_parts(each)
            if part.kind in ("element", "checked") and not part.variables & varying and not _is_written(part, stage)
        )

    def body(self, stage: Stage) -> list[str]:
        """The statements of one turn of a stage's loops."""
        totals = {total.variable for total in stage.totals}
        return [line for statement in stage.body for line in self.within()._statement(statement, totals)]

    def coordinates(self, position: str, axes: Sequence[Axis]) -> list[str]:
        """Declare the counters of some axes, given a flat position in them."""
        if len(axes) < 2:
            return [f"const Index {axis.counter.value} = {position};" for axis in axes]
        lines = [f"Index ahead = {position};"]
        for axis in reversed(axes[1:]):
            lines.append(f"const Index {axis.counter.value} = take_last(ahead, {self.text(axis.extent)});")
        return [*lines, f"const Index {axes[0].counter.value} = ahead;"]

    def loops(self, axes: Sequence[Axis], lines: list[str]) -> list[str]:
        for axis in reversed(axes):
            name = axis.counter.value
            lines = braced(f"for (Index {name} = 0; {name} < {self.text(axis.extent)}; ++{name})", lines)
        return lines

    def in_order(self, stage: Stage) -> list[str]:
        """One turn of a stage's parallel loops, with its serial loops as they are written."""
        starts = [f"{c_type(t.variable.dtype)} {t.variable.value} = {self.text(t.start)};" for t in stage.totals]
        return [*starts, *self.loops(stage.serial, self.body(stage)), *self.results(stage)]

    def results(self, stage: Stage) -> list[str]:
        """Store the final totals of a reduction."""
        return [self.store(total.result, self.text(total.variable)) for total in stage.totals if total.result]

    def _statement(self, statement: Statement, totals: Collection[Expr]) -> list[str]:
        if statement.condition is not None:
            head = f"if ({self.text(statement.condition)})"
            return braced(head, self._statement(replace(statement, condition=None), totals))
        lines = self.declare_operands(statement.value)
        target, value = statement.target, self.text(statement.value)
        if target is None:
            return [*lines, f"{value};"]
        if target.kind == "element":
            return [*lines, self.store(target, value)]
        declaration = "" if target in totals else f"const {c_type(target.dtype)} "
        return [*lines, f"{declaration}{self.text(target)} = {value};"]

    def _sum(self, position: Expr) -> str:
        terms = indices.polynomial(position).items()
        products = (indices.from_polynomial({atoms: coefficient}) for atoms, coefficient in terms)
        return " + ".join(map(self.text, products)) or "0"


def unconditional_parts(root: Expr, known: Collection[Expr] = ()) -> list[Expr]:
    """The parts of an expression that are safe to evaluate whenever it is, operands first.

    The search does not go into the parts that are `known`.
    """
    reached = {root}
    for part in reversed(root.parts):
        if part in reached and part.kind != "line" and part not in known:
            reached.update(part.args[:1] if part.kind in ("if_then_else", "And", "Or") else part.args)
    return [part for part in root.parts if part in reached and POSITION not in part.variables]


def braced(head: str, lines: Sequence[str], tail: str = "") -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" if line else "" for line in lines), f"}}{tail}"]


def c_type(dtype: str) -> str:
    if dtype not in _C_TYPES:
        raise UnsupportedError(f"it computes in {dtype}")
    return _C_TYPES[dtype]


def stored_type(buffer: Buffer) -> str:
    return buffer.stored_as or c_type(buffer.dtype)


def narrowed(buffer: Buffer, value: str) -> str:
    return f"{buffer.stored_as}({value})" if buffer.stored_as else value


def literal(value: float, dtype: str) -> str:
    kind = c_type(dtype)
    if not dtype.startswith("float"):
        if dtype in ("int32", "int64") and abs(value) < 2**31:
            return str(value) if value >= 0 else f"({value})"
        return f"{kind}({int(value) % 2**64}ULL)"
    if math.isnan(value):
        return f"{kind}(NAN)"
    if math.isinf(value):
        return f"{kind}(INFINITY)" if value > 0 else f"{kind}(-INFINITY)"
    digits = repr(float(value)) if dtype == "float64" else f"{np.float32(value)!s}f"
    return f"({digits})" if digits[0] == "-" else digits


def tables(stages: Iterable[Stage]) -> list[str]:
    """Declare the tables of constants that the stages read."""
    lines = []
    for buffer in dict.fromkeys(access.buffer for stage in stages for access in stage.elements):
        if buffer.table is None:
            continue
        if buffer.table.size > _LARGEST_TABLE:
            raise UnsupportedError(f"it needs a table of {buffer.table.size:,} constants")
        values = ", ".join(literal(each, buffer.dtype) for each in buffer.table.ravel().tolist()) or "0"
        lines.append(f"static const {c_type(buffer.dtype)} {buffer.name}[] = {{{values}}};")
    return lines


def size_text(size: Expr) -> str:
    """A size as calls on the object `math`, through which TensorRT can have it as an expression."""
    if size.kind == "variable":
        return f"sizes[{size.value.removeprefix('size')}]"
    if any("float" in part.dtype for part in size.parts):
        raise UnsupportedError("the size of a result does not follow from the open sizes by whole numbers")
    if size.kind == "constant":
        return f"math.constant({int(size.value)})"
    if size.kind in _SIZE_OPERATIONS:
        return f"math.{_SIZE_OPERATIONS[size.kind]}({', '.join(map(size_text, size.args))})"
    return size_text(_in_simpler_operations(size))


def _in_simpler_operations(size: Expr) -> Expr:
    match size.kind, size.args:
        case "Cast", (operand,):
            return operand
        case "Select" | "if_then_else", (condition, yes, no):
            return indices.plus(no, indices.times(condition, expr("Sub", "int64", yes, no)))
        case "FloorMod", (a, b):
            return expr("Sub", "int64", a, indices.times(expr("FloorDiv", "int64", a, b), b))
        case "GT", (a, b):
            return expr("LT", "bool", b, a)
        case "GE", (a, b):
            return expr("EQ", "bool", expr("LT", "bool", a, b), ZERO)
        case "LE", (a, b):
            return expr("GE", "bool", b, a)
    raise UnsupportedError("the size of a result does not follow from the open sizes by whole numbers")


def _template(item: Expr) -> str:
    kind, is_float = item.kind, item.dtype.startswith("float")
    if kind in _ELEMENTARY and item.dtype == "float32":
        return f"elementary::{kind}({{0}})"
    if kind == "pow" and item.args[1].kind == "constant" and item.args[1].value in (2, 3, 4):
        return f"({' * '.join(['{0}'] * int(item.args[1].value))})"
    if kind == "BitwiseNot" and item.dtype == "bool":
        return _TEMPLATES["Not"]
    if template := (_FLOAT_TEMPLATES if is_float else _INTEGER_TEMPLATES).get(kind, _TEMPLATES.get(kind)):
        return template
    if kind in _INFIX:
        text = f"({{0}} {_INFIX[kind]} {{1}})"
        return text if is_float or item.dtype in ("int64", "bool") else "{type}" + text  # C++ widens small integers
    if kind in _FUNCTIONS:
        return f"{kind}({', '.join(f'{{{position}}}' for position in range(len(item.args)))})"
    raise UnsupportedError(f"TVM uses {kind}, which lowcast cannot write as C++")


def _always_evaluated(statement: Statement) -> list[Expr]:
    if statement.condition is not None:
        return [statement.condition]
    return statement.expressions


def _is_written(item: Expr, stage: Stage) -> bool:
    return any(part.kind == "element" and part.buffer in stage.writes for part in item.parts)
