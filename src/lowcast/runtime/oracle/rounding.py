"""The draws: runs of each node with noise that stands for its rounding (Monte Carlo arithmetic).

The noise has the size that any order of summation and any good approximation could give. Most ops simply run on each
draw of their inputs, and their results get noise of their own. A step function, such as a quantiser or a comparison,
flips only rarely, and a few random draws would miss that. So its draws are pushed to the two ends of what its inputs
may be.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.formats.floats import FLOAT32, FloatFormat
from lowcast.graph import walk
from lowcast.graph.ops import DECISIONS, SHAPE_ONLY, is_exact, is_heavy, op
from lowcast.runtime.oracle.estimate import Estimate, jitter_of
from lowcast.runtime.oracle.evaluate import WIDENED, NodeEvaluator, as_float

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
"""The positions of float inputs that are settings, and get no noise."""
_TABLE = 1 << 18
_NOISE = np.random.default_rng(0).uniform(-1, 1, 2 * _TABLE).astype(np.float32)
_NOISE += np.sign(_NOISE) / 2  # never near zero, so that even one draw tells


def format_of(value: ir.Value) -> FloatFormat | None:
    """The value's format, if it is a float of 16 bits or more."""
    dtype = np.dtype(value.dtype.numpy()) if value.dtype else None
    return FloatFormat.of(dtype) if dtype in WIDENED else None


