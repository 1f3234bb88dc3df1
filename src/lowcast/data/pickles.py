"""Read the arrays in a pickle without unpickling it.

Its instructions are only parsed. Names in it stay strings, so nothing is imported and nothing is called.
"""

import pickletools
import tokenize
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lowcast.formats.arrays import Array, Tensors
from lowcast.support.errors import InputError, one_line

# fmt: off
_LITERALS = {
    "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES",
}
# fmt: on
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY_CONTAINERS = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": tuple}
_TUPLE_LENGTHS = {"TUPLE": None, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
ARRAY_MAKER = "multiarray._reconstruct"
"""The end of the name of NumPy's function that makes an array. Its start differs between versions."""
DAMAGE = (IndexError, KeyError, TypeError, AttributeError, OverflowError)
"""What parsing raises on a damaged pickle, beside ValueError."""


@dataclass(frozen=True)
class Name:
    """The dotted name of a class or a function that unpickling would have imported."""

    text: str


@dataclass
class Call:
    """What unpickling would have called, and the state that it would have given the result."""

    maker: Name
    arguments: tuple[Any, ...]
    state: Any = None


def parse(
    instructions: bytes,
    construct: Callable[[Name, tuple[Any, ...]], Any] = Call,
    stored: Callable[[Any], Any] | None = None,
) -> Any:
    """Run pickle's stack machine on plain data alone, and return the value that the pickle describes.

    `construct` stands in for each call, and `stored` fetches what the pickle keeps outside itself.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(count: int | None = None) -> list[Any]:
        """Pop that many items, or all since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        taken = stack[start:]
        del stack[start:]
        return taken

    for opcode, argument, _ in pickletools.genops(instructions):
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                marks.append(len(stack))
            case name if name in _LITERALS:
                stack.append(argument)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case name if name in _EMPTY_CONTAINERS:
                stack.append(_EMPTY_CONTAINERS[name]())
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case name if name in _TUPLE_LENGTHS:
                stack.append(tuple(take(_TUPLE_LENGTHS[name])))
            case "APPEND" | "APPENDS":
                items = take(1 if opcode.name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = take(2 if opcode.name == "SETITEM" else None)
                if not all(isinstance(key, str | int | float) for key in items[::2]):
                    raise ValueError("it holds Python objects")  # hashing a deep tuple could take for ever
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "GLOBAL":
                stack.append(Name(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Name(".".join(take(2))))
            case "BINPERSID" if stored is not None:
                stack.append(stored(stack.pop()))
            case "REDUCE":
                stack.append(construct(*take(2)))
            case "BUILD":
                if isinstance(stack[-2], Call):
                    stack[-2].state = stack[-1]
                stack.pop()
            case _:
                raise ValueError("it holds Python objects")
    return stack[-1]


def read_numpy_objects(path: Path) -> Tensors:
    """Read what `numpy.save` writes for a dict of arrays."""
    try:
        with path.open("rb") as file:
            if np.lib.format.read_magic(file) == (1, 0):
                *_, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                *_, dtype = np.lib.format.read_array_header_2_0(file)
            if not dtype.hasobject:
                raise ValueError("it holds one plain array")
            *_, (table,) = parse(file.read()).state  # an array's state ends with its elements
        return {str(name): as_array(item) for name, item in table.items()}
    except (OSError, ValueError, SyntaxError, tokenize.TokenError, *DAMAGE) as error:
        cause = one_line(error) if isinstance(error, OSError | ValueError) else "it is damaged, or holds other objects"
        raise InputError(f"Cannot read {path} as a dict of arrays: {cause}.") from error


def as_array(item: Any) -> Array:
    """Build the NumPy array that a parsed call describes, or raise ValueError."""
    if not isinstance(item, Call) or not item.maker.text.endswith(ARRAY_MAKER):
        raise ValueError("an entry is not a NumPy array")
    _, shape, kind, by_columns, raw = item.state
    if not isinstance(kind.arguments[0], str) or (dtype := np.dtype(kind.arguments[0])).kind not in "biuf":
        raise ValueError("an entry is not an array of numbers")
    return np.frombuffer(raw, dtype.newbyteorder(kind.state[1])).reshape(shape, order="F" if by_columns else "C")
