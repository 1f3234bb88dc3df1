"""Pulsar2's precision analysis and its two checks.

The analysis and the compiler's check both watch the quantised model at each QuantizeLinear of an activation, called a
point here. To see one layer's own error, they overwrite every point with reference values as the model runs.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.data.signature import spell_shape
from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.kinds.rubric import compare_alone
from lowcast.evaluate.score import Score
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
from lowcast.targets.compute import INTEGER_INPUT
from lowcast.targets.resolver import ComputeTypeResolver

COLUMNS = ("Operator", "Type", "Output Tensor", "Shape", "QDType", "Cosine", "MSE")
_ALL_CLOSE = 1
_EXACTLY_EQUAL = 2
_BY_COSINE = 3
_CHECK_LEVELS = {_ALL_CLOSE: "all close", _EXACTLY_EQUAL: "exactly equal", _BY_COSINE: "cosine"}


@dataclass(frozen=True)
class LayerPrecision:
    """One row of the precision table: how a layer's result follows the float model's."""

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
    """A place at which the quantised model rounds an activation."""

    node: ir.Node
    """The node whose result is rounded."""
    stored: str
    """The name of the tensor of integers."""
    grid: Grid
    names: tuple[str, ...]
    """The names that the tensor may have in the float model."""

    def real_values(self, tensors: Tensors) -> Array:
        return self.grid.dequantise(tensors[self.stored])


def precision_table(
    source: ir.Model, model: ir.Model, quant: Quant, emulator: Emulator, samples: Sequence[Tensors]
) -> tuple[LayerPrecision, ...]:
    """Compare each rounded activation of the quantised `model` with its original in the float `source`.

    The method PerLayer gives each layer the float model's values, rounded once. EndToEnd lets errors add up.
    """
    observable = observable_results(source)
    originals = {point: observable[name] for point in _points(model) for name in point.names if name in observable}
    # The hardware does a Relu as part of the rounding, so what it cuts off is no error.
    references = {point: name_of(clamp_after(original) or original) for point, original in originals.items()}
    stored = [point.stored for point in originals]
    per_layer = quant.precision_analysis_method == "PerLayer"
    candidate = _in_integers(model, emulator) if quant.precision_analysis_mode == "NPUBackend" else model
    run_source = Observer(source, emulator.literal, set(references.values()))
    run_candidate = Observer(candidate, emulator.literal, stored, replace=stored if per_layer else ())

    agreements = defaultdict[_Point, Agreement](Agreement)
    shapes = {}
    for sample in progress.track(samples, "Analysing precision"):
        expected = run_source(sample)
        forced = {}
        if per_layer:
            forced = {point.stored: point.grid.quantise(expected[name]) for point, name in references.items()}
        observed = run_candidate(sample, forced)
        for point, name in references.items():
            want = expected[name]
            got = point.real_values(observed)
            if name != originals[point].name and want.size:  # the reference is clamped
                got = got.clip(want.min(), want.max())
            agreements[point] += Agreement.between(want, got)
            shapes[point] = want.shape
    return tuple(
        LayerPrecision(
            node=name_of(point.node),
            op=point.node.op_type,
            tensor=name_of(originals[point]),
            shape=shapes[point],
            type=point.grid.dtype.name.replace("uint", "U").replace("int", "S"),
            cosine=agreement.cosine,
            mse=agreement.noise / max(agreement.elements, 1),
        )
        for point, agreement in agreements.items()
    )


def integer_check(model: ir.Model, compiler: Compiler, emulator: Emulator, samples: Sequence[Tensors]) -> Check:
    """Do compiler.check: the model in integer arithmetic, against the same model with its Q/DQ nodes run in float32.

    Two correct implementations round a tie differently, so no bound finer than a step can be asked of them. Where the
    config's bound is missed, the check therefore looks at each layer on equal inputs. It fails if one is off by more
    than a step, or if the bound was on the cosine.
    """
    title = f"compiler.check ({_CHECK_LEVELS[compiler.check]})"
    per_layer = compiler.check_mode == "CheckPerLayer"
    is_ignored = _black_list(compiler)
    all_points = _points(model)
    points = [point for point in all_points if not any(map(is_ignored, point.names))]
    outputs = [name for name in map(name_of, model.graph.outputs) if not is_ignored(name)]
    if not (points if per_layer else outputs):
        raise InputError("compiler.check has nothing to compare. Shorten check_tensor_black_list, or set check to 0.")
    stored = [point.stored for point in all_points]
    run_floats = Observer(model, emulator.literal, stored)
    run_integers = Observer(_in_integers(model, emulator), emulator.literal, stored, replace=stored)

    first_miss = None
    ties = 0
    for sample in progress.track(samples, "Checking the integer emulation"):
        want = run_floats(sample)
        on_equal_inputs = run_integers(sample, {name: want[name] for name in stored})
        if first_miss is None and per_layer:
            first_miss = _first_miss(_real_values(points, want), _real_values(points, on_equal_inputs), compiler)
        elif first_miss is None:
            first_miss = _first_miss({name: want[name] for name in outputs}, run_integers(sample), compiler)
        if first_miss is None:
            continue
        for point in points:
            steps = np.abs(want[point.stored].astype(np.float64) - on_equal_inputs[point.stored])
            ties += int(np.count_nonzero(steps))
            if steps.max(initial=0) > 1:
                where = f"{point.node.op_type} '{point.node.name}'"
                return Check(title, False, f"{first_miss} On equal inputs, {where} is off by {steps.max():.0f} steps.")
    if first_miss is None:
        return Check(title, True, "Integer arithmetic gives what the Q/DQ nodes give in float32.")
    detail = f"{first_miss} On equal inputs no layer is off by more than one step, as {ties:,} values at a tie are."
    return Check(title, compiler.check != _BY_COSINE, detail)


def _real_values(points: Sequence[_Point], tensors: Tensors) -> Tensors:
    return {point.names[0]: point.real_values(tensors) for point in points}


def _in_integers(model: ir.Model, emulator: Emulator) -> ir.Model:
    """Spell out the model's quantised matrix ops in the target's integer arithmetic, or else in exact integers."""
    setting = None if INTEGER_INPUT in emulator.target.inputs else {INTEGER_INPUT: INTEGER_INPUT}
    return Emulator(emulator.target, ComputeTypeResolver(emulator.target, setting)).spelled_out(model)


def _first_miss(expected: Tensors, observed: Tensors, compiler: Compiler) -> str | None:
    """Describe the first of the expected tensors that misses the config's bound, if any does."""
    rtol, atol = (compiler.check_rtol, compiler.check_atol) if compiler.check == _ALL_CLOSE else (0, 0)
    for name, want in expected.items():
        agreement = Agreement.between(want, observed[name])
        if compiler.check == _BY_COSINE:
            if not agreement.cosine >= compiler.check_cosine_simularity:  # so that NaN misses
                return f"'{name}' has cosine {agreement.cosine:.6f}, under {compiler.check_cosine_simularity}."
        elif agreement.broken or not np.allclose(observed[name], want, rtol, atol):
            return f"'{name}' differs by up to {agreement.largest_error:.3g}."
    return None


