"""Ranges, sizes and multiply-adds. They are reduced inside the graph, so no activation is ever copied out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from lowcast.data.samples import made_up_sample
from lowcast.evaluate.score import Bench
from lowcast.formats.arrays import Tensors
from lowcast.graph import edit, walk
from lowcast.graph.expose import Exposer, Pooling
from lowcast.graph.ops import RECURRENT, is_heavy, only_moves, op
from lowcast.graph.opset import at_opset
from lowcast.graph.schemas import is_float32
from lowcast.graph.walk import name_of
from lowcast.runtime import tasks
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.tasks import Lazy
from lowcast.support.errors import LowcastError, RunError

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_MADE_UP_EXTENTS = (32, 48, 3, 512)  # for open axes; the first that runs is used


@dataclass
class Profile:
    """Sizes and multiply-adds are totals over the samples. What never ran is absent."""

    peaks: dict[str, float] = field(default_factory=dict)
    """The largest magnitude of each float32 value that is computed or fed."""
    sizes: dict[str, float] = field(default_factory=dict)
    macs: dict[str, float] = field(default_factory=dict)
    samples: int = 0

    def add(self, other: "Profile") -> None:
        for name, found in other.peaks.items():
            self.peaks[name] = max(self.peaks.get(name, 0.0), found)
        for totals, more in ((self.sizes, other.sizes), (self.macs, other.macs)):
            for name, count in more.items():
                totals[name] = totals.get(name, 0.0) + count
        self.samples += other.samples


class Profiler:
    """Runs the model on a sample, and gives its profile."""

    def __init__(self, model: ir.Model, emulator: Emulator, *, ranges: bool = True) -> None:
        model = at_opset(model, 11)  # for negative indices
        self._editor = edit.Editor(model)
        self._exposer = Exposer(self._editor)
        self._taps: dict[str, dict[str, ir.Value]] = {"peaks": {}, "sizes": {}, "macs": {}}
        heavy = [node for node in walk.nodes(model.graph) if is_heavy(node)]
        for value in list(walk.values(model.graph)) if ranges else ():
            if is_float32(value) and value.const_value is None and self._exposer.can_reach(value):
                add = self._editor.after(value)
                self._tap("peaks", value, add("ReduceMax", add("Abs", value), keepdims=0), "ReduceMax")
                self._tap("sizes", value, _size(add, value), "ReduceSum")
        for node in heavy:
            if (result := next(iter(walk.outputs_of(node)), None)) is not None and self._exposer.can_reach(result):
                self._tap("macs", node, _macs(self._editor.after(result), node, result), "ReduceSum")
        self._tables = {
            table: (list(taps), self._exposer.vector(list(taps.values()))) for table, taps in self._taps.items() if taps
        }
        self._run = emulator.open(model)

    def __call__(self, sample: Tensors) -> Profile:
        results = self._run(sample)
        found = {
            table: zip(names, results[port].tolist(), strict=True) for table, (names, port) in self._tables.items()
        }
        peaks, sizes, macs = ({name: n for name, n in found.get(table, ()) if n > 0} for table in self._taps)
        return Profile({name: peaks.get(name, 0.0) for name in sizes}, sizes, macs, samples=1)

    def _tap(self, table: str, item: ir.Value | ir.Node, scalar: ir.Value, pooling: Pooling) -> None:
        self._taps[table][name_of(item)] = self._exposer.pooled(scalar, pooling)


def profile_of(model: Lazy[ir.Model], emulator: Emulator, bench: Bench, indices: Sequence[int]) -> Profile:
    def pooled() -> Profile:
        total = Profile()
        for each in bench.results(Lazy(Profiler, model, emulator), indices, "Measuring ranges"):
            total.add(each)
        return total

    return tasks.remembered(pooled, ("profile", model, emulator, bench.inputs, indices), (Profile,))


def estimate_macs(model: ir.Model, emulator: Emulator, sample: Tensors | None) -> dict[str, float]:
    """Multiply-adds by node for one sample, or for made-up inputs. Empty if the model does not run on those."""
    with suppress(LowcastError):
        profiler = Profiler(model, emulator, ranges=False)
        for extent in _MADE_UP_EXTENTS if sample is None else (0,):
            with suppress(RunError):
                return profiler(made_up_sample(model, extent) if sample is None else sample).macs
    return {}


def _size(add: edit.Cursor, value: ir.Value) -> ir.Value:
    return add.cast(add("Size", value, type=_INT64), _FLOAT)


def _extent(add: edit.Cursor, value: ir.Value, axis: int) -> ir.Value:
    """At least 1, so that it can divide."""
    extent = add.cast(add("Gather", add("Shape", value, type=_INT64), np.int64(axis)), _FLOAT)
    return add("Max", extent, np.float32(1))


def _macs(add: edit.Cursor, node: ir.Node, result: ir.Value) -> ir.Value:
    first, *others = walk.inputs_of(node)
    second = others[2 if op(node).startswith("QLinear") else 0] if others else first

    def per(value: ir.Value, axis: int) -> ir.Value:
        return add("Div", _size(add, value), _extent(add, value, axis))

    if op(node) == "ConvTranspose":
        return add("Mul", _size(add, first), per(second, 0))
    if "Conv" in op(node):
        return add("Mul", _size(add, result), per(second, 0))
    if op(node) == "Gemm":
        return add("Mul", _size(add, first), _extent(add, result, -1))
    if op(node) in RECURRENT:
        return add("Mul", per(first, -1), add("Add", _size(add, second), _size(add, others[1])))
    if op(node) == "Attention":
        return add("Mul", add("Add", _size(add, first), _size(add, result)), _extent(add, second, -2))
    if op(node) == "Einsum":  # each index of a two-operand contraction appears in two of the three tensors
        return add("Sqrt", add("Mul", add("Mul", _size(add, first), _size(add, second)), _size(add, result)))
    return add("Mul", _size(add, result), _extent(add, first, -1))


def mac_shares(model: ir.Model, macs: Mapping[str, float]) -> dict[str, float]:
    """The share of multiply-adds by the type in which operands are stored, such as 'float16' or 'float32 x int4'."""
    by_type: defaultdict[str, float] = defaultdict(float)
    for node in walk.nodes(model.graph):
        if count := macs.get(name_of(node)):
            operands = walk.inputs_of(node)[::3] if op(node).startswith("QLinear") else walk.inputs_of(node)
            by_type[" x ".join(sorted({_stored_type(value) for value in operands[:2]}))] += count
    total = sum(by_type.values())
    return {name: count / total for name, count in sorted(by_type.items(), key=lambda item: -item[1])}


def _stored_type(value: ir.Value) -> str:
    node = value.producer()
    while node is not None and (only_moves(node) or op(node) == "MaxPool") and op(node) not in ("Where", "Concat"):
        node = walk.inputs_of(node)[0].producer()
    stored = walk.inputs_of(node)[0] if node is not None and op(node) == "DequantizeLinear" else value
    return stored.dtype.numpy().name.replace("uint", "int") if stored.dtype else "unknown"
