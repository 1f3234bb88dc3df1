"""TVM's expressions as C++."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import tvm
from tvm import tirx

from lowcast.extensions.plugins.generate.program import Expr, Scope, Storage, dtype_of, found_in
from lowcast.extensions.plugins.spec import UnsupportedError

C_TYPES = {"float32": "float", "float64": "double", "bool": "bool", "int64": "Index"}
C_TYPES |= {name: f"{name}_t" for name in ("int8", "int16", "int32", "uint8", "uint16", "uint32", "uint64")}
# fmt: off
_INFIX = {
    "Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">",
    "GE": ">=", "And": "&&", "Or": "||", "BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^", "LShift": "<<",
    "RShift": ">>",
}
_LIBM = {
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "cos", "cosh", "erf", "exp", "exp2", "expm1",
    "fabs", "floor", "fmod", "log", "log1p", "log2", "nearbyint", "pow", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
}
_SHAPE_OPS = {
    "Add": "add", "Sub": "subtract", "Mul": "multiply", "FloorDiv": "divide", "Div": "divide", "Min": "least",
    "Max": "most", "LT": "less", "EQ": "equal", "And": "multiply",
}
# fmt: on
_INTEGER = {"Div": "quotient", "Mod": "rest", "FloorDiv": "floor_quotient", "FloorMod": "floor_rest"}
_FLOAT = {"Mod": "fmod({0}, {1})", "FloorDiv": "floor({0} / {1})", "FloorMod": "({0} - floor({0} / {1}) * {1})"}
_FORMULAS = {"rsqrt": "(1 / sqrt({0}))", "sigmoid": "(1 / (1 + exp(-{0})))", "round": "nearbyint({0})"}
_FORMULAS |= {"isnan": "({0} != {0})", "likely": "{0}", "guarded": "{0}"}
_FORMULAS |= {name: f"{name}({{0}}, {{1}})" for name in ("keep_largest", "wrapped")}


class FromData(str):
    """C++ for a value that was read from a tensor, so that no loop bound keeps it in range."""


@dataclass(frozen=True)
class Inlined:
    """An array that is never stored: each element is computed where it is read."""

    counters: Sequence[Expr]
    value: Expr
    scope: Scope


@dataclass
class Printer:
    inlined: dict[Storage, Inlined] = field(default_factory=dict)
    narrow: set[Storage] = field(default_factory=set)
    """Those that may hold float16."""
    guarded: list[tuple[Expr, Scope]] = field(default_factory=list)
    """The sizes that indices from data are checked against."""
    hoisted: dict[str, str] = field(default_factory=dict)
    """Checked indices that are the same for every `column`, with their names. Compilers leave them in the loop."""
    column: str = ""
    _conditions: int = 0

    def text(self, item: Expr, scope: Scope) -> str:
        if isinstance(item, tirx.Var):
            meaning = scope[item]
            return meaning if isinstance(meaning, str) else self.text(*meaning)
        if isinstance(item, tirx.IntImm | tirx.FloatImm):
            return literal(item.value, dtype_of(item.ty))
        if isinstance(item, tvm.ir.TensorLoad):
            return self._load(item, scope)
        if isinstance(item, tvm.ir.Call):
            return self._call(item, scope)
        kind, result = type(item).__name__, c_type(dtype_of(item.ty))
        if kind == "Cast":
            return f"{result}({self.text(item.value, scope)})"
        if kind == "Select":
            return self._choice(item.condition, item.true_value, item.false_value, scope)
        if kind in ("Not", "BitwiseNot"):
            return f"{result}({'!' if result == 'bool' else '~'}{self.text(item.a, scope)})"
        if kind not in (*_INFIX, *_INTEGER, "Min", "Max"):
            raise UnsupportedError(f"TVM uses {kind}, which lowcast cannot write as C++")
        return _binary(kind, result, self.text(item.a, scope), self.text(item.b, scope))

    def element(self, buffer: Expr, indices: Sequence[Expr], scope: Scope) -> str:
        """As it is stored."""
        if isinstance(storage := scope[buffer], str):  # a running total
            return storage
        sizes = self.texts(buffer.ty.shape, scope)
        return f"{storage.name}[LOWCAST_AT({flat(self._indices(buffer, indices, scope), sizes)}, {product(sizes)})]"

    @contextmanager
    def conditionally(self) -> Iterator[None]:
        """What is printed within may never be run, so none of it can be hoisted."""
        self._conditions += 1
        yield
        self._conditions -= 1

    def texts(self, items: Sequence[Expr], scope: Scope) -> list[str]:
        return [self.text(each, scope) for each in items]

    def bound(self, item: Expr, scope: Scope, text: str | None = None) -> str:
        """Text to stand for a variable, which remembers whether it came from data."""
        text = self.text(item, scope) if text is None else text
        return FromData(text) if _is_from_data(item, scope) else text

    def _indices(self, buffer: Expr, indices: Sequence[Expr], scope: Scope) -> list[str]:
        found = []
        for index, size in zip(indices, buffer.ty.shape, strict=True):
            at, limit = self.text(index, scope), self.text(size, scope)
            if _is_from_data(index, scope):
                self.guarded.append((size, scope))
                at = f"checked({at}, {limit}, fault)"
                if not self._conditions and not re.search(rf"\b({self.column}|(k|v|total)\d+)\b", at):
                    self.hoisted.setdefault(at, f"at{len(self.hoisted)}")
            found.append(self.hoisted.get(at, at))
        return found

    def _choice(self, condition: Expr, yes: Expr, no: Expr, scope: Scope) -> str:
        test = self.text(condition, scope)
        with self.conditionally():
            return f"({test} ? {self.text(yes, scope)} : {self.text(no, scope)})"

    def _load(self, load: Expr, scope: Scope) -> str:
        storage = scope[load.source]
        if isinstance(storage, Storage) and (inlined := self.inlined.get(storage)) is not None:
            at = self._indices(load.source, load.indices, scope)
            return self.text(inlined.value, inlined.scope | dict(zip(inlined.counters, at, strict=True)))
        if isinstance(storage, Storage) and storage.table is not None and storage.table.size == 1:
            return literal(storage.table.item(), storage.dtype)
        element = self.element(load.source, load.indices, scope)
        return f"float({element})" if storage in self.narrow else element

    def _call(self, call: Expr, scope: Scope) -> str:
        name, arguments = call.op.name.rpartition(".")[2], list(call.args)
        name = arguments.pop(0).value if name.endswith("_extern") else name
        if name == "if_then_else":
            return self._choice(arguments[0], arguments[1], arguments[2], scope)
        if name not in _LIBM and name not in _FORMULAS:
            raise UnsupportedError(f"TVM calls {name}, which lowcast cannot write as C++")
        texts = self.texts(arguments, scope)
        return _FORMULAS[name].format(*texts) if name in _FORMULAS else f"{name}({', '.join(texts)})"


def c_type(dtype: str) -> str:
    if dtype not in C_TYPES:
        raise UnsupportedError(f"it computes in {dtype}")
    return C_TYPES[dtype]


def literal(value: float, dtype: str) -> str:
    kind = c_type(dtype)
    if not dtype.startswith("float"):
        if dtype in ("int32", "int64") and abs(value) < 2**31:
            return str(value) if value >= 0 else f"({value})"
        return f"{kind}({int(value) % 2**64}ULL)"
    if not math.isfinite(value):
        return f"{kind}({'NAN' if math.isnan(value) else 'INFINITY' if value > 0 else '-INFINITY'})"
    digits = repr(float(value)) if dtype == "float64" else f"{np.float32(value)!s}f"
    return f"({digits})" if digits[0] == "-" else digits


def flat(indices: Sequence[str], sizes: Sequence[str]) -> str:
    """The position of an element in a dense array."""
    terms = (product([at, *sizes[axis + 1 :]]) for axis, at in enumerate(indices) if at != "0")
    return " + ".join(terms) or "0"


def product(sizes: Sequence[str]) -> str:
    known = math.prod(int(size) for size in sizes if size.isdecimal())
    factors = [size for size in sizes if not size.isdecimal()]
    return " * ".join(factors + [str(known)] * (known != 1 or not factors))


def shape_text(item: Expr, scope: Scope) -> str:
    """Through the `math` object, so that TensorRT can have it as an expression."""
    if isinstance(item, tirx.Var):
        meaning = scope[item]
        return re.sub(r"(\d+)", r"s[\1]", meaning) if isinstance(meaning, str) else shape_text(*meaning)
    if isinstance(item, tirx.IntImm):
        return f"math.constant({int(item.value)})"
    kind, zero = type(item).__name__, tirx.const(0, "int64")
    if kind == "Cast" and "float" not in dtype_of(item.value.ty):
        return shape_text(item.value, scope)
    if kind == "Select" or (kind == "Call" and item.op.name.endswith("if_then_else")):
        parts = (item.condition, item.true_value, item.false_value) if kind == "Select" else item.args
        condition, yes, no = (shape_text(each, scope) for each in parts)
        return f"math.add({no}, math.multiply({condition}, math.subtract({yes}, {no})))"
    if kind == "FloorMod":
        return shape_text(tirx.Sub(item.a, tirx.Mul(tirx.FloorDiv(item.a, item.b), item.b)), scope)
    if kind in ("GT", "LE", "GE"):
        less = tirx.LT(item.a, item.b) if kind == "GE" else tirx.LT(item.b, item.a)
        return shape_text(less if kind == "GT" else tirx.EQ(tirx.Cast("int64", less), zero), scope)
    if kind not in _SHAPE_OPS or "float" in dtype_of(item.a.ty):
        raise UnsupportedError("the size of a result does not follow from the open sizes by whole numbers")
    return f"math.{_SHAPE_OPS[kind]}({shape_text(item.a, scope)}, {shape_text(item.b, scope)})"


def _binary(kind: str, result: str, a: str, b: str) -> str:
    real = result in ("float", "double")
    if kind in ("Min", "Max"):
        return f"{'least' if kind == 'Min' else 'most'}<{result}>({a}, {b})"
    if kind in (_FLOAT if real else _INTEGER):
        return _FLOAT[kind].format(a, b) if real else f"{_INTEGER[kind]}<{result}>({a}, {b})"
    if "Shift" in kind:  # by the type's width or more, C++ leaves it undefined
        beyond = f"-({a} < 0)" if kind == "RShift" else "0"
        return f"{result}(uint64_t({b}) < 8 * sizeof({result}) ? {result}({a}) {_INFIX[kind]} {b} : {beyond})"
    text = f"({a} {_INFIX[kind]} {b})"
    return text if real or result in ("Index", "bool") else result + text  # C++ would widen small integers


def _is_from_data(item: Expr, scope: Scope) -> bool:
    marked = any(call.op.name.endswith("_extern") for call in found_in(item, tvm.ir.Call))
    return marked or any(isinstance(scope.get(each), FromData | Storage) for each in found_in(item, tirx.Var))
