"""What a model takes, and whether a sample fits it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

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


def spell_shape(shape: tuple[int | str, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def declared_shape(value: ir.Value) -> tuple[int | str, ...] | None:
    if value.shape is None:
        return None
    return tuple((size if size >= 0 else "?") if isinstance(size, int) else size.value or "?" for size in value.shape)


def inputs_of(model: ir.Model) -> list[Input]:
    found = []
    for value in model.graph.inputs:
        if not isinstance(value.type, ir.TensorType) or not value.dtype:
            raise InputError(f"The model's input '{value.name}' is not a tensor, and lowcast can feed only tensors.")
        found.append(Input(name_of(value), value.dtype.numpy(), declared_shape(value)))
    return found


def fit(sample: Tensors, inputs: list[Input], label: str) -> Iterator[Tensors]:
    """The sample as the model takes it; several, if they were stacked along a first axis."""
    if len(inputs) == len(sample) == 1 and next(iter(sample)) in ("", "arr_0"):  # NumPy's name for an unnamed array
        sample = {inputs[0].name: next(iter(sample.values()))}
    for wanted in inputs:
        if wanted.name in sample:
            continue
        if "" in sample:
            names = ", ".join(each.name for each in inputs)
            raise InputError(f"{label} is one array, but the model takes {names}. Use an .npz or a dict of them all.")
        held = ", ".join(sample) or "nothing"
        spare = sample.keys() - {each.name for each in inputs}
        hint = did_you_mean(wanted.name, spare).replace("Did you mean", "Is it") or " Save it under that name."
        raise InputError(f"{label} has no input '{wanted.name}' ({wanted}); it holds {held}.{hint}")
    arrays = {wanted.name: _convert(sample[wanted.name], wanted, label) for wanted in inputs}
    misfits = [wanted for wanted in inputs if not wanted.takes(arrays[wanted.name].shape)]
    if not misfits:
        yield arrays
    elif (rows := _unstack(arrays, inputs)) is not None:
        yield from rows
    elif all(wanted.takes((1, *arrays[wanted.name].shape)) for wanted in misfits):  # saved without the batch axis
        yield arrays | {wanted.name: arrays[wanted.name][None] for wanted in misfits}
    else:
        misfit, shape = misfits[0], arrays[misfits[0].name].shape
        raise InputError(
            f"{label}: input '{misfit.name}' has shape {spell_shape(shape)}, but the model expects {misfit}."
            + _layout_hint(shape, misfit)
        )


def _unstack(arrays: Tensors, inputs: list[Input]) -> Iterator[Tensors] | None:
    """Each array may have a new first axis, or be batches that were joined along their own. One scalar serves all."""
    shared = {wanted.name: arrays[wanted.name] for wanted in inputs if wanted.shape == arrays[wanted.name].shape == ()}
    stacks = {}
    for wanted in (wanted for wanted in inputs if wanted.name not in shared):
        array = arrays[wanted.name]
        batch = wanted.shape[0] if wanted.shape and isinstance(wanted.shape[0], int) else 1
        if array.ndim and wanted.takes(array.shape[1:]):
            stacks[wanted.name] = array
        elif array.ndim and batch and not len(array) % batch and wanted.takes((batch, *array.shape[1:])):
            stacks[wanted.name] = array.reshape(len(array) // batch, batch, *array.shape[1:])
        else:
            return None
    counts = set(map(len, stacks.values()))
    if len(counts) != 1 or not any(stack.size for stack in stacks.values()):
        return None
    return (shared | {name: np.asarray(stack[row]) for name, stack in stacks.items()} for row in range(counts.pop()))


def _layout_hint(shape: tuple[int, ...], wanted: Input) -> str:
    if len(shape) in (3, 4):
        batch, (a, b, c) = shape[:-3] or (1,), shape[-3:]
        for moved, theirs, ours in (((c, a, b), "last", "first"), ((b, c, a), "first", "last")):
            if wanted.takes((*batch, *moved)) or wanted.takes((1, *moved)):
                return f" It seems to have its channels {theirs}, where the model has them {ours}. Transpose it."
    return ""


def _convert(array: Array, wanted: Input, label: str) -> Array:
    where = f"{label}: input '{wanted.name}'"
    if (families := {_family(array.dtype), _family(wanted.dtype)}) != {"integer", "b"} and len(families) > 1:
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
    return "integer" if "int" in dtype.name else "text" if dtype.kind in "OSU" else dtype.kind
