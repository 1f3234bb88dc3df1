"""Choose between static int8, dynamic int8 and float by measured time, where the target's runtime is this CPU.

Integer kernels are not always the quicker ones: attention over a few tokens spends more on quantising its operands than
it saves. So the matrix ops are sorted into kinds, and the model is timed with each kind in its other form. Static int8
stays only where it is clearly quicker. A near tie always goes to the other form, so that noise does not flip a plan.
A model with a task is also timed with the biases of its static layers inside their kernels.

Timing comes before calibration, with made-up ranges, so that what stays in float is never smoothed or calibrated.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.formats.arrays import Tensors
from lowcast.formats.precisions import FULL
from lowcast.graph import walk
from lowcast.graph.layers import Layer
from lowcast.graph.ops import BILINEAR, op
from lowcast.graph.tensors import is_large, weight_count
from lowcast.graph.walk import name_of
from lowcast.lowering.draft import Draft
from lowcast.lowering.request import Request
from lowcast.lowering.space import Space, plan_with_precisions
from lowcast.lowering.trials import Trials
from lowcast.passes.apply import with_quantisation
from lowcast.passes.dynamic import can_be_dynamic
from lowcast.passes.fuse_biases import FUSED_LAYER
from lowcast.passes.placement import came_quantised
from lowcast.passes.quantise import quantised_nodes
from lowcast.plan import Choice, Plan, Range, named_precisions
from lowcast.runtime.backends.ort import OnnxRuntime
from lowcast.runtime.kernel_times import added_time
from lowcast.runtime.timing import calls_to_time
from lowcast.support import progress
from lowcast.support.errors import RunError

_CLEARLY_SLOWER = 0.06  # as a share of the whole model's time
_FEWEST_MACS = 1e8  # in a call; a lighter model takes about a millisecond, much of it outside its kernels
_NOTABLE_MACS = 0.02  # the share that a kind of layer needs to be worth timing
_MOST_FLOAT_WEIGHTS = 0.05  # the share of weights that speed alone may leave in float
_MOST_DYNAMIC_NOISE = 2.0  # as a multiple of static int8's
_ROOM = 1.25  # within the tolerance, for inputs that have not been seen
_ANY_RANGE = Range(0.0, 1.0, 0.0, 1.0)

_ATTENTION = "products of two activations"
_DEPTHWISE = "depthwise convolutions"
_CONVOLUTIONS = "convolutions"
_DENSE = "dense layers"


@dataclass(frozen=True)
class QuickerForms:
    """The nodes for which static int8 was not clearly the quickest, and the quickest form of the others."""

    floats: Mapping[str, Choice] = field(default_factory=dict)
    dynamic: Mapping[str, Choice] = field(default_factory=dict)
    """These wait for `with_dynamic_layers`, since a dynamic range can be less exact than a calibrated one."""
    fuses_biases: bool = False

    def added_to(self, plan: Plan) -> Plan:
        return replace(plan_with_precisions(plan, self.floats), fuses_biases=self.fuses_biases)


def quicker_forms(draft: Draft, request: Request, evaluator: Evaluator | None) -> QuickerForms:
    """Time each kind of matrix op in turn. The draft must have its multiply-adds, and need not be calibrated."""
    if evaluator is None or not _can_be_timed(draft, request):
        return QuickerForms()
    progress.announce("Timing the kernels")
    model, calls = draft.model.value, calls_to_time(evaluator.workload)
    plan = replace(draft.plan, ranges={name_of(value): _ANY_RANGE for value in walk.values(model.graph)})
    baseline = with_quantisation(model, plan)
    kinds = _kinds(draft, request)
    # The fused op is the runtime's own. A model with a task is made to be run there, while others may go on to tools
    # that read only Q/DQ nodes.
    if evaluator.task is not None and _DENSE in kinds and request.rest is None:
        with_biases = replace(plan, fuses_biases=True)
        candidate = with_quantisation(model, with_biases)
        if _has_fused_biases(candidate) and _added_time(candidate, baseline, calls) < 0:
            plan, baseline = with_biases, candidate
    floats: dict[str, Choice] = {}
    dynamic: dict[str, Choice] = {}
    for kind, nodes in kinds.items():
        other = _other_form(kind, nodes, draft, request)
        if other is None:
            continue
        choices = dict.fromkeys(map(name_of, nodes), Choice(other, f"static {kind} save no time here"))
        candidate = with_quantisation(model, plan_with_precisions(plan, floats | choices))
        if _added_time(candidate, baseline, calls) > _CLEARLY_SLOWER:
            continue
        if other == FULL:
            floats |= choices
            baseline = candidate
        else:
            dynamic |= choices
    return QuickerForms(floats, dynamic, plan.fuses_biases)


def with_dynamic_layers(
    space: Space, forms: QuickerForms, request: Request, evaluator: Evaluator, samples: Sequence[int]
) -> Space | None:
    """Return the space with the layers starting as dynamic, or None if that adds more noise than there is room for."""
    choices = {node: choice for node, choice in forms.dynamic.items() if node in space.options}
    if not choices or request.runtime is None:
        return None
    progress.announce("Trying dynamic ranges")
    trials = Trials(space, request.runtime, evaluator)
    score = trials.score(choices, samples)
    if score.broken:
        return None
    # If nodes will have to be widened, the less noise there is to start with, the fewer. Whether either form misses
    # the tolerance does not decide, since a few changed answers may be the luck of rounding.
    most_noise = _MOST_DYNAMIC_NOISE if request.tolerance.met_by(score, _ROOM) else 1.0
    if score.relative_noise > most_noise * trials.score({}, samples).relative_noise:
        return None
    options = dict(space.options)
    for node, choice in choices.items():
        options[node] = options[node][options[node].index(choice.precision) :]
    plan = plan_with_precisions(space.draft.plan, choices)
    draft = replace(space.draft, plan=plan)
    return replace(space, draft=draft, options=options, plan=partial(plan_with_precisions, plan))


def _added_time(candidate: ir.Model, baseline: ir.Model, calls: Sequence[Tensors]) -> float:
    try:
        return added_time(candidate, baseline, calls)
    except RunError:  # made-up ranges may give indices or shapes that make no sense
        return math.inf


def _has_fused_biases(model: ir.Model) -> bool:
    return any(node.op_type == FUSED_LAYER for node in walk.nodes(model.graph))


def _can_be_timed(draft: Draft, request: Request) -> bool:
    runs_here = bool(request.target.backend) and request.runtime and request.runtime.backend == OnnxRuntime()
    if not runs_here or not request.widen or not request.precision.clips_activations:
        return False
    model = draft.model.value
    has_loops = any(op(node) == "Loop" for node in walk.nodes(model.graph))  # made-up ranges might never end one
    return sum(draft.macs.values()) >= _FEWEST_MACS and not has_loops and not is_large(model)


def _kinds(draft: Draft, request: Request) -> dict[str, list[ir.Node]]:
    """Sort the quantised matrix ops that are still free to change."""
    kinds = defaultdict(list)
    for node in quantised_nodes(draft.model.value, draft.plan):
        if op(node) not in BILINEAR or node.name in request.pins.precisions or came_quantised(node):
            continue
        layer = Layer.of(node)
        if can_be_dynamic(node):
            kinds[_DENSE].append(node)
        elif layer is None and op(node) == "MatMul":
            kinds[_ATTENTION].append(node)
        elif layer is not None and op(node) == "Conv":
            kinds[_DEPTHWISE if layer.groups > 1 and layer.weight.shape[1] == 1 else _CONVOLUTIONS].append(node)
    return kinds


def _other_form(kind: str, nodes: list[ir.Node], draft: Draft, request: Request) -> str | None:
    """The precision to time these nodes in, or None if they stay static whatever the time."""
    if kind == _ATTENTION:
        return FULL
    if sum(draft.macs.get(name_of(node), 0.0) for node in nodes) < _NOTABLE_MACS * sum(draft.macs.values()):
        return None
    if kind == _DENSE:
        known = named_precisions(draft.plan)
        dynamic = (name for name in request.target.rungs(request.ladder) if known[name].activations.dynamic)
        wants_static = request.recipe.calibration is not None
        return None if wants_static else next(dynamic, None)
    all_weights = sum(map(weight_count, walk.nodes(draft.model.value.graph)))
    return FULL if sum(map(weight_count, nodes)) <= _MOST_FLOAT_WEIGHTS * all_weights else None
