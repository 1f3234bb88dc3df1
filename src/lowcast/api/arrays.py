"""For people who test kernels: emulated ops on arrays, and a comparison that knows what a compute type allows."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from lowcast.formats.arrays import Array, is_float
from lowcast.formats.floats import FLOAT16, FLOAT32, FloatFormat, spell
from lowcast.graph import edit
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.oracle.estimate import distance
from lowcast.support.errors import InputError, RunError
from lowcast.support.files import PathLike
from lowcast.targets import load_target
from lowcast.targets.compute import INPUT_TYPES, INTEGER_LIMITS, SIGNIFICANT_BITS, ComputeType
from lowcast.targets.resolver import ComputeTypeResolver, ResolvedComputeType

_SIGMAS = 6.0
_OUTSIZED = 100.0  # times the median
_USUAL_CREST = 5.0  # an operand's peak over its root mean square


def matmul(a: ArrayLike, b: ArrayLike, *, compute_type: str | None = None, target: PathLike = "generic") -> Array:
    """`a @ b` as the compute type gives it. Floats keep their type, and 8-bit integers give int32."""
    return _emulate("MatMul", [a, b], {}, compute_type, target)


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    groups: int = 1,
    transposed: bool = False,
    compute_type: str | None = None,
    target: PathLike = "generic",
) -> Array:
    """ONNX's Conv or ConvTranspose, with their layouts, as the compute type gives it."""
    geometry = {"strides": strides, "pads": pads, "dilations": dilations, "group": groups}
    attributes = {name: value for name, value in geometry.items() if value is not None}
    arrays = [x, weight, *([] if bias is None else [bias])]
    return _emulate("ConvTranspose" if transposed else "Conv", arrays, attributes, compute_type, target)


def _emulate(
    op_type: str, given: list[ArrayLike], attributes: dict[str, Any], asked: str | None, target: PathLike
) -> Array:
    arrays, resolver = [np.asarray(each) for each in given], ComputeTypeResolver(load_target(target), asked)
    kind = _input_type(arrays[0], arrays[1])
    _chosen(resolver, kind)
    if op_type == "MatMul":
        _check_product(*arrays)
    if kind == "int8" and (op_type == "ConvTranspose" or len(arrays) > 2):
        raise InputError("An integer convolution takes no bias and cannot be transposed. Add the bias to its result.")
    dtype = ir.DataType.from_numpy(arrays[0].dtype)
    x = ir.val("x", dtype, ir.Shape(arrays[0].shape))
    model = ir.Model(ir.Graph([x], [], nodes=[], opset_imports={"": 22}, name=op_type), ir_version=10)
    add = edit.Editor(model).at_end(model.graph, "result")
    if kind == "int8":
        result = add(f"{op_type}Integer", x, arrays[1], type=ir.DataType.INT32, **attributes)
    else:
        result = add(op_type, x, *(array.astype(arrays[0].dtype) for array in arrays[1:]), **attributes)
    model.graph.outputs.append(result)
    try:
        (found,) = Emulator(resolver.target, resolver).open(model)({"x": arrays[0]}).values()
    except (RunError, ValueError) as error:
        shapes = " and ".join(str(list(array.shape)) for array in arrays)
        raise InputError(f"{op_type} does not take the shapes {shapes} with these settings. {error}") from error
    return found if kind == "int8" else found.astype(arrays[0].dtype)


def _check_product(first: Array, second: Array) -> None:
    if not first.ndim or not second.ndim or first.shape[-1] != second.shape[-min(second.ndim, 2)]:
        raise InputError(f"Matrices of the shapes {list(first.shape)} and {list(second.shape)} cannot be multiplied.")


def _input_type(first: Array, second: Array) -> str:
    kinds = {each.dtype.name.replace("uint8", "int8") for each in (first, second)}
    if len(kinds) != 1 or not kinds <= {*INPUT_TYPES}:
        found = f"{first.dtype.name} and {second.dtype.name}"
        raise InputError(
            f"Both operands must be one of {', '.join(INPUT_TYPES)}, not {found}. Convert them with astype."
        )
    return kinds.pop()


def _chosen(resolver: ComputeTypeResolver, kind: str) -> ResolvedComputeType:
    chosen = resolver.resolve(kind)
    for warning in resolver.warnings:
        warnings.warn(warning, stacklevel=4)
    return chosen


