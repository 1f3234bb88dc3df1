"""Learn how a backend computes by running a few crafted graphs on it.

Each graph has inputs on which the known compute types give different results. A probe compares what comes back with
what each of them would give. Whatever it cannot explain, it reports as unknown.
"""

from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import ml_dtypes
import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array, Tensors
from lowcast.formats.floats import FloatFormat
from lowcast.graph import edit
from lowcast.runtime.backends.base import Backend
from lowcast.support.errors import RunError
from lowcast.targets.compute import BUILT_IN, INTEGER_INPUT, TIES, ComputeType

T = TypeVar("T")
_Products = dict[str, tuple[Array, Array]]
"""The data and the weights of several MatMuls, by the name of the result."""

FLOAT_INPUTS: dict[str, Any] = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
_SIDE = 32  # large enough that a runtime uses its matrix unit
_LONG = 1024  # terms in the sums that test an accumulator
_OPERAND_FORMATS = [
    *(
        BUILT_IN[name]
        for name in ("float32", "tf32", "tf32-truncated", "float16", "bfloat16", "int31", "int16", "int8")
    ),
    ComputeType("bfloat16", rounding="truncate"),
]


@dataclass(frozen=True)
class Probed(Generic[T]):
    """What one probe learnt."""

    value: T | None
    unknown: tuple[str, ...] = ()
    """The target's settings that it could not make out."""
    note: str = ""
    ran: bool = True


@dataclass(frozen=True)
class IntegerKernels:
    unit: ComputeType
    need_quantised_results: bool
    """Whether a Conv gets an integer kernel only if a QuantizeLinear follows it. Only saturation can show that."""


class _Graph:
    """A small model under construction, with the sample to run it on."""

    def __init__(self) -> None:
        self._model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": 17}, name="probe"), ir_version=8)
        self._sample = Tensors()
        self.add = edit.Editor(self._model).at_end(self._model.graph, "probe")

    def input(self, array: Array) -> ir.Value:
        name = f"x{len(self._sample)}"
        value = ir.val(name, ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape))
        self._model.graph.inputs.append(value)
        self._sample[name] = array
        return value

    def output(self, name: str, value: ir.Value, *shape: int) -> None:
        value.name = name
        value.shape = ir.Shape(shape)
        self._model.graph.outputs.append(value)

    def integer_layer(self, op_type: str, data: Array, weights: Array) -> ir.Value:
        """Add an op on uint8 data and int8 weights, both dequantised with a scale of 1."""
        scale = np.float32(1)
        real_data = self.add("DequantizeLinear", self.input(data), scale, np.uint8(0), type=ir.DataType.FLOAT)
        real_weights = self.add("DequantizeLinear", weights, scale, np.int8(0), type=ir.DataType.FLOAT)
        return self.add(op_type, real_data, real_weights)

    def quantised(self, value: ir.Value, scale: float, zero: int) -> ir.Value:
        return self.add("QuantizeLinear", value, np.float32(scale), np.uint8(zero), type=ir.DataType.UINT8)

    def run(self, backend: Backend) -> Tensors:
        results = backend.open(self._model)(self._sample)
        return {name: array.astype(np.float64) for name, array in results.items()}


def probe_floats(backend: Backend, input_type: str) -> Probed[ComputeType]:
    """Find the compute type of a MatMul on one of the `FLOAT_INPUTS`: first its operands, then its accumulator."""
    dtype = FLOAT_INPUTS[input_type]
    products = _float_products(input_type)
    graph = _Graph()
    for name, (data, weights) in products.items():
        graph.output(name, graph.add("MatMul", graph.input(data), weights.astype(dtype)), _SIDE, _SIDE)
    try:
        got = graph.run(backend)
    except RunError as error:
        return _did_not_run(input_type, error)

    sums_stall = bool((got["sum"] == 2048).all())
    # An accumulator that narrow loses the small operands, whatever their format.
    telling = ("weights", "varied") if sums_stall else ("weights", "varied", "faint", "tiny")
    unit = _operand_format(input_type, {name: products[name] for name in telling if name in products}, got)
    if unit is None:
        return Probed(None, (input_type,), f"No known operand format explains its {input_type} results.")
    if unit.integer_limit:  # small terms vanish under its scale, which also leaves nothing subnormal
        return Probed(unit)

    unknown: tuple[str, ...] = ()
    if sums_stall:
        if (got["short sum"] < 700).any():
            note = f"Its {input_type} sums are coarser than float16's, which no compute type describes."
            return Probed(unit, (f"{input_type}.accumulator",), note)
        if unit.operands == "tf32":  # it differs from float16 only in its range, which the accumulator hides
            unit = BUILT_IN["float16"]
        unit = replace(unit, accumulator="float16")
        unknown = (f"{input_type}.block",)
    elif not (got["sum"] > 2056).all():
        unknown = (f"{input_type}.accumulator",)

    if unit.half_type == np.float16 or dtype is np.float16:
        unit = replace(unit, flush_subnormals=not got["subnormal18"].any())
    elif not sums_stall:  # or else the accumulator would lose float32's subnormals anyway
        unit = replace(unit, flush_subnormals=not got["subnormal130"].any())
    return Probed(unit, unknown)


