"""Find the nodes for which a target has no kernel. A runtime leaves those to the CPU, and a compiler refuses them."""

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.infer import type_name
from lowcast.graph.ops import op
from lowcast.graph.opset import opset_of
from lowcast.support.errors import some_of
from lowcast.targets import Target


def kernel_problems(node: ir.Node, opset: int, target: Target) -> Iterator[str]:
    """Yield a clause for each kernel that the node needs and the target lacks."""
    missing = target.missing_kernels
    if missing.lacks_op(op(node), opset):
        yield f"the target has no kernel for {node.op_type} at opset {opset}"
        return
    used = dict.fromkeys(value.dtype for value in (*walk.inputs_of(node), *walk.outputs_of(node)))
    for dtype in used:
        if dtype is not None and missing.lacks_type(op(node), opset, dtype):
            yield f"the target has no {type_name(dtype)} kernel for {node.op_type} at opset {opset}"


def missing_kernel_notes(model: ir.Model, target: Target) -> list[str]:
    """Return one note for each kernel that the model needs and the target lacks, with the nodes concerned."""
    opset = opset_of(model)
    nodes_by_problem = defaultdict(list)
    for node in walk.nodes(model.graph):
        for problem in kernel_problems(node, opset, target):
            nodes_by_problem[problem].append(f"'{node.name}'")
    return [
        f"{some_of(names)} will fall back to the CPU or be refused: {problem}."
        for problem, names in nodes_by_problem.items()
    ]
