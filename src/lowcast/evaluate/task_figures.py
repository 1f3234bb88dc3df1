"""What a report says of a task: its metric on both sides, their agreement, and the answers that changed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lowcast.evaluate.outcomes import Estimate, Interval, Task, draws_to_show
from lowcast.evaluate.score import Score
from lowcast.evaluate.task_criteria import drop_of
from lowcast.evaluate.tolerance import Tolerance
from lowcast.support.errors import some_of

_MOST_ANSWERS = 200
_LOST_DB = 3.0
_MOSTLY_WRONG = 0.6


@dataclass(frozen=True)
class Answer:
    sample: str
    source: str
    candidate: str
    label: str
    """For a language model, this is the prompt that the two continue."""
    derailed: bool
    """Whether the candidate's generation loops or stops early."""


@dataclass(frozen=True)
class TaskFigures:
    """Each interval holds the true figure 95 times in 100. A figure that could not be measured is None."""

    name: str
    metric: str
    source: float | None
    source_interval: Interval | None
    candidate: float | None
    candidate_interval: Interval | None
    agreement: float | None
    agreement_interval: Interval | None
    kl: float | None
    kl_interval: Interval | None
    answers: int
    """How many of the source's answers the agreement is a share of."""
    changed: tuple[Answer, ...]
    """The samples whose answers changed, those that changed most first."""


def task_figures(task: Task | None, score: Score | None, names: Sequence[str]) -> TaskFigures | None:
    if task is None or score is None:
        return None
    outcomes = score.outcomes.values()
    source = Estimate.of(each.source_loss for each in outcomes)
    candidate = Estimate.of(each.candidate_loss for each in outcomes)
    changed = Estimate.of(each.changed for each in outcomes)
    divergence = Estimate.of(each.divergence for each in outcomes)

    def interval_of_metric(loss: Estimate | None) -> Interval | None:
        if loss is None:
            return None
        return _mapped(task.metric_of, loss.interval_of_share if task.loss_is_share else loss.interval)

    return TaskFigures(
        name=task.name,
        metric=task.metric,
        source=task.metric_of(source.value) if source else None,
        source_interval=interval_of_metric(source),
        candidate=task.metric_of(candidate.value) if candidate else None,
        candidate_interval=interval_of_metric(candidate),
        agreement=_kept(changed.value) if changed else None,
        agreement_interval=_mapped(_kept, changed.interval_of_share) if changed else None,
        kl=divergence.value if divergence else None,
        kl_interval=_mapped(lambda nats: max(nats, 0.0), divergence.interval) if divergence else None,
        answers=round(changed.out_of) if changed else 0,
        changed=_changed_answers(score, names),
    )


def _kept(changed: float) -> float:
    return max(1 - changed, 0.0)


def _mapped(function: Callable[[float], float], interval: Interval) -> Interval:
    return Interval(*sorted(map(function, interval)))


def _changed_answers(score: Score, names: Sequence[str]) -> tuple[Answer, ...]:
    shown = {index: each for index, each in score.outcomes.items() if each.changed.amount or each.derailed.amount}
    shown = {index: each for index, each in shown.items() if each.source_answer or each.candidate_answer}
    order = sorted(shown, key=lambda index: (-shown[index].derailed.amount, -shown[index].changed.amount))
    answers = []
    for index in order[:_MOST_ANSWERS]:
        each = shown[index]
        answers.append(
            Answer(names[index], each.source_answer, each.candidate_answer, each.label, each.derailed.amount > 0)
        )
    return tuple(answers)


def task_notes(task: Task | None, score: Score | None, tolerance: Tolerance) -> list[str]:
    """Say what the task's figures leave out or cannot show, and which generations went astray."""
    if task is None or score is None or not score.outcomes:
        return []
    notes = [*_notes_on_blind_spots(task, score, tolerance), *_notes_on_few_samples(score, tolerance)]
    outcomes = score.outcomes.values()
    if derailed := sum(each.derailed.amount for each in outcomes):
        generations = sum(each.derailed.out_of for each in outcomes)
        notes.append(f"Of {generations:g} generations, {derailed:g} loop or stop early where the source's do not.")
    return notes + _notes_on_lost_outputs(score, tolerance)


