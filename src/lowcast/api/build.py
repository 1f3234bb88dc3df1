"""`build`: quantise a model as a config for AXERA's `pulsar2 build` describes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from lowcast.api.command import command
from lowcast.api.lowered import LowerResult, check_and_describe
from lowcast.api.serialise import write_json
from lowcast.api.shared import check_outputs, tolerance_of
from lowcast.data.samples import Samples, made_up_sample
from lowcast.data.signature import inputs_of
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.kinds.lineage import trace_outputs
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from lowcast.evaluate.verdict import Measurement, Verdict, findings_of, reasons_unverified, verdict_of
from lowcast.extensions.pulsar2 import analysis
from lowcast.extensions.pulsar2.analysis import Check, LayerPrecision
from lowcast.extensions.pulsar2.binding import Request, read_request
from lowcast.extensions.pulsar2.datasets import folder_samples, placeholders, read_calibration
from lowcast.extensions.pulsar2.layers import Selection
from lowcast.extensions.pulsar2.patches import opened, patched
from lowcast.extensions.pulsar2.processors import (
    Stage,
    output_entries,
    stages_of,
    with_integer_outputs,
    with_processors,
)
from lowcast.extensions.pulsar2.recipe import LADDER, emulator_of, hardware_notes, layer_types_of, recipe_of
from lowcast.extensions.pulsar2.schema import OutputProcessor
from lowcast.graph import walk
from lowcast.graph.load import Loaded, load
from lowcast.graph.qdq import is_dequantiser
from lowcast.graph.save import checker_complaint, data_path, save
from lowcast.graph.skeleton import to_proto
from lowcast.lowering.draft import Draft
from lowcast.lowering.lower import lower_model
from lowcast.lowering.pins import PINNED
from lowcast.lowering.request import Request as LoweringRequest
from lowcast.lowering.spaces.quantised import ADDED_BY_SMOOTHING
from lowcast.plan import Plan
from lowcast.plan.files import arrays_path
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.workload import SingleCall, first_call
from lowcast.support import progress
from lowcast.support.errors import InputError, RunError, some_of
from lowcast.support.files import PathLike, check_writable, paths_among, together, write_text

_ADVISED = Tolerance(min_cosine=0.98)  # by Pulsar2's manual
_PROCESSOR_LOSS_DB = 6
_ANALYSED = 2  # samples
_MADE_UP_EXTENT = 32
_NOTHING_SMOOTHED = "enable_smooth_quant changed nothing: lowcast smooths an input only where that lessens its noise."
_NOT_AXMODEL = (
    "This is a QDQ ONNX model. lowcast does not produce AXERA's closed .axmodel, and has not run on its chips."
)


@dataclass(frozen=True)
class BuildResult:
    verdict: Verdict
    sqnr_db: float | None
    """The worst output's, through the config's processors; None without calibration data."""
    cosine: float | None
    lowered: LowerResult
    """The quantised model, without its processors."""
    analysis: str | None
    """PerLayer or EndToEnd."""
    layers: tuple[LayerPrecision, ...]
    checks: tuple[Check, ...]
    no_effect: Mapping[str, str]
    """Fields of the config, each with the reason."""
    notes: tuple[str, ...]
    output: Path
    files: tuple[Path, ...]
    """All that was written."""
    _model: ir.Model = field(repr=False, compare=False)
    layer_configs: tuple[Selection, ...] = ()
    """The nodes that each entry selected."""

    @property
    def model(self) -> onnx.ModelProto:
        return to_proto(self._model)


@command
def build(
    config: PathLike | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    min_sqnr: float | None = None,
    min_cosine: float | None = None,
) -> BuildResult:
    """`overrides` beat the config, by dotted name: {"input": "model.onnx", "quant.calibration_method": "MSE"}.

    As in Pulsar2, the config alone sets each layer's type. With a tolerance, other layers are widened to meet it.
    """
    request = read_request(config, overrides or {})
    asked = tolerance_of(min_sqnr, min_cosine, None, None)
    source = _source(request)
    files = _Files.of(request, source, config)
    emulator = emulator_of(request.config)
    prepared = _apply_config(source, request, emulator)
    types = layer_types_of(prepared.model, request.config, emulator.target)
    recipe, recipe_notes = recipe_of(request.config, has_data=prepared.evaluator is not None, has_tolerance=bool(asked))
    lowering = LoweringRequest(LADDER, emulator, asked or _ADVISED, types.pins, recipe, widen=bool(asked))

    draft = lower_model(prepared.model, lowering, prepared.evaluator)

    progress.announce("Attaching the processors")
    whole = with_processors(draft.model.value, prepared.stages, prepared.outputs)
    score = _score_with_processors(prepared, whole, draft, emulator)
    shipped, output_notes = with_integer_outputs(whole, prepared.outputs)
    if (complaint := checker_complaint(shipped)) is not None and checker_complaint(prepared.model) is None:
        raise RunError(f"The result fails ONNX's checker, so it was not written: {complaint}")
    analysed = _analyse(prepared, draft, request, emulator)
    measurements = lowering.tolerance.measure(score)
    notes = [*prepared.notes, *types.pins.notes, *_unasked_types(draft, lowering), *recipe_notes]
    if request.config.quant.enable_smooth_quant and prepared.evaluator:
        notes += _on_smoothing(draft.plan)
    notes += [*output_notes, *analysed.notes, *hardware_notes(request.config)]
    notes += reasons_unverified(measurements) + _advice(score, draft, lowering)
    lowered = check_and_describe(draft, replace(source, model=prepared.model), lowering, prepared.evaluator)
    if not lowered.failures:  # it may fail with its processors alone
        notes += findings_of(measurements)
    # Checks can fail a build, but without data they cannot pass one.
    if failed := [check for check in analysed.checks if not check.passed]:
        measurements.append(Measurement.counting("failed checks", failed))
    quant = request.config.quant
    result = BuildResult(
        verdict=verdict_of(measurements),
        sqnr_db=score.sqnr_db if score else None,
        cosine=score.cosine if score else None,
        lowered=lowered,
        analysis=quant.precision_analysis_method if quant.precision_analysis else None,
        layers=analysed.layers,
        checks=analysed.checks,
        no_effect=request.idle,
        notes=(*notes, _NOT_AXMODEL),
        output=files.model,
        files=tuple(filter(None, vars(files).values())),
        _model=shipped,
        layer_configs=types.selections,
    )
    with together():
        files.write(result, prepared.model, prepared.reference)
    return result


@dataclass(frozen=True)
class _Prepared:
    """The float model as the config shapes it, and the data to calibrate it on."""

    sized: ir.Model
    """At the config's own input shapes."""
    model: ir.Model
    """What is quantised: the same, with the axes opened that the extra shapes vary."""
    stages: Mapping[str, Stage]
    outputs: Mapping[str, OutputProcessor]
    reference: ir.Model
    """`model` with its processors."""
    evaluator: Evaluator | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _Analysed:
    layers: tuple[LayerPrecision, ...] = ()
    checks: tuple[Check, ...] = ()
    notes: tuple[str, ...] = ()


