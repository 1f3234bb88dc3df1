"""A space: the choices that one search makes, what each costs, and how choices become a plan and a model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.score import Score
from lowcast.lowering.blocks import Blocks
from lowcast.lowering.draft import Draft
from lowcast.plan import Choice, Plan, Range
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.tasks import Lazy
from lowcast.runtime.workload import SingleCall

Widened = Mapping[str, Choice]
"""The nodes that have left their first option, each with the one that it takes: a precision or a compute type."""


@dataclass(frozen=True)
class Group:
    """Neighbouring nodes that are measured and widened together."""

    nodes: tuple[str, ...]
    noise: float
    """Noise over signal at the worst part of an output, with only these nodes in their first option."""
    cost: float
    """Of widening them."""


@dataclass(frozen=True)
class Space:
    draft: Draft
    """What the choices are added to. Its model is the one that `apply` is given."""
    options: Mapping[str, tuple[str, ...]]
    """What each node may take, cheapest first. The nodes are in graph order."""
    costs: Mapping[str, float]
    """What widening costs, for each node that adds noise of its own. The others follow their neighbours."""
    plan: Callable[[Widened], Plan]
    apply: Callable[[ir.Model, Plan], ir.Model]
    """The passes that carry out these choices. It may be sent to a worker, so it is no closure."""
    blocks: Lazy[Blocks]
    """The draft's model, cut up for measuring sensitivity."""
    forced: Collection[str] = ()
    """The nodes that the user has lowered. They have no options, and are left wide while others are measured."""
    families: Sequence[Sequence[str]] = ()
    """The nodes of `costs`, split so that those in one family cost about alike. By default they are one family."""
    groups: Sequence[Group] = ()
    """Their sensitivity, if building the space has measured it already."""
    first_score: Score = field(default_factory=lambda: Score({}))
    """Of the plan that widens nothing, on the samples that building the space has run it on."""
    last_resort: bool = False
    """Whether the widest option is used only if those below it cannot meet the tolerance."""
    purpose: Literal["required", "optional"] = "required"
    """A required lowering fails if every node must be widened. An optional saving is then simply not made."""
    runs_in_onnxruntime: bool = False
    """Whether a default session on the CPU must be able to run the result, if no other runtime checks it."""
    cheap_to_rebuild: bool = False
    """Whether it is built again when more samples are taken in."""
    measure_groups: Callable[[], Sequence[Group]] | None = None
    """Measures the sensitivity of every node, if the space has a way of its own."""
    fitted_for: "Callable[[Widened], Space] | None" = None
    """Returns the space with its weights fitted to the given choices, if fitting has waited for those."""

    @property
    def rungs(self) -> int:
        return max(map(len, self.options.values()), default=1)

    def option(self, node: str, rung: int) -> str:
        """The node's option on that rung. A node with fewer options stops at its widest."""
        options = self.options[node]
        return options[min(rung, len(options) - 1)]


def plan_with_precisions(plan: Plan, choices: Widened) -> Plan:
    return replace(plan, nodes={**plan.nodes, **choices})


def blocks_of(
    draft: Draft, emulator: Emulator, evaluator: Evaluator | None, input_ranges: Mapping[str, Range] | None = None
) -> Lazy[Blocks]:
    """The draft's model in blocks. Nothing is cut or opened until a search asks, which takes an evaluator."""
    workload = None if evaluator is None else evaluator.shared_workload
    branches = {} if evaluator is None else evaluator.branches
    rubric = evaluator.shared_rubric if evaluator and isinstance(evaluator.workload, SingleCall) else None
    return Lazy(Blocks, draft.model, emulator.for_tasks, workload, draft.macs, input_ranges or {}, branches, rubric)
