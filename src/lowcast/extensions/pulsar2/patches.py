"""Make the changes that a config asks for in the float model: to attributes, constants and input shapes.

After a change, the model is run once on made-up inputs, so that a config which breaks it is blamed for that.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir

from lowcast.data.readers import read_tensors
from lowcast.data.samples import made_up_sample
from lowcast.data.signature import declared_shape, inputs_of
from lowcast.extensions.batching.follow import StuckError
from lowcast.extensions.batching.job import rebatched
from lowcast.extensions.batching.ports import leading_axes
from lowcast.extensions.pulsar2.binding import Request, by_tensor
from lowcast.extensions.pulsar2.processors import NotedModel
from lowcast.extensions.pulsar2.schema import Config, ConstProcessor, OpProcessor, Shape
from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.infer import infer_types
from lowcast.graph.skeleton import is_standard
from lowcast.graph.walk import name_of
from lowcast.runtime.emulator import Emulator
from lowcast.support.errors import InputError, RunError, did_you_mean, one_line
from lowcast.support.files import read_text

Shapes = dict[str, tuple[int | str, ...]]
_MADE_UP_EXTENT = 32


def patched(source: ir.Model, request: Request, emulator: Emulator) -> NotedModel:
    """Return a copy of the model with the config's op_processors, const_processors and input_shapes applied."""
    config = request.config
    model = source.clone()
    for op_entry in config.op_processors:
        _set_attributes(model, op_entry)
    notes = []
    for constant_entry in config.const_processors:
        _set_constant(model, constant_entry, request)
        if constant_entry.data and constant_entry.data_path:
            notes.append(f"const_processors gives data for '{constant_entry.name}', so its data_path is not read.")
    shapes = _parse_shapes(config.input_shapes, model)
    if (batch := _other_batch(model, shapes)) is not None:
        model = with_batch(model, batch, emulator)
    if shapes or config.op_processors or config.const_processors:
        _set_shapes(model, shapes)
        if _failure(source, {}, emulator) is None and (error := _failure(model, {}, emulator)) is not None:
            raise InputError(
                f"The model no longer runs after input_shapes, const_processors and op_processors. {error}"
            )
    return NotedModel(model, notes)


def opened(model: ir.Model, config: Config, emulator: Emulator) -> NotedModel:
    """Open the axes in which the config's sizes differ, since one file serves all of them."""
    compiler = config.compiler
    if compiler.static_batch_sizes and compiler.max_dynamic_batch_size:
        raise InputError("static_batch_sizes and max_dynamic_batch_size exclude each other. Keep one.")
    names = [port.name for port in inputs_of(model)]
    entries = by_tensor(config.input_processors, names, "input_processors", "input")
    extras = {name: entry.src_extra_shapes for name, entry in entries.items() if entry.src_extra_shapes}
    model, notes = _with_extra_shapes(model, extras, emulator)
    if max((*compiler.static_batch_sizes, compiler.max_dynamic_batch_size)) > 1:
        notes.append("For the batch sizes asked, the batch axis is open.")
        model = with_batch(model, None, emulator)
    return NotedModel(model, notes)


def with_batch(model: ir.Model, size: int | None, emulator: Emulator) -> ir.Model:
    """Return a copy of the model with that batch size, or with an open batch axis for None."""
    try:
        return rebatched(model, size, leading_axes(model), None, emulator).model
    except StuckError as stuck:
        raise InputError(f"The config changes the batch size, but {stuck} Export the model at that size.") from stuck


def _with_extra_shapes(model: ir.Model, extras: Mapping[str, Sequence[Shape]], emulator: Emulator) -> NotedModel:
    """Open each axis in which an extra shape differs from its input's own, once the model is seen to run at it.

    The shapes at one index form a group, and are fed together. An input that has none there keeps its own shape.
    """
    if not extras:
        return NotedModel(model, [])
    ports = {port.name: port for port in inputs_of(model)}
    open_shapes: Shapes = {name: ports[name].shape or () for name in extras}
    notes = []
    for index in range(max(map(len, extras.values()))):
        group: Shapes = {name: shapes[index].shape for name, shapes in extras.items() if index < len(shapes)}
        for name, shape in group.items():
            if len(shape) != len(open_shapes[name]) or min(map(int, shape), default=0) < 1:
                raise InputError(f"src_extra_shapes gives '{name}' the shape {list(shape)}, but it is {ports[name]}.")
            sizes = enumerate(open_shapes[name])
            open_shapes[name] = tuple(size if size == shape[axis] else f"{name}_{axis}" for axis, size in sizes)
        spelled = " and ".join(f"'{name}' at {list(shape)}" for name, shape in group.items())
        if (error := _failure(model, group, emulator)) is not None:
            raise InputError(f"The model does not run at the size in src_extra_shapes, with {spelled}. {error}")
        notes.append(f"For src_extra_shapes, axes are left open. The model runs with {spelled}.")
    model = model.clone()
    _set_shapes(model, open_shapes)
    return NotedModel(model, notes)


