"""An output of real numbers: what the reference shows of it, and its comparison as a whole and part by part."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.kinds.comparison import Comparison
from lowcast.evaluate.kinds.discrete import Changes
from lowcast.evaluate.kinds.fields import find_fields
from lowcast.evaluate.kinds.masks import USUAL_MASK, Mask, find_masks
from lowcast.evaluate.kinds.parts import Level, Part, PartAgreement, compare_part
from lowcast.formats.arrays import Array, is_float


@dataclass(frozen=True)
class Seen:
    """The reference's output on one sample."""

    array: Array
    """With zeros in place of any ids."""
    segments: Mapping[str, Part]


@dataclass(frozen=True)
class Numbers:
    name: str
    masks: Sequence[Mask]
    channels: Mapping[int, int]
    """The size of each axis that has the same size, and the same meaning, on every sample."""
    fields: Mapping[str, Part]
    levels: Mapping[str, Level]
    """Of the whole output, and of each field and segment."""

    @classmethod
    def learnt(cls, name: str, samples: Callable[[], Iterator[Seen]], selected_axis: int | None) -> "Numbers":
        """Learn from the reference. The samples are read several times, since they may not fit in memory."""

        def arrays() -> Iterator[Array]:
            return (_as_floats(seen.array) for seen in samples())

        shapes, least, most = set(), math.inf, -math.inf
        for array in arrays():
            shapes.add(array.shape)
            least, most = min(least, float(array.min(initial=least))), max(most, float(array.max(initial=most)))
        masks = find_masks(arrays, least, most)

        def unmasked(array: Array) -> Array:
            for mask in masks:
                array = np.where(mask.covers(array), 0, array)
            return array if math.isfinite(most - least) else np.nan_to_num(array, posinf=0, neginf=0)

        sizes = {axis: size for axis, size in _fixed_sizes(shapes).items() if axis != selected_axis}
        fields = [] if least >= 0 and most <= 1 else find_fields(map(unmasked, arrays()), sizes)
        learning = cls(name, masks, sizes, {field.spelled(name): field for field in fields}, {})
        levels = defaultdict(list)
        for seen in samples():
            array = unmasked(_as_floats(seen.array))
            for label, part in learning._parts(seen.segments).items():
                levels[label].append(Level.of(array if part is None else part.of(array)))
        return replace(learning, levels={label: Level.usual(found) for label, found in levels.items()})

    def fits(self, array: Array) -> bool:
        """Whether the array has the channels that were learnt. A partly lowered reference may give others."""
        return all(array.shape[axis : axis + 1] == (size,) for axis, size in self.channels.items())

    def compare(self, seen: Seen, got: Array) -> Comparison:
        want, changes, parts = seen.array, {}, {}
        if self.masks:
            want, got = _as_floats(want), _as_floats(got)
            masked = [mask.covers(want) for mask in self.masks]
            lapses = sum(mask.lapses(want[at], got[at]) for mask, at in zip(self.masks, masked, strict=True))
            anywhere = np.logical_or.reduce(masked)
            changes[f"the masks of {self.name}"] = Changes("values", int(anywhere.sum()), lapses)
            if any(mask.is_mild for mask in self.masks):
                mild = anywhere & (np.abs(want) < USUAL_MASK)
                as_numbers = PartAgreement(self.name, Agreement.between(want[mild], got[mild]))
                parts[f"the large constant in {self.name}"] = as_numbers
            want, got = np.where(anywhere, 0, want), np.where(anywhere & ~np.isnan(got), 0, got)

        for label, part in self._parts(seen.segments).items():
            is_segment = part is not None and label not in self.fields  # whose bounds may move from sample to sample
            axes = [axis for axis in self.channels if not (part and is_segment and axis == part.axis)]
            parts[label] = compare_part(self.name, want, got, self.levels.get(label), axes, part)
        whole = parts[self.name].agreement
        if _are_scores(seen.array):
            whole += Agreement.of_top1(seen.array, got if not self.masks else np.where(anywhere, seen.array, got))
        return Comparison({self.name: whole}, parts, changes)

    def _parts(self, segments: Mapping[str, Part]) -> dict[str, Part | None]:
        """The whole output, its fields, and those of its segments that are no field."""
        parts: dict[str, Part | None] = {self.name: None, **self.fields}
        for operand, segment in segments.items():
            if segment.spelled(self.name) not in self.fields:
                parts[f"'{operand}' in {self.name}"] = segment
        return parts


def _as_floats(array: Array) -> Array:
    """The array in a type that NumPy computes with quickly, and in which its squares fit."""
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)


def _fixed_sizes(shapes: set[tuple[int, ...]]) -> dict[int, int]:
    if len(set(map(len, shapes))) != 1:
        return {}
    return {axis: sizes[0] for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) == 1}


def _are_scores(array: Array) -> bool:
    """Whether the last axis could rank classes: a batch of vectors, or rows of probabilities."""
    if not is_float(array.dtype) or array.ndim < 2 or not array.size:
        return False
    if array.ndim == 2:
        return True
    return bool(array.min() >= 0 and array.max() <= 1 and np.allclose(array.sum(-1, dtype=np.float32), 1, atol=0.01))
