"""Watch the tensors that a plan quantises, and decide their ranges and smoothing.

Statistics depend on the order of the samples, so the work is split by tensor: each share sees every sample.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import walk
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.ops import op
from lowcast.graph.qdq import data_values, inherited_grids, is_dequantiser, passes_values
from lowcast.graph.walk import name_of
from lowcast.lowering.calibration.channels import Channels
from lowcast.lowering.calibration.gptq import Moments
from lowcast.lowering.operands import AttentionStudy, Decision, InputStudy, Rules, Study, plain_fit
from lowcast.passes.masks import find_masks
from lowcast.passes.placement import Placement, place
from lowcast.passes.quantise import precisions_of
from lowcast.passes.smooth import folds, is_row_softmax, path_to_softmax
from lowcast.plan import Plan, Range
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.observer import Observer
from lowcast.runtime.tasks import Executor, Lazy
from lowcast.runtime.workload import Workload, first_call
from lowcast.support import progress
from lowcast.support.errors import RunError

_MASKED = 1e3
_SILENCED = 20.0  # below the lowest score, a Softmax gives nothing


class Finding(NamedTuple):
    """What one study found: of a matrix op's operands, or else of a plain tensor."""

    decision: Decision
    plain: dict[str, Range]
    """Empty if the tensor was never computed."""
    watched: tuple[str, ...] = ()
    """The plain tensor, computed or not."""
    layers: tuple[str, ...] = ()
    moments: dict[str, Moments] | None = None
    """Of the layers' input, for rounding their weights."""


