"""The criteria that a task gives meaning to. Each pools the outcomes in a score."""

from dataclasses import dataclass

from lowcast.evaluate.outcomes import Estimate
from lowcast.evaluate.score import Score
from lowcast.evaluate.verdict import Measurement

_TUNING_SHARE = 0.75  # of the samples
_LUCK_OF_FEW_STEPS = 3  # a dozen sound steps seldom diverge by more than this many times the mean
_ROUNDING = 1e-12  # 1 - 0.9 is a little less than 0.1


@dataclass(frozen=True)
class MinAgreement:
    """The share of the source's answers that the candidate also gives reaches a bound."""

    share: float

    def measure(self, score: Score) -> Measurement:
        changed = Estimate.of(each.changed for each in score.outcomes.values())
        if changed is None and score.broken:
            return Measurement.missing("No answer could be read from the candidate's outputs.")
        if changed is None:
            return Measurement.missing("The source gives no answer on these samples, so none could be kept.")
        likely = Estimate.of(each.likely_changed for each in score.outcomes.values()) or changed
        # One near tie more or less is luck, and only widening nearly everything removes it. So a search may accept a
        # count that the held-back samples would bring within the bound, if none of their answers changes.
        feared = max(_feared(likely), changed.value * _TUNING_SHARE)
        return Measurement("share of answers changed", changed.value, 1 - self.share + _ROUNDING, feared)


@dataclass(frozen=True)
class MaxDrop:
    """The candidate's loss against the labels is at most this much above the source's."""

    drop: float

    def measure(self, score: Score) -> Measurement:
        drop = drop_of(score)
        if drop is None:
            return Measurement.missing("No sample has a label, so the loss in the task's metric is unknown.")
        return Measurement("loss in the task's metric", drop.value, self.drop + _ROUNDING, _feared(drop))


@dataclass(frozen=True)
class MaxKl:
    """The mean KL divergence of the candidate's predicted distributions from the source's is within a bound."""

    nats: float

    def measure(self, score: Score) -> Measurement:
        divergence = Estimate.of(each.divergence for each in score.outcomes.values())
        if divergence is None:
            return Measurement.missing("The task predicts no distributions, so they have no KL divergence.")
        return Measurement("KL divergence", divergence.value, self.nats, _feared(divergence))


@dataclass(frozen=True)
class MaxCachedKl:
    """A decoder's steps through its cache are within the bound by themselves. The mean of all would drown them.

    They are few, so they fail only if they are beyond it with confidence, or by far.
    """

    nats: float

    def measure(self, score: Score) -> Measurement:
        what = "KL divergence through the cache"
        divergence = Estimate.of(each.cached_divergence for each in score.outcomes.values())
        if divergence is None:
            return Measurement(what, 0.0, self.nats)
        least = max(divergence.value / _LUCK_OF_FEW_STEPS, divergence.interval.low)
        finding = f"The steps that go through the cache have a KL divergence of {divergence.value:.3g} by themselves."
        return Measurement(what, least, self.nats, least, finding)


@dataclass(frozen=True)
class StaysOnTrack:
    """Generations neither loop nor stop early where the source's do not. This applies whatever else is asked for.

    Greedy decoding takes another path after any near tie, and a sound model's path may loop too. So one such
    generation passes, and so does one in four.
    """

    def measure(self, score: Score) -> Measurement:
        derailed = sum(each.derailed.amount for each in score.outcomes.values())
        generations = sum(each.derailed.out_of for each in score.outcomes.values())
        return Measurement("generations that loop or stop early", derailed, max(generations / 4, 1), derailed)


def drop_of(score: Score) -> Estimate | None:
    outcomes = score.outcomes.values()
    return Estimate.of_difference((each.candidate_loss for each in outcomes), (each.source_loss for each in outcomes))


def _feared(estimate: Estimate) -> float:
    """What unseen samples stay below, 19 times in 20."""
    return estimate.value + 1.645 * estimate.standard_error if estimate.samples > 1 else estimate.value