def _set_attributes(model: ir.Model, entry: OpProcessor) -> None:
    nodes = {name_of(node): node for node in walk.nodes(model.graph) if is_standard(node)}
    if (node := nodes.get(entry.op_name)) is None:
        hint = did_you_mean(entry.op_name, nodes)
        raise InputError(f"op_processors names '{entry.op_name}', but the model has no such node.{hint}")
    known = onnx.defs.get_schema(node.op_type, model.opset_imports[node.domain], node.domain).attributes
    for name, item in entry.attrs.items():
        if name not in known:
            raise InputError(
                f"op_processors: {node.op_type} has no attribute '{name}'.{did_you_mean(str(name), known)}"
            )
        kind = ir.AttributeType(int(cast(int, known[name].type)))
        try:
            node.attributes[name] = ir.Attr(name, kind, _attribute_value(item, kind))
        except (TypeError, ValueError) as error:
            raise InputError(f"op_processors: '{name}' of {node.op_type} takes {kind.name.lower()}.") from error


def _attribute_value(item: Any, kind: ir.AttributeType) -> Any:
    """Convert what the config gives to an attribute's type, or raise TypeError or ValueError."""
    if kind.name.endswith("S"):  # as in INTS
        element_kind = ir.AttributeType[kind.name.removesuffix("S")]
        return [_attribute_value(element, element_kind) for element in item]
    if kind == ir.AttributeType.FLOAT:
        return float(item)
    if kind == ir.AttributeType.STRING:
        return str(item)
    if int(item) != item:
        raise ValueError(item)
    return int(item)


def _set_constant(model: ir.Model, entry: ConstProcessor, request: Request) -> None:
    """Replace a constant's contents. Only a vector may change its size."""
    constants = {name_of(value): value for value in walk.constants(model.graph)}
    old = walk.array_of(constants.get(entry.name))
    if old is None:
        hint = did_you_mean(entry.name, constants)
        raise InputError(f"const_processors names '{entry.name}', but the model has no such constant.{hint}")
    new = np.array(entry.data) if entry.data else _read_constant(request.locate(entry.data_path), old)
    if new.size != old.size and old.ndim != 1:
        raise InputError(f"const_processors gives {new.size} values for '{entry.name}', which has {old.size}.")
    new = new.astype(old.dtype).reshape(-1 if old.ndim == 1 else old.shape)
    edit.set_contents(constants[entry.name], ir.Tensor(new))


def _read_constant(path: Path, old: Array) -> Array:
    try:
        if path.suffix.lower() == ".bin":
            return np.frombuffer(path.read_bytes(), old.dtype)
        if path.suffix.lower() == ".txt":
            return np.array(read_text(path, "constant").replace(",", " ").split(), float)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {old.dtype} values from {path}: {one_line(error)}.") from error
    if path.suffix.lower() != ".npy":
        raise InputError("Each entry of const_processors needs data, or a data_path that ends in .bin, .npy or .txt.")
    return read_tensors(path)[""]


def _parse_shapes(text: str, model: ir.Model) -> Shapes:
    """Read input_shapes, as in "a:1x3x224x224;b:1x80", and check it against the model's inputs."""
    ports = {each.name: each for each in inputs_of(model)}
    shapes = Shapes()
    for entry in filter(None, map(str.strip, text.split(";"))):
        name, _, sizes = (part.strip() for part in entry.rpartition(":"))
        if not name or not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)*", sizes.lower()):
            raise InputError(f"input_shapes is written as in 'a:1x3x224x224;b:1x80', not '{entry}'.")
        if name not in ports:
            hint = did_you_mean(name, ports) or f" It has {', '.join(ports)}."
            raise InputError(f"input_shapes names '{name}', but the model has no such input.{hint}")
        shapes[name] = tuple(map(int, sizes.lower().split("x")))
        declared = ports[name].shape
        if declared and len(declared) != len(shapes[name]):
            raise InputError(f"input_shapes gives '{name}' {len(shapes[name])} axes, but it is {ports[name]}.")
    return shapes


def _other_batch(model: ir.Model, shapes: Shapes) -> int | None:
    """Return the batch size that the shapes agree on, if it replaces a fixed one that may be baked in."""
    old = {each.name: each.shape[0] for each in inputs_of(model) if each.shape and isinstance(each.shape[0], int)}
    sizes = {shape[0] for name, shape in shapes.items() if old.get(name, shape[0]) != shape[0]}
    return int(sizes.pop()) if len(sizes) == 1 else None


def _set_shapes(model: ir.Model, shapes: Shapes) -> None:
    """Set the shapes of the named inputs, and infer the outputs' anew. Where that fails, an output keeps its rank."""
    for value in model.graph.inputs:
        if value.name in shapes:
            value.shape = ir.Shape(shapes[name_of(value)])
    ranks = {value: len(declared_shape(value) or ()) for value in model.graph.outputs if value.producer()}
    for value in ranks:
        value.shape = None
    infer_types(model, "The model, as the config changes it,")
    for value, rank in ranks.items():
        if value.shape is None:
            value.shape = ir.Shape([None] * rank)


def _failure(model: ir.Model, shapes: Shapes, emulator: Emulator) -> RunError | None:
    """Run a copy of the model with these input shapes on made-up inputs, and return its error, if any."""
    model = model.clone()
    _set_shapes(model, shapes)
    try:
        emulator.open(model)(made_up_sample(model, _MADE_UP_EXTENT))
    except RunError as error:
        return error
    return None