def _apply_config(source: Loaded, request: Request, emulator: Emulator) -> _Prepared:
    progress.announce("Applying the config to the float model")
    config = request.config
    sized, patch_notes = patched(source.model, request, emulator.literal)
    stages, outputs = stages_of(sized, config), output_entries(sized, config)
    model, shape_notes = opened(sized, config, emulator.literal)
    reference = with_processors(model, stages, outputs)
    notes = [*source.notes, *patch_notes, *shape_notes]
    notes += [note for stage in stages.values() for note in stage.notes()]
    evaluator = None
    if missing := placeholders(request):
        listed = some_of(f"'{name}'" for name in missing)
        notes.append(f"The calibration_dataset {listed} is not here, so only the model's own scales were used.")
    elif config.quant.input_configs:
        samples, data_notes = read_calibration(request, stages, model)
        notes += data_notes
        lineage = trace_outputs(model, emulator.literal, samples)
        evaluator = Evaluator.against(emulator.literal.later(model), source.label, SingleCall(samples), lineage=lineage)
    return _Prepared(sized, model, stages, outputs, reference, evaluator, tuple(notes))


def _source(request: Request) -> Loaded:
    config = request.config
    for name in ("input", "output_dir"):
        if not getattr(config, name):
            raise InputError(f"Give --{name}, or the field '{name}' in the config.")
    if config.model_type == "QuantAxModel":
        raise InputError("QuantAxModel is the vendor's closed format. Give the ONNX model that it was made from.")
    source = load(request.locate(config.input))
    quantised = any(map(is_dequantiser, walk.nodes(source.model.graph)))
    if config.model_type == "QuantONNX" and not quantised:
        raise InputError(f"model_type is QuantONNX, but {source.label} has no DequantizeLinear node. Set it to ONNX.")
    if config.model_type == "ONNX" and not config.quant.input_configs:
        remedy = "Set model_type to QuantONNX" if quantised else "Name a calibration_dataset there"
        raise InputError(f"A float model needs quant.input_configs to calibrate on. {remedy}.")
    return source


