"""Match the tensors of two runs: by name, then by value, then by shape and order."""

import itertools
import math
import re
from collections.abc import Callable, Iterator

import numpy as np

from lowcast.formats.arrays import Array, Tensors, is_numeric

Match = tuple[str, str]
"""The candidate's name, and 'name', 'value' or 'shape'."""

_SKETCH = 512  # elements compared to judge a match
_ALIKE = 0.25  # relative noise
_MOST_LAYOUTS = 120


def align(want: Array, got: Array) -> tuple[Array, str]:
    """`want` in the layout of `got`, if a transpose or a reshape is all that parts them, and which it took."""
    if want.size != got.size or not want.size:
        return want, ""
    return min(_layouts(want, got.shape), key=lambda layout: _unlikeness(layout[0], got) * (2 if layout[1] else 1))


def _layouts(want: Array, shape: tuple[int, ...]) -> Iterator[tuple[Array, str]]:
    yield want.reshape(shape), "" if want.shape == shape else "reshaped"
    core, sizes = want.squeeze(), tuple(size for size in shape if size != 1)
    if sorted(core.shape) == sorted(sizes) and core.ndim <= 6:
        orders = (
            order for order in itertools.permutations(range(core.ndim)) if np.transpose(core, order).shape == sizes
        )
        for order in itertools.islice(orders, _MOST_LAYOUTS):
            if list(order) != sorted(order):
                yield core.transpose(order).reshape(shape), "transposed"


def _unlikeness(want: Array, got: Array) -> float:
    """Relative noise over a fixed scatter of elements, leaving out those that are not finite."""
    at = np.arange(min(want.size, _SKETCH)) * (1 if want.size <= _SKETCH else 2_654_435_761) % want.size
    first, second = want.flat[at].astype(np.float64), got.flat[at].astype(np.float64)
    finite = np.isfinite(first) & np.isfinite(second)
    if finite.sum() <= len(at) / 2:
        return math.inf
    with np.errstate(all="ignore"):
        noise, signal = float(((first - second)[finite] ** 2).sum()), float((first[finite] ** 2).sum())
    return noise / signal if signal else math.inf if noise else _ALIKE / 2


def pair(reference: Tensors, candidate: Tensors, *, exclusive: bool) -> dict[str, Match]:
    """By name and by value. With `exclusive`, no tensor of the candidate is used twice."""
    pairs: dict[str, Match] = {}

    def free() -> list[str]:
        taken = {name for name, _ in pairs.values()} if exclusive else set()
        return [name for name in candidate if name not in taken]

    for key in _NAME_KEYS:
        ours, theirs = (_unique(key, names) for names in ([name for name in reference if name not in pairs], free()))
        pairs |= {name: (theirs[word], "name") for word, name in ours.items() if word in theirs}
    by_size: dict[int, list[str]] = {}
    for name in free():
        if candidate[name].size and is_numeric(candidate[name]):
            by_size.setdefault(candidate[name].size, []).append(name)
    scored = []
    for name, want in reference.items():
        for position, other in enumerate(by_size.get(want.size, ()) if name not in pairs and is_numeric(want) else ()):
            unlike = min(_unlikeness(layout, candidate[other]) for layout, _ in _layouts(want, candidate[other].shape))
            if unlike < _ALIKE:
                scored.append((unlike, want.shape != candidate[other].shape, position, name, other))
    taken = {twin: name for name, (twin, _) in pairs.items()}
    for *_, name, other in sorted(scored, key=lambda entry: entry[:3]):
        # A module and its last layer give one tensor. A residual stream only looks like one.
        shared = other in taken and not exclusive and np.array_equal(reference[taken[other]], reference[name])
        if name not in pairs and (other not in taken or shared):
            pairs[name] = other, "value"
            taken[other] = name
    return {name: pairs[name] for name in reference if name in pairs}


def pair_the_rest(reference: Tensors, candidate: Tensors, pairs: dict[str, Match], start: int = 0) -> dict[str, Match]:
    """From the reference's tensor `start` on, give each lone one a tensor of its shape between its neighbours' twins.

    That catches a tensor so wrong that its values no longer tell.
    """
    pairs, names, ours = dict(pairs), list(candidate), list(reference)
    position = {name: index for index, name in enumerate(names)}
    low = -1
    for index, name in enumerate(ours):
        if name not in pairs and index >= start and is_numeric(want := reference[name]) and want.size:
            later = (position[pairs[each][0]] for each in ours[index:] if each in pairs)
            high, taken = next((at for at in later if at > low), len(names)), {twin for twin, _ in pairs.values()}
            options = [n for n in names[low + 1 : high] if candidate[n].size == want.size and n not in taken]
            options = [other for other in options if candidate[other].shape == want.shape] or options
            if scoped := [other for other in options if _module_of(other).endswith(f".{name.partition('#')[0]}")]:
                pairs[name] = scoped[-1], "name"
            elif options:
                pairs[name] = min(options, key=lambda other: min(_unlikeness(want, candidate[other]), 1.0)), "shape"
        low = position[pairs[name][0]] if name in pairs else low
    return {name: pairs[name] for name in reference if name in pairs}


def _module_of(tensor: str) -> str:
    """PyTorch's exporter calls a result of the module blocks.1.fc '/blocks/blocks.1/fc/Add_output_0'."""
    scopes = tensor.split("/")[1:-1]
    kept = (scope for scope, inner in zip(scopes, [*scopes[1:], ""], strict=False) if not inner.startswith(f"{scope}."))
    return "".join(f".{scope}" for scope in kept)


def _plain(name: str) -> str:
    return re.sub(r"[^\w#]+|_", " ", name.lower()).strip().removeprefix("golden ")


_NAME_KEYS: tuple[Callable[[str], str], ...] = (str, _plain, lambda name: re.sub(r"^\d+ (?=\D)", "", _plain(name)))


def _unique(key: Callable[[str], str], names: list[str]) -> dict[str, str]:
    keyed: dict[str, list[str]] = {}
    for name in names:
        keyed.setdefault(key(name), []).append(name)
    return {word: group[0] for word, group in keyed.items() if len(group) == 1}
