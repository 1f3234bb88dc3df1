"""The search under a budget: find the most exact options in a space that keep the model's file within a size.

The noises of nodes add up, and the formats predict how much of a node's noise each of its options leaves. So this is a
knapsack, which dynamic programming solves. A greedy choice would not do, since one table may outweigh dozens of layers.
Sizes are first reckoned from the formats, and then corrected by that of the real model.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.formats.arrays import Array
from lowcast.formats.format import Format
from lowcast.graph import walk
from lowcast.graph.tensors import weight_count
from lowcast.graph.walk import name_of
from lowcast.lowering.request import Request
from lowcast.lowering.search import Found, Goal, measure_groups, search
from lowcast.lowering.space import Group, Space, Widened
from lowcast.lowering.spaces.half import half_space
from lowcast.lowering.trials import Trials
from lowcast.plan import Choice, named_precisions
from lowcast.runtime.tasks import Lazy
from lowcast.support import progress
from lowcast.support.errors import InputError

MEGABYTE = 10**6
_CLOSE_ENOUGH = 0.002  # of the budget
_MOST_CORRECTIONS = 4
_SLOTS = 1 << 15  # into which the spare bytes are divided
_WORST_NOISE = 1e6  # for a node that breaks the output; any more would drown the others in a sum
_HAS_ROOM = "the budget has room"
_RESERVE = 0.005  # of the budget, for what a later step finds that it must keep in float32


class OverBudgetError(InputError):
    """Even the smallest plan is too large. Both sizes are in bytes."""

    def __init__(self, limit: float, smallest: int) -> None:
        super().__init__(limit, smallest)
        self.smallest = smallest
        self.shortfall = smallest - limit

    def __str__(self) -> str:
        limit, smallest = self.args
        return (
            f"No plan fits into {limit / MEGABYTE:g} MB: the smallest possible takes {_in_megabytes(smallest)} MB. "
            "Raise --max-megabytes, or choose a narrower --precision."
        )


@dataclass(frozen=True)
class Budget:
    limit: float
    """In bytes."""
    size_of: Callable[[Widened], int]
    """The bytes of the files that these choices would give."""
    float_bits: int = 32
    """Of the weights that the space leaves in float."""

    def smallest(self) -> int:
        """Return the size with nothing widened, or raise OverBudgetError if even that is too much."""
        size = self.size_of({})
        if size > self.limit:
            raise OverBudgetError(self.limit, size)
        return size


@dataclass(frozen=True)
class _Option:
    precision: str
    noise: float
    size: float


def best_within_budget(space: Space, request: Request, evaluator: Evaluator | None, goal: Goal) -> tuple[Space, Found]:
    """Return the best choices within the request's budget, and the space that they belong to."""
    assert request.max_megabytes is not None
    adds_halves = request.rest is not None
    size_of = partial(_size_of, space, request)
    budget = Budget(in_bytes(request.max_megabytes), size_of, float_bits=16 if adds_halves else 32)
    progress.announce("Weighing the smallest plan")
    smallest = budget.smallest()
    start: Widened = {}
    groups: Sequence[Group] = ()
    if space.measure_groups is not None:
        groups = space.measure_groups()
    elif evaluator is not None and request.widen and space.costs:
        start, groups = _within_tolerance(space, Trials(space, request.emulator, evaluator), goal, budget)
    progress.announce("Spending the budget")
    if adds_halves:
        budget = replace(budget, limit=budget.limit * (1 - _RESERVE))
    widened = _spend(space, groups, budget, start, size_of(start) if start else smallest)
    if space.fitted_for is not None:
        space = space.fitted_for(widened)
    if evaluator is None:  # so the noises were guessed from the weights, and are no figures to report
        return space, Found({name: replace(each, reason=_HAS_ROOM) for name, each in widened.items()}, ())
    return space, Found(widened, groups)


def _within_tolerance(space: Space, trials: Trials, goal: Goal, budget: Budget) -> tuple[Widened, Sequence[Group]]:
    """Return the choices from which spending starts, and the nodes' sensitivity.

    Many nodes can be widened at no cost in bytes, but at one in time. That is done only as far as the tolerance asks.
    """
    found = search(space, trials, goal)
    groups = found.groups or measure_groups(space, trials, trials.score({}, goal.samples))
    if found.reached and budget.size_of(found.widened) <= budget.limit:
        return found.widened, groups
    free = _free_steps(_options(space, groups, budget))
    return (free if budget.size_of(free) <= budget.limit else {}), groups


def _size_of(space: Space, request: Request, widened: Widened) -> int:
    """If a later step will take what is left in float to 16 bits, that is done first."""
    plan = space.plan(widened)
    model = space.apply(space.draft.model.value, plan)
    if request.rest is not None:
        halves = half_space(replace(space.draft, plan=plan, model=Lazy.of(model)), request, None, ())
        model = halves.apply(model, halves.plan({}))
    return request.size_of(model)


def in_bytes(megabytes: float) -> int:
    """Rounded, since a float such as 0.003991 stands for a little less than it says."""
    return round(megabytes * MEGABYTE)


