"""For people who test kernels: emulated ops on arrays, and a comparison that knows what a compute type allows."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from lowcast.evaluate.error_bounds import Sums, allowed_error
from lowcast.formats.arrays import Array, is_float
from lowcast.formats.floats import spell
from lowcast.graph import edit
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.oracle.estimate import distance
from lowcast.support.errors import InputError, RunError
from lowcast.support.files import PathLike
from lowcast.targets import load_target
from lowcast.targets.compute import INPUT_TYPES, INTEGER_INPUT, ComputeType
from lowcast.targets.resolver import ComputeTypeResolver, ResolvedComputeType


def matmul(a: ArrayLike, b: ArrayLike, *, compute_type: str | None = None, target: PathLike = "generic") -> Array:
    """Compute `a @ b` as the compute type does. Floats keep their type, and 8-bit integers give int32."""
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
    """Compute ONNX's Conv or ConvTranspose, with their layouts, as the compute type does."""
    geometry = {"strides": strides, "pads": pads, "dilations": dilations, "group": groups}
    attributes = {name: value for name, value in geometry.items() if value is not None}
    arrays = [x, weight] if bias is None else [x, weight, bias]
    return _emulate("ConvTranspose" if transposed else "Conv", arrays, attributes, compute_type, target)


def _emulate(
    op_type: str, given: list[ArrayLike], attributes: dict[str, Any], asked: str | None, target: PathLike
) -> Array:
    """Run one op in the emulator. The first array is the model's input, and the others are its constants."""
    arrays = [np.asarray(each) for each in given]
    data, weights, *bias = arrays
    resolver = ComputeTypeResolver(load_target(target), asked).for_op(op_type)
    kind = _input_type(data, weights)
    _resolve_and_warn(resolver, kind)
    on_integers = kind == INTEGER_INPUT
    if op_type == "MatMul":
        _check_product(data, weights)
    if on_integers and (op_type == "ConvTranspose" or bias):
        raise InputError("An integer convolution takes no bias and cannot be transposed. Add the bias to its result.")

    x = ir.val("x", ir.DataType.from_numpy(data.dtype), ir.Shape(data.shape))
    model = ir.Model(ir.Graph([x], [], nodes=[], opset_imports={"": 22}, name=op_type), ir_version=10)
    add = edit.Editor(model).at_end(model.graph, "result")
    if on_integers:
        result = add(f"{op_type}Integer", x, weights, type=ir.DataType.INT32, **attributes)
    else:
        result = add(op_type, x, *(array.astype(data.dtype) for array in arrays[1:]), **attributes)
    model.graph.outputs.append(result)
    try:
        (found,) = Emulator(resolver.target, resolver).open(model)({"x": data}).values()
    except (RunError, ValueError) as error:
        shapes = " and ".join(str(list(array.shape)) for array in arrays)
        raise InputError(f"{op_type} does not take the shapes {shapes} with these settings. {error}") from error
    return found if on_integers else found.astype(data.dtype)


def _check_product(first: Array, second: Array) -> None:
    if not first.ndim or not second.ndim or first.shape[-1] != second.shape[-min(second.ndim, 2)]:
        raise InputError(f"Matrices of the shapes {list(first.shape)} and {list(second.shape)} cannot be multiplied.")


def _input_type(first: Array, second: Array) -> str:
    kinds = {INTEGER_INPUT if each.dtype == np.uint8 else each.dtype.name for each in (first, second)}
    if len(kinds) != 1 or not kinds <= {*INPUT_TYPES}:
        found = f"{first.dtype.name} and {second.dtype.name}"
        raise InputError(
            f"Both operands must be one of {', '.join(INPUT_TYPES)}, not {found}. Convert them with astype."
        )
    return kinds.pop()


def _resolve_and_warn(resolver: ComputeTypeResolver, kind: str) -> ResolvedComputeType:
    chosen = resolver.resolve(kind)
    for warning in chosen.warnings:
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
    got = np.asarray(actual)
    want = np.asarray(expected, np.float64)
    resolver = ComputeTypeResolver(load_target(target), compute_type)
    if not isinstance(compute_type, str | None):
        raise InputError(f"compute_type must be a name, such as 'tf32', not {compute_type!r}.")
    kind = _input_type_behind(got)
    chosen = resolver.resolve(kind, compute_type) if compute_type else _resolve_and_warn(resolver, kind)
    if (length is None) == (operands is None) or (length is not None and length < 1):
        raise InputError("Give either length, the number of products in each sum, or operands, the two of a matmul.")
    if got.shape != want.shape:
        raise AssertionError(f"The result has shape {list(got.shape)}, and {list(want.shape)} was expected.")
    if operands is None:
        sums = Sums(want, got.dtype, length or 1, None)
    else:
        first, second = (np.nan_to_num(np.asarray(each, np.float64), posinf=0, neginf=0) for each in operands)
        _check_product(first, second)
        sums = Sums(want, got.dtype, first.shape[-1], (first, second))

    allowed = np.zeros(want.shape) if kind == INTEGER_INPUT else allowed_error(chosen.type, sums)
    both_nan = np.isnan(want) & (got != got)
    errors = np.where(both_nan, 0, distance(want, got))
    wrong = errors > allowed
    if wrong.any():
        excess = np.where(wrong, errors / np.maximum(allowed, 1e-300), 0)
        at = np.unravel_index(excess.argmax(), want.shape)
        hint = "" if kind == INTEGER_INPUT else _hint(errors, sums, resolver.known)
        raise AssertionError(
            f"{wrong.sum():,} of {wrong.size:,} elements are off by more than {chosen.name} explains over "
            f"{sums.length:,} products. The worst is at {list(map(int, at))}: {got[at]:.7g} for {want[at]:.7g}, off by "
            f"{spell(errors[at])} where {spell(allowed[at])} is allowed.{hint}"
        )


def _input_type_behind(result: Array) -> str:
    """Return the type of the inputs that a matrix op with this result is taken to have had."""
    if not is_float(result.dtype):
        return INTEGER_INPUT
    return result.dtype.name if result.dtype.name in INPUT_TYPES else "float32"


def _hint(errors: Array, sums: Sums, known: Mapping[str, ComputeType]) -> str:
    """Name the most exact compute type that would explain the errors, if they look like rounding at all."""
    mean_bounds = {}
    for name, unit in known.items():
        if unit.has_byte_operands:  # so coarse that it would explain a real fault
            continue
        bound = allowed_error(unit, sums)
        if (errors <= bound).all():
            mean_bounds[name] = float(bound.mean())
    spread_evenly = (errors > errors.max() / 30).mean() > 0.25
    if mean_bounds and spread_evenly:
        return f" The errors are spread evenly, and {min(mean_bounds, key=mean_bounds.__getitem__)} would explain them."
    return " No compute type would explain such errors, so suspect the kernel."
