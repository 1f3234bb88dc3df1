"""What comparing one sample by kind gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.kinds.discrete import Changes
from lowcast.evaluate.kinds.parts import Level, PartAgreement, Slices


@dataclass(frozen=True)
class Comparison:
    """How a candidate's answer to one sample follows the reference's."""

    outputs: Mapping[str, Agreement]
    """Of each whole output, without its masks and with its selected rows in order."""
    parts: Mapping[str, PartAgreement] = field(default_factory=dict)
    """Each output of real numbers, and its segments and fields, by what messages call them."""
    changes: Mapping[str, Changes] = field(default_factory=dict)
    """Of the discrete values, the masks and the selections, by what messages call them."""
    label: str = ""
    """What messages call the sample."""

    @classmethod
    def of_numbers(cls, outputs: Mapping[str, Agreement]) -> "Comparison":
        """Take each output for one part, as nothing more is known of it."""
        return cls(outputs, {name: PartAgreement(name, agreement) for name, agreement in outputs.items()})

    @property
    def broken(self) -> bool:
        return any(agreement.broken for agreement in self.outputs.values())

    def agreement_of(self, label: str) -> Agreement:
        """The agreement of a part. For discrete values, each is a unit of signal and each change a unit of noise."""
        if label in self.parts:
            return self.parts[label].agreement
        if label in self.changes:
            changes = self.changes[label]
            return Agreement(signal=changes.count, noise=changes.changed, elements=changes.count)
        return Agreement()

    def as_if_exact(self) -> "Comparison":
        """The comparison of a candidate that gave the reference's very answer."""
        return Comparison(
            {name: agreement.as_if_exact() for name, agreement in self.outputs.items()},
            {name: part.as_if_exact() for name, part in self.parts.items()},
            {name: changes.as_if_exact() for name, changes in self.changes.items()},
            self.label,
        )


COMPARISON_TYPES = (Comparison, Agreement, PartAgreement, Level, Slices, Changes)
"""The dataclasses that a comparison is made of, which the cache must know."""
