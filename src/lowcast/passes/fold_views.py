"""Fold the nodes that only rearrange, cut up or measure a weight, so that each of its readers sees a plain constant.

A tied head reads its table through a Transpose, and a packed projection is read through a Split. Until those are
folded, the matrix ops behind them do not look like layers with weights.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.ops import SHAPE_ONLY, op
from lowcast.graph.opset import opset_of
from lowcast.graph.sharing import SMALLEST_WEIGHT
from lowcast.graph.walk import name_of

_VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
_CUTS = frozenset({"Concat", "Slice", "Split"})


def foldable_views(model: ir.Model, *, casts: bool, skip: Collection[str] = ()) -> list[str]:
    """Name the nodes that `fold_views` can fold, in order, apart from those to `skip` and whatever follows them.

    With `casts`, those from another float type to float32 are among them. Folding one may double a weight's size, so it
    pays only if the weight is quantised afterwards.
    """
    weights = {value for value in walk.constants(model.graph) if _is_float_weight(value)}
    names = []
    for node in walk.nodes(model.graph):
        if node.name in skip or walk.operand(node, 0) not in weights:
            continue
        if op(node) in SHAPE_ONLY:
            names.append(name_of(node))
            continue
        inputs = walk.inputs_of(node)
        is_fixed = all(value in weights or value.const_value is not None for value in inputs)
        if not is_fixed or any(value.is_graph_output() for value in node.outputs):
            continue
        widens = casts and op(node) == "Cast" and node.outputs[0].dtype == ir.DataType.FLOAT
        # Parts of a weight that is also read whole would be stored twice.
        cuts = op(node) in _CUTS and all(_is_only_cut(value) for value in inputs if value in weights)
        if op(node) in _VIEWS or widens or cuts:
            names.append(name_of(node))
            weights.update(node.outputs)
    return names


def fold_views(model: ir.Model, names: Collection[str]) -> None:
    """Replace the named nodes by constants, in place.

    It needs names that `foldable_views` gave. Each result becomes a constant of the same name, so a weight may now be
    held several times. It leaves every result the same to the bit.
    """
    opset = opset_of(model)
    for node in walk.nodes(model.graph):
        if node.name not in names or any(value.const_value is None for value in walk.inputs_of(node)):
            continue
        graph, arrays = edit.graph_of(node), _evaluate(node, opset)
        if node.outputs[0].is_graph_output():  # which needs a node
            editor = edit.Editor(model)
            edit.replace(node, editor.before(node)("Identity", np.asarray(arrays[0])))
            continue
        constants = []
        for result, array in zip(node.outputs, arrays, strict=True):
            constant = ir.Value(name=result.name)
            edit.set_contents(constant, ir.Tensor(np.asarray(array, order="C")))
            result.replace_all_uses_with(constant)
            constants.append(constant)
        graph.remove(node, safe=True)
        for constant in constants:
            graph.initializers.add(constant)
    edit.drop_unused_constants(model.graph)


def _is_float_weight(value: ir.Value) -> bool:
    tensor = value.const_value
    return tensor is not None and tensor.dtype.is_floating_point() and tensor.size >= SMALLEST_WEIGHT


def _is_only_cut(weight: ir.Value) -> bool:
    return all(op(use.node) in _CUTS | SHAPE_ONLY for use in weight.uses())


def _evaluate(node: ir.Node, opset: int) -> list[Array]:
    evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset})
    inputs = {name_of(value): walk.array_of(value) for value in walk.inputs_of(node)}
    return [np.asarray(result) for result in evaluator.run(None, inputs)]
