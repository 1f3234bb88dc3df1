"""Search a space on most of the samples, and verify the result on those held back, and in the runtime."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lowcast.evaluate.agreement import decibels
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from lowcast.lowering.budget import best_within_budget
from lowcast.lowering.draft import CurvePoint, Draft, Sensitivity
from lowcast.lowering.last_word import Runtime, RuntimeCheck, probes_for
from lowcast.lowering.mend import search_in_runtime, widen_until_it_runs
from lowcast.lowering.request import Request
from lowcast.lowering.search import Found, Goal, search
from lowcast.lowering.sensitivity import BREAKS_WITH_OTHERS, ranked
from lowcast.lowering.space import Group, Space, Widened
from lowcast.lowering.trials import Trials
from lowcast.runtime.backends.ort import OnnxRuntime

SpaceBuilder = Callable[[Draft, Request, Evaluator | None, Sequence[int]], Space]
"""Builds a space from what the given samples show."""

_HOLD_BACK_EVERY = 4


@dataclass(frozen=True)
class Split:
    tuning: list[int]
    held_back: list[int]

    @classmethod
    def of(cls, evaluator: Evaluator | None) -> "Split":
        """Hold back every fourth sample, if that makes two or more, but never all that take a branch."""
        if evaluator is None:
            return cls([], [])
        count = len(evaluator)
        held_back = list(range(_HOLD_BACK_EVERY - 1, count, _HOLD_BACK_EVERY)) if count >= 2 * _HOLD_BACK_EVERY else []
        tuning = set(range(count)) - set(held_back)
        tuned = {name for index in tuning for name in evaluator.branches.get(index, ())}
        for index in held_back:
            if not tuned.issuperset(evaluator.branches.get(index, ())):
                tuning.add(index)
                tuned.update(evaluator.branches[index])
        return cls(sorted(tuning), [index for index in held_back if index not in tuning])


def fit(build_space: SpaceBuilder, draft: Draft, request: Request, evaluator: Evaluator | None) -> Draft:
    """Add one space's choices to the draft. If the held-back samples fail, search once more with them taken in."""
    split = Split.of(evaluator)
    tolerance = request.tolerance
    space = build_space(draft, request, evaluator, split.tuning)
    if request.max_megabytes is not None and space.purpose == "required" and space.draft.plan.rest is None:
        space, found = best_within_budget(space, request, evaluator, Goal(tolerance, split.tuning))
        return _verified(space, Trials(space, request.emulator, evaluator), found, split, request, evaluator)
    trials = Trials(space, request.emulator, evaluator)
    # Where an earlier step has missed the tolerance, widening what this one lowers cannot mend that.
    in_reach = draft.score is None or tolerance.met_by(draft.score) or space.purpose == "optional"
    searching = evaluator is not None and request.widen and in_reach
    goal = Goal(tolerance, split.tuning)
    found = search(space, trials, goal) if searching else Found({}, space.groups)
    result = _verified(space, trials, found, split, request, evaluator)

    if searching and found.reached and split.held_back and result.score and not tolerance.met_by(result.score):
        goal = Goal(tolerance, split.tuning + split.held_back, also_alone=split.held_back)
        # Calibrating again would leave no sample to show what unseen ones lose, so it is done only for a NaN.
        if space.cheap_to_rebuild or result.score.broken:
            space = build_space(draft, request, evaluator, goal.samples)
            trials = Trials(space, request.emulator, evaluator)
        else:
            space = replace(space, groups=found.groups)
        found = search(space, trials, goal)
        result = replace(_verified(space, trials, found, split, request, evaluator), held_back=False).noting(
            f"The first plan fell short on the {len(split.held_back)} samples held back, so the search took them in "
            "too. The figures are no longer from unseen samples: check on more with `lowcast compare`."
        )
    if searching and found.reached and evaluator is not None and _only_the_runtime_misses(result, request):
        result = _searched_in_runtime(result, space, trials, found, split, request, evaluator)
    if not found.reached:
        best_db = max(map(goal.sqnr_db, trials.scores_on(goal.samples)), default=-math.inf)
        result = replace(result, notes=(_why_unreachable(space, request, best_db), *result.notes))
    elif found.widened and _lowers_no_arithmetic(space, found):
        result = result.noting(
            f"The tolerance holds only with every matrix op widened from {_narrowest(space, request)}."
        )
    return result


def _verified(
    space: Space, trials: Trials, found: Found, split: Split, request: Request, evaluator: Evaluator | None
) -> Draft:
    """Make sure that the runtime takes the plan, and score the very model that it gives, there and in the emulator."""
    widened = found.widened
    few = _few_for_runtime(space, split, request)
    check = _in_runtime(trials, widened, request, evaluator, few)
    runtime = _runtime_to_satisfy(space, check, request)
    if runtime is not None:
        probes = probes_for(space.draft.model.value, request.emulator, evaluator)
        widened = widen_until_it_runs(space, trials, widened, runtime, probes)
        check = _in_runtime(trials, widened, request, evaluator, few)
    draft = replace(space.draft, plan=space.plan(widened), model=trials.model(widened), runtime_check=check)
    if found.groups and not draft.sensitivity:
        groups = ranked(found.groups)
        sensitivity = (Sensitivity(each.nodes, decibels(each.noise), each.nodes[0] in widened) for each in groups)
        draft = replace(draft, sensitivity=tuple(sensitivity), curve=_curve(groups, draft))
    if evaluator is None:
        return replace(draft, held_back=False)
    score, held_back = _score_to_report(trials.final_score(widened), split, request.tolerance)
    if check is not None and check.score is not None and few is None:
        check = replace(check, score=_score_to_report(check.score, split, request.tolerance)[0])
    return replace(draft, score=score, runtime_check=check, held_back=draft.held_back and held_back)


