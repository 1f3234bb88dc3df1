"""Find the weights that a model keeps in other files, and map them into memory.

A model names those files itself, so each name is checked before it is opened: it must stay within the model's folder,
or lead to the store that the model's own file is in.
"""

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
_BLOB = re.compile(r"(?P<cache>.*)/(blobs/[0-9a-f]{2}|[^/]+--[^/]+/blobs)/[0-9a-f]{40,64}")
"""A file in a Hugging Face cache: in its shared store, or in one repository's."""


def attach_weights(model: ir.Model, path: Path | None, label: str) -> list[Path]:
    """Turn every external tensor, in initializers and in attributes, into an array.

    The result lists the model's own file, by the path at which a runtime would find the weights, and then the files
    of weights. It is empty for a model that has no `path`.
    """
    files = _WeightFiles(path, label)
    for graph in _all_graphs(model):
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
    return [] if files.path_to_open is None else [files.path_to_open, *files.contents]


def _all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield graph
        yield from graph.subgraphs()


class _WeightFiles:
    """The files of one model's weights. Each is located and opened once, however many tensors it holds."""

    def __init__(self, model_path: Path | None, label: str) -> None:
        self._model_path = model_path
        self._label = label
        self._located: dict[tuple[str, str], Path] = {}
        self.contents: dict[Path, Array] = {}
        self.path_to_open = model_path
        """The model's path, or the file that it links to if the weights are beside only that one."""

    def attached(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """Return an external tensor as a view of its file's bytes, and any other tensor as it is."""
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        shape = tensor.shape.numpy()
        dtype = tensor.dtype
        if not tensor.size:
            return ir.Tensor(np.zeros(shape, dtype.numpy()), dtype, name=tensor.name)
        key = (str(tensor.base_dir), str(tensor.location))
        if key not in self._located:
            self._located[key] = self._locate(*key)
        path = self._located[key]
        if path not in self.contents:
            self.contents[path] = _bytes_of(path)

        start = tensor.offset or 0
        raw = self.contents[path][start : start + tensor.nbytes]
        if start < 0 or len(raw) != tensor.nbytes or tensor.length not in (None, 0, tensor.nbytes):
            raise InputError(
                f"{path} is cut short, or belongs to another model: it lacks the {tensor.nbytes:,} bytes of "
                f"'{tensor.name}' at offset {start:,}. Copy it again together with {self._label}."
            )
        if dtype.bitwidth < 8:  # several elements share a byte, so no view can show them
            packed = onnx.TensorProto(name=tensor.name, data_type=dtype, dims=shape, raw_data=raw.tobytes())
            return ir.serde.deserialize_tensor(packed)
        return ir.Tensor(raw.view(dtype.numpy()).reshape(shape), dtype, name=tensor.name)

    def _locate(self, base_dir: str, written: str) -> Path:
        """Return the path of the file that the model names as `written`, or refuse it."""
        label = self._label
        location = Path(os.path.normpath(written.replace("\\", "/")))  # an exporter on Windows writes backslashes
        if PureWindowsPath(written).anchor or ".." in location.parts:
            raise InputError(f"{label} keeps its weights at {written}, outside its own folder. Move them beside it.")
        if self._model_path is None and not base_dir and not location.is_file():
            raise InputError(f"The weights of {label} are in {location}, and were not loaded. Pass the model's path.")

        if self._model_path is None:
            folders = [Path(base_dir)]
        else:
            folders = [self._model_path.parent, self._model_path.resolve().parent]
        folder = next((each for each in folders if (each / location).is_file()), None)
        if folder is None:
            path = folders[0] / location
            raise InputError(f"{label} keeps its weights in {path}, which is missing. Copy that file with the model.")
        if self._model_path is not None and folder != folders[0]:  # only the model was linked
            self.path_to_open = self._model_path.resolve()

        real = (folder / location).resolve()
        if not real.is_relative_to(folder.resolve()) and not self._is_stored_with_model(real):
            raise InputError(
                f"{label} keeps its weights in {folder / location}, a link to {real}, outside its own folder. "
                "If you trust it, copy that file beside the model."
            )
        return folder / location

    def _is_stored_with_model(self, real: Path) -> bool:
        """A link may lead where the model's own does, since whoever put the model there could read that already."""
        if self._model_path is None:
            return False
        real_model = Path(os.path.realpath(self._model_path))
        if real.parent == real_model.parent:
            return True
        model_blob = _BLOB.fullmatch(real_model.as_posix())
        weights_blob = _BLOB.fullmatch(real.as_posix())
        return model_blob is not None and weights_blob is not None and model_blob["cache"] == weights_blob["cache"]


def _bytes_of(path: Path) -> Array:
    check_contents(path)
    if path.stat().st_size < _SMALL:
        return np.fromfile(path, np.uint8)
    return np.asarray(np.memmap(path, np.uint8, "r"))
