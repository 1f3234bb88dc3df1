"""Edit a Paddle program in PIR's JSON form: widen it, and put it in the terms that paddle2onnx reads rightly.

In that form "#" is a kind, "%" a value's number, "I" and "O" an op's operands and results, "A" its attributes, "N" and
"AT" an attribute's name and value, "TT" a type, and "D" the data of either.

The worker imports this in Paddle's interpreter, so it needs nothing but the standard library.
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

Entry = dict[str, Any]

_PARAMETER = "p"  # the kind of op that stands for a weight
_HALF_TYPES = ("0.t_f16", "0.t_bf16")
_HALF_NAMES = ("float16", "bfloat16")


def widened(program: bytes) -> Entry:
    """Parse a program, with float32 in place of every 16-bit float, as a tensor's type or an op's attribute."""

    def widen(entry: Entry) -> Entry:
        if entry.get("#") in _HALF_TYPES:
            return entry | {"#": "0.t_f32"}
        if entry.get("#") == "1.a_dtype" and entry["D"] in _HALF_NAMES:
            return entry | {"D": "float32"}
        return entry

    wide: Entry = json.loads(program, object_hook=widen)
    return wide


def mend_for_exporter(program: Entry) -> None:
    """Respell, in place, what paddle2onnx would refuse or misread.

    Paddle runs the program as it was before this, so the check of the export covers these changes too.
    """
    ops = list(_ops(program["program"]))
    # All three are by a value's number.
    values = {value["%"]: value for op in ops for value in _results(op)}
    producers = {value["%"]: op for op in ops for value in _results(op)}
    reader_counts = Counter(value["%"] for op in ops for value in op.get("I", ()))
    for op in ops:
        if op["#"] == _PARAMETER:
            continue
        _narrow_doubles(op)
        operands = [value["%"] for value in op["I"]]
        if op["#"] == "1.slice" and operands[0] in values:
            _keep_last_axis(op, values[operands[0]])
        elif op["#"] == "1.mean":
            data, axes = operands[0], operands[-1]
            if data in values and axes in values and reader_counts[axes] == 1:
                _spell_out_axes(values[data], producers[axes], values[axes])


def op_names(program: Entry) -> set[str]:
    """Return the names of the program's ops, without the underscore that marks one which works in place."""
    return {op["#"][2:].rstrip("_") for op in _ops(program["program"]) if op["#"].startswith("1.")}


def _narrow_doubles(op: Entry) -> None:
    """Later Paddles hold attributes as doubles where the exporter expects floats.

    It then refuses an interpolation's scale, and silently gets leaky_relu's slope and a padding's value wrong.
    """
    for name, attribute in _attributes(op).items():
        if name in ("value", "values"):  # constants have always been doubles
            continue
        elements = attribute["D"] if attribute["#"] == "0.a_array" else [attribute]
        for element in elements:
            if element["#"] == "0.a_f64":
                element["#"] = "0.a_f32"


def _keep_last_axis(op: Entry, data: Entry) -> None:
    """Before Paddle had scalars, `shape[0]` was a vector of one. The exporter makes it a scalar and then forgets."""
    dropped = _attributes(op)["decrease_axis"]["D"]
    if _shape(op["O"][0]) == [1] and len(dropped) == len(_shape(data)) > 0:
        dropped.pop()


def _spell_out_axes(data: Entry, constant: Entry, axes: Entry) -> None:
    """To Paddle no axes means all of them, but the exporter refuses that in a mean."""
    if constant["#"] == "1.full_int_array" and _shape(axes) == [0]:
        rank = len(_shape(data))
        _shape(axes)[:] = [rank]
        _attributes(constant)["value"]["D"] = [{"#": "0.a_i64", "D": axis} for axis in range(rank)]


def _ops(holder: Entry) -> Iterator[Entry]:
    for region in holder.get("regions", ()):
        for op in (op for block in region["blocks"] for op in block["ops"]):
            yield op
            yield from _ops(op)


def _results(op: Entry) -> list[Entry]:
    return [op["O"]] if op["#"] == _PARAMETER else list(op["O"])


def _attributes(op: Entry) -> dict[str, Entry]:
    return {attribute["N"]: attribute["AT"] for attribute in op["A"]}


def _shape(value: Entry) -> list[int]:
    """Return the value's own list of sizes, which may be edited. It is empty for all but a dense tensor."""
    shape: list[int] = value["TT"]["D"][1] if value["TT"]["#"] == "0.t_dtensor" else []
    return shape