def assert_close(
    actual: ArrayLike,
    expected: ArrayLike,
    *,
    compute_type: str | None = None,
    length: int | None = None,
    operands: tuple[ArrayLike, ArrayLike] | None = None,
    target: PathLike = "generic",
) -> None:
    """Raise AssertionError unless `actual` differs from the exact result only as much as its compute type explains.

    Give the number of products in each sum as `length`, or a matmul's two `operands`. Those give each element a bound
    of its own; without them, all products are taken to be of about one size. The guard does not override the argument
    here, since it is usually around the baseline.
    """
    got, want, resolver = (
        np.asarray(actual),
        np.asarray(expected, np.float64),
        ComputeTypeResolver(load_target(target), compute_type),
    )
    kind = got.dtype.name if got.dtype.name in INPUT_TYPES else "float32" if is_float(got.dtype) else "int8"
    if not isinstance(compute_type, str | None):
        raise InputError(f"compute_type must be a name, such as 'tf32', not {compute_type!r}.")
    name = resolver.resolve(kind, compute_type).name if compute_type else _chosen(resolver, kind).name
    if (length is None) == (operands is None) or (length is not None and length < 1):
        raise InputError("Give either length, the number of products in each sum, or operands, the two of a matmul.")
    if got.shape != want.shape:
        raise AssertionError(f"The result has shape {list(got.shape)}, and {list(want.shape)} was expected.")
    pair = None
    if operands is not None:
        first, second = (np.nan_to_num(np.asarray(each, np.float64), posinf=0, neginf=0) for each in operands)
        _check_product(first, second)
        pair = first, second
    length = pair[0].shape[-1] if pair is not None else length or 1
    allowed = (
        np.zeros(want.shape) if kind == "int8" else _allowance(resolver.known[name], want, length, pair, got.dtype)
    )
    errors = np.where(np.isnan(want) & (got != got), 0, distance(want, got))
    if (wrong := errors > allowed).any():
        at = np.unravel_index(np.where(wrong, errors / np.maximum(allowed, 1e-300), 0).argmax(), want.shape)
        hint = _hint(errors, want, length, pair, got.dtype, resolver)
        raise AssertionError(
            f"{wrong.sum():,} of {wrong.size:,} elements are off by more than {name} explains over {length:,} "
            f"products. The worst is at {list(map(int, at))}: {got[at]:.7g} for {want[at]:.7g}, off by "
            f"{spell(errors[at])} where {spell(allowed[at])} is allowed.{hint}"
        )


def _allowance(unit: ComputeType, want: Array, length: int, pair: tuple[Array, Array] | None, dtype: Any) -> Array:
    """Six standard deviations of the independent roundings, plus those that all lean one way."""
    size = np.nan_to_num(np.abs(want), posinf=0)
    # The root of the sum of the products' squares, which is a result's usual size when their signs vary.
    spread = np.sqrt(pair[0] ** 2 @ pair[1] ** 2) if pair else _usual_size(size)
    leaning = FloatFormat.of(dtype).roundoff * size
    if limit := INTEGER_LIMITS.get(unit.operands):
        if pair is None:
            operand = spread * _USUAL_CREST / limit / math.sqrt(6)
        else:
            peaks = [np.abs(each).max(initial=0) for each in pair]
            energy = peaks[0] ** 2 * (np.ones_like(pair[0]) @ pair[1] ** 2) + peaks[1] ** 2 * (
                pair[0] ** 2 @ np.ones_like(pair[1])
            )
            operand = np.sqrt(energy / 12) / limit
    else:
        roundoff = 2.0 ** -SIGNIFICANT_BITS[unit.operands]
        operand = spread * roundoff * 0.7
        if pair is not None:  # below the normal numbers, a step no longer shrinks
            energy = np.ones_like(pair[0]) @ pair[1] ** 2 + pair[0] ** 2 @ np.ones_like(pair[1])
            operand = operand + np.sqrt(energy / 3) * unit.smallest_normal * (1 if unit.flush_subnormals else roundoff)
        leaning = leaning + size * roundoff * (4 if unit.rounding == "truncate" else 1)
    reached = np.maximum(spread, size)  # by the partial sums
    if pair is not None and unit.accumulator == "wide":
        reached = np.maximum(reached, np.abs(pair[0]) @ np.abs(pair[1]) / 4)
    if narrow := unit.accumulator == "float16":  # a long sum of one sign drops its small terms
        leaning = leaning + size * min((length / unit.block * FLOAT16.roundoff) ** 2 / 8, 1)
    partial = (FLOAT16 if narrow else FLOAT32).roundoff * math.sqrt(length / unit.block) * 0.4 * reached
    tiniest = max(FloatFormat.of(dtype).smallest_normal * FloatFormat.of(dtype).roundoff, FLOAT32.smallest_normal)
    return np.broadcast_to(_SIGMAS * np.hypot(operand, partial) + leaning + tiniest, want.shape)


def _usual_size(sizes: Array) -> Array:
    """The root mean square, leaving out elements such as masks, which keep their own size."""
    outsized = sizes > _OUTSIZED * (np.median(sizes[sizes > 0]) if sizes.any() else 0)
    return np.where(outsized, sizes, np.sqrt((sizes[~outsized] ** 2).sum() / max((~outsized).sum(), 1)))


def _hint(
    errors: Array, want: Array, length: int, pair: tuple[Array, Array] | None, dtype: Any, resolver: ComputeTypeResolver
) -> str:
    if not is_float(dtype):
        return ""
    fitting = {
        name: float(bound.mean())
        for name, unit in resolver.known.items()
        if unit.operands != "int8" and (errors <= (bound := _allowance(unit, want, length, pair, dtype))).all()
    }
    if fitting and (errors > errors.max() / 30).mean() > 0.25:
        return f" The errors are spread evenly, and {min(fitting, key=fitting.__getitem__)} would explain them."
    return " No compute type would explain such errors, so suspect the kernel."
