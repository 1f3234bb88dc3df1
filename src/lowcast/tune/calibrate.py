"""From samples to a quantised plan's smoothing, ranges and weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from lowcast import progress
from lowcast.backends.emulator import Emulator
from lowcast.errors import RunError
from lowcast.graph import walk
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.ops import op
from lowcast.graph.qdq import data_values, inherited_grids, is_dequantiser, passes_values
from lowcast.graph.walk import name_of
from lowcast.measure.observe import Observer
from lowcast.measure.score import Bench
from lowcast.numerics.arrays import Array
from lowcast.numerics.channels import Channels
from lowcast.plan import Plan, Range, Weights
from lowcast.rewrite.masks import find_masks
from lowcast.rewrite.placement import Placement, place
from lowcast.rewrite.quantise import precisions_of
from lowcast.rewrite.smooth import folds, is_row_softmax, path_to_softmax, smooth
from lowcast.tune.operands import AttentionStudy, InputStudy, Rules, Study, plain_fit
from lowcast.tune.weights import fit_weights

STEPS = ("smoothing", "feedback", "bias-correction", "refinement")
_MASKED = 1e3
_SILENCED = 20.0  # below the lowest score, a Softmax gives nothing


@dataclass
class Calibrator:
    emulator: Emulator
    bench: Bench
    samples: Sequence[int]
    method: str
    skipped: Collection[str]

    def run(self, model: ir.Model, plan: Plan) -> Plan:
        """Smooths `model` in place, so that it is the one that `prepare` gives for the plan returned."""
        precisions = precisions_of(model, plan)
        placement = place(model.graph, precisions, plan.scheme, plan.precision)
        narrow = plan.precision == "int8"
        rules = Rules(plan.scheme, self.method if narrow else "minmax", narrow and "smoothing" not in self.skipped)
        inputs = _input_studies(list(precisions), placement, rules, set(inherited_grids(model.graph)))
        studies: list[Study] = [*inputs, *_attention_studies(list(precisions), rules)]
        covered = {name for study in studies for name in study.tensors}
        others = _tensor_studies(model, placement, covered)
        self._observe(model, [*studies, *others], "Calibrating")

        with np.errstate(over="ignore", invalid="ignore"):  # a candidate that overflows just loses
            decisions = [study.decide(rules) for study in progress.track(studies, "Choosing ranges")]
        plan = replace(plan, smoothing={name: entry for each in decisions for name, entry in each.smoothing.items()})
        smooth(model, plan.smoothing, plan.scheme)
        nodes = {name_of(node): node for node in walk.nodes(model.graph)}
        ranges = {
            name_of(walk.inputs_of(nodes[name])[index]): found
            for each in decisions
            for (name, index), found in each.ranges.items()
        }
        weights: dict[str, Weights] = {}
        while inputs and plan.precision != "int16":
            study = inputs.pop(0)
            progress.announce("Rounding weights", len(weights), len(precisions))
            smoothing = plan.smoothing.get(name_of(study.layers[0].node))
            steps = {"feedback": "feedback" not in self.skipped, "correct": "bias-correction" not in self.skipped}
            for name, moments in study.moments.items() if study.channels.folds else ():
                weights[name] = fit_weights(Layer(nodes[name]), moments, smoothing, plan, **steps)
            study.release()
        if plan.precision == "int4":
            return replace(plan, weights=weights)
        # Smoothing renames each tensor that it changes, so only those need a second look.
        placement = place(model.graph, precisions_of(model, plan), plan.scheme, plan.precision)
        if changed := _tensor_studies(model, placement, {*ranges, *(study.tensors[0] for study in others)}):
            self._observe(model, changed, "Calibrating the smoothed tensors")
        with np.errstate(over="ignore", invalid="ignore"):
            rest = {study.tensors[0]: study.range(rules) for study in (*others, *changed) if study.channels.folds}
        return replace(plan, ranges=rest | ranges, weights=weights)

    def _observe(self, model: ir.Model, studies: "Sequence[Study | _TensorStudy]", activity: str) -> None:
        names = [name for study in studies for name in study.tensors]
        observer = Observer(model, self.emulator, names)
        for index in progress.track(self.samples, activity):
            try:
                seen = observer(self.bench.samples[index])
            except RunError:  # a loop can hand out only tensors of one size
                seen = (observer := Observer(model, self.emulator, names, in_loops=False))(self.bench.samples[index])
            for study in studies:
                study.add(seen)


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
