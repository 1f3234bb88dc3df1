"""Find the dimension names that a model gives to axes of different sizes, and choose true ones.

ONNX Runtime takes axes with one name to have one size, and lets their tensors share a buffer. A source may get away
with a wrong name because it has no such pair of tensors. The casts and Q/DQ nodes of a lowering make those pairs, so
the lowered model must not repeat the claim. Names that hold on every sample stay, since loaders may rely on them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.data.samples import made_up_sample
from lowcast.evaluate.evaluator import Evaluator
from lowcast.formats.arrays import Tensors
from lowcast.graph.edit import Names
from lowcast.graph.walk import name_of
from lowcast.plan import Dimensions
from lowcast.runtime.backends.base import Backend
from lowcast.support.errors import LowcastError, some_of

_MADE_UP_EXTENT = 32


@dataclass(frozen=True)
class _Axis:
    port: str
    position: int
    rank: int

    def size_in(self, tensors: Tensors) -> int | None:
        array = tensors.get(self.port)
        return array.shape[self.position] if array is not None and array.ndim == self.rank else None


_Sharing = Mapping[str, Sequence[_Axis]]
"""The axes that have each name."""


def true_dimensions(model: ir.Model, backend: Backend, evaluator: Evaluator | None) -> dict[str, Dimensions]:
    """Return new names for the axes whose size differs from that of the first axis with their name, by port."""
    by_name = _axes_by_name(model)
    shared = {name: axes for name, axes in by_name.items() if len(axes) > 1}
    if not shared:
        return {}
    runs = _made_up_runs(model, shared, backend) if evaluator is None else _sampled_runs(evaluator)
    sizes: defaultdict[_Axis, list[int | None]] = defaultdict(list)
    for tensors in runs:
        for axes in shared.values():
            for axis in axes:
                sizes[axis].append(axis.size_in(tensors))

    taken = Names(set(by_name))
    new_names: dict[str, list[str]] = {}
    for name, axes in shared.items():
        leaders = {name: axes[0]}
        for axis in axes[1:]:
            alike = (each for each, leader in leaders.items() if _agree(sizes[axis], sizes[leader]))
            chosen = next(alike, None) or taken.fresh(name)
            leaders.setdefault(chosen, axis)
            if chosen != name:
                new_names.setdefault(axis.port, [""] * axis.rank)[axis.position] = chosen
    reason = "the model runs with other sizes here than elsewhere under the same name"
    return {port: Dimensions(tuple(names), reason) for port, names in new_names.items()}


def renaming_note(dimensions: Mapping[str, Dimensions]) -> str:
    ports = some_of(f"'{port}'" for port in dimensions)
    names = some_of(dict.fromkeys(f"'{name}'" for each in dimensions.values() for name in each.names if name))
    return (
        "The source gives one name to axes of different sizes, which would stop the result in ONNX Runtime. "
        f"Such axes of {ports} are now named {names}."
    )


def _axes_by_name(model: ir.Model) -> _Sharing:
    """An output's names matter only if nodes read it, since nothing else inherits them."""
    read_outputs = [value for value in model.graph.outputs if value.uses()]
    found: defaultdict[str, list[_Axis]] = defaultdict(list)
    for value in dict.fromkeys([*model.graph.inputs, *read_outputs]):
        shape = list(value.shape or ())
        for position, size in enumerate(shape):
            if isinstance(size, ir.SymbolicDim) and size.value:
                found[size.value].append(_Axis(name_of(value), position, len(shape)))
    return found


def _agree(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    return all(a == b or a is None or b is None for a, b in zip(first, second, strict=True))


def _sampled_runs(evaluator: Evaluator) -> Iterator[Tensors]:
    """Yield the inputs of each call. Where a sample is a single call, its answer holds that call's outputs."""
    for index in range(len(evaluator)):
        calls = iter(evaluator.workload.calls(index))
        first, second = next(calls), next(calls, None)
        if second is None:
            yield {**evaluator.answers[index], **first}
        else:
            yield from (first, second)
            yield from calls


def _made_up_runs(model: ir.Model, shared: _Sharing, backend: Backend) -> list[Tensors]:
    """Without samples, try for each name whether the model runs when no two inputs agree on its size."""
    inputs = set(map(name_of, model.graph.inputs))
    trials = [[axis for axis in axes if axis.port in inputs] for axes in shared.values()]
    trials = [axes for axes in trials if len(axes) > 1]
    if not trials:
        return []
    try:
        usual = made_up_sample(model, _MADE_UP_EXTENT)
        run = backend.open(model)
    except LowcastError:
        return []
    runs = []
    for axes in trials:
        sample = dict(usual)
        for size, axis in enumerate(axes, start=2):  # a size of 1 would be broadcast
            sample[axis.port] = np.take(sample[axis.port], range(size), axis.position, mode="wrap")
        with suppress(LowcastError):
            runs.append({**run(sample), **sample})
    return runs
