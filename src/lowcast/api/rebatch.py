"""`rebatch`: change a model's batch size, or fix its named dimensions, and check the result row by row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import onnx
import onnx_ir as ir

from lowcast.api.command import command
from lowcast.api.shared import check_outputs, emulator_for
from lowcast.data.samples import DataSource, Samples
from lowcast.data.signature import declared_shape, inputs_of, spell_shape
from lowcast.evaluate.tolerance import Tolerance, coarsest_ladder
from lowcast.evaluate.verdict import Measurement, Verdict, verdict_of
from lowcast.extensions.batching.follow import StuckError
from lowcast.extensions.batching.job import Resized, rebatched, with_fixed_sizes
from lowcast.extensions.batching.ports import GivenAxes
from lowcast.extensions.batching.resize import with_dimensions
from lowcast.graph.load import ModelSource, load
from lowcast.graph.save import data_path, save
from lowcast.graph.skeleton import to_proto
from lowcast.graph.walk import name_of
from lowcast.passes.branches import Folded, fold_constant_ifs, notes_on_folding
from lowcast.support.errors import InputError, RunError, did_you_mean
from lowcast.support.files import PathLike, paths_among

_FLOAT32 = Tolerance(min_sqnr=70)


@dataclass(frozen=True)
class RebatchResult:
    verdict: Verdict
    """Unless it is "pass", nothing is written."""
    input_shapes: Mapping[str, str]
    """As in "[batch, 3, 224, 224]"."""
    output_shapes: Mapping[str, str]
    rewritten: tuple[str, ...]
    """The nodes that had the batch baked in."""
    batches: tuple[int, ...]
    """The batch sizes at which the result was compared with the source."""
    sqnr_db: float | None
    node: str | None
    """The node that stands in the way, if one does."""
    cause: str | None
    notes: tuple[str, ...]
    output: Path | None
    _model: ir.Model | None = field(repr=False, compare=False)

    @property
    def model(self) -> onnx.ModelProto:
        if self._model is None:
            raise RunError(f"There is no rebatched model: {self.cause}")
        return to_proto(self._model)


@command
def rebatch(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    batch: int | Literal["dynamic"] | None = None,
    dims: Mapping[str, int] | None = None,
    batch_axes: Mapping[str, int | None] | None = None,
    data: DataSource | None = None,
) -> RebatchResult:
    """Give a model another batch size, or an open one, and fix the named dimensions in `dims`.

    `batch_axes` says where an input has its batch, or None if all rows share it. By default the graph decides.
    """
    dims = dims or {}
    source = load(model)
    _check_sizes(source.model, batch, dims, batch_axes)
    path = None if output is None else Path(output)
    if path is not None:
        check_outputs([path, data_path(path) if path.name else None], [*source.files, *paths_among(data)])
    samples = None if data is None else Samples(data, source.model)
    notes = [*source.notes, *(samples.notes if samples else ["There was no data, so the inputs were made up."])]
    try:
        stages = _resize(source.model, batch, dims, batch_axes or {}, samples)
    except StuckError as stuck:
        return _refused(stuck, notes)

    ladder = coarsest_ladder(source.model)
    tolerance = Tolerance.usual_for(ladder) if ladder else _FLOAT32
    runs = [stage.score.only([run]) for stage in stages for run in stage.score.samples]
    missed = [run for run in runs if not tolerance.met_by(run)]
    verdict = verdict_of([Measurement.counting("runs outside the tolerance", missed)])
    passed = verdict == "pass"
    last = stages[-1]
    if passed and path is not None:
        save(last.model, path)
    folded = Folded(last.model, tuple(name for stage in stages for name in stage.folded))
    return RebatchResult(
        verdict=verdict,
        input_shapes=_shapes(last.model.graph.inputs),
        output_shapes=_shapes(last.model.graph.outputs),
        rewritten=tuple(name for stage in stages for name in stage.rewritten),
        batches=tuple(size for stage in stages for size in stage.batches),
        sqnr_db=min(stage.score.sqnr_db for stage in stages),
        node=None,
        cause=None if passed else f"Each node keeps rows apart, yet the outputs miss {tolerance} or are not finite.",
        notes=(*notes, *notes_on_folding(folded), *(note for stage in stages for note in stage.notes)),
        output=path if passed else None,
        _model=last.model if passed else None,
    )


def _resize(
    source: ir.Model, batch: int | str | None, dims: Mapping[str, int], axes: GivenAxes, samples: Samples | None
) -> list[Resized]:
    """Change the batch and fix the dimensions. Each stage is measured against the model before it."""
    emulator = emulator_for("generic", None).literal
    if batch is None:
        return [with_fixed_sizes(source, dims, samples, emulator)]
    stages = []
    if samples is None and dims:  # made-up inputs can have the wanted sizes from the start, and real ones need not
        if _decides_an_if(source, dims):
            stages.append(with_fixed_sizes(source, dims, samples, emulator))
        source = stages[-1].model if stages else with_dimensions(source, dims)
    stage = rebatched(source, batch if isinstance(batch, int) else None, axes, samples, emulator)
    if _decides_an_if(stage.model, dims):
        return [*stages, stage, with_fixed_sizes(stage.model, dims, samples, emulator)]
    return [*stages, replace(stage, model=with_dimensions(stage.model, dims))]


def _decides_an_if(model: ir.Model, dims: Mapping[str, int]) -> bool:
    return bool(fold_constant_ifs(with_dimensions(model, dims)).ifs)


def _refused(stuck: StuckError, notes: Iterable[str]) -> RebatchResult:
    return RebatchResult(
        verdict=verdict_of([Measurement.counting("nodes that cannot be batched", [stuck.node])]),
        input_shapes={},
        output_shapes={},
        rewritten=(),
        batches=(),
        sqnr_db=None,
        node=name_of(stuck.node),
        cause=str(stuck),
        notes=tuple(notes),
        output=None,
        _model=None,
    )


def _shapes(values: Iterable[ir.Value]) -> dict[str, str]:
    return {name_of(value): spell_shape(declared_shape(value) or ()) for value in values}


def _check_sizes(model: ir.Model, batch: object, dims: Mapping[str, int], axes: object) -> None:
    if batch is None and (not dims or axes):
        raise InputError("Give --batch N or --batch dynamic, or fix a named dimension with --dim NAME=SIZE.")
    if batch not in (None, "dynamic") and (type(batch) is not int or batch < 1):
        raise InputError(f"--batch takes a whole number from 1 up, or 'dynamic', not {batch!r}.")
    named = {size for each in inputs_of(model) for size in each.shape or () if isinstance(size, str)} - {"?"}
    for name, size in dims.items():
        if name not in named:
            known = f"It has {', '.join(sorted(named))}." if named else "It names none."
            raise InputError(f"No input has a dimension '{name}'.{did_you_mean(name, named) or f' {known}'}")
        if type(size) is not int or size < 1:
            raise InputError(f"The size of '{name}' must be a whole number from 1 up, not {size!r}.")
