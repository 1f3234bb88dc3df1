"""Join a decoder's graphs for first and later steps into one, and split a lowered one again.

The two hold the same weights and share a cache. Lowered as one graph, they get the same weights and fit each other.
"""

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.normalise import normalise
from lowcast.graph.walk import name_of
from lowcast.passes.branches import fold_constant_ifs
from lowcast.support.errors import InputError

SWITCH = "use_cache_branch"


def merge_decoders(first_step: ir.Model, later_steps: ir.Model, label: str) -> ir.Model:
    """Return one model whose If runs either graph, as Optimum's merged decoders do. It has all their inputs."""
    first, later = first_step.graph.clone(), later_steps.graph.clone()
    declared = {name_of(value): value for value in (*first.inputs, *later.inputs)}
    inputs = {name: ir.Value(name=name, type=value.type, shape=value.shape) for name, value in declared.items()}
    outputs = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in first.outputs]
    given = {value.name: value for value in later.outputs}
    later.outputs.clear()
    later.outputs.extend(given.get(value.name) or _placeholder(later, value) for value in outputs)
    constants = [*_as_branch(first, inputs, "first"), *_as_branch(later, inputs, "later")]

    switch = ir.val(SWITCH, ir.DataType.BOOL, [1])
    node = ir.node("If", [switch], {"then_branch": later, "else_branch": first}, outputs=outputs, name="steps")
    opsets = {**later_steps.opset_imports, **first_step.opset_imports}
    graph = ir.Graph(
        [*inputs.values(), switch], outputs, nodes=[node], initializers=constants, opset_imports=opsets, name="merged"
    )
    model = ir.Model(graph, ir_version=first_step.ir_version, metadata_props=dict(first_step.metadata_props))
    normalise(model, label)
    return model


def _placeholder(graph: ir.Graph, like: ir.Value) -> ir.Value:
    """Later steps do not give the encoder's cache again, so that branch gives an empty tensor in its place."""
    assert like.dtype is not None
    empty = np.zeros((0,) * len(like.shape or (0,)), like.dtype.numpy())
    node = ir.node("Constant", [], {"value": ir.tensor(empty)}, name=f"{like.name}_placeholder")
    graph.append(node)
    node.outputs[0].name, node.outputs[0].type = like.name, like.type
    return node.outputs[0]


def _as_branch(graph: ir.Graph, inputs: dict[str, ir.Value], prefix: str) -> list[ir.Value]:
    """Make the graph read the outer inputs, give it names of its own, and take its constants out."""
    for value in list(graph.inputs):
        value.replace_all_uses_with(inputs[name_of(value)])
    graph.inputs.clear()
    constants = list(graph.initializers.values())
    graph.initializers.clear()
    for value in (*constants, *(value for node in walk.nodes(graph) for value in walk.outputs_of(node))):
        value.name = f"{prefix}/{value.name}"
    for node in walk.nodes(graph):
        node.name = f"{prefix}/{node.name}"
    for value in graph.outputs:
        value.shape = None
    return constants


def step_of(merged: ir.Model, like: ir.Model, label: str, *, cached: bool) -> ir.Model:
    """Return a merged decoder's graph for first or for later steps, with the inputs and outputs of `like`."""
    model = fold_constant_ifs(merged, {SWITCH: np.array([cached])}).model.clone()
    graph = model.graph
    inputs = {value.name: value for value in graph.inputs}
    outputs = {value.name: value for value in graph.outputs}
    wanted = {value.name for value in like.graph.inputs}
    if wanted <= inputs.keys() and all(value.name in outputs for value in like.graph.outputs):
        graph.outputs[:] = [outputs[value.name] for value in like.graph.outputs]
        edit.prune(graph)
    if wanted - inputs.keys() or any(value.uses() for name, value in inputs.items() if name not in wanted):
        raise InputError(f"{label} does not belong to the merged decoder beside it. Export the model again.")
    graph.inputs[:] = [inputs[value.name] for value in like.graph.inputs]
    for port, original in zip((*graph.inputs, *graph.outputs), (*like.graph.inputs, *like.graph.outputs), strict=True):
        port.shape = original.shape
    model.metadata_props.update(like.metadata_props)
    return model
