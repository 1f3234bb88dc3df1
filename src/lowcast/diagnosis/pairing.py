"""Pair the tensors of two runs that were saved by different tools: by name, then by value, then by shape and order.

A candidate's tensor that is paired with one of the reference's is called its twin. Twins may differ by a transpose
or a reshape.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from lowcast.formats.arrays import Array, Tensors, is_numeric

_COMPARED_ELEMENTS = 512
_SCATTERING_PRIME = 2_654_435_761
_ALIKE = 0.25  # noise over signal
_MOST_TRANSPOSED_AXES = 6
_MOST_LAYOUTS = 120


class Match(NamedTuple):
    twin: str
    by: Literal["name", "value", "shape", "order"]


class Layout(NamedTuple):
    array: Array
    change: Literal["", "reshaped", "transposed"]


class _Likeness(NamedTuple):
    """How well two tensors match by value. The better of two sorts first."""

    noise: float
    other_shape: bool
    position: int
    name: str
    twin: str


def align(want: Array, got: Array) -> Layout:
    """Bring `want` into the layout of `got`, if a transpose or a reshape is all that parts them."""
    if want.size != got.size or not want.size:
        return Layout(want, "")

    def misfit(layout: Layout) -> float:
        return _sampled_noise(layout.array, got) * (2 if layout.change else 1)  # a change must earn its place

    return min(_layouts(want, got.shape), key=misfit)


def pair_by_name_and_value(reference: Tensors, candidate: Tensors, *, exclusive: bool) -> dict[str, Match]:
    """Find twins for the reference's tensors, in its order. With `exclusive`, no twin is used twice."""
    pairs: dict[str, Match] = {}

    def available() -> list[str]:
        taken = {match.twin for match in pairs.values()} if exclusive else set()
        return [name for name in candidate if name not in taken]

    for simplify in (str, _plain_words, _plain_words_without_number):
        ours = _unambiguous(simplify, (name for name in reference if name not in pairs))
        theirs = _unambiguous(simplify, available())
        pairs |= {name: Match(theirs[key], "name") for key, name in ours.items() if key in theirs}

    unpaired = {name: array for name, array in reference.items() if name not in pairs}
    owners = {match.twin: name for name, match in pairs.items()}
    for likeness in _likenesses(unpaired, {name: candidate[name] for name in available()}):
        name, twin = likeness.name, likeness.twin
        # A module and its last layer give the very same tensor. A residual stream only looks the same.
        may_share = twin in owners and not exclusive and np.array_equal(reference[owners[twin]], reference[name])
        if name not in pairs and (twin not in owners or may_share):
            pairs[name] = Match(twin, "value")
            owners[twin] = name
    return {name: pairs[name] for name in reference if name in pairs}


def pair_by_shape(reference: Tensors, candidate: Tensors, pairs: dict[str, Match], start: int = 0) -> dict[str, Match]:
    """Add twins for tensors that are so wrong that their values no longer tell.

    From the reference's tensor number `start` on, each lone one gets a twin of its size that lies between the twins
    of its neighbours.
    """
    pairs = dict(pairs)
    ours, theirs = list(reference), list(candidate)
    position = {name: index for index, name in enumerate(theirs)}
    previous = -1
    for index, name in enumerate(ours):
        want = reference[name]
        if name not in pairs and index >= start and is_numeric(want) and want.size:
            later = (position[pairs[each].twin] for each in ours[index:] if each in pairs)
            following = next((at for at in later if at > previous), len(theirs))
            taken = {match.twin for match in pairs.values()}
            between = {other: candidate[other] for other in theirs[previous + 1 : following] if other not in taken}
            if (match := _best_of_its_size(name, want, between)) is not None:
                pairs[name] = match
        if name in pairs:
            previous = position[pairs[name].twin]
    return {name: pairs[name] for name in reference if name in pairs}


