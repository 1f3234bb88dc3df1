"""Replace spelled-out activations and norms by the single ops that a target has.

Hardware without floats rounds every tensor between two ops. Inside a GELU or a norm those are cubes and squares, which
no 8-bit grid holds, whereas the single op is a lookup table or has wide arithmetic of its own.
"""

from collections.abc import Mapping

import onnx_ir as ir

from lowcast.graph import edit
from lowcast.graph.opset import opset_of
from lowcast.graph.patterns import find_patterns
from lowcast.graph.walk import name_of
from lowcast.plan import Fusion
from lowcast.support.errors import InputError
from lowcast.targets.ops import FUSED_SINCE


def fuse_patterns(model: ir.Model, fusions: Mapping[str, Fusion]) -> None:
    """Make a plan's fusions in place. Each is given by the name of its pattern's last node.

    It needs a model in normal form, at an opset that has the ops. Each new node takes the name of that last node, and
    its result keeps its name. It leaves what the model computes, up to the digits of the pattern's constants.
    """
    editor = edit.Editor(model)
    patterns = {name_of(pattern.last): pattern for pattern in find_patterns(model.graph)}
    for name, fusion in fusions.items():
        pattern = patterns.get(name)
        if pattern is None or pattern.op_type != fusion.op:
            raise InputError(f"The plan fuses a {fusion.op} that ends at '{name}', but the model has none there.")
        if opset_of(model) < FUSED_SINCE[fusion.op]:
            raise InputError(f"The plan fuses a {fusion.op}, so its 'opset' must be {FUSED_SINCE[fusion.op]} or more.")
        # The last node is rewritten where it stands, since its result may be the next pattern's source.
        node = pattern.last
        node.op_type = pattern.op_type
        node.attributes.clear()
        node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(pattern.attributes)})
        node.resize_inputs(1)
        node.replace_input_with(0, pattern.source)
        for index, constant in enumerate(pattern.constants, start=1):
            editor.set_operand(node, index, constant)
    edit.prune(model.graph)
