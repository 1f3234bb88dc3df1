"""Give each matrix op the cheapest compute type that the tolerance allows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from lowcast.graph.walk import name_of
from lowcast.lowering.widen import Widening
from lowcast.passes.compute_types import set_compute_types
from lowcast.plan import Computed
from lowcast.runtime.arithmetic.rewrite import compute_types_of
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.tasks import Lazy
from lowcast.support import progress
from lowcast.targets.resolver import DEFAULT


@dataclass
class ComputeSearch:
    model: Lazy[ir.Model]
    emulator: Emulator
    evaluator: Evaluator
    tolerance: Tolerance
    macs: Mapping[str, float]

    def open_choices(self) -> dict[str, tuple[str, ...]]:
        """The nodes that the user left to a target which offers several types, with those types."""
        if (resolver := self.emulator.resolver) is None:
            return {}
        free = {
            name_of(n): resolver.offered(kind)
            for n, (kind, c) in compute_types_of(self.model.value, resolver).items()
            if c.why == DEFAULT
        }
        return {name: offered for name, offered in free.items() if len(offered) > 1}

    def run(self, samples: Sequence[int], also: Sequence[int] = ()) -> dict[str, Computed]:
        """Each round tries the next cheapest type on the nodes still open, with the most exact as the way out."""
        offers, total = self.open_choices(), sum(self.macs.values()) or 1.0
        settled = {
            name: Computed(offered[-1], "no cheaper one keeps the tolerance") for name, offered in offers.items()
        }
        level = 0
        while offers := {name: offered for name, offered in offers.items() if level < len(offered) - 1}:
            progress.announce("Choosing compute types")
            trying = {
                name: Computed(offered[level], "the cheapest within tolerance") for name, offered in offers.items()
            }

            def trial(wide: Collection[str], indices: Sequence[int]) -> Score:
                return self._score(settled | {n: each for n, each in trying.items() if n not in wide}, indices)  # noqa: B023

            costs = {name: self.macs.get(name, 0.0) / total + 1e-4 for name in offers}
            groups = Widening(trial, costs, self.tolerance, samples, also).search([list(offers)])
            wide = set(offers) if groups is None else {unit for group in groups for unit in group.units}
            settled |= {name: each for name, each in trying.items() if name not in wide}
            offers, level = {name: offered for name, offered in offers.items() if name in wide}, level + 1
        return settled

    def _score(self, settings: Mapping[str, Computed], indices: Sequence[int]) -> Score:
        model = Lazy(with_compute_types, self.model, {name: each.type for name, each in settings.items()})
        return self.evaluator.score(self.emulator.later(model), indices)


def with_compute_types(model: ir.Model, settings: Mapping[str, str]) -> ir.Model:
    set_compute_types(model := model.clone(), settings)
    return model
