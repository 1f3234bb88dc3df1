"""What a model takes, and how a sample is made to fit it.

A sample may differ from the model's inputs only in ways that have one reading: another type of the same family, a
missing batch axis, or several samples stacked along a first axis. Anything else is refused.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from lowcast.data.readers import UNNAMED
from lowcast.formats.arrays import Array, Tensors, is_float
from lowcast.graph.walk import name_of
from lowcast.support.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None
    """Sizes, or names for those left open. None if even the rank is open."""

    def __str__(self) -> str:
        return f"{self.dtype.name}{'' if self.shape is None else spell_shape(self.shape)}"

    def takes(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            isinstance(wanted, str) or wanted == size for wanted, size in zip(self.shape, shape, strict=True)
        )


class Decoded(NamedTuple):
    """An array that was read from a file for one input, with notes on what had to be assumed."""

    array: Array
    notes: tuple[str, ...] = ()


def spell_shape(shape: tuple[int | str, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def declared_shape(value: ir.Value) -> tuple[int | str, ...] | None:
    if value.shape is None:
        return None
    return tuple(map(_size_or_name, value.shape))


def _size_or_name(dimension: int | ir.SymbolicDim) -> int | str:
    if isinstance(dimension, int):
        return dimension if dimension >= 0 else "?"
    return dimension.value or "?"


def inputs_of(model: ir.Model) -> list[Input]:
    found = []
    for value in model.graph.inputs:
        if not isinstance(value.type, ir.TensorType) or not value.dtype:
            raise InputError(f"The model's input '{value.name}' is not a tensor, and lowcast can feed only tensors.")
        found.append(Input(name_of(value), value.dtype.numpy(), declared_shape(value)))
    return found


def fit(sample: Tensors, inputs: list[Input], label: str) -> Iterator[Tensors]:
    """Yield the sample as the model takes it, or several samples if they were stacked along a first axis."""
    if len(inputs) == len(sample) == 1 and next(iter(sample)) in UNNAMED:
        sample = {inputs[0].name: next(iter(sample.values()))}
    _check_names(sample, inputs, label)
    arrays = {wanted.name: _convert(sample[wanted.name], wanted, label) for wanted in inputs}
    misfits = [wanted for wanted in inputs if not wanted.takes(arrays[wanted.name].shape)]
    if not misfits:
        yield arrays
    elif (rows := _unstack(arrays, inputs)) is not None:
        yield from rows
    elif all(wanted.takes((1, *arrays[wanted.name].shape)) for wanted in misfits):  # saved without the batch axis
        yield arrays | {wanted.name: arrays[wanted.name][None] for wanted in misfits}
    else:
        misfit = misfits[0]
        shape = arrays[misfit.name].shape
        raise InputError(
            f"{label}: input '{misfit.name}' has shape {spell_shape(shape)}, but the model expects {misfit}."
            + _layout_hint(shape, misfit)
        )


def _check_names(sample: Tensors, inputs: list[Input], label: str) -> None:
    names = [wanted.name for wanted in inputs]
    missing = next((wanted for wanted in inputs if wanted.name not in sample), None)
    if missing is None:
        return
    if "" in sample:
        raise InputError(
            f"{label} is one array, but the model takes {', '.join(names)}. Use an .npz or a dict of them all."
        )
    suggestion = did_you_mean(missing.name, sample.keys() - names).replace("Did you mean", "Is it")
    raise InputError(
        f"{label} has no input '{missing.name}' ({missing}); it holds {', '.join(sample) or 'nothing'}."
        + (suggestion or f" Save it under that name. If an output feeds it, give --state {missing.name}=OUTPUT.")
    )


def _unstack(arrays: Tensors, inputs: list[Input]) -> Iterator[Tensors] | None:
    """Split stacked samples, or return None if the arrays are no stacks of one length. One scalar serves them all."""
    scalars = {}
    stacks = {}
    for wanted in inputs:
        array = arrays[wanted.name]
        if wanted.shape == array.shape == ():
            scalars[wanted.name] = array
        elif (stack := _as_stack(array, wanted)) is not None:
            stacks[wanted.name] = stack
        else:
            return None
    counts = set(map(len, stacks.values()))
    if len(counts) != 1 or not any(stack.size for stack in stacks.values()):
        return None
    return (scalars | {name: np.asarray(stack[row]) for name, stack in stacks.items()} for row in range(counts.pop()))


def _as_stack(array: Array, wanted: Input) -> Array | None:
    """Give the array a first axis that counts samples. It may have one, or be batches joined along their own."""
    if array.ndim == 0:
        return None
    if wanted.takes(array.shape[1:]):
        return array
    batch = wanted.shape[0] if wanted.shape and isinstance(wanted.shape[0], int) else 1
    if batch and len(array) % batch == 0 and wanted.takes((batch, *array.shape[1:])):
        return array.reshape(len(array) // batch, batch, *array.shape[1:])
    return None


def _layout_hint(shape: tuple[int, ...], wanted: Input) -> str:
    """Return a sentence, with a leading space, if the array is an image that would fit with its channels moved."""
    if len(shape) not in (3, 4):
        return ""
    *batch, first, middle, last = shape

    def fits(*image: int) -> bool:
        return wanted.takes((*batch, *image)) or wanted.takes((1, *image))

    if fits(last, first, middle):
        return " It seems to have its channels last, where the model has them first. Transpose it."
    if fits(middle, last, first):
        return " It seems to have its channels first, where the model has them last. Transpose it."
    return ""


def _convert(array: Array, wanted: Input, label: str) -> Array:
    where = f"{label}: input '{wanted.name}'"
    families = {_family(array.dtype), _family(wanted.dtype)}
    if len(families) > 1 and families != {"integer", "boolean"}:
        raise InputError(f"{where} is {array.dtype.name}, but the model expects {wanted}. Convert it with astype.")
    if is_float(array.dtype):
        if np.isnan(array).any():
            raise InputError(f"{where} holds NaN. Fix or remove the sample.")
        # A value beyond a narrow input's range is the model's fault, not the sample's, so it overflows as it would.
        with np.errstate(over="ignore"):
            return array.astype(wanted.dtype, copy=False)
    converted = array.astype(wanted.dtype, copy=False)
    if not np.array_equal(converted, array):
        raise InputError(f"{where} has values that do not fit {wanted}. Fix or remove the sample.")
    return converted


def _family(dtype: np.dtype[Any]) -> str:
    if is_float(dtype):
        return "float"
    if "int" in dtype.name:
        return "integer"
    if dtype.kind in "OSU":
        return "text"
    return "boolean" if dtype.kind == "b" else dtype.kind
