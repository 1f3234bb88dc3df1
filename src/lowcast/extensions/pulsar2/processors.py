"""Input and output processors: nodes between what the device is given and what the model takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.data.signature import Input, inputs_of, spell_shape
from lowcast.extensions.pulsar2.binding import by_tensor
from lowcast.extensions.pulsar2.schema import Config, InputConfig, InputProcessor, OutputProcessor
from lowcast.extensions.pulsar2.yuv import PACKED, SEMI_PLANAR, Frame
from lowcast.formats.arrays import Array, is_float
from lowcast.graph import edit, walk
from lowcast.graph.edit import Cursor, int64
from lowcast.graph.opset import at_opset
from lowcast.graph.qdq import grid_of, is_dequantiser
from lowcast.graph.walk import name_of
from lowcast.support.errors import InputError

_TYPES = {"U8": "u1", "S8": "i1", "U16": "u2", "S16": "i2", "U32": "u4", "S32": "i4", "FP16": "f2", "FP32": "f4"}


def per_channel(numbers: Sequence[float], default: float, channels: int | str, field: str) -> Array:
    if numbers[1:] and isinstance(channels, int) and len(numbers) != channels and set(numbers) != {default}:
        raise InputError(
            f"{field} has {len(numbers)} values, but the input has {channels} channels. If its channels are on "
            "another axis, change tensor_layout in input_processors."
        )
    if default and 0 in numbers:
        raise InputError(f"{field} holds 0, which nothing can be divided by.")
    return np.array(numbers if len(set(numbers)) > 1 else numbers[:1] or [default], np.float32)


@dataclass(frozen=True)
class Stage:
    """One input's way from the device to the model: dequantise, convert colours, transpose, crop, pad, normalise."""

    port: Input
    entry: InputProcessor
    calibration: InputConfig | None

    @property
    def channel_axis(self) -> int:
        return len(self._shape) - 1 if self.entry.tensor_layout == "NHWC" else min(1, len(self._shape) - 1)

    @property
    def fixed_batch(self) -> int:
        return self._shape[0] if self._shape and isinstance(self._shape[0], int) else 1

    @property
    def colours(self) -> str:
        automatic = "GRAY" if self._shape[self.channel_axis] == 1 else "BGR"
        return automatic if self.entry.tensor_format == "AutoColorSpace" else self.entry.tensor_format

    @property
    def loses_detail(self) -> bool:
        """Whether no source can give the model just any input, since part of it is padding or shares its colour."""
        return self._is_yuv or any(self.entry.padding)

    def image_size(self, shape: Sequence[int | str] | None = None) -> tuple[int, int]:
        shape, where = self._shape if shape is None else shape, f"'{self.port.name}' is {self.port}"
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
        readers, wanted, add = list(value.uses()), value.dtype, editor.after(value)
        assert wanted is not None
        edit.set_type(value, ir.DataType.from_numpy(self._source_type))
        value.shape = value.shape and ir.Shape(self._source_shape(list(value.shape)))
        working = ir.DataType.FLOAT if self._computes else wanted
        result = self._arranged(add, value if value.dtype == working else add.cast(value, working))
        result = result if result.dtype == wanted else add.cast(result, wanted)
        for node, index in readers:
            node.replace_input_with(index, result)

    def source_of(self, array: Array) -> Array:
        """What the device would be given for the model to get this, as nearly as the source's type allows."""
        (mean, std), (scale, zero) = self._normalisation, self._grid
        array = array * std + mean if self._computes else array
        if (margins := self._margins).any():
            array = np.pad(array, margins.clip(0), "edge")
            array = array[tuple(slice(-min(a, 0), min(b, 0) or None) for a, b in margins)]
        array = array.transpose(np.argsort(self._order)) if self._order else array
        array = array if self._frame is None else self._frame.from_colours(array)
        array = array / scale + zero if self._computes else array
        if not is_float(self._source_type) and is_float(array.dtype):
            array = np.rint(array).clip(np.iinfo(self._source_type).min, np.iinfo(self._source_type).max)
        return array.astype(self._source_type)

    def notes(self) -> Iterator[str]:
        name, entry, (mean, std) = self.port.name, self.entry, self._normalisation
        if self._source_type != self.port.dtype or self._order or self._margins.any():
            shape = spell_shape(tuple(self._source_shape(list(self._shape))))
            yield f"The result takes '{name}' as {self._source_type.name}{shape}."
        if mean.any() or (std != 1).any():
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

    def _arranged(self, add: Cursor, value: ir.Value) -> ir.Value:
        (mean, std), (scale, zero), entry = self._normalisation, self._grid, self.entry
        value = add("Sub", value, np.float32(zero)) if zero else value
        value = add("Mul", value, np.float32(scale)) if scale != 1 else value
        value = value if self._frame is None else self._frame.to_colours(add, value)
        value = add("Transpose", value, perm=self._order) if self._order else value
        if any(entry.slicing):
            ends = [-size or np.iinfo(np.int64).max for size in entry.slicing[1::2]]
            value = add("Slice", value, int64(*entry.slicing[::2]), int64(*ends))
        if any(entry.padding) and value.dtype is not None:
            fill = np.array(entry.padding_constant_value, value.dtype.numpy())
            value = add("Pad", value, int64(*entry.padding[::2], *entry.padding[1::2]), fill)
        value = add("Sub", value, mean) if mean.any() else value
        return add("Div", value, std) if (std != 1).any() else value

    @property
    def _shape(self) -> tuple[int | str, ...]:
        return self.port.shape or ()

    @property
    def _source_type(self) -> np.dtype[Any]:
        return np.dtype(_TYPES[self.entry.src_dtype]) if self.entry.src_dtype else self.port.dtype

    @property
    def _grid(self) -> tuple[float, int]:
        return (self.entry.scale, self.entry.zeropoint) if self.entry.scale else (1, 0)

    @property
    def _computes(self) -> bool:
        mean, std = self._normalisation
        return bool(mean.any() or (std != 1).any()) or self._grid != (1, 0) or self._frame is not None

    @property
    def _is_yuv(self) -> bool:
        return self.entry.src_format in SEMI_PLANAR | PACKED

    @property
    def _order(self) -> list[int]:
        """The permutation from the source's layout to the model's; empty if there is none."""
        layout = "NHWC" if self._is_yuv else self.entry.src_layout
        differ = len(self._shape) == 4 and layout != self.entry.tensor_layout
        return [layout.index(axis) for axis in self.entry.tensor_layout] if differ else []

    @cached_property
    def _normalisation(self) -> tuple[Array, Array]:
        calibration, channels = self.calibration, self._shape[self.channel_axis] if self._shape else 1
        mean = per_channel(
            self.entry.mean or (calibration.calibration_mean if calibration else ()), 0, channels, "The mean"
        )
        std = per_channel(
            self.entry.std or (calibration.calibration_std if calibration else ()), 1, channels, "The std"
        )
        if not is_float(self.port.dtype) and (mean.any() or (std != 1).any()):
            raise InputError(f"'{self.port.name}' is {self.port}, which cannot be normalised. Leave out mean and std.")
        trailing = [1] * (len(self._shape) - 1 - self.channel_axis)
        return mean.reshape(-1, *trailing), std.reshape(-1, *trailing)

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
        return Frame(self.entry, self.colours, self.image_size(self._grown(self._shape))) if self._is_yuv else None

    def _grown(self, shape: Sequence[Any]) -> list[Any]:
        extras = self._margins.sum(1).tolist()
        grown = [
            size + n if isinstance(size, int) else "?" if n else size for size, n in zip(shape, extras, strict=True)
        ]
        if any(isinstance(size, int) and size < 1 for size in grown):
            raise InputError(f"padding leaves nothing of '{self.port.name}', which is {self.port}.")
        return grown

    def _source_shape(self, shape: list[Any]) -> list[Any]:
        grown = self._grown(shape)
        grown = [grown[axis] for axis in np.argsort(self._order)] if self._order else grown
        return grown if self._frame is None else [grown[0], *self._frame.shape]