class Rounding:
    """Makes the estimates of one run. The noise is seeded, so a verdict can be repeated."""

    def __init__(self, draws: int) -> None:
        self.draws = draws
        self._random = np.random.default_rng(0)

    def constant(self, value: ir.Value, contents: Any) -> Estimate:
        """The estimate of a value that rounding does not touch."""
        limits = format_of(value)
        draws = (as_float(contents, _draw_type(limits)),) * self.draws if self.draws else ()
        return Estimate(as_float(contents, np.float64), draws, limits, certain=True)

    def given(self, value: ir.Value, contents: Any) -> Estimate:
        """The estimate of an input. Its noise lets an op be as wrong as the op's condition number makes it."""
        known = self.constant(value, contents)
        if known.number_format is None or not known.draws:
            return known
        draws = tuple(self._rounded(draw, known.number_format) for draw in known.draws)
        return Estimate(known.exact, draws, known.number_format, given=True)

    def results(self, node: ir.Node, evaluate: NodeEvaluator, inputs: list[Estimate | None]) -> list[Estimate]:
        """Run a node on the exact inputs and on each draw."""
        exact = evaluate([None if each is None else each.exact for each in inputs])
        known = [each for each in inputs if each is not None]
        if any(each.draws is None for each in known):
            return [_open(result) for result in exact]
        steps = _is_step_function(node, known)
        rounds = not steps and _rounds_its_result(node)
        is_certain = all(each.certain for each in known) and not rounds and op(node) not in _QUANTISING
        if not self.draws or is_certain or op(node) in SHAPE_ONLY:
            return [self.constant(value, result) for value, result in zip(node.outputs, exact, strict=False)]
        try:
            runs = [self._draw(node, evaluate, inputs, index, steps=steps) for index in range(self.draws)]
        except Exception:  # a step function went the other way, and took an index or a shape with it
            return [_open(result) for result in exact]

        stepped = steps or (not rounds and all(each.stepped or each.certain for each in known))
        estimates = []
        for position, (value, result) in enumerate(zip(node.outputs, exact, strict=False)):
            limits = format_of(value)
            result = as_float(result, np.float64)
            draws = [as_float(run[position], _draw_type(limits)) for run in runs]
            if not isinstance(result, np.ndarray):  # a sequence or an optional
                estimates.append(Estimate(result, tuple(draws), limits, stepped=stepped or limits is None))
            elif any(draw.shape != result.shape for draw in draws):
                estimates.append(_open(result))
            elif limits is None:
                certain = all(np.array_equal(draw, result) for draw in draws)
                estimates.append(Estimate(result, tuple(draws), certain=certain, stepped=True))
            else:
                if rounds:
                    floor = _absolute_error(node, known, result) * min(jitter_of(limits), jitter_of(FLOAT32))
                    draws = [self._rounded(draw, limits, floor) for draw in draws]
                estimates.append(Estimate(result, tuple(draws), limits, stepped=stepped))
        return estimates

    def _draw(
        self, node: ir.Node, evaluate: NodeEvaluator, inputs: list[Estimate | None], index: int, *, steps: bool
    ) -> list[Any]:
        """Run the node for one draw. A step function's inputs are pushed up in even draws, and down in odd ones."""
        sign = (-1) ** index
        arrays: list[Any] = []
        for position, each in enumerate(inputs):
            if each is None or each.draws is None:
                arrays.append(None)
            elif each.number_format and steps:
                arrays.append(np.asarray(each.exact + sign * self._reach(node, inputs, position), np.float64))
            elif each.number_format and position in _PARAMETERS.get(op(node), ()):
                arrays.append(np.asarray(each.exact, each.draws[index].dtype))
            else:
                arrays.append(each.draws[index])
        return evaluate(arrays, nudge=sign * TIE)

    def _reach(self, node: ir.Node, inputs: list[Estimate | None], position: int) -> Any:
        """How far each element of a step function's input may be from its exact value."""
        source = inputs[position]
        assert source is not None and source.number_format is not None
        if position and op(node) not in DECISIONS:  # a setting, such as a scale
            return 0
        # Backends may pass on more digits than a 16-bit output shows.
        is_known = source.certain or (source.given and source.number_format.dtype.itemsize > 2)
        reach = 0 if is_known else np.nan_to_num(source.tolerance, posinf=FLOAT32.largest)
        if op(node) == "QuantizeLinear" and (scale := inputs[1]) is not None:
            slack = 0.0
            if not source.certain:
                slack = 0.5 if _follows_a_table(node) else TIE
            return reach + source.rtol * np.abs(source.exact) + slack * scale.exact.min()
        if op(node) == "DynamicQuantizeLinear" and source.exact.size:  # its range must stay as it is
            low, high = source.exact.min(), source.exact.max()
            return ((low < source.exact) & (source.exact < high)) * (reach + TIE * (high - low) / 255)
        if op(node) in _RANKING:  # moving all elements the same way would keep their order
            return reach * self._noise(source.exact.shape)
        # A whole number in float64 comes from exact arithmetic, as on sizes, or from a clamp. The two sides of a
        # comparison move apart.
        return reach * (source.exact != np.rint(source.exact)) * (-1) ** position

    def _rounded(self, draw: Any, limits: FloatFormat, floor: float = 0.0) -> Any:
        """Add noise in proportion to each element, and `floor` to all, and store the result in the format."""
        if not isinstance(draw, np.ndarray):
            return draw
        size = np.abs(draw)
        # Noise must not tip a mask's lowest value into infinity, nor turn a flag of 1 into one that leaks the mask.
        spread = np.where((size < limits.largest / 2) & (size != 1), size * jitter_of(limits), 0) + floor
        noisy = np.asarray(draw + spread * self._noise(draw.shape), draw.dtype)
        return limits.store(noisy).astype(draw.dtype, copy=False)

    def _noise(self, shape: tuple[int, ...]) -> Array:
        """Numbers of about unit size from a fixed table, which is much quicker than drawing them."""
        start = int(self._random.integers(_TABLE))
        period = min(math.prod(shape), _TABLE - 5)  # a prime, so that repeats do not line up with a tensor's axes
        return np.resize(_NOISE[start : start + period], shape)


def _open(result: Any) -> Estimate:
    return Estimate(as_float(result, np.float64), None)


def _rounds_its_result(node: ir.Node) -> bool:
    copies = is_exact(node) or op(node) in ("DequantizeLinear", "ConstantOfShape")
    return not copies and any(format_of(value) for value in node.outputs)


def _follows_a_table(quantiser: ir.Node) -> bool:
    """Whether it quantises a function that integer kernels look up in a table, which may be a step off anywhere."""
    before = walk.inputs_of(quantiser)[0].producer()
    curved = before is not None and (op(before) in APPROXIMATED or op(before) == "Softmax")
    return before is not None and curved and any(op(each) == "DequantizeLinear" for each in before.predecessors())


def _draw_type(limits: FloatFormat | None) -> Any:
    return np.float64 if limits is not None and limits.dtype.itemsize == 8 else np.float32


def _is_step_function(node: ir.Node, inputs: list[Estimate]) -> bool:
    from_float = any(each.number_format for each in inputs)
    return from_float and (op(node) in _STEPS or (op(node) == "Cast" and format_of(node.outputs[0]) is None))


def _absolute_error(node: ir.Node, inputs: list[Estimate], result: Array) -> float:
    """The error that a kernel may give any element, however small that is, in units of rounding.

    It grows with the square root of the number of terms in each sum.
    """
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
