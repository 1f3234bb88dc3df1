"""The precision table, and the check of the integer emulation, both read at the model's QuantizeLinear nodes."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.data.signature import spell_shape
from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.score import Score, agreements_of
from lowcast.evaluate.tolerance import usual_tolerance
from lowcast.extensions.pulsar2.schema import Compiler, Quant
from lowcast.formats.arrays import Array, Tensors
from lowcast.formats.grids import Grid
from lowcast.graph import walk
from lowcast.graph.cut import fixed_values
from lowcast.graph.qdq import grid_of, is_dequantiser, is_quantiser
from lowcast.graph.walk import name_of
from lowcast.passes.apply import prepare
from lowcast.passes.placement import clamp_after
from lowcast.plan import Plan
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.observer import Observer, observable_results
from lowcast.support import progress
from lowcast.support.errors import InputError
from lowcast.targets.resolver import ComputeTypeResolver

COLUMNS = ("Operator", "Type", "Output Tensor", "Shape", "QDType", "Cosine", "MSE")
_LEVELS = {1: "all close", 2: "exactly equal", 3: "cosine"}


@dataclass(frozen=True)
class LayerPrecision:
    node: str
    op: str
    tensor: str
    shape: tuple[int, ...]
    type: str
    """As it is stored, in Pulsar2's words: U8, U16 and so on."""
    cosine: float
    mse: float


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class _Point:
    node: ir.Node
    """Whose result is rounded."""
    stored: str
    grid: Grid
    names: tuple[str, ...]
    """Those that the tensor may have in the float model."""


def precision_table(
    source: ir.Model, model: ir.Model, quant: Quant, emulator: Emulator, samples: Sequence[Tensors]
) -> tuple[LayerPrecision, ...]:
    """PerLayer gives each layer the float model's values, rounded once. EndToEnd lets errors add up."""
    known = observable_results(source)
    twins = {point: known[name] for point in _points(model) for name in point.names if name in known}
    # The hardware does a Relu as part of the rounding, so what it cuts off is no error.
    truths = {point: name_of(clamp_after(twin) or twin) for point, twin in twins.items()}
    stored, alone = [point.stored for point in twins], quant.precision_analysis_method == "PerLayer"
    candidate = _in_integers(model, emulator) if quant.precision_analysis_mode == "NPUBackend" else model
    run_source = Observer(source, emulator.literal, set(truths.values()))
    run = Observer(candidate, emulator.literal, stored, replace=stored if alone else ())
    found, shapes = defaultdict[_Point, Agreement](Agreement), {}
    for sample in progress.track(samples, "Analysing precision"):
        truth = run_source(sample)
        got = run(sample, {point.stored: point.grid.quantise(truth[name]) for point, name in truths.items() if alone})
        for point, name in truths.items():
            want, real = truth[name], point.grid.dequantise(got[point.stored])
            clamped = name != twins[point].name and want.size
            found[point] += Agreement.between(want, real.clip(want.min(), want.max()) if clamped else real)
            shapes[point] = truth[name].shape
    return tuple(
        LayerPrecision(
            name_of(point.node), point.node.op_type, name_of(twins[point]), shapes[point], _type_word(point.grid),
            agreement.cosine, agreement.noise / max(agreement.elements, 1),
        )
        for point, agreement in found.items()
    )  # fmt: skip