def _few_for_runtime(space: Space, split: Split, request: Request) -> list[int] | None:
    """The held-back samples, if the runtime is too slow to run all."""
    macs = sum(space.draft.macs.values()) * len(split.tuning + split.held_back)
    is_slow = request.runtime is not None and request.runtime.is_too_slow_for(macs)
    return split.held_back if is_slow and split.held_back else None


def _in_runtime(
    trials: Trials, widened: Widened, request: Request, evaluator: Evaluator | None, samples: Sequence[int] | None
) -> RuntimeCheck | None:
    if request.runtime is None:
        return None
    return request.runtime.check(trials.model(widened).value, request.emulator, evaluator, samples)


def _runtime_to_satisfy(space: Space, check: RuntimeCheck | None, request: Request) -> Runtime | None:
    """The runtime for which nodes may have to be widened before it runs the model at all."""
    if check is None:
        return Runtime(OnnxRuntime()) if space.runs_in_onnxruntime else None
    return request.runtime if check.refusal is not None and request.second_target is None else None


def _only_the_runtime_misses(draft: Draft, request: Request) -> bool:
    """Whether to search in the runtime. A second target comes first, as it may mend the fault with no widening."""
    check = draft.runtime_check
    if check is None or check.score is None or draft.score is None or request.second_target is not None:
        return False
    return request.tolerance.met_by(draft.score) and check.objects(request.tolerance)


def _searched_in_runtime(
    first: Draft, space: Space, trials: Trials, found: Found, split: Split, request: Request, evaluator: Evaluator
) -> Draft:
    """Widen more until the runtime agrees, or return the first result. Held-back samples are taken in only at need."""
    assert request.runtime is not None and first.runtime_check is not None
    tolerance = request.tolerance
    goals = [Goal(tolerance, split.tuning)]
    if split.held_back:
        goals.append(Goal(tolerance, split.tuning + split.held_back, also_alone=split.held_back))
    for goal in goals:
        found = search_in_runtime(space, found, goal, request.runtime, evaluator)
        if not found.reached:
            break
        result = _verified(space, trials, found, split, request, evaluator)
        if result.runtime_check is not None and not result.runtime_check.objects(tolerance):
            why = f"The first plan passed in the emulator alone. {first.runtime_check.objection(tolerance)}"
            held_back = first.held_back and result.held_back and not goal.also_alone
            notes = (*first.notes, f"{why} So more was widened, by trials in that runtime.")
            return replace(result, held_back=held_back, notes=notes)
    return first


def _score_to_report(score: Score, split: Split, tolerance: Tolerance) -> tuple[Score, bool]:
    """Return the part of the score that the verdict rests on, and whether that part was held back.

    Both parts must meet the tolerance, so the tuning samples are reported when they alone fail. Changed answers are
    too few to count in each part, so their bound must hold on the held-back samples and on all together.
    """
    if not split.held_back:
        return score, False
    tuning, held_back = score.only(split.tuning), score.only(split.held_back)
    if tolerance.met_by(held_back) and not replace(tolerance, min_agreement=None).met_by(tuning):
        return tuning, False
    if tolerance.met_by(held_back) and tolerance.min_agreement is not None and not tolerance.met_by(score):
        return score, False
    return held_back, True


def _curve(groups: Sequence[Group], draft: Draft) -> tuple[CurvePoint, ...]:
    """One point for each count of ranked groups that might be widened, starting from none."""
    total = sum(draft.macs.values()) or 1.0
    points = []
    macs, nodes, noise = 0.0, 0, 0.0
    for group in reversed(groups):
        macs += sum(draft.macs.get(node, 0.0) for node in group.nodes)
        nodes += len(group.nodes)
        noise += group.noise if group.noise < BREAKS_WITH_OTHERS else math.inf
        points.append(CurvePoint(macs / total, nodes, decibels(noise)))
    return tuple(reversed(points))


def _lowers_no_arithmetic(space: Space, found: Found) -> bool:
    matrix_ops = [node for node in space.options if space.draft.macs.get(node)]
    return space.purpose == "required" and bool(matrix_ops) and all(node in found.widened for node in matrix_ops)


def _narrowest(space: Space, request: Request) -> str:
    """The first option of most nodes. A target's limits may give some another."""
    return statistics.mode(options[0] for options in space.options.values()) if space.options else request.ladder


def _why_unreachable(space: Space, request: Request, best_db: float) -> str:
    remedies = []
    if request.pins.forced:
        remedies.append("drop the pins that force nodes")
    if request.lower_io:
        remedies.append("drop --lower-io, as an input or output may not fit the type")
    if best_db == -math.inf:
        best = "every one gave NaN, infinity or another shape"
    else:
        best = f"the best tried gave {best_db:.1f} dB"
        remedies.append("loosen the tolerance")
    advice = f" Try to {', or '.join(remedies)}." if remedies else ""
    return f"No plan that leaves anything in {_narrowest(space, request)} reaches {request.tolerance}: {best}.{advice}"
