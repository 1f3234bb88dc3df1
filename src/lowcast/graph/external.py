"""Weights that a model keeps in other files: found, kept within bounds, and mapped into memory."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.support.errors import InputError
from lowcast.support.files import check_contents

_SMALL = 1 << 20  # bytes. Smaller files are read, since each mapped one holds a descriptor and there may be thousands.
_BLOB = re.compile(r"(.*)/(blobs/[0-9a-f]{2}|[^/]+--[^/]+/blobs)/[0-9a-f]{40,64}")
"""A file in a Hugging Face cache: in its shared store, or in one repository's."""


def attach_weights(model: ir.Model, path: Path | None, label: str) -> list[Path]:
    """Turn every external tensor, in initializers and in attributes, into an array.

    Returns the model's file, as a runtime must open it to find them, and then theirs.
    """
    files = _Files(path, label)
    for graph in _scopes(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = files.attached(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, files.attached(attribute.value))
                elif attribute.type == ir.AttributeType.TENSORS and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensors(name, [files.attached(each) for each in attribute.value])
    for function in model.functions.values():
        for name, default in list(function.attributes.items()):
            if isinstance(default.value, ir.ExternalTensor):
                function.attributes[name] = ir.AttrTensor(name, files.attached(default.value))
    return [] if files.entry is None else [files.entry, *files.contents]


def _scopes(model: ir.Model) -> Iterator[ir.Graph]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield graph
        yield from graph.subgraphs()


class _Files:
    def __init__(self, model: Path | None, label: str) -> None:
        self._model, self.entry, self._label = model, model, label
        self._found: dict[tuple[str, str], Path] = {}
        self.contents: dict[Path, Array] = {}

    def attached(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        shape, dtype, start = tensor.shape.numpy(), tensor.dtype, tensor.offset or 0
        if not tensor.size:
            return ir.Tensor(np.zeros(shape, dtype.numpy()), dtype, name=tensor.name)
        if (key := (str(tensor.base_dir), str(tensor.location))) not in self._found:
            self._found[key] = self._locate(*key)
        if (path := self._found[key]) not in self.contents:
            check_contents(path)
            small = path.stat().st_size < _SMALL
            self.contents[path] = np.fromfile(path, np.uint8) if small else np.asarray(np.memmap(path, np.uint8, "r"))
        raw = self.contents[path][start : start + tensor.nbytes]
        if start < 0 or len(raw) != tensor.nbytes or tensor.length not in (None, 0, tensor.nbytes):
            raise InputError(
                f"{path} is cut short, or belongs to another model: it lacks the {tensor.nbytes:,} bytes of "
                f"'{tensor.name}' at offset {start:,}. Copy it again together with {self._label}."
            )
        if dtype.bitwidth < 8:
            packed = onnx.TensorProto(name=tensor.name, data_type=dtype, dims=shape, raw_data=raw.tobytes())
            return ir.serde.deserialize_tensor(packed)
        return ir.Tensor(raw.view(dtype.numpy()).reshape(shape), dtype, name=tensor.name)

    def _locate(self, base: str, written: str) -> Path:
        location, label = Path(written.replace("\\", "/")), self._label  # as an exporter on Windows writes it
        if PureWindowsPath(written).anchor or ".." in location.parts:
            raise InputError(f"{label} keeps its weights at {written}, outside its own folder. Move them beside it.")
        if self._model is None and not base and not location.is_file():
            raise InputError(f"The weights of {label} are in {location}, and were not loaded. Pass the model's path.")
        folders = [Path(base)] if self._model is None else [self._model.parent, self._model.resolve().parent]
        folder = next((each for each in folders if (each / location).is_file()), None)
        if folder is None:
            path = folders[0] / location
            raise InputError(f"{label} keeps its weights in {path}, which is missing. Copy that file with the model.")
        if self._model is not None and folder != folders[0]:  # only the model was linked
            self.entry = self._model.resolve()
        real = (folder / location).resolve()
        if not real.is_relative_to(folder.resolve()) and not self._stored_with_model(real):
            raise InputError(
                f"{label} keeps its weights in {folder / location}, a link to {real}, outside its own folder. "
                "If you trust it, copy that file beside the model."
            )
        return folder / location

    def _stored_with_model(self, real: Path) -> bool:
        """A link may lead where the model's own does, since whoever put the model there could read that already."""
        if self._model is None:
            return False
        model = Path(os.path.realpath(self._model))
        ours, theirs = (_BLOB.fullmatch(each.as_posix()) for each in (model, real))
        return real.parent == model.parent or (ours is not None and theirs is not None and ours[1] == theirs[1])