def _analyse(prepared: _Prepared, draft: Draft, request: Request, emulator: Emulator) -> _Analysed:
    """Run the precision analysis and the checks that the config asks for."""
    config, quant, evaluator = request.config, request.config.quant, prepared.evaluator
    if not (quant.precision_analysis or config.compiler.check or config.onnx_opt.model_check):
        unused = "quant.input_sample_dir has no effect without an analysis or a check."
        return _Analysed(notes=(unused,) if quant.input_sample_dir else ())
    notes = []
    if quant.input_sample_dir:
        found = folder_samples(request.locate(quant.input_sample_dir), inputs_of(prepared.sized))
        samples = list(Samples(found, prepared.model))
    elif evaluator is not None:
        samples = [first_call(evaluator.workload, index) for index in range(min(len(evaluator), _ANALYSED))]
    else:
        samples = [made_up_sample(prepared.sized, _MADE_UP_EXTENT)]
        notes.append("There is no data, so the analysis and the checks ran on made-up inputs.")
    model, quantised = prepared.model, draft.model.value
    layers = analysis.precision_table(model, quantised, quant, emulator, samples) if quant.precision_analysis else ()
    checks = []
    if config.onnx_opt.model_check:
        checks.append(analysis.fold_check(model, draft.plan, emulator, samples[0]))
    if config.compiler.check:
        checks.append(analysis.integer_check(quantised, config.compiler, emulator, samples))
    return _Analysed(layers, tuple(checks), tuple(notes))


def _score_with_processors(prepared: _Prepared, whole: ir.Model, draft: Draft, emulator: Emulator) -> Score | None:
    """Score the samples that the quantised model alone was scored on, but as the device would be given them."""
    if prepared.evaluator is None or draft.score is None:
        return None
    workload, answers, stages = prepared.evaluator.workload, prepared.evaluator.answers, prepared.stages
    chosen = list(draft.score.samples)
    raw = ({name: stages[name].source_of(x) for name, x in first_call(workload, index).items()} for index in chosen)
    given = SingleCall(Samples(raw, whole))
    lineage = trace_outputs(prepared.reference, emulator.literal, given.samples)
    if any(stage.loses_detail for stage in stages.values()):
        reference = emulator.literal.open(prepared.reference)
        evaluator = Evaluator.against(reference, "the float model with its processors", given, lineage=lineage)
    else:
        orders = {name: entry.dst_perm for name, entry in prepared.outputs.items() if entry.dst_perm}
        moved = [
            {name: y.transpose(orders.get(name, range(y.ndim))) for name, y in answers[at].items()} for at in chosen
        ]
        evaluator = Evaluator(given, moved, lineage=lineage)
    return evaluator.score(emulator.open(whole), activity="Measuring with the processors")


