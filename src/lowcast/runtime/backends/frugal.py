"""Sessions for large models. ONNX Runtime copies each initializer and then packs it, but reads an input in place."""

import threading
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnxruntime

from lowcast.formats.arrays import Tensors
from lowcast.graph import edit, walk
from lowcast.graph.skeleton import is_weight
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.backends.ort import CPU, Session
from lowcast.runtime.backends.portable import feeder, with_portable_io


def frugal_session(model: ir.Model, configure: Callable[[Any], None] | None = None) -> Runner:
    """Feeds the weights with every sample, so it holds no copy of them, and runs matrix ops a little slower.

    A sample may hold other contents for a weight, under the weight's name.
    """
    model, weights = with_portable_io(model).clone(), {}
    inputs_of = feeder(model)
    for value in walk.constants(model.graph):
        array = walk.array_of(value)
        if array is not None and is_weight(value.const_value) and array.dtype.isbuiltin != 2:  # not ml_dtypes'
            weights[walk.name_of(value)] = array
            del edit.graph_of(value).initializers[walk.name_of(value)]
            value.const_value = None
            model.graph.inputs.append(value)

    def sparing(options: Any) -> None:
        # In the order written, a weight is widened just before its use. A pattern would reserve its room twice.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        if configure is not None:
            configure(options)

    session = Session(model, CPU, sparing)
    turn = threading.Lock()  # runs side by side would each hold their own activations and widened weights

    def run(sample: Tensors) -> Tensors:
        current = {name: sample.get(name, array) for name, array in weights.items()}
        with turn:
            return session({**inputs_of(sample), **current})

    return run
