"""Make a failing case's tensors and weights smaller, as far as the failure survives."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from lowcast.diagnosis.trials import Case, Failure, Miss
from lowcast.formats.arrays import Array, is_numeric
from lowcast.graph import edit, walk
from lowcast.graph.infer import infer_types
from lowcast.graph.save import checker_complaint
from lowcast.graph.walk import name_of
from lowcast.runtime.oracle.estimate import distance
from lowcast.support import progress
from lowcast.support.errors import LaunchError, LowcastError

Windows = Mapping[int, slice]
"""By an axis's size, what to keep of it. Axes that must match have the same size, so they shrink together."""

_SMALL = 4
_VECTOR = 16  # faults in a loop's tail need the size modulo this, and one whole vector


def shrink(failure: Failure, attempt: Callable[[Case], Failure | None], budget: int) -> Failure:
    """`budget` bounds the calls of `attempt`. Proposals that the oracle finds invalid cost none."""
    tried: set[str] = set()
    if budget > 0 and isinstance(failure.symptom, Miss) and len(failure.case.model.graph.outputs) > 1:
        budget -= 1
        failure = attempt(_with_one_output(failure.case, failure.symptom.tensor)) or failure
    while True:
        for windows in _proposals(failure):
            if budget <= 0:
                return failure
            if repr(windows) in tried or (smaller := _sliced(failure.case, windows)) is None:
                continue
            tried.add(repr(windows))
            budget -= 1
            progress.announce("Shrinking the reproducer")
            if (found := attempt(smaller)) is not None and _alike(found, failure):
                failure = found
                break
        else:
            return failure


def _alike(found: Failure, original: Failure) -> bool:
    """An error that is a thousand times smaller is most likely another one."""

    def size(symptom: Miss | LaunchError) -> float:
        if not isinstance(symptom, Miss) or not symptom.wrong.ndim or not is_numeric(symptom.got):
            return 1.0
        return float(np.median(distance(symptom.expected.exact, symptom.got)[symptom.wrong]))

    return found.kind == original.kind and size(found.symptom) >= size(original.symptom) / 1000


def _with_one_output(case: Case, name: str) -> Case:
    model = case.model.clone()
    for value in [value for value in model.graph.outputs if value.name != name]:
        model.graph.outputs.remove(value)
    edit.prune(model.graph)
    return Case(model, case.sample)


def _arrays(case: Case) -> list[Array]:
    constants = (walk.array_of(value) for value in walk.constants(case.model.graph))
    return [*case.sample.values(), *(array for array in constants if array is not None)]


def _proposals(failure: Failure) -> Iterator[Windows]:
    """The boldest first, since each may cost minutes."""
    weight = Counter[int]()
    for array in _arrays(failure.case):
        weight.update({size: array.nbytes for size in array.shape if size > _SMALL})
    sizes, wrong = [size for size, _ in weight.most_common()], _first_wrong(failure)

    def around(size: int, length: int) -> slice:
        start = min(max(wrong.get(size, 0) - length // 2, 0), size - length)
        return slice(start, start + length)

    def tail(size: int) -> slice:
        return slice(max(size - _VECTOR - size % _VECTOR, 0), size)

    def through_wrong(size: int) -> slice:
        return slice(0, min(max(wrong.get(size, 0) + 1, _SMALL), size))

    styles: list[Callable[[int], slice]] = [lambda size: around(size, _SMALL), tail, through_wrong]
    halves: list[Callable[[int], slice]] = [lambda size: around(size, size // 2), lambda size: slice(size // 2, size)]
    for group in ([sizes] if len(sizes) > 1 else []) + [[size] for size in sizes]:
        for style in styles + (halves if len(group) == 1 else []):
            if windows := {size: kept for size in group if (kept := style(size)) != slice(0, size)}:
                yield windows


def _first_wrong(failure: Failure) -> dict[int, int]:
    """By an axis's size, where along it a wrong element lies."""
    if not isinstance(failure.symptom, Miss):
        return {}
    wrong = failure.symptom.wrong
    return dict(zip(wrong.shape, map(int, np.unravel_index(wrong.argmax(), wrong.shape)), strict=True))


def _sliced(case: Case, windows: Windows) -> Case | None:
    def smaller(array: Array) -> Array:
        return np.array(array[tuple(windows.get(size, slice(None)) for size in array.shape)], order="C")

    lengths = {size: kept.stop - kept.start for size, kept in windows.items()}
    model, sample = case.model.clone(), {name: smaller(array) for name, array in case.sample.items()}
    for value in walk.constants(model.graph):
        if (array := walk.array_of(value)) is not None:
            if array.dtype == np.int64 and array.ndim == 1 and array.size <= 8:  # most likely sizes
                edit.set_contents(value, ir.Tensor(np.array([lengths.get(n, n) for n in array.tolist()], np.int64)))
            else:
                edit.set_contents(value, ir.Tensor(smaller(array)))
    for node in model.graph:
        if (groups := node.attributes.get_int("group")) in lengths:
            edit.set_int(node, "group", lengths[groups])
    for value in walk.values(model.graph):
        if value.const_value is None:
            value.shape = ir.Shape(sample[name_of(value)].shape) if value.name in sample else None
    with suppress(LowcastError):
        truth = Case(model, sample).truth
        for value in model.graph.outputs:
            value.shape = ir.Shape(truth[name_of(value)].shape)
        infer_types(model, "")
        return Case(model, sample) if checker_complaint(model) is None else None
    return None