def _unasked_types(draft: Draft, lowering: LoweringRequest) -> list[str]:
    """Name the nodes that a rule gave wider integers, where only the config was meant to set types."""
    if lowering.widen:
        return []
    wider = {
        f"'{name}' ({choice.reason})"
        for name, choice in draft.plan.nodes.items()
        if choice.reason not in (PINNED, ADDED_BY_SMOOTHING)
        if choice.precision != LADDER and name not in draft.plan.kept
    }
    if not wider:
        return []
    return [f"No entry of layer_configs asks for it, but U16 went to {some_of(sorted(wider))}. An entry can set U8."]


def _on_smoothing(plan: Plan) -> list[str]:
    """Say what smoothing added to the layers that the config speaks of, or that it did nothing."""
    if not plan.smoothing and not plan.streams:
        return [_NOTHING_SMOOTHED]
    notes = []
    if added := [f"'{name}'" for name, choice in plan.nodes.items() if choice.reason == ADDED_BY_SMOOTHING]:
        notes.append(f"Where its factors fold into no layer, enable_smooth_quant added a Mul in U16: {some_of(added)}.")
    if sums := [f"'{name}'" for name, entry in plan.smoothing.items() if entry.kind == "sum"]:
        notes.append(
            f"The operands of {some_of(sums)} were smoothed too. Pulsar2's manual does not say that it smooths an "
            "Add, so it may need U16 there to do as well."
        )
    return notes


def _advice(score: Score | None, draft: Draft, lowering: LoweringRequest) -> list[str]:
    if score is None or draft.score is None:
        return []
    if score.sqnr_db < draft.score.sqnr_db - _PROCESSOR_LOSS_DB:
        return [
            f"Without its processors the model gives {draft.score.sqnr_db:.1f} dB, so they cannot give it what it "
            "was calibrated on. Check src_dtype, mean and std against the calibration data."
        ]
    if not lowering.widen and not lowering.tolerance.met_by(score):
        return ["With --min-cosine 0.98, lowcast finds the fewest layers to widen."]
    return []


@dataclass(frozen=True)
class _Files:
    model: Path
    plan: Path
    report: Path
    table: Path | None
    frontend: Path | None
    reference: Path | None

    @classmethod
    def of(cls, request: Request, source: Loaded, origin: object) -> "_Files":
        config, folder = request.config, Path(request.config.output_dir)
        name, dumps = Path(config.output_name or "compiled.onnx"), config.debug.dump_frontend_graph
        if name.name != str(name) or name.name in ("..", "report.json", "quant", "frontend"):
            raise InputError(
                f"output_name must be a file name of its own, not '{name}'. Give its folder as output_dir."
            )
        files = cls(
            folder / name,
            (folder / name).with_suffix(".plan.json"),
            folder / "report.json",
            folder / "quant/debug/precision_analysis_table.txt" if config.quant.precision_analysis else None,
            folder / "frontend/optimized.onnx" if dumps else None,
            folder / "frontend/reference.onnx" if dumps else None,
        )
        named = [entry.calibration_dataset for entry in config.quant.input_configs]
        datasets = [request.locate(name) for name in named if name not in placeholders(request)]
        inputs = [*source.files, *paths_among(origin), *datasets]
        check_writable(folder, folder=True)
        check_outputs([*vars(files).values(), arrays_path(files.plan), data_path(files.model)], inputs)
        return files

    def write(self, result: BuildResult, frontend: ir.Model, reference: ir.Model) -> None:
        progress.announce("Writing")
        for model, path in ((result._model, self.model), (frontend, self.frontend), (reference, self.reference)):
            if path is not None:
                save(model, path)
        result.lowered.plan.save(self.plan)
        if self.table is not None:
            write_text(self.table, analysis.table_text(result.layers))
        write_json(result, self.report)
