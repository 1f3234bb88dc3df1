"""What a config changes in the float model before it is quantised: attributes, constants and shapes."""

import re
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
from lowcast.extensions.pulsar2.binding import Request, by_tensor
from lowcast.extensions.pulsar2.schema import Config, OpProcessor
from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.infer import infer_types
from lowcast.graph.skeleton import is_standard
from lowcast.graph.walk import name_of
from lowcast.runtime.emulator import Emulator
from lowcast.support.errors import InputError, RunError, did_you_mean, one_line
from lowcast.support.files import read_text

Shapes = dict[str, tuple[int | str, ...]]
_FLOATS = {ir.AttributeType.FLOAT, ir.AttributeType.FLOATS}


def patched(source: ir.Model, request: Request, emulator: Emulator) -> ir.Model:
    config, model = request.config, source.clone()
    for entry in config.op_processors:
        _set_attributes(model, entry)
    constants = {name_of(value): value for value in walk.constants(model.graph)}
    for each in config.const_processors:
        if (old := walk.array_of(constants.get(each.name))) is None:
            hint = did_you_mean(each.name, constants)
            raise InputError(f"const_processors names '{each.name}', but the model has no such constant.{hint}")
        new = np.array(each.data) if each.data else _read_constant(request.locate(each.data_path), old)
        if new.size != old.size and old.ndim != 1:
            raise InputError(f"const_processors gives {new.size} values for '{each.name}', which has {old.size}.")
        new = new.astype(old.dtype).reshape(-1 if old.ndim == 1 else old.shape)
        edit.set_contents(constants[each.name], ir.Tensor(new))
    shapes = _parse_shapes(config.input_shapes, model)
    if (batch := _other_batch(model, shapes)) is not None:
        model = with_batch(model, batch, emulator)
    if shapes or config.op_processors or config.const_processors:
        _set_shapes(model, shapes)
        if _failure(source, {}, emulator) is None and (error := _failure(model, {}, emulator)) is not None:
            raise InputError(
                f"The model no longer runs after input_shapes, const_processors and op_processors. {error}"
            )
    return model


def opened(model: ir.Model, config: Config, emulator: Emulator, notes: list[str]) -> ir.Model:
    """One file serves all the sizes that the config asks for, so it leaves open the axes in which they differ."""
    compiler, ports = config.compiler, {each.name: each for each in inputs_of(model)}
    if compiler.static_batch_sizes and compiler.max_dynamic_batch_size:
        raise InputError("static_batch_sizes and max_dynamic_batch_size exclude each other. Keep one.")
    for name, entry in by_tensor(config.input_processors, ports, "input_processors", "input").items():
        for extra in (each.shape for each in entry.src_extra_shapes):
            if len(extra) != len(present := inputs_of(model)[list(ports).index(name)].shape or ()) or min(extra) < 1:
                raise InputError(f"src_extra_shapes gives '{name}' the shape {list(extra)}, but it is {ports[name]}.")
            if (error := _failure(model, {name: extra}, emulator)) is not None:
                raise InputError(f"The model does not run at the size in src_extra_shapes. {error}")
            sizes = enumerate(zip(present, extra, strict=True))
            _set_shapes(model, {name: tuple(old if old == new else f"{name}_{at}" for at, (old, new) in sizes)})
            notes.append(f"For src_extra_shapes, '{name}' has open axes. The model runs at {list(extra)}.")
    if max((*compiler.static_batch_sizes, compiler.max_dynamic_batch_size)) > 1:
        notes.append("For the batch sizes asked, the batch axis is open.")
        return with_batch(model, None, emulator)
    return model


def with_batch(model: ir.Model, size: int | None, emulator: Emulator) -> ir.Model:
    try:
        return rebatched(model, size, {}, None, emulator).model
    except StuckError as stuck:
        raise InputError(f"The config changes the batch size, but {stuck} Export the model at that size.") from stuck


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
        number: Any = float if kind in _FLOATS else str if "STRING" in kind.name else _whole
        try:
            node.attributes[name] = ir.Attr(
                name, kind, list(map(number, item)) if kind.name[-1] == "S" else number(item)
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"op_processors: '{name}' of {node.op_type} takes {kind.name.lower()}.") from error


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
    ports, shapes = {each.name: each for each in inputs_of(model)}, Shapes()
    for entry in filter(None, map(str.strip, text.split(";"))):
        name, _, sizes = (part.strip() for part in entry.rpartition(":"))
        if not name or not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)*", sizes.lower()):
            raise InputError(f"input_shapes is written as in 'a:1x3x224x224;b:1x80', not '{entry}'.")
        if name not in ports:
            hint = did_you_mean(name, ports) or f" It has {', '.join(ports)}."
            raise InputError(f"input_shapes names '{name}', but the model has no such input.{hint}")
        shapes[name] = tuple(map(int, sizes.lower().split("x")))
        if len(shapes[name]) != len(ports[name].shape or shapes[name]):
            raise InputError(f"input_shapes gives '{name}' {len(shapes[name])} axes, but it is {ports[name]}.")
    return shapes


def _other_batch(model: ir.Model, shapes: Shapes) -> int | None:
    """The new batch, if it replaces one that may be baked in."""
    old = {each.name: each.shape[0] for each in inputs_of(model) if each.shape and isinstance(each.shape[0], int)}
    sizes = {shape[0] for name, shape in shapes.items() if old.get(name, shape[0]) != shape[0]}
    return int(sizes.pop()) if len(sizes) == 1 else None


def _set_shapes(model: ir.Model, shapes: Shapes) -> None:
    for value in model.graph.inputs:
        value.shape = ir.Shape(shapes[name_of(value)]) if value.name in shapes else value.shape
    ranks = {value: len(declared_shape(value) or ()) for value in model.graph.outputs if value.producer()}
    for value in ranks:
        value.shape = None
    infer_types(model, "The model, as the config changes it,")
    for value in (each for each in ranks if each.shape is None):
        value.shape = ir.Shape([None] * ranks[value])


def _failure(model: ir.Model, shapes: Shapes, emulator: Emulator) -> RunError | None:
    _set_shapes(model := model.clone(), shapes)
    try:
        emulator.open(model)(made_up_sample(model, 32))
    except RunError as error:
        return error
    return None


def _whole(number: Any) -> int:
    if int(number) != number:
        raise ValueError(number)
    return int(number)
