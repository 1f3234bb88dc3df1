"""Input and output processors: the nodes between what the device is given and what the model takes or gives.

Pulsar2 builds preprocessing into the compiled model. Here each input has a `Stage`, which adds the same steps as ONNX
nodes, and can also undo them in NumPy, so that the result can be measured on the calibration samples.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from lowcast.data.signature import Input, inputs_of, spell_shape
from lowcast.extensions.pulsar2.binding import by_tensor
from lowcast.extensions.pulsar2.schema import Config, InputConfig, InputProcessor, OutputProcessor
from lowcast.extensions.pulsar2.yuv import YUV_FORMATS, Frame
from lowcast.formats.arrays import Array, is_float
from lowcast.graph import edit, walk
from lowcast.graph.edit import Cursor, int64
from lowcast.graph.opset import at_opset
from lowcast.graph.qdq import grid_of, is_dequantiser
from lowcast.graph.walk import name_of
from lowcast.support.errors import InputError

_TYPES = {
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"S{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32)},
}


class NotedModel(NamedTuple):
    """A changed model, and what its user should know about the change."""

    model: ir.Model
    notes: list[str]


class _Normalisation(NamedTuple):
    mean: Array
    std: Array

    @property
    def has_effect(self) -> bool:
        return bool(self.mean.any() or (self.std != 1).any())


def per_channel(numbers: Sequence[float], default: float, channels: int | str, field: str) -> Array:
    """Check a config's mean, whose `default` is 0, or its std, whose `default` is 1, and return it as a vector.

    The vector has one element if all the channels agree.
    """
    if len(numbers) > 1 and isinstance(channels, int) and len(numbers) != channels and set(numbers) != {default}:
        raise InputError(
            f"{field} has {len(numbers)} values, but the input has {channels} channels. If its channels are on "
            "another axis, change tensor_layout in input_processors."
        )
    if default and 0 in numbers:
        raise InputError(f"{field} holds 0, which nothing can be divided by.")
    if len(set(numbers)) > 1:
        return np.array(numbers, np.float32)
    return np.array([numbers[0] if numbers else default], np.float32)


@dataclass(frozen=True)
class Stage:
    """One input's way from the device to the model: dequantise, convert colours, transpose, crop, pad, normalise.

    As in the config's src_ fields, the "source" is the tensor that the device is given.
    """

    port: Input
    entry: InputProcessor
    calibration: InputConfig | None

    @property
    def channel_axis(self) -> int:
        return len(self._shape) - 1 if self.entry.tensor_layout == "NHWC" else min(1, len(self._shape) - 1)

    @property
    def fixed_batch(self) -> int:
        """The model's batch size, or 1 if that is open."""
        return self._shape[0] if self._shape and isinstance(self._shape[0], int) else 1

    @property
    def colours(self) -> str:
        """The channels that the model expects: "RGB", "BGR" or "GRAY"."""
        if self.entry.tensor_format != "AutoColorSpace":
            return self.entry.tensor_format
        return "GRAY" if self._shape[self.channel_axis] == 1 else "BGR"

    @property
    def loses_detail(self) -> bool:
        """Whether no source can give the model just any input, since part of it is padding or shares its colour."""
        return self._is_yuv or any(self.entry.padding)

    def image_size(self, shape: Sequence[int | str] | None = None) -> tuple[int, int]:
        """Return the height and the width of the model's input, or of another shape in its layout."""
        shape = self._shape if shape is None else shape
        where = f"'{self.port.name}' is {self.port}"
        if len(shape) != 4 or shape[self.channel_axis] != (1 if self.colours == "GRAY" else 3):
            raise InputError(
                f"{where}, which is not an image in {self.entry.tensor_layout}. Set calibration_format, or "
                "tensor_layout and tensor_format in input_processors."
            )
        height, width = (size for axis, size in enumerate(shape) if axis not in (0, self.channel_axis))
        if isinstance(height, str) or isinstance(width, str):
            raise InputError(f"{where}, so the size of its images is not known. Set input_shapes.")
        return height, width

    def attach(self, editor: edit.Editor, value: ir.Value) -> None:
        """Give the graph's input the source's type and shape, and put the processor between it and its readers."""
        readers = list(value.uses())
        model_type = value.dtype
        assert model_type is not None
        add = editor.after(value)
        edit.set_type(value, ir.DataType.from_numpy(self._source_type))
        value.shape = value.shape and ir.Shape(self._source_shape(list(value.shape)))
        working_type = ir.DataType.FLOAT if self._computes else model_type
        result = value if value.dtype == working_type else add.cast(value, working_type)
        result = self._add_steps(add, result)
        if result.dtype != model_type:
            result = add.cast(result, model_type)
        for node, index in readers:
            node.replace_input_with(index, result)

    def source_of(self, array: Array) -> Array:
        """Undo the steps: return what the device must be given for the model to get this, as nearly as can be."""
        if self._computes:
            array = array * self._normalisation.std + self._normalisation.mean
        if self._margins.any():
            array = np.pad(array, self._margins.clip(min=0), "edge")  # what slicing will take off
            padding = (-self._margins).clip(min=0)
            array = array[tuple(slice(before, -after or None) for before, after in padding)]
        if self._order:
            array = array.transpose(np.argsort(self._order))
        if self._frame is not None:
            array = self._frame.from_colours(array)
        if self._computes:
            array = array / self._scale + self._zero_point
        if not is_float(self._source_type) and is_float(array.dtype):
            bounds = np.iinfo(self._source_type)
            array = np.rint(array).clip(bounds.min, bounds.max)
        return array.astype(self._source_type)

    def notes(self) -> Iterator[str]:
        """Say how the input has changed, and which of the entry's fields have no effect on it."""
        name = self.port.name
        entry = self.entry
        normalises = self._normalisation.has_effect
        if self._source_type != self.port.dtype or self._order or self._margins.any():
            shape = spell_shape(tuple(self._source_shape(list(self._shape))))
            yield f"The result takes '{name}' as {self._source_type.name}{shape}."
        if not entry.src_dtype and self.port.dtype != np.float32:
            yield f"'{name}' has no src_dtype, so it stays {self.port.dtype.name}. The manual's default is FP32."
        if entry.src_layout != entry.tensor_layout and len(self._shape) != 4:
            yield f"src_layout has no effect on '{name}': layouts order four axes, and it is {self.port}."
        if normalises:
            whence = "" if entry.mean or entry.std else ", from the calibration's; a mean of 0 and a std of 1 undo that"
            yield f"The mean and std of '{name}' are built into the model{whence}."
        if {entry.src_format, entry.tensor_format} == {"RGB", "BGR"}:
            yield f"As in Pulsar2, no channels are swapped: give '{name}' as {entry.tensor_format}."
        if entry.src_format in ("GRAY", "RAW") and entry.src_format != entry.tensor_format:
            yield f"src_format {entry.src_format} has no effect: '{name}' keeps the model's channels."
        if entry.zeropoint and not entry.scale:
            yield f"As in Pulsar2, the zeropoint of '{name}' has no effect without a scale."
        if self._frame is not None and entry.csc_mat and entry.csc_mode != "Matrix":
            yield f"csc_mat has no effect on '{name}', since its csc_mode is not Matrix."
        if self._frame is None and (entry.csc_mode != "NoCSC" or entry.csc_mat):
            yield f"csc_mode and csc_mat have no effect on '{name}', since its src_format is not YUV."

    def _add_steps(self, add: Cursor, value: ir.Value) -> ir.Value:
        entry = self.entry
        if self._zero_point:
            value = add("Sub", value, np.float32(self._zero_point))
        if self._scale != 1:
            value = add("Mul", value, np.float32(self._scale))
        if self._frame is not None:
            value = self._frame.to_colours(add, value)
        if self._order:
            value = add("Transpose", value, perm=self._order)
        # Both slicing and padding hold a size for the start and one for the end of each axis in turn.
        if any(entry.slicing):
            ends = [-size or np.iinfo(np.int64).max for size in entry.slicing[1::2]]
            value = add("Slice", value, int64(*entry.slicing[::2]), int64(*ends))
        if any(entry.padding) and value.dtype is not None:
            fill = np.array(entry.padding_constant_value, value.dtype.numpy())
            value = add("Pad", value, int64(*entry.padding[::2], *entry.padding[1::2]), fill)
        mean, std = self._normalisation
        if mean.any():
            value = add("Sub", value, mean)
        if (std != 1).any():
            value = add("Div", value, std)
        return value

    @property
    def _shape(self) -> tuple[int | str, ...]:
        return self.port.shape or ()

    @property
    def _source_type(self) -> np.dtype[Any]:
        return np.dtype(_TYPES[self.entry.src_dtype]) if self.entry.src_dtype else self.port.dtype

    @property
    def _scale(self) -> float:
        return self.entry.scale or 1

    @property
    def _zero_point(self) -> int:
        return self.entry.zeropoint if self.entry.scale else 0

    @property
    def _computes(self) -> bool:
        """Whether any step does arithmetic, and so needs float32. The others only move data."""
        return self._normalisation.has_effect or self._scale != 1 or self._zero_point != 0 or self._frame is not None

    @property
    def _is_yuv(self) -> bool:
        return self.entry.src_format in YUV_FORMATS

    @property
    def _order(self) -> list[int]:
        """The permutation from the source's layout to the model's; empty if there is none."""
        layout = "NHWC" if self._is_yuv else self.entry.src_layout
        differ = len(self._shape) == 4 and layout != self.entry.tensor_layout
        return [layout.index(axis) for axis in self.entry.tensor_layout] if differ else []

    @cached_property
    def _normalisation(self) -> _Normalisation:
        """The entry's mean and std, or else the calibration's, shaped to broadcast against the model's input."""
        means = self.entry.mean
        stds = self.entry.std
        if self.calibration is not None:
            means = means or self.calibration.calibration_mean
            stds = stds or self.calibration.calibration_std
        channels = self._shape[self.channel_axis] if self._shape else 1
        along_channels = (-1, *[1] * (len(self._shape) - 1 - self.channel_axis))
        normalisation = _Normalisation(
            per_channel(means, 0, channels, "The mean").reshape(along_channels),
            per_channel(stds, 1, channels, "The std").reshape(along_channels),
        )
        if normalisation.has_effect and not is_float(self.port.dtype):
            raise InputError(f"'{self.port.name}' is {self.port}, which cannot be normalised. Leave out mean and std.")
        return normalisation

    @cached_property
    def _margins(self) -> Array:
        """How much longer the source is than the model's input, at the start and the end of each axis."""
        for field, sizes in (("slicing", self.entry.slicing), ("padding", self.entry.padding)):
            if sizes and (len(sizes) != 2 * len(self._shape) or min(sizes) < 0):
                raise InputError(f"{field} needs a start and an end, from 0 up, for each axis of {self.port}.")
        nothing = (0,) * 2 * len(self._shape)
        return np.subtract(self.entry.slicing or nothing, self.entry.padding or nothing).reshape(-1, 2)

    @cached_property
    def _frame(self) -> Frame | None:
        if not self._is_yuv:
            return None
        return Frame(self.entry, self.colours, self.image_size(self._with_margins(self._shape)))

    def _with_margins(self, shape: Sequence[Any]) -> list[Any]:
        """Return the shape before slicing and padding. An open axis that they change loses its name."""
        grown = []
        for size, extra in zip(shape, self._margins.sum(1).tolist(), strict=True):
            if not isinstance(size, int):
                grown.append("?" if extra else size)
            elif size + extra < 1:
                raise InputError(f"padding leaves nothing of '{self.port.name}', which is {self.port}.")
            else:
                grown.append(size + extra)
        return grown

    def _source_shape(self, model_shape: list[Any]) -> list[Any]:
        shape = self._with_margins(model_shape)
        if self._order:
            shape = [shape[axis] for axis in np.argsort(self._order)]
        return shape if self._frame is None else [shape[0], *self._frame.shape]


