"""Smooth a Transformer's residual stream, so that one integer scale can hold it.

In many pre-norm models a few channels of a few tokens grow to thousands of times the rest, and then even 16 bits leave
the others only a few levels. Dividing those channels by a factor is free, since the layers that write to the stream
take it into their weights. A norm that reads the stream needs the true values, but it is blind to the size of a row:

    norm(x) = norm(RMSNormalization(x / factor, gain=factor))

So each norm gets a second one before it, which gives the factor back once the huge rows have been scaled down.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.ops import SHAPE_ONLY, op
from lowcast.graph.opset import opset_of
from lowcast.graph.schemas import is_float32
from lowcast.graph.walk import name_of
from lowcast.passes.smooth import divide_channels, mark_changed
from lowcast.plan import StreamSmoothing
from lowcast.support.errors import InputError
from lowcast.targets.ops import FUSED_SINCE
from lowcast.targets.scheme import Scheme

ADDED_OP = "RMSNormalization"
_UNIT_EPSILON = 1e-4  # for rows that have been normalised already; it changes them by half as much


@dataclass(frozen=True)
class Stream:
    """Adds of the top graph, each of which reads the one before, and the norms that read their results."""

    adders: tuple[ir.Node, ...]
    norms: tuple[ir.Node, ...]
    channels: int


def find_streams(graph: ir.Graph) -> dict[str, Stream]:
    """Return the residual streams, by the names of their first Adds."""
    chains: dict[ir.Value | None, list[ir.Node]] = {}  # by their last results
    for node in graph:
        if op(node) == "Add" and all(is_float32(each) and each.const_value is None for each in walk.inputs_of(node)):
            before = max(node.inputs, key=lambda value: len(chains.get(value, ())))
            chains[node.outputs[0]] = [*chains.pop(before, []), node]
    streams = {}
    for adders in chains.values():
        norms = [node for adder in adders for node, index in adder.outputs[0].uses() if index == 0 and _is_norm(node)]
        widths = {gain.size for norm in norms if (gain := walk.array_of(norm.inputs[1])) is not None}
        if len(adders) > 1 and len(widths) == 1 and not any(adder.outputs[0].is_graph_output() for adder in adders):
            streams[name_of(adders[0])] = Stream(tuple(adders), tuple(norms), widths.pop())
    return streams


def smooth_streams(model: ir.Model, entries: Mapping[str, StreamSmoothing], scheme: Scheme) -> None:
    """Divide each of a plan's streams by its factors, in place.

    It needs a float32 model in normal form. It changes weights, adds an RMSNormalization before each norm and a Mul
    where nothing can be folded, and renames the tensors whose values change. It leaves the outputs as they were, to
    about five digits.
    """
    editor = edit.Editor(model)
    streams = find_streams(model.graph)
    for name, entry in entries.items():
        stream = streams.get(name)
        if stream is None or entry.factor.shape != (stream.channels,):
            raise InputError(f"The plan smooths a residual stream from '{name}', but the model has none like it.")
        if opset_of(model) < FUSED_SINCE[ADDED_OP]:
            raise InputError(f"The plan smooths a stream, so its 'opset' must be {FUSED_SINCE[ADDED_OP]} or more.")
        _smooth_stream(editor, stream, entry, scheme)
    edit.prune(model.graph)


def _smooth_stream(editor: edit.Editor, stream: Stream, entry: StreamSmoothing, scheme: Scheme) -> None:
    results = [adder.outputs[0] for adder in stream.adders]
    for result in results:
        for reader, index in list(result.uses()):
            if reader in stream.norms and index == 0:
                _normalise_twice(editor, reader, entry)
            elif reader not in stream.adders and op(reader) not in SHAPE_ONLY:
                reader.replace_input_with(index, editor.before(reader)("Mul", result, entry.factor))
        mark_changed(editor, result)
    for adder in stream.adders:
        for index, value in enumerate(walk.inputs_of(adder)):
            if value not in results:
                divide_channels(editor, adder, index, entry.factor, scheme)


def _normalise_twice(editor: edit.Editor, norm: ir.Node, entry: StreamSmoothing) -> None:
    """The product of the two epsilons acts as the norm's own did."""
    epsilon = norm.attributes.get_float("epsilon", 1e-5) or 0.0
    second = max(epsilon, _UNIT_EPSILON)
    first = editor.before(norm)(ADDED_OP, norm.inputs[0], entry.factor, axis=-1, epsilon=epsilon / second)
    norm.replace_input_with(0, first)
    norm.attributes["epsilon"] = ir.AttrFloat32("epsilon", second)


def _is_norm(node: ir.Node) -> bool:
    if op(node) not in ("LayerNormalization", "RMSNormalization") or len(walk.outputs_of(node)) > 1:
        return False
    gain = walk.array_of(node.inputs[1])
    return gain is not None and gain.ndim == 1 and gain.size > 1 and node.attributes.get_int("axis", -1) == -1