def _best_of_its_size(name: str, want: Array, options: Tensors) -> Match | None:
    fitting = [other for other, array in options.items() if array.size == want.size]
    fitting = [other for other in fitting if options[other].shape == want.shape] or fitting
    module = name.partition("#")[0]
    if of_module := [other for other in fitting if _module_of(other).endswith(f".{module}")]:
        return Match(of_module[-1], "name")
    if not fitting:
        return None
    return Match(min(fitting, key=lambda other: min(_sampled_noise(want, options[other]), 1.0)), "shape")


def _likenesses(reference: Tensors, candidate: Tensors) -> list[_Likeness]:
    """All pairs of tensors whose values are alike in some layout, the best first."""
    by_size = defaultdict[int, list[str]](list)
    for name, array in candidate.items():
        if array.size and is_numeric(array):
            by_size[array.size].append(name)
    found = []
    for name, want in reference.items():
        if not is_numeric(want):
            continue
        for position, twin in enumerate(by_size[want.size]):
            got = candidate[twin]
            noise = min(_sampled_noise(layout.array, got) for layout in _layouts(want, got.shape))
            if noise < _ALIKE:
                found.append(_Likeness(noise, want.shape != got.shape, position, name, twin))
    return sorted(found, key=lambda each: (each.noise, each.other_shape, each.position))


def _layouts(want: Array, shape: tuple[int, ...]) -> Iterator[Layout]:
    """The ways to bring an array into a shape of the same size."""
    yield Layout(want.reshape(shape), "" if want.shape == shape else "reshaped")
    core = want.squeeze()
    sizes = tuple(size for size in shape if size != 1)
    if sorted(core.shape) != sorted(sizes) or core.ndim > _MOST_TRANSPOSED_AXES:
        return
    orders = (order for order in itertools.permutations(range(core.ndim)) if core.transpose(order).shape == sizes)
    for order in itertools.islice(orders, _MOST_LAYOUTS):
        if list(order) != sorted(order):
            yield Layout(core.transpose(order).reshape(shape), "transposed")


def _sampled_noise(want: Array, got: Array) -> float:
    """Noise over signal on a fixed scatter of elements, leaving out those that are not finite."""
    at = np.arange(min(want.size, _COMPARED_ELEMENTS))
    if want.size > _COMPARED_ELEMENTS:
        at = at * _SCATTERING_PRIME % want.size
    first, second = want.flat[at].astype(np.float64), got.flat[at].astype(np.float64)
    finite = np.isfinite(first) & np.isfinite(second)
    if finite.sum() <= len(at) / 2:
        return math.inf
    with np.errstate(all="ignore"):
        noise = float(((first - second)[finite] ** 2).sum())
        signal = float((first[finite] ** 2).sum())
    if signal:
        return noise / signal
    return math.inf if noise else _ALIKE / 2  # two tensors of zeros are alike, but that is weak evidence


def _module_of(tensor: str) -> str:
    """The module that gave a tensor. PyTorch's exporter calls a result of blocks.1.fc '/blocks/blocks.1/fc/Add_0'."""
    scopes = tensor.split("/")[1:-1]
    inner_scopes = [*scopes[1:], ""]
    kept = (scope for scope, inner in zip(scopes, inner_scopes, strict=False) if not inner.startswith(f"{scope}."))
    return "".join(f".{scope}" for scope in kept)


def _plain_words(name: str) -> str:
    """The name without letter case, punctuation or the prefix "golden"."""
    return re.sub(r"[^\w#]+|_", " ", name.lower()).strip().removeprefix("golden ")


def _plain_words_without_number(name: str) -> str:
    return re.sub(r"^\d+ (?=\D)", "", _plain_words(name))


def _unambiguous(simplify: Callable[[str], str], names: Iterable[str]) -> dict[str, str]:
    """The names by their simplified forms, leaving out any form that two of them share."""
    groups = defaultdict[str, list[str]](list)
    for name in names:
        groups[simplify(name)].append(name)
    return {key: group[0] for key, group in groups.items() if len(group) == 1}
