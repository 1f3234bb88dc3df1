"""Lower a model's graphs in turn, each judged by the whole model's answers.

An encoder is lowered first, with the decoder as it was, and may use up only its share of the tolerance. The decoder
is then lowered behind the lowered encoder. So the last graph's measurements are those of the finished model.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from lowcast.api.bundles import Bundle
from lowcast.api.lowered import LowerResult, check_and_describe, notes_on_file
from lowcast.data.folders import MAIN
from lowcast.evaluate.agreement import decibels
from lowcast.evaluate.evaluation import Evaluation
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.tolerance import Tolerance
from lowcast.lowering.budget import MEGABYTE, OverBudgetError, in_bytes
from lowcast.lowering.draft import Draft
from lowcast.lowering.lower import lower_model, replay
from lowcast.lowering.pins import Pins
from lowcast.lowering.request import Request
from lowcast.plan import Plan
from lowcast.runtime.script_timing import measure_speedup_of_script
from lowcast.runtime.tasks import Lazy
from lowcast.targets import Target


@dataclass(frozen=True)
class Lowered:
    whole: LowerResult
    graphs: Mapping[str, LowerResult]


def lower_in_turn(
    source: Bundle,
    request: Request,
    evaluation: Evaluation | None,
    pins: Mapping[str, Pins],
    plans: Mapping[str, Plan],
) -> Lowered:
    """Replay each graph's plan if there are plans, and search for one otherwise."""
    results: dict[str, LowerResult] = {}
    drafts: dict[str, Draft] = {}
    for role, graph in source.graphs.items():
        file = graph.files[0] if graph.files else None
        own = replace(request, pins=pins[role], source_file=file, size_of=partial(source.bytes_to_load, role))
        own = _share_of(own, source, results)
        evaluator = _evaluator(evaluation, role, source, results, own)
        if plans:
            draft = replay(graph.model, plans[role], own, evaluator)
        else:
            draft = _lower_graph(role, source, own, request, evaluator)
        if role == MAIN and results and evaluation is not None:
            draft = _checked_as_a_whole(draft, own, evaluation, results)
        drafts[role] = draft
        # Only the last graph must keep to its share of the budget, which is all that the others have left.
        judged_by = own if role == MAIN else replace(own, max_megabytes=None)
        results[role] = check_and_describe(draft, graph, judged_by, evaluator)
    whole = _as_one(results, drafts, source, request.target)
    return Lowered(_with_speedup(whole, results, source, request, evaluation), results)


def _share_of(request: Request, source: Bundle, done: Mapping[str, LowerResult]) -> Request:
    """The next graph's part of the tolerance and of the budget. The last one has all that is left."""
    graph, *later = list(source.graphs.values())[len(done) :]
    if later:
        request = replace(request, tolerance=_narrowed(request.tolerance, (len(done) + 1) / len(source.graphs)))
    if request.max_megabytes is None:
        return request
    left = request.max_megabytes - sum(source.bytes_to_load(role, done[role]._model) for role in done) / MEGABYTE
    return replace(request, max_megabytes=left * graph.size / sum(each.size for each in (graph, *later)))


def _lower_graph(role: str, source: Bundle, own: Request, whole: Request, evaluator: Evaluator | None) -> Draft:
    """A graph whose share of the budget is too small takes what it needs from the later ones.

    The last has none to take from, so its error names a budget for the whole model that would leave it enough.
    """
    graph = source.graphs[role]
    try:
        return lower_model(graph.model, own, evaluator)
    except OverBudgetError as error:
        if role == MAIN:
            limit = in_bytes(whole.max_megabytes or 0)
            by_shares = error.smallest * sum(each.size for each in source.graphs.values()) / graph.size
            raise OverBudgetError(limit, math.ceil(max(limit + error.shortfall, by_shares))) from error
        own = replace(own, max_megabytes=error.smallest / MEGABYTE)
    return lower_model(graph.model, own, evaluator)


def _narrowed(tolerance: Tolerance, share: float) -> Tolerance:
    """Allow only that share of each error. The user's own metric has no known scale, so its bound stays."""

    def closer_to_one(bound: float | None) -> float | None:
        return None if bound is None else 1 - (1 - bound) * share

    def smaller(bound: float | None) -> float | None:
        return None if bound is None else bound * share

    return replace(
        tolerance,
        min_sqnr=None if tolerance.min_sqnr is None else tolerance.min_sqnr + decibels(share),
        min_cosine=closer_to_one(tolerance.min_cosine),
        min_agreement=closer_to_one(tolerance.min_agreement),
        max_drop=smaller(tolerance.max_drop),
        max_kl=smaller(tolerance.max_kl),
    )


def _evaluator(
    evaluation: Evaluation | None, role: str, source: Bundle, done: Mapping[str, LowerResult], request: Request
) -> Evaluator | None:
    if evaluation is None:
        return None
    waiting = {other: request.emulator.literal.later(graph.model) for other, graph in source.graphs.items()}
    lowered = {other: request.emulator.later(each._model) for other, each in done.items()}
    return evaluation.of_graph(role, {other: run for other, run in (waiting | lowered).items() if other != role})


def _checked_as_a_whole(
    draft: Draft, request: Request, evaluation: Evaluation, done: Mapping[str, LowerResult]
) -> Draft:
    """Run every graph in the runtime at once. So far, each has run there only with the others in the emulator."""
    runtime = request.runtime
    if runtime is None or draft.runtime_check is None or draft.runtime_check.score is None:
        return draft
    companions = {role: runtime.later(Lazy.of(each._model)) for role, each in done.items()}
    check = runtime.check(draft.model.value, request.emulator, evaluation.of_graph(MAIN, companions))
    return replace(draft, runtime_check=check)


def _as_one(
    results: Mapping[str, LowerResult], drafts: Mapping[str, Draft], source: Bundle, target: Target
) -> LowerResult:
    """The main graph's result, with the size, the multiply-adds and the notes of all."""
    main = results[MAIN]
    if len(results) == 1:
        return main
    macs = Counter[str]()
    for role, result in results.items():
        total = sum(drafts[role].macs.values()) or source.graphs[role].size
        macs.update({name: share * total for name, share in result.macs.items()})
    sizes = {role: graph.size for role, graph in source.graphs.items()}
    others = [
        f"In the {role}: {note}"
        for role, draft in drafts.items()
        if role != MAIN
        for note in (*draft.notes, *notes_on_file(source.graphs[role].model, draft.model.value, target))
    ]
    return replace(
        main,
        macs={name: count / macs.total() for name, count in macs.most_common()},
        size=sum(results[role].size * size for role, size in sizes.items()) / sum(sizes.values()),
        megabytes=sum(result.megabytes for result in results.values()),
        held_back=all(result.held_back for result in results.values()),
        notes=(*main.notes, *others),
        _subject=source.label,
    )


def _with_speedup(
    whole: LowerResult,
    results: Mapping[str, LowerResult],
    source: Bundle,
    request: Request,
    evaluation: Evaluation | None,
) -> LowerResult:
    """A script is timed as a whole, since what its user waits for is many calls, perhaps of several graphs."""
    if evaluation is None or evaluation.script is None or request.runtime is None:
        return whole
    if whole.runtime is None or whole.runtime.sqnr_db is None:
        return whole
    after = {role: result._model for role, result in results.items()}
    speedup = measure_speedup_of_script(request.runtime.backend, evaluation.script, source.models, after)
    return replace(whole, runtime=replace(whole.runtime, speedup=speedup))
