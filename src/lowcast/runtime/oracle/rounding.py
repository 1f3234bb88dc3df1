"""Stand in for any order of summation and any good approximation by noise of their size (Monte Carlo arithmetic)."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.formats.floats import FLOAT32, FloatFormat
from lowcast.graph import walk
from lowcast.graph.ops import DECISIONS, SHAPE_ONLY, is_exact, is_heavy, op
from lowcast.runtime.oracle.estimate import Estimate, jitter_of
from lowcast.runtime.oracle.evaluate import WIDENED, Evaluator, as_float

TIE = 1 / 16
"""Within this many steps of a tie, a quantiser may go either way: integer kernels round biases and multipliers."""

# fmt: off
APPROXIMATED = frozenset({
    "Acos", "Acosh", "Asinh", "Atanh", "Celu", "Cos", "Elu", "Erf", "GRU", "Gelu", "HardSigmoid", "HardSwish", "LSTM",
    "Log", "LogSoftmax", "Mish", "RNN", "Selu", "Sigmoid", "Sin", "Sinh", "Softplus", "Swish", "Tanh",
    "BlackmanWindow", "HammingWindow", "HannWindow", "SoftmaxCrossEntropyLoss",
})
"""Kernels for these are right to a few units in the last place of 1, not of their result."""
# fmt: on
_QUANTISING = frozenset({"QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"})
_STEPS = DECISIONS | _QUANTISING | {"Ceil", "Floor", "Hardmax", "Mod", "Round", "Sign", "ThresholdedRelu", "TopK"}
_RANKING = frozenset({"ArgMax", "ArgMin", "Hardmax", "TopK"})
_PARAMETERS = {"Range": (0, 1, 2), "Resize": (1, 2), "Upsample": (1,), "OneHot": (0, 1), "Pow": (1,)}
_TABLE = 1 << 18
_NOISE = np.random.default_rng(0).uniform(-1, 1, 2 * _TABLE).astype(np.float32)
_NOISE += np.sign(_NOISE) / 2  # never near zero, so that even one draw tells


def format_of(value: ir.Value) -> FloatFormat | None:
    dtype = np.dtype(value.dtype.numpy()) if value.dtype else None
    return FloatFormat.of(dtype) if dtype in WIDENED else None


class Rounding:
    """Makes the draws of one run."""

    def __init__(self, draws: int) -> None:
        self.draws = draws
        self._random = np.random.default_rng(0)

    def constant(self, value: ir.Value, contents: Any) -> Estimate:
        limits = format_of(value)
        draws = (as_float(contents, _carrier(limits)),) * self.draws if self.draws else ()
        return Estimate(as_float(contents, np.float64), draws, limits, certain=True)

    def given(self, value: ir.Value, contents: Any) -> Estimate:
        """Noise on inputs lets an op be as wrong as its condition number makes it."""
        known = self.constant(value, contents)
        if known.number_format is None or not known.draws:
            return known
        draws = tuple(self._rounded(draw, known.number_format) for draw in known.draws)
        return Estimate(known.exact, draws, known.number_format, given=True)

    def results(self, node: ir.Node, evaluate: Evaluator, inputs: list[Estimate | None]) -> list[Estimate]:
        exact = evaluate([None if each is None else each.exact for each in inputs])
        outputs = list(zip(node.outputs, exact, strict=False))
        known = [each for each in inputs if each is not None]
        if any(each.draws is None for each in known):
            return [Estimate(as_float(result, np.float64), None) for _, result in outputs]
        steps = _is_step(node, known)
        rounds = not (steps or is_exact(node) or op(node) in ("DequantizeLinear", "ConstantOfShape"))
        rounds &= any(format_of(value) for value in node.outputs)
        settled = all(each.certain for each in known) and not rounds and op(node) not in _QUANTISING
        if not self.draws or settled or op(node) in SHAPE_ONLY:
            return [self.constant(value, result) for value, result in outputs]
        try:
            drawn = [self._draw(node, evaluate, inputs, index, steps=steps) for index in range(self.draws)]
        except Exception:  # a step function went the other way, and took an index or a shape with it
            return [Estimate(as_float(result, np.float64), None) for _, result in outputs]
        stepped = steps or (not rounds and all(each.stepped or each.certain for each in known))
        found = []
        for position, (value, result) in enumerate(outputs):
            limits, result = format_of(value), as_float(result, np.float64)
            draws = [as_float(results[position], _carrier(limits)) for results in drawn]
            if isinstance(result, np.ndarray) and any(draw.shape != result.shape for draw in draws):
                found.append(Estimate(result, None))
                continue
            if rounds and limits is not None and isinstance(result, np.ndarray):
                floor = _absolute_error(node, known, result) * min(jitter_of(limits), jitter_of(FLOAT32))
                draws = [self._rounded(draw, limits, floor) for draw in draws]
            same = limits is None and isinstance(result, np.ndarray) and all(np.array_equal(d, result) for d in draws)
            found.append(Estimate(result, tuple(draws), limits, certain=same, stepped=stepped or limits is None))
        return found

    def _draw(
        self, node: ir.Node, evaluate: Evaluator, inputs: list[Estimate | None], index: int, *, steps: bool
    ) -> list[Any]:
        """Before a step function, draws go to the two ends of what is allowed, since a rare flip would be missed."""
        sign, arrays = (-1) ** index, list[Any]()
        for position, each in enumerate(inputs):
            if each is None or each.draws is None:
                arrays.append(None)
            elif each.number_format and (steps or position in _PARAMETERS.get(op(node), ())):
                reach = self._reach(node, inputs, position) * sign if steps else 0
                arrays.append(np.asarray(each.exact + reach, np.float64 if steps else each.draws[index].dtype))
            else:
                arrays.append(each.draws[index])
        return evaluate(arrays, nudge=sign * TIE)

    def _reach(self, node: ir.Node, inputs: list[Estimate | None], position: int) -> Any:
        source = inputs[position]
        assert source is not None and source.number_format is not None
        if position and op(node) not in DECISIONS:
            return 0
        # Backends may pass on more digits than a 16-bit output shows.
        sure = source.certain or (source.given and source.number_format.dtype.itemsize > 2)
        reach = 0 if sure else np.nan_to_num(source.tolerance, posinf=FLOAT32.largest)
        if op(node) == "QuantizeLinear" and (scale := inputs[1]) is not None:
            slack = 0 if source.certain else 0.5 if _follows_a_table(node) else TIE
            return reach + source.rtol * np.abs(source.exact) + slack * scale.exact.min()
        if op(node) == "DynamicQuantizeLinear" and source.exact.size:  # its range must stay as it is
            low, high = source.exact.min(), source.exact.max()
            return ((low < source.exact) & (source.exact < high)) * (reach + TIE * (high - low) / 255)
        if op(node) in _RANKING:
            return reach * self._noise(source.exact.shape)
        # A whole number in float64 comes from exact arithmetic, as on sizes, or from a clamp.
        return reach * (source.exact != np.rint(source.exact)) * (-1) ** position

    def _rounded(self, draw: Any, limits: FloatFormat, floor: float = 0.0) -> Any:
        if not isinstance(draw, np.ndarray):
            return draw
        size = np.abs(draw)
        # Noise must not tip a mask's lowest value into infinity, nor turn a flag of 1 into one that leaks the mask.
        size = np.where((size < limits.largest / 2) & (size != 1), size * jitter_of(limits), 0) + floor
        noisy = np.asarray(draw + size * self._noise(draw.shape), draw.dtype)
        return limits.store(noisy).astype(draw.dtype, copy=False)

    def _noise(self, shape: tuple[int, ...]) -> Array:
        start, size = int(self._random.integers(_TABLE)), math.prod(shape)
        return np.resize(_NOISE[start : start + min(size, _TABLE - 5)], shape)


def _follows_a_table(quantiser: ir.Node) -> bool:
    """Integer kernels look these functions up, and may be a step off anywhere."""
    before = walk.inputs_of(quantiser)[0].producer()
    curved = before is not None and (op(before) in APPROXIMATED or op(before) == "Softmax")
    return before is not None and curved and any(op(each) == "DequantizeLinear" for each in before.predecessors())


def _carrier(limits: FloatFormat | None) -> Any:
    return np.float64 if limits is not None and limits.dtype.itemsize == 8 else np.float32


def _is_step(node: ir.Node, inputs: list[Estimate]) -> bool:
    from_float = any(each.number_format for each in inputs)
    return from_float and (op(node) in _STEPS or (op(node) == "Cast" and format_of(node.outputs[0]) is None))


def _absolute_error(node: ir.Node, inputs: list[Estimate], result: Array) -> float:
    """In units of rounding: what a kernel may add to any element, however small that is."""
    sizes = [each.exact.size for each in inputs[:2] if isinstance(each.exact, np.ndarray)]
    if not sizes or not result.size:
        return 0.0
    terms = sizes[0] / result.size
    if op(node) in ("Conv", "ConvTranspose"):
        terms = sizes[1] / result.shape[1]
    elif is_heavy(node) or op(node) in ("Softmax", "CumSum") or op(node).endswith("Normalization"):
        terms = max(inputs[0].exact.shape, default=1)
    elif op(node) in ("Resize", "GridSample", "RoiAlign", "DFT", "STFT"):  # coordinates or angles are rounded too
        terms = max(result.shape) ** 2
    error = 1.0 if op(node) in APPROXIMATED else 0.0
    if terms > 1:
        error += math.sqrt(terms) / 4 * float(np.abs(result).mean(where=np.isfinite(result)))
    return error if math.isfinite(error) else 0.0
