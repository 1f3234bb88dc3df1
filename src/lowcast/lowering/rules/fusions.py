"""Choose which spelled-out activations and norms become the target's own ops."""

import onnx_ir as ir

from lowcast.graph.opset import at_opset
from lowcast.graph.patterns import find_patterns
from lowcast.graph.walk import name_of
from lowcast.lowering.request import Request
from lowcast.plan import Fusion
from lowcast.support.errors import InputError
from lowcast.targets.ops import FUSED_SINCE


def choose_fusions(model: ir.Model, request: Request) -> dict[str, Fusion]:
    """Fuse each pattern whose op the target asks for, unless its nodes are pinned differently from each other."""
    if not request.target.fuse:
        return {}
    fusions = {}
    for pattern in find_patterns(model.graph):
        names = tuple(map(name_of, pattern.nodes))
        pins = {request.pins.precisions.get(name) for name in names}
        if pattern.op_type in request.target.fuse and len(pins) == 1:
            fusions[names[-1]] = Fusion(pattern.op_type, names, f"the target has a {pattern.op_type}")
    for opset in sorted({FUSED_SINCE[fusion.op] for fusion in fusions.values()}, reverse=True):
        if request.target.takes_opset(opset) and _can_reach(model, opset):
            return {name: fusion for name, fusion in fusions.items() if FUSED_SINCE[fusion.op] <= opset}
    return {}


def _can_reach(model: ir.Model, opset: int) -> bool:
    try:
        at_opset(model, opset)
    except InputError:
        return False
    return True
