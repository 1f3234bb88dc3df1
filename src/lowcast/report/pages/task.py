"""The blocks that tell how a model does its task, for any page that has one."""

from collections.abc import Iterator

from lowcast.evaluate.outcomes import Interval
from lowcast.evaluate.task_figures import Answer, TaskFigures
from lowcast.evaluate.tolerance import Tolerance
from lowcast.report.page import Fact, Table, Tone, percent

_BRIEF_ANSWERS = 3
_AGREEMENT = {"language": "same top token", "speech": "words kept", "embedding": "neighbours kept"}


def task_phrase(task: TaskFigures) -> str:
    """The task's main figures, for a headline. It is empty if there are none."""
    parts = []
    if task.agreement is not None:
        parts.append(f"{percent(task.agreement)} {_agreement_name(task)}")
    if task.kl is not None and task.name == "language":
        parts.insert(0, f"KL {task.kl:.3g}")
    return ", ".join(parts)


def task_tables(task: TaskFigures | None) -> Iterator[Table]:
    if task is None:
        return
    figures = (
        (f"Source's {task.metric}", task.source, task.source_interval, _is_share(task)),
        (f"Candidate's {task.metric}", task.candidate, task.candidate_interval, _is_share(task)),
        (f"{_agreement_name(task).capitalize()}, of {task.answers:,}", task.agreement, task.agreement_interval, True),
        ("KL divergence", task.kl, task.kl_interval, False),
    )
    rows = [
        (name, _spell(value, is_share), _spell_interval(interval, is_share))
        for name, value, interval, is_share in figures
        if value is not None and interval is not None
    ]
    yield Table(f"Task: {task.name}", ("Figure", "Measured", "95% interval"), rows)
    if task.name == "language":
        rows = [(each.label or each.sample, each.source, _marked(each)) for each in task.changed]
        yield Table("Generations", ("Prompt", "Source", "Candidate"), rows, brief=2)
        return
    answers = [(each.sample, each.source, _marked(each), each.label or "-") for each in task.changed]
    yield Table("Changed answers", ("Sample", "Source", "Candidate", "Label"), answers, brief=_BRIEF_ANSWERS)


def task_facts(task: TaskFigures | None, bounds: Tolerance) -> Iterator[Fact]:
    if task is None:
        return
    if task.source is not None and task.candidate is not None:
        source, candidate = (_spell(each, _is_share(task)) for each in (task.source, task.candidate))
        yield Fact(task.metric[0].upper() + task.metric[1:], candidate, f"the source's is {source}")
    if task.agreement is not None and bounds.min_agreement is not None:
        tone: Tone = "good" if task.agreement >= bounds.min_agreement else "bad"
        yield Fact("Agreement", percent(task.agreement), f"asked: {percent(bounds.min_agreement)}", tone)
    elif task.agreement is not None:
        yield Fact("Agreement", percent(task.agreement), _agreement_name(task))
    if task.kl is not None and bounds.max_kl is not None:
        tone = "good" if task.kl <= bounds.max_kl else "bad"
        yield Fact("KL divergence", f"{task.kl:.3g}", f"asked: {bounds.max_kl:g}", tone)


def _agreement_name(task: TaskFigures) -> str:
    return _AGREEMENT.get(task.name, "answers kept")


def _is_share(task: TaskFigures) -> bool:
    return task.name != "language"


def _spell(figure: float, is_share: bool) -> str:
    return f"{figure:.1%}" if is_share else f"{figure:.4g}"


def _spell_interval(interval: Interval, is_share: bool) -> str:
    return f"{_spell(interval.low, is_share)} to {_spell(interval.high, is_share)}"


def _marked(answer: Answer) -> str:
    return f"(loops or stops early) {answer.candidate}" if answer.derailed else answer.candidate