def stages_of(model: ir.Model, config: Config) -> dict[str, Stage]:
    """Return a stage for each of the model's inputs. One that the config does not mention does nothing."""
    ports = {each.name: each for each in inputs_of(model)}
    entries = by_tensor(config.input_processors, ports, "input_processors", "input")
    sets = by_tensor(config.quant.input_configs, ports, "quant.input_configs", "input")
    for name, entry in entries.items():
        if entry.src_extra_shapes and entry.src_format in YUV_FORMATS:
            raise InputError(
                f"A YUV frame has one size here, so '{name}' cannot take src_extra_shapes. Build each size."
            )
    return {name: Stage(port, entries.get(name, InputProcessor()), sets.get(name)) for name, port in ports.items()}


def output_entries(model: ir.Model, config: Config) -> dict[str, OutputProcessor]:
    """Return the checked processor of each output that has one."""
    outputs = {name_of(value): value for value in model.graph.outputs}
    entries = by_tensor(config.output_processors, outputs, "output_processors", "output")
    for name, entry in entries.items():
        if entry.dst_perm and sorted(entry.dst_perm) != list(range(len(outputs[name].shape or entry.dst_perm))):
            raise InputError(f"dst_perm {list(entry.dst_perm)} is no order of the axes of '{name}'. Name each once.")
    return entries


