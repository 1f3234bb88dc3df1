"""What a target's user should be told, because lowcast cannot check or emulate it. generic.toml explains each field."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from lowcast.formats.precisions import LADDERS
from lowcast.support.documents import Document
from lowcast.support.errors import did_you_mean


@dataclass(frozen=True)
class Caveats(Document):
    precisions: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.precisions:
            if name not in LADDERS:
                raise ValueError(f"it has an unknown precision '{name}'.{did_you_mean(name, LADDERS)}")

    def that_apply(self, element_types: Collection[str]) -> list[str]:
        """Return the caveats on the precisions that store weights in these types, and on the variables that are set."""
        notes = [text for name, text in self.precisions.items() if LADDERS[name].start.weights.type in element_types]
        return notes + [text for variable, text in self.environment.items() if variable in os.environ]