def _in_megabytes(size: int) -> str:
    """Write a size in megabytes, rounded up to four digits, so that it can be given as a budget."""
    step = 10 ** max(len(str(size)) - 4, 0)
    return f"{math.ceil(size / step) * step / MEGABYTE:f}".rstrip("0").rstrip(".")


def _spend(space: Space, groups: Sequence[Group], budget: Budget, start: Widened, size: int) -> Widened:
    """Widen further from `start`, which fits and has that size, for as long as the budget allows."""
    options = _options(space, groups, budget)
    best, allowance = start, budget.limit - size
    for attempt in range(_MOST_CORRECTIONS):
        widened = _fill(options, start, allowance)
        if widened == best:
            break
        spare = budget.limit - budget.size_of(widened)
        if spare >= 0:
            best = widened
        if 0 <= spare <= _CLOSE_ENOUGH * budget.limit or (spare >= 0 and attempt):
            break
        # After an overshoot, go back further each time, since steps are whole and the next may overshoot too.
        spent = _size(options, widened) - _size(options, start)
        allowance = spent + (spare if spare >= 0 else spare * (attempt + 1))
    return best


def _free_steps(options: Mapping[str, Sequence[_Option]]) -> Widened:
    """Give each node the widest option that takes no more room than its first, such as wider activations."""
    widened = {}
    for name, (first, *wider) in options.items():
        if free := [option for option in wider if option.size <= first.size]:
            widened[name] = Choice(free[-1].precision, "the tolerance is missed, and widening it takes no room")
    return widened


class _Decision(NamedTuple):
    name: str
    candidates: list[_Option]
    slots: dict[_Option, int]
    best: Array
    """The index of the best candidate, for each number of slots that this node and those before it may fill."""


def _fill(options: Mapping[str, Sequence[_Option]], start: Widened, allowance: float) -> Widened:
    """Return the choices, from `start` upwards, that leave least noise and add at most `allowance` bytes."""
    if allowance <= 0:
        return start
    least_noise = np.zeros(_SLOTS + 1)  # of the nodes so far, for each number of slots that they may fill
    decisions = []
    for name, offered in options.items():
        first = _taken(offered, start.get(name))
        slots = {each: math.ceil((each.size - first.size) / allowance * _SLOTS) for each in offered}
        candidates = [first, *(each for each in offered if 0 < slots[each] <= _SLOTS)]
        noises = np.full((len(candidates), _SLOTS + 1), np.inf)
        for row, option in zip(noises, candidates, strict=True):
            row[slots[option] :] = least_noise[: _SLOTS + 1 - slots[option]] + option.noise
        if len(candidates) > 1:
            least_noise = noises.min(0)
            decisions.append(_Decision(name, candidates, slots, noises.argmin(0).astype(np.uint8)))

    widened, room = dict(start), _SLOTS
    total = sum(offered[0].noise for offered in options.values()) or 1.0
    for name, candidates, slots, best in reversed(decisions):
        option, narrowest = candidates[best[room]], options[name][0]
        room -= slots[option]
        if option is not candidates[0]:
            reason = f"in {narrowest.precision} it makes {narrowest.noise / total:.1%} of the error"
            widened[name] = Choice(option.precision, f"{reason}, and {_HAS_ROOM}")
    return widened


def _taken(offered: Sequence[_Option], choice: Choice | None) -> _Option:
    if choice is None:
        return offered[0]
    return next((option for option in offered if option.precision == choice.precision), offered[-1])


def _size(options: Mapping[str, Sequence[_Option]], widened: Widened) -> float:
    return sum(_taken(offered, widened.get(name)).size for name, offered in options.items())


def _options(space: Space, groups: Sequence[Group], budget: Budget) -> dict[str, list[_Option]]:
    """Each node's options. The nodes of a group share its noise equally."""
    plan = space.plan({})
    known = named_precisions(plan)
    nodes = {name_of(node): node for node in walk.nodes(space.draft.model.value.graph)}
    scale_bits = 8 if plan.scheme.blocks.byte_scales else budget.float_bits
    options = {}
    for group in groups:
        noise = min(group.noise, _WORST_NOISE) / len(group.nodes)
        for name in group.nodes:
            rungs = space.options[name]
            if (
                not space.draft.plan.scheme.has_floats and space.last_resort and len(rungs) > 1
            ):  # such a target has no floats, whatever the budget
                rungs = rungs[:-1]
            options[name] = [
                _Option(
                    rung,
                    noise * known[rung].noise / known[rungs[0]].noise,
                    _bytes_of(nodes[name], known[rung].weights, budget.float_bits, scale_bits),
                )
                for rung in rungs
            ]
    return options


def _bytes_of(node: ir.Node, weights: Format, float_bits: int, scale_bits: int) -> float:
    bits = weights.bits if weights.is_quantised else min(weights.bits, float_bits)
    return weight_count(node) * (bits + (scale_bits / weights.block if weights.block else 0)) / 8
