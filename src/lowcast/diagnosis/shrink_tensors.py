"""Shrink a failing case's inputs and weights, as far as the failure survives.

Axes that must match have the same size. So a proposal picks some sizes, and cuts every axis of each size to the same
window, in all tensors at once. The oracle rejects proposals that make no valid model, and the rest are tried.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from lowcast.diagnosis.case import Case, Failure, Miss, Trial
from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.infer import infer_types
from lowcast.graph.save import checker_complaint
from lowcast.graph.walk import name_of
from lowcast.support import progress
from lowcast.support.errors import LowcastError

Windows = Mapping[int, slice]
"""By an axis's size, what to keep of it."""

_SMALL = 4
_VECTOR = 16  # a fault in the tail of a vectorised loop needs the size modulo this, and one whole vector
_LONGEST_SHAPE = 8


def shrink_tensors(failure: Failure, trial: Trial, budget: int) -> Failure:
    """The failure of the smallest case found within `budget` trials."""
    original = failure
    miss = failure.symptom
    outputs = [name_of(value) for value in failure.case.model.graph.outputs]
    if budget > 0 and isinstance(miss, Miss) and miss.tensor in outputs and len(outputs) > 1:
        budget -= 1
        failure = trial(_with_one_output(failure.case, miss.tensor)) or failure
    tried: list[Windows] = []
    proposals = _proposals(failure)
    while budget > 0 and (windows := next(proposals, None)) is not None:
        if windows in tried or (smaller := _sliced(failure.case, windows)) is None:
            continue
        tried.append(windows)
        budget -= 1
        progress.announce("Shrinking the reproducer")
        found = trial(smaller)
        if found is not None and _is_same_fault(found, original):
            failure = found
            proposals = _proposals(failure)
    return failure


def _is_same_fault(found: Failure, original: Failure) -> bool:
    if isinstance(found.symptom, Miss) and isinstance(original.symptom, Miss):
        return found.symptom.noise >= original.symptom.least_noise_of_same_fault
    return found.kind == original.kind


def _with_one_output(case: Case, name: str) -> Case:
    model = case.model.clone()
    for value in [value for value in model.graph.outputs if value.name != name]:
        model.graph.outputs.remove(value)
    edit.prune(model.graph)
    return Case(model, case.sample)


def _proposals(failure: Failure) -> Iterator[Windows]:
    """Windows to try, the boldest first, since each trial may take minutes."""
    sizes = _sizes_by_bytes(failure.case)
    wrong_at = _first_wrong_element(failure)

    def around_wrong(size: int, length: int = _SMALL) -> slice:
        start = min(max(wrong_at.get(size, 0) - length // 2, 0), size - length)
        return slice(start, start + length)

    def tail(size: int) -> slice:
        return slice(max(size - _VECTOR - size % _VECTOR, 0), size)

    def up_to_wrong(size: int) -> slice:
        return slice(0, min(max(wrong_at.get(size, 0) + 1, _SMALL), size))

    def half_around_wrong(size: int) -> slice:
        return around_wrong(size, size // 2)

    def second_half(size: int) -> slice:
        return slice(size // 2, size)

    def windows_of(chosen: list[int], *styles: Callable[[int], slice]) -> Iterator[Windows]:
        for style in styles:
            if windows := {size: style(size) for size in chosen if style(size) != slice(0, size)}:
                yield windows

    if len(sizes) > 1:
        yield from windows_of(sizes, around_wrong, tail, up_to_wrong)
    for size in sizes:
        yield from windows_of([size], around_wrong, tail, up_to_wrong, half_around_wrong, second_half)


def _sizes_by_bytes(case: Case) -> list[int]:
    """The sizes of axes that are worth cutting, starting with the one whose tensors take most room."""
    constants = (walk.array_of(value) for value in walk.constants(case.model.graph))
    room = Counter[int]()
    for array in (*case.sample.values(), *constants):
        if array is not None:
            room.update({size: array.nbytes for size in array.shape if size > _SMALL})
    return [size for size, _ in room.most_common()]


def _first_wrong_element(failure: Failure) -> dict[int, int]:
    """By an axis's size, where along it a wrong element lies."""
    if not isinstance(failure.symptom, Miss):
        return {}
    wrong = failure.symptom.wrong
    return dict(zip(wrong.shape, map(int, np.unravel_index(wrong.argmax(), wrong.shape)), strict=True))


def _sliced(case: Case, windows: Windows) -> Case | None:
    """The case with its axes cut to the windows, or None if that is no valid model."""

    def smaller(array: Array) -> Array:
        return np.array(array[tuple(windows.get(size, slice(None)) for size in array.shape)], order="C")

    lengths = {size: kept.stop - kept.start for size, kept in windows.items()}
    model = case.model.clone()
    sample = {name: smaller(array) for name, array in case.sample.items()}
    for value in walk.constants(model.graph):
        array = walk.array_of(value)
        assert array is not None
        if array.dtype == np.int64 and array.ndim == 1 and array.size <= _LONGEST_SHAPE:  # most likely a shape
            edit.set_contents(value, ir.Tensor(edit.int64(*(lengths.get(size, size) for size in array.tolist()))))
        else:
            edit.set_contents(value, ir.Tensor(smaller(array)))
    for node in model.graph:
        if (groups := node.attributes.get_int("group")) in lengths:
            edit.set_int(node, "group", lengths[groups])
    for value in walk.values(model.graph):
        if value.const_value is None:
            value.shape = ir.Shape(sample[name_of(value)].shape) if value.name in sample else None
    try:
        truth = Case(model, sample).truth
        for value in model.graph.outputs:
            if value.name in truth:  # a sequence has no one shape
                value.shape = ir.Shape(truth[name_of(value)].shape)
        infer_types(model, "")
    except LowcastError:
        return None
    return Case(model, sample) if checker_complaint(model) is None else None
