"""What several commands check or return alike."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx_ir as ir

from lowcast.api.bundles import Bundle
from lowcast.api.idle import idle_settings
from lowcast.data.samples import DataSource
from lowcast.evaluate.dataset import TASKS, DataOptions, Dataset, read_dataset
from lowcast.evaluate.evaluator import Metric
from lowcast.evaluate.tolerance import Tolerance
from lowcast.graph import walk
from lowcast.graph.infer import type_name
from lowcast.graph.load import Loaded
from lowcast.runtime.arithmetic.rewrite import compute_types_of
from lowcast.runtime.emulator import Emulator
from lowcast.support.errors import InputError
from lowcast.support.files import PathLike, check_writable
from lowcast.targets import load_target
from lowcast.targets.resolver import ComputeTypeResolver, Setting

_DEFAULT_MIN_METRIC = 0.99


def tolerance_of(
    min_sqnr: float | None,
    min_cosine: float | None,
    metric: Metric | None,
    min_metric: float | None,
    min_agreement: float | None = None,
    max_drop: float | None = None,
    max_kl: float | None = None,
) -> Tolerance:
    if metric is None and min_metric is not None:
        raise InputError("--min-metric needs a metric to apply to. Give --metric MODULE:FUNCTION.")
    if metric is not None and not callable(metric):
        raise InputError(f"The metric must be a function of two dicts of outputs, not {metric!r}.")
    if metric is not None and min_metric is None:
        min_metric = _DEFAULT_MIN_METRIC
    return Tolerance(min_sqnr, min_cosine, min_metric, min_agreement, max_drop, max_kl)


def dataset_of(
    source: Bundle,
    data: DataSource | None,
    task: str | None,
    labels: Sequence[Any] | None,
    state: Mapping[str, str] | None,
    tolerance: Tolerance,
) -> Dataset | None:
    """Read the data, and refuse a bound that it gives no way to measure."""
    if data is None:
        if task or state or labels is not None or tolerance.needs_task:
            raise InputError("A task, its bounds, labels and state all need samples to apply to. Give --data.")
        return None
    options = DataOptions(data, task, labels, state or {})
    dataset = read_dataset(source.graphs, source.configs, options, is_folder=source.layout is not None)
    if dataset.task is None and tolerance.needs_task:
        raise InputError(
            f"Nothing says what {source.label} is for, and --min-agreement, --max-drop and --max-kl depend on that. "
            f"Give --task as one of {', '.join(TASKS)}."
        )
    if tolerance.max_drop is not None and all(label is None for label in dataset.labels):
        raise InputError(
            "--max-drop needs labels, and the data has none. Give its table a column 'label', or bound the "
            "answers that change with --min-agreement."
        )
    if tolerance.max_kl is not None and dataset.task in ("embedding", "detection"):
        raise InputError(f"--max-kl compares distributions, and {dataset.task} predicts none. Use --min-agreement.")
    return dataset


def emulator_for(target: PathLike, compute_type: Setting | None) -> Emulator:
    hardware = load_target(target)
    return Emulator(hardware, ComputeTypeResolver(hardware, compute_type))


def arithmetic_notes(emulator: Emulator, emulated: ir.Model | None) -> list[str]:
    """Say what the target leaves unknown or warns of, and which names and settings had no effect on the model."""
    notes = []
    if unknown := ", ".join(emulator.target.unknown):
        notes.append(f"The target does not know {unknown}, so the usual is assumed there.")
    if emulated is not None:
        notes += idle_settings(emulator, emulated)
        notes += emulator.target.caveats.that_apply({type_name(value.dtype) for value in walk.values(emulated.graph)})
    if emulated is not None and emulator.resolver is not None:
        # A lowered model's nodes have their choices written on them, so the resolver is asked without those.
        kinds = {
            (node.op_type, each.input_type) for node, each in compute_types_of(emulated, emulator.resolver).items()
        }
        for op_type, input_type in sorted(kinds):
            with suppress(InputError):  # a setting that every such node overrides
                notes += emulator.resolver.for_op(op_type).resolve(input_type).warnings
    return list(dict.fromkeys(notes))


def check_emulated(backend: str, *settings: object) -> None:
    if backend != "emulator" and any(settings):
        raise InputError(f"A compute type steers only the emulator, and {backend} has its own. Leave one out.")


def check_outputs(outputs: Iterable[Path | None], inputs: Sequence[Path]) -> None:
    for path in outputs:
        if path is not None:
            check_writable(path, inputs)


def sample_files(folder: Path, count: int, inputs: Sequence[Path] = ()) -> list[Path]:
    """Claim 000.npz, 001.npz and so on in the folder, and return their paths."""
    check_writable(folder, inputs, folder=True)
    files = [folder / f"{index:03}.npz" for index in range(count)]
    for file in files:
        check_writable(file)
    numbered = {file for file in folder.glob("*.npz") if re.fullmatch(r"\d{3,}", file.stem)}
    if stale := numbered - set(files):
        raise InputError(f"{min(stale)} would pass for an output of this run. Remove it, or choose another folder.")
    return files


def check_signatures(reference: Loaded, candidate: Loaded) -> list[str]:
    """Refuse models that cannot be compared. Returns notes on what is left out."""

    def names(values: list[ir.Value]) -> list[str]:
        return [walk.name_of(value) for value in values]

    takes, gives = names([*reference.model.graph.inputs]), names([*reference.model.graph.outputs])
    also_takes, also_gives = names([*candidate.model.graph.inputs]), names([*candidate.model.graph.outputs])
    for name in sorted(set(also_takes) - set(takes)):
        raise InputError(
            f"{candidate.label} takes '{name}', but {reference.label} takes {', '.join(takes) or 'nothing'}. "
            "Compare two versions of one model."
        )
    for name in sorted(set(gives) - set(also_gives)):
        raise InputError(
            f"{reference.label} gives '{name}', but {candidate.label} gives {', '.join(also_gives)}. "
            "Compare two versions of one model, with the same output names."
        )
    extra = [name for name in also_gives if name not in gives]
    return [f"Not compared, as only the candidate gives them: {', '.join(extra)}."] if extra else []