def stages_of(model: ir.Model, config: Config) -> dict[str, Stage]:
    ports = {each.name: each for each in inputs_of(model)}
    entries = by_tensor(config.input_processors, ports, "input_processors", "input")
    sets = by_tensor(config.quant.input_configs, ports, "quant.input_configs", "input")
    for name in (name for name, entry in entries.items() if entry.src_extra_shapes):
        if entries[name].src_format in SEMI_PLANAR | PACKED:
            raise InputError(
                f"A YUV frame has one size here, so '{name}' cannot take src_extra_shapes. Build each size."
            )
    return {name: Stage(port, entries.get(name, InputProcessor()), sets.get(name)) for name, port in ports.items()}


def output_entries(model: ir.Model, config: Config) -> dict[str, OutputProcessor]:
    outputs = {name_of(value): value for value in model.graph.outputs}
    entries = by_tensor(config.output_processors, outputs, "output_processors", "output")
    for name, entry in entries.items():
        if entry.dst_perm and sorted(entry.dst_perm) != list(range(len(outputs[name].shape or entry.dst_perm))):
            raise InputError(f"dst_perm {list(entry.dst_perm)} is no order of the axes of '{name}'. Name each once.")
    return entries


def with_processors(model: ir.Model, stages: Mapping[str, Stage], outputs: Mapping[str, OutputProcessor]) -> ir.Model:
    """A copy. Its outputs stay in float, so that they can be measured."""
    editor = edit.Editor(model := at_opset(model, 13))
    for value in model.graph.inputs:
        stages[name_of(value)].attach(editor, value)
    for value in list(model.graph.outputs):
        if (entry := outputs.get(name_of(value))) is not None and entry.dst_perm:
            result = editor.follow_output(value, "unmoved", partial(_transposed, value, entry.dst_perm))
            result.shape = value.shape and ir.Shape([value.shape[axis] for axis in entry.dst_perm])
    return model


def with_integer_outputs(model: ir.Model, outputs: Mapping[str, OutputProcessor], notes: list[str]) -> ir.Model:
    editor = edit.Editor(model := model.clone())
    for value in list(model.graph.outputs):
        if (entry := outputs.get(name := name_of(value))) is None or entry.output_dtype != "U8":
            continue
        last = value.producer()
        last = walk.inputs_of(last)[0].producer() if last is not None and entry.dst_perm else last
        grid = grid_of(last) if is_dequantiser(last) else None
        if last is None or grid is None or grid.dtype != np.uint8 or grid.axis is not None:
            raise InputError(f"output_dtype is U8, but '{name}' is not computed in U8. Change its layer_configs.")
        editor.follow_output(value, "float", partial(_stored, last, entry.dst_perm))
        notes.append(f"'{name}' is uint8, with scale {grid.scale.item():.9g} and zero point {grid.zero.item()}.")
    edit.prune(model.graph)
    return model


def _stored(dequantiser: ir.Node, order: Sequence[int], add: Cursor) -> ir.Value:
    integers = walk.inputs_of(dequantiser)[0]
    return _transposed(integers, order, add) if order else add("Identity", integers)


def _transposed(value: ir.Value, order: Sequence[int], add: Cursor) -> ir.Value:
    return add("Transpose", value, perm=list(order))