def with_processors(model: ir.Model, stages: Mapping[str, Stage], outputs: Mapping[str, OutputProcessor]) -> ir.Model:
    """Return a copy with the processors attached, except that its outputs stay in float, to be measured."""
    model = at_opset(model, 13)
    editor = edit.Editor(model)
    for value in model.graph.inputs:
        stages[name_of(value)].attach(editor, value)
    for value in list(model.graph.outputs):
        if (entry := outputs.get(name_of(value))) is not None and entry.dst_perm:
            result = editor.follow_output(value, "unmoved", partial(_transposed, value, entry.dst_perm))
            result.shape = value.shape and ir.Shape([value.shape[axis] for axis in entry.dst_perm])
    return model


def with_integer_outputs(model: ir.Model, outputs: Mapping[str, OutputProcessor]) -> NotedModel:
    """Return a copy in which each output that is to be U8 skips its DequantizeLinear."""
    model = model.clone()
    editor = edit.Editor(model)
    notes = []
    for value in list(model.graph.outputs):
        name = name_of(value)
        entry = outputs.get(name)
        if entry is None or entry.output_dtype != "U8":
            continue
        last = value.producer()
        if last is not None and entry.dst_perm:  # look behind the processor's Transpose
            last = walk.inputs_of(last)[0].producer()
        grid = grid_of(last) if is_dequantiser(last) else None
        if last is None or grid is None or grid.dtype != np.uint8 or grid.axis is not None:
            raise InputError(f"output_dtype is U8, but '{name}' is not computed in U8. Change its layer_configs.")
        editor.follow_output(value, "float", partial(_stored, last, entry.dst_perm))
        notes.append(f"'{name}' is uint8, with scale {grid.scale.item():.9g} and zero point {grid.zero.item()}.")
    edit.prune(model.graph)
    return NotedModel(model, notes)


def _stored(dequantiser: ir.Node, order: Sequence[int], add: Cursor) -> ir.Value:
    integers = walk.inputs_of(dequantiser)[0]
    return _transposed(integers, order, add) if order else add("Identity", integers)


def _transposed(value: ir.Value, order: Sequence[int], add: Cursor) -> ir.Value:
    return add("Transpose", value, perm=list(order))
