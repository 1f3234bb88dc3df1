"""Read a model from a file or from memory, into normal form. The caller's file or object is never changed."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from lowcast import progress
from lowcast.errors import InputError, LowcastError, one_line
from lowcast.files import PathLike
from lowcast.graph import edit, walk
from lowcast.graph.normalise import normalise
from lowcast.graph.skeleton import is_standard, proto_graphs

ModelSource = PathLike | onnx.ModelProto | ir.Model


@dataclass(frozen=True)
class Loaded:
    model: ir.Model
    label: str
    """What messages call it."""
    files: tuple[Path, ...]
    """The model's file and its external data."""
    size: int
    """Bytes, as stored."""
    notes: tuple[str, ...]


def load(source: ModelSource, role: str = "the model", *, trust_types: bool = True) -> Loaded:
    """Without `trust_types`, a wrong type on an inner tensor is dropped. Runtimes refuse such a model."""
    if isinstance(source, ir.Model | onnx.ModelProto):
        label, path = role, None
    elif isinstance(source, str | os.PathLike):
        label, path = str(source), Path(source)
    else:
        raise InputError(f"Expected a path, an onnx.ModelProto or an onnx_ir.Model as {role}, not {type(source)}.")
    progress.announce(f"Reading {label}")
    try:
        model = source.clone() if isinstance(source, ir.Model) else _deserialise(source, label)
        optional = [walk.name_of(v) for v in model.graph.inputs if v.is_initializer() and model.ir_version > 3]
        for node in () if trust_types else filter(is_standard, walk.nodes(model.graph)):
            for value in (each for each in node.outputs if not each.is_graph_output()):
                value.type = None
        normalise(model, label)
        external = _read_constants(model, path.parent if path else None, label)
    except LowcastError:
        raise
    except Exception as error:  # a damaged file can trip the libraries below in many ways
        raise InputError(f"{label} is not a valid model: {one_line(_root_cause(error))}") from error
    files = () if path is None else (path, *external)
    names = ", ".join(optional[:3]) + (f" and {len(optional) - 3} more" if optional[3:] else "")
    notes = (f"Inputs that have a default value are taken as constants: {names}.",) if optional else ()
    return Loaded(model, label, files, sum(file.stat().st_size for file in files) or weight_bytes(model), notes)


def weight_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in walk.constants(model.graph) if value.const_value is not None)


def _deserialise(source: PathLike | onnx.ModelProto, label: str) -> ir.Model:
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
    else:
        proto = _parse(Path(source))
    if not proto.graph.output or not proto.opset_import:
        raise InputError(f"{label} holds no ONNX graph with outputs. Is it a model, and is it complete?")
    if any(graph.sparse_initializer for graph in proto_graphs(proto.graph)):
        raise InputError(f"{label} has sparse initializers, which lowcast cannot read. Export it with dense weights.")
    for graph in (*proto_graphs(proto.graph), *proto.functions):
        for node in graph.node:
            # onnx-ir would call it node_Add_7, which means nothing to the model's author.
            node.name = node.name or f"{node.op_type}_{next(filter(None, node.output), '')}"
    return ir.serde.deserialize_model(proto)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}. Give the path of an .onnx file.") from error
    if not raw:
        raise InputError(f"{path} is empty. Export or download the model again.")
    if raw.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull` to fetch it.")
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(raw)
    except DecodeError as error:
        raise InputError(f"{path} is not an ONNX model, or it is cut short. Export or download it again.") from error
    return proto


def _read_constants(model: ir.Model, folder: Path | None, label: str) -> list[Path]:
    """Turn every constant into an array, mapped from disk if it is external. Returns the external files."""
    files: dict[Path, None] = {}
    for value in walk.constants(model.graph):
        tensor = value.const_value
        if tensor is None or tensor.dtype == ir.DataType.STRING:
            continue
        if isinstance(tensor, ir.ExternalTensor):
            tensor = _locate(tensor, folder, label)
            files[Path(tensor.path)] = None
        try:
            edit.set_contents(value, ir.Tensor(np.asarray(tensor.numpy()), tensor.dtype))
        except ValueError as error:
            raise InputError(f"{label}: the data of '{value.name}' is damaged or cut short: {error}") from error
    return list(files)


def _locate(tensor: ir.ExternalTensor, folder: Path | None, label: str) -> ir.ExternalTensor:
    location = Path(tensor.location)
    if location.is_absolute() or ".." in location.parts:
        raise InputError(f"{label} keeps its weights at {location}, outside its own folder. Move them beside it.")
    if folder is None and not tensor.base_dir and not location.is_file():
        raise InputError(f"The weights of {label} are in {location}, and were not loaded. Pass the model's path.")
    path = (folder or Path(tensor.base_dir)) / location
    if not path.is_file():
        raise InputError(f"{label} keeps its weights in {path}, which is missing. Copy that file with the model.")
    tensor.base_dir = tensor.base_dir or folder or ""
    return tensor


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error
