"""Give each tensor that a plan quantises a calibrator, show it every sample, and collect what it decides.

Statistics depend on the order of the samples, so a cluster shares out the calibrators and not the samples.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from lowcast.evaluate.evaluator import Evaluator
from lowcast.formats.precisions import Precision
from lowcast.graph import walk
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.ops import BILINEAR, op
from lowcast.graph.qdq import data_values, inherited_grids, is_dequantiser, passes_values
from lowcast.graph.schemas import is_float32
from lowcast.graph.walk import name_of
from lowcast.lowering.calibration.attention import AttentionCalibrator
from lowcast.lowering.calibration.calibrator import Calibrator, Finding, Settings, TensorCalibrator
from lowcast.lowering.calibration.layers import LayerInput
from lowcast.lowering.calibration.sums import sum_calibrators
from lowcast.lowering.calibration.tied import TiedInputsCalibrator, input_calibrators
from lowcast.passes.masks import MASK_THRESHOLD, find_masks
from lowcast.passes.placement import Placement
from lowcast.passes.quantise import placement_of, quantised_nodes
from lowcast.passes.smooth import folds, is_row_softmax, path_to_softmax
from lowcast.plan import Plan
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.observer import Observation, Observer
from lowcast.runtime.tasks import Lazy
from lowcast.runtime.workload import Workload
from lowcast.support import progress
from lowcast.support.errors import RunError
from lowcast.support.threads import map_concurrently, one_ahead, sharing_blas_threads

_MOST_ADDED_OPS = 3  # that count against smoothing one tensor


@dataclass(frozen=True)
class CalibrationRun:
    """One pass over the samples."""

    plan: Plan
    settings: Settings
    emulator: Emulator
    samples: Sequence[int]
    seen: frozenset[str] | None = None
    """In a second pass, the tensors that the first has dealt with. Only plain ranges are then chosen."""

    def findings(self, model: Lazy[ir.Model], evaluator: Evaluator) -> list[Finding]:
        """One finding for each calibrator, in the same order however many workers there are."""
        count = evaluator.executor.width
        slices = [slice(start, None, count) for start in range(count)]
        shares = list(evaluator.executor.map(self._run_share, slices, model, evaluator.shared_workload))
        return [shares[at % count][at // count] for at in range(sum(map(len, shares)))]

    def _run_share(self, model: ir.Model, workload: Workload, share: slice) -> list[Finding]:
        calibrators = self._calibrators(model)
        own = calibrators[share]
        if not own:
            return []
        # All tensors are read, so that whether loops can be observed does not depend on the share.
        names = [name for calibrator in calibrators for name in calibrator.tensors]
        observations = one_ahead(self._observations(model, workload, names))
        activity = "Calibrating" if self.seen is None else "Calibrating the smoothed tensors"
        with sharing_blas_threads():
            for place, observation in observations:
                progress.announce(activity, place, len(self.samples))
                list(map_concurrently(partial(_show, observation), own))
            findings = map_concurrently(self._decide, own)
            return [next(findings) for _ in progress.track(own, "Choosing ranges")]

    def _decide(self, calibrator: Calibrator) -> Finding:
        with np.errstate(over="ignore", invalid="ignore"):  # a candidate that overflows just loses
            return calibrator.decide(self.settings)

    def _observations(self, model: ir.Model, workload: Workload, names: list[str]) -> Iterator[tuple[int, Observation]]:
        """Each call's observation, with its sample's place among the samples."""
        observer = Observer(model, self.emulator.for_tasks, names, outputs=False)
        for place, index in enumerate(self.samples):
            for inputs in workload.calls(index):
                try:
                    observation = observer.observe(inputs)
                except RunError:  # a loop can hand out only tensors of one size
                    nesting = walk.Nesting(model.graph)
                    looped = {value.name for value in walk.values(model.graph) if nesting.in_loop(value)}
                    observer = Observer(model, self.emulator.for_tasks, [name for name in names if name not in looped])
                    observation = observer.observe(inputs)
                yield place, observation

    def _calibrators(self, model: ir.Model) -> list[Calibrator]:
        placement = placement_of(model, self.plan)
        if self.seen is not None:
            return _for_other_tensors(model, placement, self.seen)
        nodes = quantised_nodes(model, self.plan)
        operands = _for_layer_inputs(model, nodes, placement, self.settings) + _for_attention(nodes, self.settings)
        others = _for_other_tensors(model, placement, {name for each in operands for name in each.tensors})
        return operands + others + _for_sums(model, nodes, self.settings)


def _show(observation: Observation, calibrator: Calibrator) -> None:
    occurrences = list(map(observation.occurrences, calibrator.tensors))
    if isinstance(calibrator, TiedInputsCalibrator):  # whose tensors lie in different branches or loops
        together = list(zip_longest(*occurrences, fillvalue=np.zeros(0, np.float32)))
    else:
        together = list(zip(*occurrences, strict=False))
    for arrays in together:
        calibrator.add(*arrays)


def _for_layer_inputs(
    model: ir.Model, nodes: Mapping[ir.Node, Precision], placement: Placement, settings: Settings
) -> list[Calibrator]:
    readers: dict[tuple[ir.Value, int], list[Layer]] = {}
    for layer in filter(None, map(Layer.of, nodes)):
        source = walk.inputs_of(layer.node)[0]
        if source.const_value is None:
            readers.setdefault((source, layer.channel_axis), []).append(layer)
    inherited = inherited_grids(model.graph)
    key_layers = _key_and_value_layers(model)
    worth_wide_ops = set(_worth_wide_ops(nodes, settings))
    inputs = []
    for (source, _), layers in readers.items():
        # An op between two integer kernels would send the tensor through floats.
        may_add_ops = settings.scheme.has_floats and source not in placement.results
        added_ops = _ops_added_by_smoothing(layers, settings) if source not in inherited else {}
        allowed = {shifted: count for shifted, count in added_ops.items() if may_add_ops or not count}
        if added_ops and any(layer.node in worth_wide_ops for layer in layers):
            allowed[False] = added_ops[False]
        feeds_attention = any(layer.node in key_layers for layer in layers)
        inputs.append(LayerInput(layers, allowed, feeds_attention))
    return input_calibrators(model.graph, inputs)


def _worth_wide_ops(nodes: Mapping[ir.Node, Precision], settings: Settings) -> list[ir.Node]:
    """The nodes for which smoothing may add a Mul in 16 bits. One that reads 16 bits itself has no need of it."""
    if not settings.adds_wide_ops:
        return []
    return [node for node, precision in nodes.items() if precision.activations.is_coarse]


def _key_and_value_layers(model: ir.Model) -> set[ir.Node]:
    """The matrix ops whose results, with only light ops between, are the second operand of a product of activations."""
    products = [node for node in walk.nodes(model.graph) if op(node) == "MatMul" and Layer.of(node) is None]
    operands = [walk.inputs_of(node)[1] for node in products]

    def is_light(node: ir.Node) -> bool:
        return op(node) not in BILINEAR and is_float32(node.outputs[0])

    return {node for node in walk.Flow(model.graph).upstream(operands, is_light) if op(node) in BILINEAR}


def _ops_added_by_smoothing(layers: list[Layer], settings: Settings) -> dict[bool, int]:
    """How many float ops smoothing their input adds: without a shift, and with one if the layers can take it."""
    added = {False: 0 if folds(layers, settings.scheme, shifted=False) else 1}
    if all(layer.takes_bias and not layer.pads for layer in layers):
        new_biases = sum(layer.bias_holder() is None for layer in layers)
        sub_and_mul = 0 if folds(layers, settings.scheme, shifted=True) else 2
        added[True] = min(new_biases + sub_and_mul, _MOST_ADDED_OPS)
    return added


def _for_attention(nodes: Collection[ir.Node], settings: Settings) -> list[Calibrator]:
    if not settings.smooths or not settings.scheme.has_floats:
        return []
    calibrators: list[Calibrator] = []
    for node in nodes:
        operands = walk.inputs_of(node)
        if op(node) != "MatMul" or any(v.const_value is not None or is_dequantiser(v.producer()) for v in operands):
            continue
        if is_row_softmax(operands[0].producer()):
            calibrators.append(AttentionCalibrator(node, "values"))
        elif path_to_softmax(node) is not None:
            calibrators.append(AttentionCalibrator(node, "scores"))
    return calibrators


def _for_sums(model: ir.Model, nodes: Mapping[ir.Node, Precision], settings: Settings) -> list[Calibrator]:
    """Leave alone what has the model's own grid, and what carries a mask, which is cut to size later."""
    if not settings.adds_wide_ops:
        return []
    settled = {*inherited_grids(model.graph), *_masked_tensors(model)}
    return sum_calibrators(_worth_wide_ops(nodes, settings), settled)


