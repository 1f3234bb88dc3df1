"""`run`: run a model on samples and keep its outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from lowcast.api.command import command
from lowcast.api.shared import arithmetic_notes, check_emulated, emulator_for, sample_files
from lowcast.data.samples import DataSource, Samples
from lowcast.data.spool import Spool
from lowcast.data.writers import write_npz
from lowcast.evaluate.verdict import Verdict, verdict_of
from lowcast.formats.arrays import Tensors, is_float
from lowcast.graph.load import ModelSource, load
from lowcast.passes.compute_types import set_compute_types
from lowcast.runtime.backends.fallback import Fallback
from lowcast.runtime.backends.remote import DEFAULT_TIMEOUT, fallbacks_of
from lowcast.runtime.choose import choose_backend
from lowcast.support import progress
from lowcast.support.errors import RunError, as_given
from lowcast.support.files import PathLike
from lowcast.targets.resolver import Setting


@dataclass(frozen=True)
class RunResult:
    verdict: Verdict
    """Always "unverified": nothing was compared."""
    backend: str
    samples: int
    files: tuple[Path, ...]
    notes: tuple[str, ...]
    _outputs: Spool = field(repr=False, compare=False)

    def outputs(self) -> Iterator[Tensors]:
        """Each sample's outputs, by name."""
        return iter(self._outputs)


@command
def run(
    model: ModelSource,
    data: DataSource,
    output: PathLike | None = None,
    *,
    target: PathLike = "generic",
    backend: str = "emulator",
    compute_type: Setting | None = None,
    node_compute_types: Mapping[str, str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> RunResult:
    """Run every sample. With `output`, write that folder's 000.npz, 001.npz and so on, once all have run."""
    check_emulated(backend, compute_type, node_compute_types)
    emulator = emulator_for(target, compute_type)
    runtime = choose_backend(backend, emulator, timeout)
    source = load(model)
    overridden = set_compute_types(source.model, node_compute_types or {})
    samples = Samples(data, source.model)
    files = [] if output is None else sample_files(Path(output), len(samples))

    with as_given(source.label):
        runner = runtime.open(source.model)
    halves = {value.name for value in source.model.graph.outputs if value.dtype == ir.DataType.FLOAT16}
    outputs = Spool()
    not_finite: set[str] = set()
    for index in progress.track(range(len(samples)), f"Running {source.label}"):
        try:
            results = runner(samples[index])
        except RunError as error:
            raise RunError(f"On {samples.labels[index]}: {error}") from error
        outputs.append({name: array.astype(np.float16) if name in halves else array for name, array in results.items()})
        for name, array in results.items():
            if is_float(array.dtype) and not np.isfinite(array).all():
                not_finite.add(name)

    for file, results in zip(files, outputs, strict=False):
        write_npz(file, results)
    notes = (
        *source.notes,
        *samples.notes,
        *overridden,
        *Fallback.of_graphs(fallbacks_of(runtime)).notes,
        *arithmetic_notes(emulator, source.model if runtime is emulator else None),
        *(f"The output '{name}' holds NaN or infinity." for name in sorted(not_finite)),
    )
    return RunResult(verdict_of([]), runtime.name, len(samples), tuple(files), notes, outputs)
