"""Score whole plans of a space in the emulator or the runtime, never running one plan on one sample twice."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.score import Score
from lowcast.lowering.last_word import Runtime
from lowcast.lowering.space import Space, Widened
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.tasks import Executor, Lazy
from lowcast.support.errors import RunError

_Key = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class _Built:
    key: _Key
    model: Lazy[ir.Model]
    runner: Lazy[Runner]


class Trials:
    def __init__(self, space: Space, runs_on: Emulator | Runtime, evaluator: Evaluator | None) -> None:
        self._space, self._runs_on, self._evaluator = space, runs_on, evaluator
        self._scores: dict[_Key, Score] = {_key({}): space.first_score}
        self._latest: _Built | None = None
        """Only one session stays open, since each holds a copy of the weights."""

    @property
    def executor(self) -> Executor:
        assert self._evaluator is not None
        return self._evaluator.executor

    @property
    def in_runtime(self) -> bool:
        return isinstance(self._runs_on, Runtime)

    @property
    def count(self) -> int:
        return len(self._scores)

    def scores_on(self, samples: Sequence[int]) -> list[Score]:
        """The score of each plan that was run on all these samples."""
        return [score.only(samples) for score in self._scores.values() if score.samples.keys() >= set(samples)]

    def model(self, widened: Widened) -> Lazy[ir.Model]:
        return self._built(widened).model

    def score(self, widened: Widened, samples: Sequence[int]) -> Score:
        """A plan that does not run scores as broken."""
        try:
            return self._score(widened, samples, None, fresh=False)
        except RunError:  # rounding changed a shape or an index
            return Score.of_failure(samples)

    def final_score(self, widened: Widened) -> Score:
        """Score every sample for a verdict. Nothing in it comes from an earlier process, and a failed run raises."""
        assert self._evaluator is not None
        if self.executor.resumed:
            self._scores.clear()
        return self._score(widened, range(len(self._evaluator)), "Measuring the result", fresh=True)

    def _score(self, widened: Widened, samples: Sequence[int], activity: str | None, *, fresh: bool) -> Score:
        assert self._evaluator is not None
        known = self._scores.get(_key(widened), Score({}))
        missing = [index for index in samples if index not in known.samples]
        if missing:
            runner = self._built(widened).runner
            # The runtime that counts is this machine's, so its runs go neither to a cluster nor to the cache.
            known |= self._evaluator.score(runner.value if self.in_runtime else runner, missing, activity, fresh=fresh)
            self._scores[_key(widened)] = known
        return known.only(samples)

    def _built(self, widened: Widened) -> _Built:
        if self._latest is None or self._latest.key != _key(widened):
            # Sorted, so that equal choices give equal bytes and the cache finds them.
            plan = self._space.plan(dict(sorted(widened.items())))
            model = Lazy(self._space.apply, self._space.draft.model, plan)
            self._latest = _Built(_key(widened), model, self._runs_on.later(model))
        return self._latest


def _key(widened: Widened) -> _Key:
    return frozenset((node, choice.precision) for node, choice in widened.items())