def _for_other_tensors(model: ir.Model, placement: Placement, covered: Collection[str]) -> list[Calibrator]:
    quantised = [*placement.results, *(walk.input_at(node, index) for node, index in placement.operands)]
    inherited = inherited_grids(model.graph)
    wanted = [
        value
        for value in dict.fromkeys(quantised)
        if value.name not in covered and value.const_value is None and value not in inherited
        if value not in placement.clamped and not _follows_its_group(value, placement, inherited)
    ]
    if not wanted:
        return []
    masked = _masked_tensors(model)
    return [
        TensorCalibrator(name_of(value), masked=value in masked, only_an_operand=value not in placement.results)
        for value in wanted
    ]


def _masked_tensors(model: ir.Model) -> set[ir.Value]:
    paths = find_masks(walk.Flow(model.graph), MASK_THRESHOLD, infinite=True).values()
    return {value for path in paths for node in path for value in node.outputs}


def _follows_its_group(value: ir.Value, placement: Placement, inherited: Collection[ir.Value]) -> bool:
    """Whether all that the tensor holds is also in other tensors on its grid, which are calibrated."""
    node = value.producer()
    if node is None or not passes_values(node) or is_table(node) or op(node) == "Pad":
        return False
    return all(each in placement.group(value) and each not in inherited for each in data_values(node))
