"""ONNX Runtime, on the provider that was asked for and no other."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from lowcast.formats.arrays import Array, Tensors
from lowcast.graph import walk
from lowcast.graph.skeleton import proto_graphs, skeleton
from lowcast.graph.unknown import refusal
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.backends.libraries import libraries_in_use
from lowcast.runtime.backends.portable import feeder, with_portable_io
from lowcast.support.errors import InputError, RunError, did_you_mean, one_line

CPU = "CPUExecutionProvider"
onnxruntime.disable_telemetry_events()  # for a program that imported ONNX Runtime before lowcast


@dataclass(frozen=True)
class OnnxRuntime:
    """A default session, as a user's program would open it."""

    provider: str = CPU

    @classmethod
    def on(cls, provider: str) -> "OnnxRuntime":
        available = {
            name.lower().removesuffix("executionprovider"): name for name in onnxruntime.get_available_providers()
        }
        key = provider.lower().removesuffix("executionprovider") or "cpu"
        if key not in available:
            if key in {name.lower().removesuffix("executionprovider") for name in onnxruntime.get_all_providers()}:
                raise RunError(
                    f"This ONNX Runtime was built without {provider}; it has {', '.join(available)}. "
                    "Install a build that has it, such as onnxruntime-gpu."
                )
            raise InputError(f"ONNX Runtime has no provider '{provider}'.{did_you_mean(key, available)}")
        return cls(available[key])

    @property
    def name(self) -> str:
        return "ort" if self.provider == CPU else f"ort:{self.provider}"

    def open(self, model: ir.Model) -> Runner:
        return Session(with_portable_io(model), self.provider, trusts_names=True)


def literally(options: Any) -> None:
    """Run each node as written and in the order written, which frees observed values early."""
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED


class _InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    def _validate_input(self, names: list[str]) -> None:
        """The runtime checks inputs again, and this first check takes time with the square of their number."""


class Session:
    """Weights go to the runtime as arrays, so opening one costs no serialising and has no 2 GB limit.

    The runtime lets tensors share a buffer if their axes have the same names, and stops if the sizes then differ.
    Only a session that `trusts_names` shows it the model's own, as a user's would.
    """

    def __init__(
        self,
        model: ir.Model,
        provider: str = CPU,
        configure: Callable[[Any], None] | None = None,
        *,
        trusts_names: bool = False,
        **arguments: Any,
    ) -> None:
        self._feed = feeder(model)
        proto, weights = skeleton(model)
        _hoist_placeholders(proto)
        if not trusts_names:
            _name_axes_apart(proto)
        # The runtime drops weights that nothing reads, and then refuses to be given them.
        unread = {
            value.name for value in walk.constants(model.graph) if not value.uses() and not value.is_graph_output()
        }
        weights = {name: tensor for name, tensor in weights.items() if name not in unread}
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Idle threads would otherwise spin against those of the next session.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if configure is not None:
            configure(options)
        try:
            for library in libraries_in_use():
                options.register_custom_ops_library(library)
            self._weights = [_ort_value(tensor) for tensor in weights.values()]
            options.add_external_initializers(list(weights), self._weights)
            self._session = _InferenceSession(
                proto.SerializeToString(), options, [provider], enable_fallback=0, **arguments
            )
        except Exception as error:  # its exceptions share no base class
            raise refusal(model, _cause(error)) from error
        if provider not in self._session.get_providers():
            raise RunError(f"ONNX Runtime could not start {provider}. Check that its libraries are installed.")
        self._outputs = [output.name for output in self._session.get_outputs()]

    def __call__(self, sample: Tensors) -> Tensors:
        try:
            results = self._session.run(None, self._feed(sample))
        except Exception as error:
            raise RunError(f"ONNX Runtime failed: {_cause(error)}") from error
        return {name: _as_array(result) for name, result in zip(self._outputs, results, strict=True)}

    def end_profiling(self) -> str:
        """Write the profile that the session's options asked for, and return its path."""
        return str(self._session.end_profiling())


def open_file(path: Path) -> Runner:
    """Run a file node by node, just as it was saved. lowcast's own reading of it plays no part."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    literally(options)
    try:
        session = onnxruntime.InferenceSession(str(path), options, [CPU], enable_fallback=0)
    except Exception as error:
        raise RunError(f"ONNX Runtime cannot load {path}: {_cause(error)}") from error

    def run(sample: Tensors) -> Tensors:
        try:
            results = session.run(None, {each.name: sample[each.name] for each in session.get_inputs()})
        except Exception as error:
            raise RunError(f"ONNX Runtime failed: {_cause(error)}") from error
        return {each.name: _as_array(result) for each, result in zip(session.get_outputs(), results, strict=True)}

    return run


def _hoist_placeholders(proto: onnx.ModelProto) -> None:
    """The runtime fills in weights only in the main graph. Names are unique, so subgraphs still find theirs."""
    for graph in list(proto_graphs(proto.graph))[1:]:
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].data_location == onnx.TensorProto.EXTERNAL:
                proto.graph.initializer.append(graph.initializer[index])
                del graph.initializer[index]


def _name_axes_apart(proto: onnx.ModelProto) -> None:
    """Give each named axis a name of its own, which is true of any model."""
    infos = [info for graph in proto_graphs(proto.graph) for info in (*graph.input, *graph.value_info)]
    for info in (*infos, *proto.graph.output):
        for position, axis in enumerate(info.type.tensor_type.shape.dim):
            if axis.dim_param:
                axis.dim_param = f"{info.name}[{position}]"


def _ort_value(tensor: ir.TensorProtocol) -> Any:
    array = np.require(tensor.numpy(), requirements=["C", "A"])
    if array.dtype.isbuiltin == 2:  # one of ml_dtypes'
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), tensor.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _as_array(result: Any) -> Array:
    """A sequence, a map or an absent optional as one flat array, so that it can be compared too."""
    if isinstance(result, np.ndarray):
        return result
    if isinstance(result, dict):
        return np.array(list(result.values()))
    return np.concatenate([_as_array(item).ravel() for item in result]) if result else np.zeros(0, np.float32)


def _cause(error: Exception) -> str:
    return one_line(error, 600).removeprefix("[ONNXRuntimeError] : ").lstrip("0123456789 :")
