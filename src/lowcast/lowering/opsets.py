"""Choose the opset of a lowering: the oldest that its formats need, and never one beyond the target's greatest."""

from contextlib import suppress

import onnx_ir as ir

from lowcast.formats.precisions import LADDERS
from lowcast.graph import walk
from lowcast.graph.ops import is_heavy, op
from lowcast.graph.opset import at_opset, opset_of
from lowcast.graph.schemas import first_opset_taking, touches_float32
from lowcast.graph.tensors import dtype_of
from lowcast.lowering.request import Request
from lowcast.passes.quantise import opset_for
from lowcast.plan import Choice, Plan
from lowcast.support.errors import InputError
from lowcast.targets import Target
from lowcast.targets.ops import FUSED_SINCE

_OLDEST_OPSET = 7  # ONNX Runtime has no kernels for earlier ones
_NEWEST_OPSET = 22  # the last that added a 16-bit type to a matrix op


def choose_opset(model: ir.Model, plan: Plan, request: Request) -> int:
    """Return the opset for the plan, or refuse a source or a precision that is too new for the target."""
    target, current = request.target, opset_of(model)
    limit = f"The target {target.name} takes no opset over {target.max_opset}"
    if not target.takes_opset(current):
        raise InputError(f"{limit}, and the model is at opset {current}. Export it at {target.max_opset} or earlier.")
    needs = {request.ladder: opset_for(plan)}
    wishes: set[int] = set()
    if request.half_ladder is not None:
        half = dtype_of(LADDERS[request.half_ladder].start.activations.as_float)
        start = max(current, _OLDEST_OPSET)
        needs[request.half_ladder] = first_opset_taking("Cast", half, start) or start
        wishes = {first_opset_taking(op_type, half, start) or start for op_type in _matrix_op_types(model, request)}
    for precision, opset in needs.items():
        if not target.takes_opset(opset):
            raise InputError(f"{limit}, and {precision} needs opset {opset}. Choose another precision.")

    needed = max(current, *needs.values(), *(FUSED_SINCE[fusion.op] for fusion in plan.fusions.values()))
    # A matrix op whose wish cannot be met, by the target or by ONNX's converter, stays in float32.
    for opset in sorted(wishes, reverse=True):
        if needed < opset <= _NEWEST_OPSET and target.takes_opset(opset) and _keeps_kernels(model, opset, target):
            with suppress(InputError):
                at_opset(model, opset)
                return opset
    return needed


def rungs_within_opset(request: Request) -> tuple[str, ...]:
    """Return the precisions that a quantised node may take, without those that need too new an opset."""
    target = request.target

    def fits(rung: str) -> bool:
        plan = Plan(request.ladder, scheme=target.quantisation, nodes={"any node": Choice(rung)})
        return target.takes_opset(opset_for(plan))

    return tuple(filter(fits, target.rungs(request.ladder)))


def _keeps_kernels(model: ir.Model, opset: int, target: Target) -> bool:
    """Whether each op that has a kernel on the target still has one when the model is raised to this opset."""
    missing, current = target.missing_kernels, opset_of(model)
    ops = set(map(op, walk.nodes(model.graph)))
    return all(missing.lacks_op(each, current) or not missing.lacks_op(each, opset) for each in ops)


def _matrix_op_types(model: ir.Model, request: Request) -> set[str]:
    """Return the types of the matrix ops that may take a 16-bit float."""
    kept = request.pins.kept
    heavy = [node for node in walk.nodes(model.graph) if is_heavy(node) and touches_float32(node)]
    return {op(node) for node in heavy if node.name not in kept and node.op_type not in request.target.float32_ops}