def _black_list(compiler: Compiler) -> Callable[[str], bool]:
    """Return a test of whether the config leaves a tensor's name out of the check."""
    try:
        patterns = [re.compile(pattern) for pattern in compiler.check_tensor_black_list]
    except re.error as error:
        raise InputError(f"check_tensor_black_list holds a bad regular expression: {error}.") from error
    return lambda name: any(pattern.match(name) for pattern in patterns)


def _points(model: ir.Model) -> list[_Point]:
    points = []
    fixed = fixed_values(model.graph, given_shapes=False)
    for node in filter(is_quantiser, model.graph):
        value = walk.inputs_of(node)[0]
        grid = grid_of(node)
        writer = value.producer()
        if grid is not None and writer is not None and value not in fixed and not is_dequantiser(writer):
            after = [name_of(use.node.outputs[0]) for use in node.outputs[0].uses()]
            points.append(_Point(writer, name_of(node.outputs[0]), grid, (name_of(value), *after)))
    return points


def fold_check(source: ir.Model, plan: Plan, emulator: Emulator, sample: Tensors) -> Check:
    """Do onnx_opt.model_check: the float model after every pass that precedes rounding, against the source."""
    want, got = (emulator.literal.open(each)(sample) for each in (source, prepare(source, plan)))
    score = Score.of({0: compare_alone(want, got)})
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
    """Lay out the precision table as plain text, in aligned columns."""
    rows = [COLUMNS, *table_cells(layers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