def _float_products(input_type: str) -> _Products:
    dtype = FLOAT_INPUTS[input_type]
    eye = np.eye(_SIDE, dtype=np.float32)
    random = np.random.default_rng(0)
    varied = random.uniform(-1, 1, (_SIDE, _SIDE)) * np.exp2(random.integers(-8, 0, (_SIDE, _SIDE)))

    # A product with the identity shows the other operand as the unit saw it.
    products: _Products = {
        "varied": (varied.astype(dtype), eye),
        "faint": (np.where(eye, 1, varied * 2.0**-28).astype(dtype), eye),  # lost under an integer's scale
    }
    if dtype is not np.float16:
        products["tiny"] = ((varied * 2.0**-30).astype(dtype), eye)  # lost in float16, but not in TF32
    for exponent in (18, 130):  # subnormal in float16, and in float32
        products[f"subnormal{exponent}"] = ((eye * 2.0**-exponent).astype(dtype), eye * 2.0**12)
    products["weights"] = (eye.astype(dtype), varied.astype(dtype))

    ones = np.ones((_LONG, _SIDE))
    # float16 holds every partial sum of this one, and bfloat16 does not.
    products["short sum"] = (_rows_of_terms(first=256, rest=0.5).astype(dtype), ones)
    # Each later term is under half a float16 step of the first, alone or in a block of up to 32.
    products["sum"] = (_rows_of_terms(first=2048, rest=2.0**-6).astype(dtype), ones)
    return products


def _rows_of_terms(first: float, rest: float) -> Array:
    rows = np.full((_SIDE, _LONG), rest)
    rows[:, 0] = first
    return rows


def _operand_format(input_type: str, products: _Products, got: Tensors) -> ComputeType | None:
    """Return the first known format that explains the results of these products, trying the input's own first."""
    store = FloatFormat.of(FLOAT_INPUTS[input_type]).store

    def explains(unit: ComputeType, name: str) -> bool:
        data, weights = products[name]
        expected = store(unit.rounded(data) @ unit.rounded(weights)).astype(np.float64)
        return bool(np.isclose(got[name], expected, rtol=2.0**-20, atol=0).mean() > 0.99)

    for plain in (BUILT_IN[input_type], *_OPERAND_FORMATS):
        for unit in (plain, replace(plain, flush_subnormals=True)):
            if unit.takes(input_type) and all(explains(unit, name) for name in products):
                return unit
    return None


def probe_integers(backend: Backend) -> Probed[IntegerKernels]:
    """Find whether sums of uint8 x int8 products saturate, and which way ties go when a sum is requantised."""
    data = np.full((_SIDE, _SIDE), 255, np.uint8)
    weights = np.full((_SIDE, _SIDE), 127, np.int8)
    doubled_ties = np.tile(np.array([-5, -3, -1, 1, 3, 5, 0, 2], np.int8), _SIDE // 8)
    step = 2**13

    graph = _Graph()
    graph.output("full", graph.quantised(graph.integer_layer("MatMul", data, weights), step, 0), _SIDE, _SIDE)
    unfused = graph.integer_layer("Conv", data.reshape(1, _SIDE, 4, -1), weights[..., None, None])
    graph.output("unfused", unfused, 1, _SIDE, 4, _SIDE // 4)
    ties = graph.integer_layer("MatMul", np.eye(_SIDE, dtype=np.uint8), np.tile(doubled_ties, (_SIDE, 1)))
    graph.output("ties", graph.quantised(ties, 2, 128), _SIDE, _SIDE)
    try:
        got = graph.run(backend)
    except RunError as error:
        return _did_not_run(INTEGER_INPUT, error)

    exact_sum = 255 * 127 * _SIDE
    clipped_sum = 32767 * _SIDE // 2
    largest = int(got["full"].max())
    saturates = largest == round(clipped_sum / step)
    tie_rule = _tie_rule(doubled_ties / 2, got["ties"] - 128)
    unknown = []
    if not saturates and largest != round(exact_sum / step):
        unknown.append(f"{INTEGER_INPUT}.saturation")
    if tie_rule is None:
        unknown.append(f"{INTEGER_INPUT}.ties")
    unit = ComputeType(INTEGER_INPUT, saturation=saturates, ties=tie_rule or "even")
    conv_stayed_float = saturates and bool(got["unfused"].min() > clipped_sum)
    return Probed(IntegerKernels(unit, need_quantised_results=conv_stayed_float), tuple(unknown))


def _tie_rule(exact: Array, rounded: Array) -> str | None:
    by_rule = {
        "even": np.rint(exact),
        "up": np.floor(exact + 0.5),
        "down": np.ceil(exact - 0.5),
        "away": np.sign(exact) * np.floor(abs(exact) + 0.5),
        "zero": np.sign(exact) * np.ceil(abs(exact) - 0.5),
    }
    return next((name for name in TIES if (rounded == by_rule[name]).all()), None)


def probe_rounding(backend: Backend) -> Probed[bool]:
    """Find whether float16 is rounded between nodes: x * x / x at 300 then overflows, or saturates, on the way."""
    setting = "rounds_between_nodes"
    graph = _Graph()
    x = graph.input(np.full(_SIDE, 300, np.float16))
    graph.output("y", graph.add("Div", graph.add("Mul", x, x), x), _SIDE)
    try:
        y = graph.run(backend)["y"]
    except RunError as error:
        return _did_not_run(setting, error)
    if (y == 300).all():
        return Probed(False)
    if (y > 300).all() or np.allclose(y, 65504 / 300, rtol=0.01):
        return Probed(True)
    return Probed(None, (setting,))


def _did_not_run(setting: str, error: RunError) -> Probed[Any]:
    return Probed(None, (setting,), f"The probe for {setting} did not run. {error}", ran=False)
