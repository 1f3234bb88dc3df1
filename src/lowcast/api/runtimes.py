"""Which real runtime checks a lowering, and what the result says of it."""

from dataclasses import replace

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.figures import RuntimeFigures
from lowcast.lowering.draft import Draft
from lowcast.lowering.last_word import Runtime
from lowcast.lowering.request import Request
from lowcast.runtime.choose import choose_runtime
from lowcast.runtime.stepped import Stepped
from lowcast.support.errors import RunError
from lowcast.support.files import PathLike
from lowcast.targets import Target, load_target


class _NoTarget(str):
    """Equal to "generic", as the default always was, and yet told apart from a "generic" that the caller gave."""


NO_TARGET = _NoTarget("generic")
_THIS_MACHINE = "ort-cpu"


def target_for(target: PathLike, ladder: str) -> PathLike:
    """With no target, a precision that only this machine's ONNX Runtime has is lowered for that."""
    if target is NO_TARGET and ladder not in load_target(target).precisions:
        return _THIS_MACHINE
    return target


def with_runtime(request: Request, *, target_given: bool) -> Request:
    """Add the target's runtime if it is installed. With no target, that is this machine's ONNX Runtime."""
    target = request.target if target_given else load_target(_THIS_MACHINE)
    if not target.backend:
        return request
    # The runtime shows what skipping the rounding does. Which nodes it skips varies, so the emulator rounds them all.
    target = replace(target, rounds_between_nodes=True)
    request = request.for_target(replace(request.target, rounds_between_nodes=True))
    try:
        backend = choose_runtime(target.backend)
    except RunError as error:
        return replace(request, why_no_runtime=f"Only the emulator checked this, and not {target.backend}. {error}")
    offered = all(name in target.precisions for name in (request.ladder, request.rest) if name)
    # Q/DQ nodes of any type run in float at worst, but a 16-bit float needs kernels of its own.
    lacks_kernels = request.half_ladder is not None and request.half_ladder not in target.precisions
    request = replace(request, runtime=Runtime(backend, may_refuse=lacks_kernels))
    if target == request.target or not offered or not request.precision.is_quantised:
        return request
    request = request.for_target(_with_blocks_of(target, request.target))
    return request if request.precision.is_weight_only else replace(request, second_target=target)


def _with_blocks_of(source: Target, target: Target) -> Target:
    """Return the target, storing weights in blocks as `source` does."""
    return replace(target, quantisation=replace(target.quantisation, blocks=source.quantisation.blocks))


def runtime_figures(
    draft: Draft, source: ir.Model, request: Request, evaluator: Evaluator | None
) -> RuntimeFigures | None:
    check = draft.runtime_check
    if check is None or request.runtime is None:
        return None
    if check.score is None or evaluator is None:
        return RuntimeFigures(check.backend, None, None, check.fallback.nodes)
    if isinstance(evaluator.workload, Stepped):  # it is timed later, with all the model's graphs
        return RuntimeFigures(check.backend, check.score.sqnr_db, None, check.fallback.nodes)
    speedup = request.runtime.speedup(source, draft.model.value, evaluator.workload)
    return RuntimeFigures(check.backend, check.score.sqnr_db, speedup, check.fallback.nodes)


def runtime_notes(draft: Draft, request: Request) -> list[str]:
    check = draft.runtime_check
    if check is None:
        return [request.why_no_runtime] if request.why_no_runtime else []
    emulator_agrees = draft.score is None or request.tolerance.met_by(draft.score)
    if emulator_agrees and check.objects(request.tolerance):
        advice = f"`lowcast diagnose --backend {check.backend}` looks for the cause."
        return [f"The runtime has the last word. {check.objection(request.tolerance)} {advice}", *check.notes]
    return list(check.notes)