def _notes_on_lost_outputs(score: Score, tolerance: Tolerance) -> list[str]:
    """A task reads only some of the outputs, so a bound on it alone says nothing of the others."""
    if tolerance.noise is not None or score.broken or not tolerance.met_by(score):
        return []
    return [
        f"The output '{name}' has only {agreement.sqnr_db:.1f} dB, which the bounds given do not check. "
        "If you use it, give --min-cosine too."
        for name, agreement in score.numbers.items()
        if agreement.sqnr_db < _LOST_DB
    ]


def _notes_on_blind_spots(task: Task, score: Score, tolerance: Tolerance) -> list[str]:
    notes = []
    if broken := len(score.samples) - len(score.outcomes):
        notes.append(
            f"The task's figures leave out {broken:,} of {len(score.samples):,} samples, on which an output has NaN, "
            "infinity or another shape."
        )
    unread = {name: each for name, each in score.outputs.items() if name not in task.outputs}
    if unread and tolerance.noise is None and tolerance.min_metric is None:
        listed = some_of(f"'{name}' ({each.sqnr_db:.1f} dB)" for name, each in unread.items())
        notes.append(f"The task does not read {listed}, so no bound applies there. If you use that, add --min-sqnr.")
    outcomes = score.outcomes.values()
    answers = {each.source_answer for each in outcomes}
    one_each = len(outcomes) > 1 and all(each.changed.out_of == 1 for each in outcomes)
    if tolerance.min_agreement is not None and task.name == "classification" and one_each and len(answers) == 1:
        notes.append(
            f"The source answers '{answers.pop()}' on every sample, so a model that ignores its input would agree "
            "too. Give more varied samples."
        )
    mistakes = Estimate.of(each.source_loss for each in outcomes)
    if tolerance.max_drop is not None and task.loss_is_share and mistakes and mistakes.value > _MOSTLY_WRONG:
        notes.append(
            f"The source's own {task.metric} is {task.metric_of(mistakes.value):.1%}, so a small drop shows little. "
            "Check the labels, or add --min-agreement."
        )
    return notes


def _notes_on_few_samples(score: Score, tolerance: Tolerance) -> list[str]:
    """Say which bounds hold on these samples without being shown for others."""
    outcomes = score.outcomes.values()
    too_few = f"{len(outcomes):,} samples are too few to show" if len(outcomes) > 1 else "One sample cannot show"
    notes = []
    changed = Estimate.of(each.changed for each in outcomes)
    if changed is not None and tolerance.min_agreement is not None:
        allowed = 1 - tolerance.min_agreement
        if changed.value <= allowed + 1e-12 < changed.interval_of_share.high:
            needed = draws_to_show(allowed)
            advice = ""
            if changed.out_of < needed < math.inf:
                advice = f" That takes {math.ceil(needed):,} answers or more."
            lowest = _kept(changed.interval_of_share.high)
            notes.append(f"{too_few} an agreement of {tolerance.min_agreement:g}: it may be {lowest:.3f}.{advice}")
    drop = drop_of(score)
    if drop is not None and tolerance.max_drop is not None:
        # Where no labelled answer changed, the samples show no spread. As many as may change could then be lost.
        highest = drop.interval.high if drop.standard_error or changed is None else changed.interval_of_share.high
        if drop.value <= tolerance.max_drop + 1e-12 < highest:
            notes.append(f"{too_few} a drop of at most {tolerance.max_drop:g}: it may be {highest:.3g}.")
    divergence = Estimate.of(each.divergence for each in outcomes)
    if divergence and tolerance.max_kl is not None and divergence.value <= tolerance.max_kl < divergence.interval.high:
        notes.append(f"{too_few} a KL of at most {tolerance.max_kl:g}: it may be {divergence.interval.high:.3g}.")
    return notes
