"""Read a model from a file or from memory. The caller's file or object is never changed.

Loading parses the model, checks its size, maps its external weights, and brings it to the form that normalise.py
describes. Whatever goes wrong on the way is reported as an InputError.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from lowcast.graph import edit, walk
from lowcast.graph.external import attach_weights
from lowcast.graph.limits import check_size, too_deep
from lowcast.graph.normalise import normalise
from lowcast.graph.skeleton import is_standard, proto_graphs
from lowcast.graph.unknown import unknown_op_notes
from lowcast.support import progress
from lowcast.support.errors import InputError, LowcastError, one_line, some_of
from lowcast.support.files import PathLike, check_contents

ModelSource = PathLike | onnx.ModelProto | ir.Model

_ARCHIVE_MAGIC = (b"PK\3\4", b"\x1f\x8b")  # zip and gzip


@dataclass(frozen=True)
class Loaded:
    """A model in normal form, and where it came from."""

    model: ir.Model
    label: str
    """What messages call it."""
    files: tuple[Path, ...]
    """The model's file and its external data."""
    size: int
    """Bytes, as stored."""
    notes: tuple[str, ...]
    """What the user should know about how it was read."""


def load(source: ModelSource, role: str = "the model", *, trust_types: bool = True) -> Loaded:
    """Read a model into normal form. Messages call it by its path, or by `role` if it has none.

    A wrong type declared for an inner tensor is an error, as it is to runtimes. Without `trust_types`, such
    declarations are dropped instead.
    """
    if isinstance(source, ir.Model | onnx.ModelProto):
        path = None
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
    else:
        raise InputError(f"Expected a path, an onnx.ModelProto or an onnx_ir.Model as {role}, not {type(source)}.")
    label = role if path is None else str(source)
    progress.announce(f"Reading {label}")
    try:
        model = source.clone() if isinstance(source, ir.Model) else _deserialise(source, label)
        defaulted = _inputs_with_defaults(model)
        if not trust_types:
            _drop_inner_types(model)
        files = tuple(attach_weights(model, path, label))
        normalise(model, label)
        _read_constants(model, label)
    except (LowcastError, MemoryError):
        raise
    except Exception as error:  # a damaged file can trip the libraries below in many ways
        raise InputError(f"{label} is not a valid model: {one_line(_root_cause(error))}") from error

    notes = []
    if defaulted:
        notes.append(f"Inputs that have a default value are taken as constants: {some_of(defaulted)}.")
    notes += unknown_op_notes(model)
    size = sum(file.stat().st_size for file in files) or weight_bytes(model)
    return Loaded(model, label, files, size, tuple(notes))


def as_saved(path: Path) -> onnx.ModelProto | ir.Model:
    """Read a model just as it was saved, not in normal form.

    One that has external weights comes as an ir.Model with those mapped, even through a cache's links.
    """
    proto = _parse(path)
    model = ir.serde.deserialize_model(proto)
    weight_files = attach_weights(model, path, str(path))[1:]
    return model if weight_files else proto


def weight_bytes(model: ir.Model) -> int:
    """Return the size of all the constants of a model in normal form."""
    return sum(value.const_value.nbytes for value in walk.constants(model.graph) if value.const_value is not None)


def _inputs_with_defaults(model: ir.Model) -> list[str]:
    if model.ir_version < 4:  # every initializer had to be an input then
        return []
    return [walk.name_of(value) for value in model.graph.inputs if value.is_initializer()]


def _drop_inner_types(model: ir.Model) -> None:
    """Forget the declared types that inference can find again."""
    for node in filter(is_standard, walk.nodes(model.graph)):
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = None


def _deserialise(source: PathLike | onnx.ModelProto, label: str) -> ir.Model:
    """Check that lowcast can read the model, and convert it to onnx-ir."""
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
    else:
        proto = _parse(Path(source))
    if not proto.graph.output or not proto.opset_import:
        raise InputError(f"{label} holds no ONNX graph with outputs. Is it a model, and is it complete?")
    newest = onnx.defs.onnx_opset_version()
    for each in proto.opset_import:
        if each.domain in ("", "ai.onnx") and not 0 < each.version <= newest:
            raise InputError(
                f"{label} is at opset {each.version}, and onnx {onnx.__version__} knows 1 to {newest}. "
                "Upgrade onnx, or export the model at one of those."
            )
    check_size(proto, label)
    if any(graph.sparse_initializer for graph in proto_graphs(proto.graph)):
        raise InputError(f"{label} has sparse initializers, which lowcast cannot read. Export it with dense weights.")
    for graph in (*proto_graphs(proto.graph), *proto.functions):
        for node in graph.node:
            if not node.name:  # onnx-ir would call it node_Add_7, which means nothing to the model's author
                first_output = next((name for name in node.output if name), "")
                node.name = f"{node.op_type}_{first_output}"
    return ir.serde.deserialize_model(proto)


def _parse(path: Path) -> onnx.ModelProto:
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        cause = "it is not a file" if os.path.exists(path) else "it does not exist"  # noqa: PTH110
        raise InputError(f"Cannot read the model {path}: {cause}. Give the path of an .onnx file.")
    check_contents(path)
    if path.stat().st_size >= 2**31:
        raise InputError(f"{path} is over 2 GB, which no ONNX file can be. If it holds weights, give the model's file.")
    raw = path.read_bytes()
    if raw.startswith(_ARCHIVE_MAGIC):
        raise InputError(f"{path} is an archive or a PyTorch file, not an ONNX model. Unpack it, or export it to ONNX.")
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(raw)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise too_deep(path) from error
        raise InputError(f"{path} is not an ONNX model, or it is cut short. Export or download it again.") from error
    return proto


def _read_constants(model: ir.Model, label: str) -> None:
    """Decode every constant into an array, once, so that damaged data is found while loading."""
    for value in walk.constants(model.graph):
        if (tensor := value.const_value) is not None and tensor.dtype != ir.DataType.STRING:
            try:
                edit.set_contents(value, ir.Tensor(np.asarray(tensor.numpy()), tensor.dtype))
            except ValueError as error:
                raise InputError(f"{label}: the data of '{value.name}' is damaged or cut short: {error}") from error


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error
