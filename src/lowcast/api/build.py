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
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from lowcast.evaluate.verdict import Measurement, Verdict, reasons_unverified, verdict_of
from lowcast.extensions.pulsar2 import analysis
from lowcast.extensions.pulsar2.analysis import Check, LayerPrecision
from lowcast.extensions.pulsar2.binding import Request, read_request
from lowcast.extensions.pulsar2.datasets import folder_samples, read_calibration
from lowcast.extensions.pulsar2.patches import opened, patched
from lowcast.extensions.pulsar2.processors import (
    Stage,
    output_entries,
    stages_of,
    with_integer_outputs,
    with_processors,
)
from lowcast.extensions.pulsar2.recipe import LADDER, emulator_of, pins_of, recipe_of
from lowcast.extensions.pulsar2.schema import OutputProcessor
from lowcast.formats.arrays import Tensors
from lowcast.graph import walk
from lowcast.graph.load import Loaded, load
from lowcast.graph.qdq import is_dequantiser
from lowcast.graph.save import checker_complaint, data_path, save
from lowcast.graph.skeleton import to_proto
from lowcast.lowering.draft import Draft
from lowcast.lowering.lower import lower_model
from lowcast.lowering.request import Request as LoweringRequest
from lowcast.plan.files import arrays_path
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.workload import SingleCall, first_call
from lowcast.support import progress
from lowcast.support.errors import InputError, RunError, as_given
from lowcast.support.files import PathLike, check_writable, paths_among, together, write_text

_ADVISED = Tolerance(min_cosine=0.98)  # by Pulsar2's manual
_PROCESSOR_LOSS_DB = 6
_ANALYSED = 2  # samples
_MADE_UP_EXTENT = 32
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
    request, asked = read_request(config, overrides or {}), tolerance_of(min_sqnr, min_cosine, None, None)
    settings, source = request.config, _source(request)
    files, notes, emulator = _Files.of(request, source, config), list(source.notes), emulator_of(settings)
    progress.announce("Applying the config to the float model")
    sized = patched(source.model, request, emulator.literal)
    stages, outputs = stages_of(sized, settings), output_entries(sized, settings)
    model, shape_notes = opened(sized, settings, emulator.literal)
    notes += shape_notes
    reference = with_processors(model, stages, outputs)
    notes += [note for stage in stages.values() for note in stage.notes()]
    pinned, evaluator = pins_of(model, settings, emulator.target, notes), None
    if settings.quant.input_configs:
        samples, data_notes = read_calibration(request, stages, model)
        notes += data_notes
        with as_given(source.label):
            evaluator = Evaluator.against(emulator.literal.open(model), source.label, SingleCall(samples))
    trials = _trials(request, sized, evaluator, notes)

    lowering = LoweringRequest(
        LADDER, emulator, asked or _ADVISED, pinned, recipe_of(settings, notes), widen=bool(asked)
    )
    draft = lower_model(model, lowering, evaluator)
    progress.announce("Attaching the processors")
    whole = with_processors(draft.model.value, stages, outputs)
    score = None if evaluator is None else _score(reference, whole, stages, outputs, draft, evaluator, emulator)
    shipped, output_notes = with_integer_outputs(whole, outputs)
    notes += output_notes
    if (complaint := checker_complaint(shipped)) is not None and checker_complaint(model) is None:
        raise RunError(f"The result fails ONNX's checker, so it was not written: {complaint}")
    quant, checks = settings.quant, list[Check]()
    layers = (
        analysis.precision_table(model, draft.model.value, quant, emulator, trials) if quant.precision_analysis else ()
    )
    if settings.onnx_opt.model_check:
        checks.append(analysis.fold_check(model, draft.plan, emulator, trials[0]))
    if settings.compiler.check:
        checks.append(analysis.integer_check(draft.model.value, settings.compiler, emulator, trials))

    measurements = lowering.tolerance.measure(score)
    notes += reasons_unverified(measurements)
    verdict = verdict_of(measurements)
    if score is not None and draft.score is not None and score.sqnr_db < draft.score.sqnr_db - _PROCESSOR_LOSS_DB:
        notes.append(
            f"Without its processors the model gives {draft.score.sqnr_db:.1f} dB, so they cannot give it what it "
            "was calibrated on. Check src_dtype, mean and std against the calibration data."
        )
    elif verdict == "fail" and not asked:
        notes.append("With --min-cosine 0.98, lowcast finds the fewest layers to widen.")
    result = BuildResult(
        verdict=verdict_of(
            [*measurements, Measurement.counting("failed checks", [c for c in checks if not c.passed])]
            if measurements or not all(c.passed for c in checks)
            else []
        ),
        sqnr_db=score.sqnr_db if score else None,
        cosine=score.cosine if score else None,
        lowered=check_and_describe(draft, replace(source, model=model), lowering, evaluator),
        analysis=quant.precision_analysis_method if quant.precision_analysis else None,
        layers=layers,
        checks=tuple(checks),
        no_effect=request.idle,
        notes=(*notes, _NOT_AXMODEL),
        output=files.model,
        files=tuple(filter(None, vars(files).values())),
        _model=shipped,
    )
    with together():
        files.write(result, model, reference)
    return result


def _source(request: Request) -> Loaded:
    config = request.config
    for name in (name for name in ("input", "output_dir") if not getattr(config, name)):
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


def _trials(request: Request, model: ir.Model, evaluator: Evaluator | None, notes: list[str]) -> list[Tensors]:
    """The samples for the analysis and the checks."""
    config = request.config
    if not (config.quant.precision_analysis or config.compiler.check or config.onnx_opt.model_check):
        notes += ["quant.input_sample_dir has no effect without an analysis or a check."] * bool(
            config.quant.input_sample_dir
        )
        return []
    if config.quant.input_sample_dir:
        return list(Samples(folder_samples(request.locate(config.quant.input_sample_dir), inputs_of(model)), model))
    if evaluator is not None:
        return [first_call(evaluator.workload, index) for index in range(min(len(evaluator), _ANALYSED))]
    notes.append("There is no data, so the analysis and the checks ran on made-up inputs.")
    return [made_up_sample(model, _MADE_UP_EXTENT)]


def _score(
    reference: ir.Model,
    whole: ir.Model,
    stages: Mapping[str, Stage],
    outputs: Mapping[str, OutputProcessor],
    draft: Draft,
    evaluator: Evaluator,
    emulator: Emulator,
) -> Score:
    """On the same samples as the quantised model alone, but as the device would be given them."""
    assert draft.score is not None
    chosen = draft.score.samples
    given = Samples(
        ({name: stages[name].source_of(x) for name, x in first_call(evaluator.workload, at).items()} for at in chosen),
        whole,
    )
    if any(stage.loses_detail for stage in stages.values()):
        evaluator = Evaluator.against(
            emulator.literal.open(reference), "the float model with its processors", SingleCall(given)
        )
    else:
        orders = {name: entry.dst_perm for name, entry in outputs.items() if entry.dst_perm}
        moved = (
            {name: x.transpose(orders.get(name, range(x.ndim))) for name, x in evaluator.answers[at].items()}
            for at in chosen
        )
        evaluator = Evaluator(SingleCall(given), list(moved))
    return evaluator.score(emulator.open(whole), activity="Measuring with the processors")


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
        datasets = (request.locate(entry.calibration_dataset) for entry in config.quant.input_configs)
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
