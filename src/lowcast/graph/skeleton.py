"""A model's protobuf without its weights, which is all that ONNX's own tools need and is quick to make."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from lowcast.graph import walk

_LARGE = 1024  # bytes
_NOWHERE = "#weights"  # the checker takes a location that starts with '#' to be in memory


def is_weight(tensor: ir.TensorProtocol | None) -> bool:
    """Large, and not of a type whose contents shape inference reads."""
    if tensor is None or tensor.dtype in (ir.DataType.INT64, ir.DataType.STRING):
        return False
    return tensor.dtype.bitwidth >= 8 and tensor.nbytes > _LARGE


def skeleton(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """The model with a placeholder for each weight, and the weights by name."""
    with without_contents(model, is_weight) as weights:
        return to_proto(model), weights


@contextmanager
def without_contents(
    model: ir.Model, chosen: Callable[[ir.TensorProtocol], bool]
) -> Iterator[dict[str, ir.TensorProtocol]]:
    """Within the block, the chosen constants are placeholders. Gives their tensors by name."""
    tensors = {value: value.const_value for value in walk.constants(model.graph)}
    holders = {value: tensor for value, tensor in tensors.items() if tensor is not None and chosen(tensor)}
    try:
        for value, tensor in holders.items():
            shape, name = ir.Shape(tensor.shape.numpy()), walk.name_of(value)
            value.const_value = ir.ExternalTensor(_NOWHERE, 0, tensor.nbytes, tensor.dtype, shape=shape, name=name)
        yield {walk.name_of(value): tensor for value, tensor in holders.items()}
    finally:
        for value, original in holders.items():
            value.const_value = original


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Serialise, annotating only the results of ops that ONNX cannot infer: other annotations only go stale."""
    proto = ir.serde.serialize_model(model)
    opaque = {value.name for node in walk.nodes(model.graph) if not is_standard(node) for value in node.outputs}
    for graph in proto_graphs(proto.graph):
        kept = [info for info in graph.value_info if info.name in opaque] if opaque else []
        del graph.value_info[:]
        graph.value_info.extend(kept)
    return proto


def is_standard(node: ir.Node) -> bool:
    return onnx.defs.has(node.op_type, node.domain)


def proto_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from proto_graphs(attribute.g)
            for body in attribute.graphs:
                yield from proto_graphs(body)
