"""Evaluate one node for the oracle.

A kernel of our own is used if there is one, and otherwise `onnx.reference`. An op that neither knows is borrowed from
ONNX Runtime, and the report says so.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import RuntimeImplementationError

from lowcast.graph.ops import QUANTISERS, RECURRENT, op
from lowcast.graph.skeleton import is_standard
from lowcast.runtime.backends.ort import Session, literally
from lowcast.runtime.oracle.kernels import KERNELS, Call
from lowcast.runtime.oracle.recurrent import recur

WIDENED = {np.dtype(dtype.numpy()) for dtype in ir.DataType if dtype.name in ("FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE")}
"""The types that the oracle holds as float64. It keeps 8-bit floats, like integers, as they are."""
_TYPE_HINTS = ("stash_type", "precision", "softmax_precision")
# There the reference loops over each element in Python, and one image takes hours.
_TOO_SLOW = {"Resize"} if onnx.__version__.startswith("1.21.") else set()


def as_float(item: Any, dtype: Any) -> Any:
    """Convert the floats of 16 bits or more in a tensor, a sequence or an absent value."""
    if isinstance(item, list):
        return [as_float(each, dtype) for each in item]
    if item is None or isinstance(item, dict):
        return item
    item = np.asarray(item)
    return item.astype(dtype, copy=False) if item.dtype in WIDENED else item


class NodeEvaluator:
    """Computes one node from arrays, in the float type that they have."""

    def __init__(self, node: ir.Node, opsets: dict[str, int]) -> None:
        self._node = node
        self._opsets = opsets
        if op(node) in QUANTISERS:  # the reference has them only from here on; later versions just add types
            self._opsets = opsets | {"": max(opsets[""], 21)}
        self._attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        has_further_results = any(value.name for value in node.outputs[1:])
        self._kernel = None if has_further_results else KERNELS.get(op(node))
        self._programs: dict[tuple[Any, ...], Callable[[dict[str, Any]], Sequence[Any]]] = {}
        self.borrowed = not is_standard(node) or op(node) in _TOO_SLOW
        """Whether ONNX Runtime computes it, so that the oracle is no judge of that runtime here."""

    def __call__(self, inputs: list[Any], nudge: float = 0.0) -> list[Any]:
        """The node's results. An integer kernel adds `nudge` steps before it rounds."""
        node = self._node
        if self._kernel is not None:
            return [self._kernel(Call(self._attributes, self._opsets[""], nudge), *inputs)]
        if op(node) in RECURRENT:
            return recur(node.op_type, self._attributes, inputs)
        if op(node) == "Cast" and np.dtype(ir.DataType(self._attributes["to"]).numpy()) in WIDENED:
            return [inputs[0].astype(np.float64)]
        if op(node) in QUANTISERS or (op(node) == "Cast" and _is_tiny_float(node.outputs[0])):
            inputs = [as_float(each, np.float32) for each in inputs]  # all that the reference takes
        if op(node) == "Resize":  # sizes are defined by float32 arithmetic on the scales
            inputs = [inputs[0], *(as_float(each, np.float32) for each in inputs[1:])]
        if op(node) != "BitCast" and not self.borrowed:
            try:
                return self._run(inputs)
            except (NotImplementedError, RuntimeImplementationError):
                self.borrowed = True
        declared = (value.dtype.numpy() if value is not None and value.dtype else None for value in node.inputs)
        return self._run([as_float(x, dtype or np.float32) for x, dtype in zip(inputs, declared, strict=True)])

    def _run(self, inputs: list[Any]) -> list[Any]:
        types = tuple(getattr(each, "dtype", None) for each in inputs)
        if (key := (self.borrowed, *types)) not in self._programs:
            self._programs[key] = _program(self._alone(types).SerializeToString(), self.borrowed)
        results = iter(self._programs[key]({f"in{index}": each for index, each in enumerate(inputs)}))
        return [next(results) if value.name else None for value in self._node.outputs]

    def _alone(self, types: Sequence[Any]) -> onnx.ModelProto:
        """The node as a model with plain names, so that equal nodes share one program."""
        node = ir.serde.serialize_node(self._node)
        node.name = node.doc_string = ""
        del node.metadata_props[:]
        node.input[:] = [name and f"in{index}" for index, name in enumerate(node.input)]
        node.output[:] = [name and f"out{index}" for index, name in enumerate(node.output)]
        for index in reversed(range(len(node.attribute))):
            if node.attribute[index].name in _TYPE_HINTS and not self.borrowed:
                del node.attribute[index]
        inputs = [
            onnx.helper.make_tensor_value_info(name, ir.DataType.from_numpy(dtype), None)
            if dtype is not None
            else onnx.ValueInfoProto(name=name)
            for name, dtype in zip(node.input, types, strict=False)
            if name
        ]
        graph = onnx.helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=n) for n in node.output if n])
        imports = [onnx.helper.make_opsetid(*entry) for entry in self._opsets.items()]
        return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)


@lru_cache(maxsize=4096)
def _program(serialised: bytes, borrowed: bool) -> Callable[[dict[str, Any]], Sequence[Any]]:
    model = onnx.ModelProto.FromString(serialised)
    if borrowed:
        session = Session(ir.serde.deserialize_model(model), configure=literally)
        return lambda feed: list(session(feed).values())
    reference = ReferenceEvaluator(model)
    return lambda feed: list(reference.run(None, feed))


def _is_tiny_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point() and value.dtype.bitwidth <= 8
