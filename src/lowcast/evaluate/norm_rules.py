"""Find the spelled-out float16 norms that stop ONNX Runtime from loading a model.

Whatever the provider, the runtime fuses such a norm into a LayerNormalization, and takes in a Cast before it. The fused
op then has a float32 input and a float16 gain, which its schema forbids.
"""

from collections.abc import Iterator

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.ops import op
from lowcast.graph.opset import opset_of
from lowcast.graph.patterns import find_patterns
from lowcast.graph.schemas import is_float32
from lowcast.passes.widen import widened
from lowcast.targets import Target

_ONNXRUNTIME_BACKENDS = ("ort", "qnn", "webgpu")
_FIRST_OPSET_WITH_LAYER_NORM = 17
_PROBLEM = (
    "the runtime will fuse it into the spelled-out float16 norm after it, and then refuse the model; "
    "keep the norm in float32, or write it as a LayerNormalization"
)


def casts_into_norms(model: ir.Model, target: Target) -> Iterator[tuple[ir.Node, str]]:
    """Yield each Cast from float32 that only a spelled-out float16 norm reads, if ONNX Runtime runs the target."""
    if target.backend.partition(":")[0] not in _ONNXRUNTIME_BACKENDS or opset_of(model) < _FIRST_OPSET_WITH_LAYER_NORM:
        return
    casts = {node.outputs[0].name: node for node in walk.nodes(model.graph) if _narrows_for_centring(node)}
    if not casts:
        return
    for pattern in find_patterns(widened(model).graph):
        has_gain_and_bias = pattern.op_type == "LayerNormalization" and len(pattern.constants) == 2
        if has_gain_and_bias and pattern.source.name in casts:
            yield casts[pattern.source.name], _PROBLEM


def _narrows_for_centring(node: ir.Node) -> bool:
    narrows = op(node) == "Cast" and is_float32(node.inputs[0]) and node.outputs[0].dtype == ir.DataType.FLOAT16
    return narrows and set(map(op, node.successors())) == {"ReduceMean", "Sub"}