def integer_check(model: ir.Model, compiler: Compiler, emulator: Emulator, samples: Sequence[Tensors]) -> Check:
    """The model in integer arithmetic, against the same model with its Q/DQ nodes run in float32."""
    ignored, points = _black_list(compiler), _points(model)
    stored, outputs = [point.stored for point in points], [name_of(value) for value in model.graph.outputs]
    floats = Observer(model, emulator.literal, stored)
    integers = Observer(_in_integers(model, emulator), emulator.literal, stored, replace=stored)
    name, missed, ties = f"compiler.check ({_LEVELS[compiler.check]})", None, 0
    judged = [point for point in points if not any(map(ignored, point.names))]
    if not (judged if compiler.check_mode == "CheckPerLayer" else [key for key in outputs if not ignored(key)]):
        raise InputError("compiler.check has nothing to compare. Shorten check_tensor_black_list, or set check to 0.")
    for sample in progress.track(samples, "Checking the integer emulation"):
        want = floats(sample)
        free, forced = integers(sample), integers(sample, {key: want[key] for key in stored})
        pairs = {key: (want[key], free[key]) for key in outputs if not ignored(key)}
        if compiler.check_mode == "CheckPerLayer":
            pairs = {
                p.names[0]: (p.grid.dequantise(want[p.stored]), p.grid.dequantise(forced[p.stored])) for p in judged
            }
        missed = missed or next(filter(None, (_miss(key, *pair, compiler) for key, pair in pairs.items())), None)
        for point in judged if missed else ():
            steps = np.abs(want[point.stored].astype(np.float64) - forced[point.stored])
            ties += int(np.count_nonzero(steps))
            if steps.max(initial=0) > 1:
                where = f"{point.node.op_type} '{point.node.name}'"
                return Check(name, False, f"{missed} On equal inputs, {where} is off by {steps.max():.0f} steps.")
    if missed is None:
        return Check(name, True, "Integer arithmetic gives what the Q/DQ nodes give in float32.")
    # Two correct implementations round a tie differently, so no bound finer than a step can be asked of them.
    detail = f"{missed} On equal inputs no layer is off by more than one step, as {ties:,} values at a tie are."
    return Check(name, compiler.check != 3, detail)


def _in_integers(model: ir.Model, emulator: Emulator) -> ir.Model:
    resolver = ComputeTypeResolver(emulator.target, None if "int8" in emulator.target.inputs else "int8=int8")
    return Emulator(emulator.target, resolver).spelled_out(model)


def _miss(name: str, want: Array, got: Array, compiler: Compiler) -> str | None:
    agreement = Agreement.between(want, got)
    if compiler.check == 3:
        met = agreement.cosine >= compiler.check_cosine_simularity
        return None if met else f"'{name}' has cosine {agreement.cosine:.6f}, under {compiler.check_cosine_simularity}."
    bounds = (compiler.check_rtol, compiler.check_atol) if compiler.check == 1 else (0, 0)
    met = not agreement.broken and np.allclose(got, want, *bounds)
    return None if met else f"'{name}' differs by up to {agreement.largest_error:.3g}."


def _black_list(compiler: Compiler) -> Callable[[str], bool]:
    try:
        patterns = [re.compile(pattern) for pattern in compiler.check_tensor_black_list]
    except re.error as error:
        raise InputError(f"check_tensor_black_list holds a bad regular expression: {error}.") from error
    return lambda name: any(pattern.match(name) for pattern in patterns)


def _points(model: ir.Model) -> list[_Point]:
    points, fixed = [], fixed_values(model.graph, given_shapes=False)
    for node in filter(is_quantiser, model.graph):
        value, grid = walk.inputs_of(node)[0], grid_of(node)
        writer = value.producer()
        if grid is not None and writer is not None and value not in fixed and not is_dequantiser(writer):
            after = [name_of(use.node.outputs[0]) for use in node.outputs[0].uses()]
            points.append(_Point(writer, name_of(node.outputs[0]), grid, (name_of(value), *after)))
    return points


def _type_word(grid: Grid) -> str:
    return grid.dtype.name.replace("uint", "U").replace("int", "S")


def fold_check(source: ir.Model, plan: Plan, emulator: Emulator, sample: Tensors) -> Check:
    """The float model after every pass that comes before rounding, against the model as it came."""
    want, got = (emulator.literal.open(each)(sample) for each in (source, prepare(source, plan)))
    score = Score({0: agreements_of(want, got)})
    # In a model that is quantised already, the least change can move a tie.
    tolerance = usual_tolerance(source)
    detail = f"Before rounding, the outputs have cosine {score.cosine:.6f} to the source's (asked: {tolerance})."
    return Check("onnx_opt.model_check", tolerance.met_by(score), detail)


def table_cells(layers: Sequence[LayerPrecision]) -> list[tuple[str, ...]]:
    return [
        (each.node, each.op, each.tensor, spell_shape(each.shape), each.type, f"{each.cosine:.5f}", f"{each.mse:.5g}")
        for each in layers
    ]


def table_text(layers: Sequence[LayerPrecision]) -> str:
    rows = [COLUMNS, *table_cells(layers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
