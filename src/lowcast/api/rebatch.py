"""`rebatch`: change a model's batch size, or fix its named dimensions, and check the result row by row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import onnx
import onnx_ir as ir

from lowcast.api.shared import check_outputs, emulator_for
from lowcast.data.samples import DataSource, Samples, made_up_sample
from lowcast.data.signature import declared_shape, inputs_of, spell_shape
from lowcast.evaluate.score import Score, agreements_of
from lowcast.evaluate.tolerance import Tolerance, coarsest_ladder
from lowcast.evaluate.verdict import Measurement, Verdict, verdict_of
from lowcast.extensions.batching.follow import StuckError
from lowcast.extensions.batching.job import Rebatched, rebatched
from lowcast.extensions.batching.resize import fix_dimensions
from lowcast.graph.load import ModelSource, load
from lowcast.graph.save import data_path, save
from lowcast.graph.skeleton import to_proto
from lowcast.graph.walk import name_of
from lowcast.runtime.emulator import Emulator
from lowcast.support.errors import InputError, RunError, did_you_mean
from lowcast.support.files import PathLike, paths_among

_MADE_UP_EXTENT = 32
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
    """The batch sizes at which it was held against the source."""
    sqnr_db: float | None
    node: str | None
    """The one that stands in the way."""
    cause: str | None
    notes: tuple[str, ...]
    output: Path | None
    _model: ir.Model | None = field(repr=False, compare=False)

    @property
    def model(self) -> onnx.ModelProto:
        if self._model is None:
            raise RunError(f"There is no rebatched model: {self.cause}")
        return to_proto(self._model)


def rebatch(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    batch: int | Literal["dynamic"] | None = None,
    dims: Mapping[str, int] | None = None,
    batch_axes: Mapping[str, int | None] | None = None,
    data: DataSource | None = None,
) -> RebatchResult:
    """`dims` fixes named dimensions. `batch_axes` says where an input has its batch, or None if it has none."""
    dims, source = dims or {}, load(model)
    _check_sizes(source.model, batch, dims, batch_axes)
    path = None if output is None else Path(output)
    check_outputs([path, data_path(path) if path and path.name else None], [*source.files, *paths_among(data)])
    emulator, fixed = emulator_for("generic", None).literal, source.model.clone()
    fix_dimensions(fixed, dims)
    samples = None if data is None else Samples(data, source.model)
    notes = [*source.notes, *(samples.notes if samples else ["There was no data, so the inputs were made up."])]
    try:
        if batch is None:
            done = _only_fixed(source.model, fixed, emulator)
        else:
            done = rebatched(source.model if samples else fixed, _number(batch), batch_axes or {}, samples, emulator)
            fix_dimensions(done.model, dims)
    except StuckError as stuck:
        verdict = verdict_of([Measurement.counting("nodes that cannot be batched", [stuck.node])])
        return RebatchResult(verdict, {}, {}, (), (), None, name_of(stuck.node), str(stuck), tuple(notes), None, None)
    ladder = coarsest_ladder(fixed)
    tolerance = Tolerance.usual_for(ladder) if ladder else _FLOAT32
    missed = [size for size in done.score.samples if not tolerance.met_by(done.score.only([size]))]
    verdict = verdict_of([Measurement.counting("batch sizes outside the tolerance", missed)])
    passed = verdict == "pass"
    if passed and path is not None:
        save(done.model, path)
    return RebatchResult(
        verdict=verdict,
        input_shapes=_shapes(done.model.graph.inputs),
        output_shapes=_shapes(done.model.graph.outputs),
        rewritten=done.rewritten,
        batches=() if batch is None else tuple(sorted(done.score.samples)),
        sqnr_db=done.score.sqnr_db,
        node=None,
        cause=None if passed else f"Each node keeps rows apart, yet the outputs miss {tolerance} or are not finite.",
        notes=(*notes, *done.notes),
        output=path if passed else None,
        _model=done.model if passed else None,
    )


def _number(batch: int | str) -> int | None:
    return batch if isinstance(batch, int) else None


def _only_fixed(source: ir.Model, fixed: ir.Model, emulator: Emulator) -> Rebatched:
    sample = made_up_sample(fixed, _MADE_UP_EXTENT)
    try:
        expected = emulator.open(source)(sample)
    except RunError as error:
        raise InputError(f"The model does not run on made-up inputs of those sizes. {error}") from error
    return Rebatched(fixed, (), Score({0: agreements_of(expected, emulator.open(fixed)(sample))}))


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
