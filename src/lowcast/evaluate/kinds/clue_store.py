"""Keep what tracing the reference showed on each sample, with its large arrays in a temporary file."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from lowcast.data.spool import Spool
from lowcast.evaluate.kinds.clues import Traced
from lowcast.evaluate.kinds.parts import Level

_LARGE = ("ids", "gaps", "scores")


class ClueStore:
    """Scores and their differences come out as shares of the scores' usual size, which takes all samples to know."""

    def __init__(self, samples: Iterable[Traced]) -> None:
        self._arrays = Spool()
        self._rest: list[Traced] = []
        levels = defaultdict(list)
        for traced in samples:
            arrays = {f"{key} {name}": getattr(clues, key) for name, clues in traced.outputs.items() for key in _LARGE}
            self._arrays.append({key: array for key, array in arrays.items() if array is not None})
            small = {name: replace(clues, ids=None, gaps=None, scores=None) for name, clues in traced.outputs.items()}
            self._rest.append(replace(traced, outputs=small))
            for name, clues in traced.outputs.items():
                levels[f"output {name}"].append(clues.level)
            for name, selected in traced.selectors.items():
                levels[f"node {name}"].append(selected.level)
        self._sizes = {
            key: math.sqrt(Level.usual(list(filter(None, found))).lump) or 1.0 for key, found in levels.items()
        }

    def __getitem__(self, index: int) -> Traced:
        if not self._rest:
            return Traced()
        traced, arrays = self._rest[index], self._arrays[index]
        outputs, selectors = {}, dict(traced.selectors)
        for name, clues in traced.outputs.items():
            size = self._sizes[f"output {name}"]
            found = {key: arrays[f"{key} {name}"] for key in _LARGE if f"{key} {name}" in arrays}
            scaled = {key: array if key == "ids" else array / size for key, array in found.items()}
            outputs[name] = replace(clues, **scaled)  # type: ignore[arg-type]
        for name, selected in traced.selectors.items():
            size = self._sizes[f"node {name}"]
            ranks = None if selected.ranks is None else selected.ranks / size
            margins = None if selected.margins is None else selected.margins / size
            selectors[name] = replace(selected, ranks=ranks, margins=margins)
        return Traced(outputs, selectors)