@dataclass(frozen=True)
class Survey:
    plan: Plan
    rules: Rules
    emulator: Emulator
    indices: Sequence[int]
    known: frozenset[str] | None = None
    """For a second look, the tensors that need none."""

    def findings(self, model: Lazy[ir.Model], samples: Lazy[Workload], executor: Executor) -> list[Finding]:
        """One for each study, in the same order however many shares there are."""
        count = executor.width
        shares = list(executor.map(self._share, [slice(at, None, count) for at in range(count)], model, samples))
        return [shares[at % count][at // count] for at in range(sum(map(len, shares)))]

    def _share(self, model: ir.Model, samples: Workload, share: slice) -> list[Finding]:
        studies = self._studies(model)
        if own := studies[share]:
            # All are exposed, so that whether loops are watched does not depend on the share.
            self._observe(model, samples, [name for study in studies for name in study.tensors], own)
        with np.errstate(over="ignore", invalid="ignore"):  # a candidate that overflows just loses
            return [self._finding(study) for study in progress.track(own, "Choosing ranges")]

    def _studies(self, model: ir.Model) -> "list[Study | _TensorStudy]":
        precisions = precisions_of(model, self.plan)
        placement = place(model.graph, precisions, self.plan.scheme, self.plan.precision)
        if self.known is not None:
            return [*_tensor_studies(model, placement, self.known)]
        inputs = _input_studies(list(precisions), placement, self.rules, set(inherited_grids(model.graph)))
        studies: list[Study] = [*inputs, *_attention_studies(list(precisions), self.rules)]
        return [*studies, *_tensor_studies(model, placement, {name for study in studies for name in study.tensors})]

    def _observe(self, model: ir.Model, samples: Workload, names: list[str], own: "list[Study | _TensorStudy]") -> None:
        observer = Observer(model, self.emulator, names)
        for index in progress.track(self.indices, "Calibrating" + " the smoothed tensors" * (self.known is not None)):
            try:
                found = observer.observe(first_call(samples, index))
            except RunError:  # a loop can hand out only tensors of one size
                nesting = walk.Nesting(model.graph)
                looped = {value.name for value in walk.values(model.graph) if nesting.in_loop(value)}
                observer = Observer(model, self.emulator, [name for name in names if name not in looped])
                found = observer.observe(first_call(samples, index))
            seen = {name: found.occurrences(name) for name in names}
            for study in own:
                study.add(seen)

    def _finding(self, study: "Study | _TensorStudy") -> Finding:
        if isinstance(study, _TensorStudy):
            plain = {study.tensors[0]: study.range(self.rules)} if study.channels.folds else {}
            return Finding(Decision({}, {}), plain, tuple(study.tensors))
        finding = Finding(study.decide(self.rules), {})
        if isinstance(study, InputStudy) and study.channels.folds and self.plan.precision != "int16":
            return finding._replace(layers=tuple(name_of(each.node) for each in study.layers), moments=study.moments)
        return finding


def _tensor_studies(model: ir.Model, placement: Placement, known: Collection[str]) -> "list[_TensorStudy]":
    wanted = [*placement.results, *(walk.inputs_of(node)[index] for node, index in placement.operands)]
    inherited, paths = inherited_grids(model.graph), find_masks(walk.Flow(model.graph), _MASKED, infinite=True).values()
    masked = {value for path in paths for node in path for value in node.outputs}
    return [
        _TensorStudy(name_of(value), value in masked)
        for value in dict.fromkeys(wanted)
        if value.name not in known and value.const_value is None and value not in inherited
        if value not in placement.clamped and not _follows_its_group(value, placement, inherited)
    ]


def _follows_its_group(value: ir.Value, placement: Placement, inherited: Collection[ir.Value]) -> bool:
    """Whether all that it holds is in other tensors of its group, which are calibrated."""
    node = value.producer()
    if node is None or not passes_values(node) or is_table(node) or op(node) == "Pad":
        return False
    return all(each in placement.group(value) and each not in inherited for each in data_values(node))


class _TensorStudy:
    """A tensor with one range for all its elements."""

    def __init__(self, name: str, masked: bool) -> None:
        self.tensors, self.channels, self._masked = [name], Channels(), masked
        self._mask = (0.0, 0.0)

    def add(self, seen: dict[str, list[Array]]) -> None:
        for x in seen.get(self.tensors[0], ()):
            if self._masked:
                ends = np.clip([x.min(initial=0), x.max(initial=0)], -10 * _MASKED, 10 * _MASKED)
                self._mask = min(self._mask[0], float(ends[0])), max(self._mask[1], float(ends[1]))
                x = np.where(np.abs(x) < _MASKED, x, 0)
            self.channels.add_whole(x)

    def range(self, rules: Rules) -> Range:
        fit = plain_fit(self.channels, rules.scheme)
        if not self._masked:
            return rules.range_of(self.channels, fit)
        # Masked scores saturate at the bottom of the range. A mask alone keeps its own.
        ends = self._mask if fit.least == fit.most else (fit.least - _SILENCED, fit.most)
        return Range(*ends, *ends, "all but the mask")


def _input_studies(
    nodes: list[ir.Node], placement: Placement, rules: Rules, settled: set[ir.Value]
) -> list[InputStudy]:
    readers: dict[tuple[ir.Value, int], list[Layer]] = {}
    for layer in filter(None, map(Layer.of, nodes)):
        if (source := walk.inputs_of(layer.node)[0]).const_value is None:
            readers.setdefault((source, layer.channel_axis), []).append(layer)
    studies = []
    for (source, _), layers in readers.items():
        costs = {}
        movable = source not in settled and all(layer.owns_weight for layer in layers)
        # An op between two integer kernels would send the tensor through floats.
        may_add = rules.scheme.has_floats and source not in placement.results
        for shifted in (False, True) if movable else ():
            if shifted and not all(layer.takes_bias and not layer.pads for layer in layers):
                continue
            added = sum(shifted and layer.bias_holder() is None for layer in layers)
            added += 0 if folds(layers, rules.scheme, shifted=shifted) else 1 + shifted
            if may_add or not added:
                costs[shifted] = min(added, 3)
        studies.append(InputStudy(layers, costs))
    return studies


def _attention_studies(nodes: list[ir.Node], rules: Rules) -> list[AttentionStudy]:
    if not rules.smooth or not rules.scheme.has_floats:
        return []
    studies = []
    for node in nodes:
        operands = walk.inputs_of(node)
        if op(node) == "MatMul" and not any(
            v.const_value is not None or is_dequantiser(v.producer()) for v in operands
        ):
            if is_row_softmax(operands[0].producer()):
                studies.append(AttentionStudy(node, "values"))
            elif path_to_softmax(node) is not None:
                studies.append(AttentionStudy(node, "scores"))
    return studies
