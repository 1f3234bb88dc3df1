"""A profile: the largest magnitude and the size of each float32 tensor, and each matrix op's multiply-adds."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import onnx_ir as ir

from lowcast.data.samples import made_up_sample
from lowcast.formats.arrays import Tensors
from lowcast.graph import edit, walk
from lowcast.graph.ops import is_heavy
from lowcast.graph.schemas import is_float32
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.macs import element_count, multiply_adds
from lowcast.runtime.observer import Observer, Reduction
from lowcast.support.errors import LowcastError, RunError

_MADE_UP_EXTENTS = (32, 48, 3, 512)  # for open axes; the first that runs is used


@dataclass
class Profile:
    """Sizes and multiply-adds are totals over the calls that were seen. What never ran is absent."""

    peaks: dict[str, float] = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)
    macs: dict[str, float] = field(default_factory=dict)
    """By node."""
    calls: int = 0

    @classmethod
    def pooled(cls, profiles: Iterable["Profile"]) -> "Profile":
        total = cls()
        for profile in profiles:
            for name, peak in profile.peaks.items():
                total.peaks[name] = max(total.peaks.get(name, 0.0), peak)
            for name, size in profile.sizes.items():
                total.sizes[name] = total.sizes.get(name, 0.0) + size
            for name, count in profile.macs.items():
                total.macs[name] = total.macs.get(name, 0.0) + count
            total.calls += profile.calls
        return total


class Profiler:
    """Called with one set of inputs, it gives their profile. Without `tensors`, it only counts multiply-adds."""

    def __init__(self, model: ir.Model, backend: Backend, *, tensors: bool = True) -> None:
        heavy = [node for node in walk.nodes(model.graph) if is_heavy(node) and walk.outputs_of(node)]
        self._node_by_result = {name_of(walk.outputs_of(node)[0]): name_of(node) for node in heavy}
        floats = []
        if tensors:
            floats = [name_of(v) for v in walk.values(model.graph) if is_float32(v) and v.const_value is None]
        self._observer = Observer(model, backend, reduce={_PEAK: floats, _SIZE: floats, _MACS: self._node_by_result})

    def __call__(self, inputs: Tensors) -> Profile:
        reduced = self._observer.observe(inputs).reduced
        sizes = {name: size for name, size in reduced.get(_SIZE, {}).items() if size > 0}
        # A NaN is no peak: the comparison turns it into 0.
        peaks = {name: peak if peak > 0 else 0.0 for name, peak in reduced.get(_PEAK, {}).items() if name in sizes}
        macs = {self._node_by_result[name]: count for name, count in reduced.get(_MACS, {}).items() if count > 0}
        return Profile(peaks, sizes, macs, calls=1)


def count_macs(model: ir.Model, backend: Backend, inputs: Tensors | None) -> dict[str, float]:
    """Count each node's multiply-adds in one call, on made-up inputs if none are given. Empty if it does not run."""
    with suppress(LowcastError):
        profiler = Profiler(model, backend, tensors=False)
        if inputs is not None:
            return profiler(inputs).macs
        for extent in _MADE_UP_EXTENTS:
            with suppress(RunError):
                return profiler(made_up_sample(model, extent)).macs
    return {}


def mean_macs(model: ir.Model, backend: Backend, calls: Iterable[Tensors]) -> dict[str, float]:
    """Count each node's multiply-adds in a mean call, so that a branch or a loop counts as often as it is run.

    Without subgraphs every call runs every node, and the first stands for all. Empty if the model does not run.
    """
    if len(walk.graphs(model.graph)) == 1:
        return count_macs(model, backend, next(iter(calls)))
    with suppress(LowcastError):
        profile = Profile.pooled(map(Profiler(model, backend, tensors=False), calls))
        return {node: total / profile.calls for node, total in profile.macs.items()}
    return {}


def _peak(add: edit.Cursor, value: ir.Value) -> ir.Value:
    # Two reductions are quicker than making a tensor of magnitudes.
    return add("Max", add("ReduceMax", value, keepdims=0), add("Neg", add("ReduceMin", value, keepdims=0)))


_PEAK = Reduction(_peak, "ReduceMax")
_SIZE = Reduction(element_count, "ReduceSum")
_MACS = Reduction(multiply_adds, "ReduceSum")
