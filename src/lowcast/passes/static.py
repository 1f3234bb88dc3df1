"""Make a model static, for a compiler that takes only fixed shapes.

With the inputs' shapes fixed, all that follows from them is constant: sizes, positions, and tables that are resized to
the input. A compiler would fold these itself, but not once Q/DQ nodes stand among them.
"""

from collections.abc import Mapping

import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.infer import infer_types
from lowcast.graph.walk import name_of
from lowcast.plan import Constant, Shape
from lowcast.support.errors import InputError


def make_static(model: ir.Model, shapes: Mapping[str, Shape], constants: Mapping[str, Constant]) -> None:
    """Fix the shapes of inputs and outputs, and replace tensors of the top graph by constants, in place.

    It needs a model in normal form. It removes the nodes that only computed those tensors, and infers every shape
    anew. It leaves what the model computes for inputs of these shapes.
    """
    graph = model.graph
    ports = {name_of(value): value for value in (*graph.inputs, *graph.outputs)}
    for name, shape in shapes.items():
        if name not in ports:
            raise InputError(f"The plan fixes the shape of '{name}', but the model has no such input or output.")
        ports[name].shape = ir.Shape(shape.sizes)
    results = {name_of(value): value for node in graph for value in walk.outputs_of(node) if value.name not in ports}
    for name, constant in constants.items():
        if name not in results:
            raise InputError(f"The plan has a constant for '{name}', but the model computes no such tensor.")
        replacement = ir.Value(name=name)
        edit.set_contents(replacement, ir.Tensor(constant.values))
        results[name].replace_all_uses_with(replacement)
        results[name].name = f"{name}_folded"  # its node stays if it has other results
        graph.initializers.add(replacement)
    edit.prune(graph)
    infer_types(model, "The model, with fixed shapes,")
