"""`diagnose`: from wrong numbers to the op, pass or kernel, with a minimal reproducer."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from lowcast.api.command import command
from lowcast.api.serialise import write_json
from lowcast.api.shared import check_signatures
from lowcast.data.samples import DataSource, Samples
from lowcast.diagnosis.finding import Fault, Stage
from lowcast.diagnosis.golden import GoldenCheck, GoldenSource, golden_runs
from lowcast.diagnosis.graph import GraphCheck, tolerance_between
from lowcast.diagnosis.pipeline import Pipeline, first_bad_pass
from lowcast.diagnosis.reproducer import FILES
from lowcast.diagnosis.runtime import runtime_faults
from lowcast.diagnosis.surroundings import surroundings
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.tolerance import Tolerance, is_in_half_floats
from lowcast.evaluate.verdict import Measurement, Verdict, verdict_of
from lowcast.graph.load import Loaded, ModelSource, load
from lowcast.passes.draws import with_fixed_draws
from lowcast.runtime.backends.command import Command
from lowcast.runtime.backends.hosted import HostedOrt
from lowcast.runtime.backends.remote import DEFAULT_TIMEOUT, Remote
from lowcast.runtime.choose import choose_remote
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.workload import SingleCall
from lowcast.support.errors import InputError, did_you_mean
from lowcast.support.files import PathLike, check_writable, paths_among
from lowcast.targets import load_target

_MODES = ("auto", "graph", "pass", "kernel")
_FOLDERS = ("repro", "repro-2", "repro-3")


@dataclass(frozen=True)
class DiagnoseResult:
    verdict: Verdict
    stage: Stage | None
    passes: tuple[str, ...]
    nodes: tuple[str, ...]
    """Of all the faults, named as in the user's model."""
    cause: str | None
    """The first fault's."""
    faults: tuple[Fault, ...]
    checked: tuple[Stage, ...]
    backend: str
    samples: int
    launches: int
    reproducers: tuple[Path, ...]
    notes: tuple[str, ...]
    _subject: str = field(default="", repr=False, compare=False)


@command
def diagnose(
    model: ModelSource,
    data: DataSource,
    output: PathLike | None = None,
    *,
    backend: str = "ort",
    reference: ModelSource | None = None,
    golden: GoldenSource | None = None,
    passes: Pipeline | None = None,
    mode: str = "auto",
    target: PathLike = "generic",
    min_sqnr: float | None = None,
    min_cosine: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> DiagnoseResult:
    """Check the graph, then the passes, then the backend's kernels, and stop at the first stage that is wrong.

    With `output`, write report.json and the reproducers into that folder. `passes` is a pipeline of the user's own.
    The tolerance is for the graph stage and that pipeline: a backend is always held to what rounding explains.
    """
    asked, emulator = Tolerance(min_sqnr, min_cosine), Emulator(load_target(target))
    runtime = None if backend == "emulator" else choose_remote(backend, timeout)
    _check_mode(mode, runtime, reference, golden, passes)
    source, trusted = load(model), None if reference is None else load(reference, "the reference")
    folder = None if output is None else Path(output)
    if folder is not None:
        inputs = [*source.files, *(trusted.files if trusted else ()), *paths_among(data, golden, passes, target)]
        check_writable(folder, paths_among(data), folder=True)
        for path in ("report.json", *(f"{name}/{file}" for name in _FOLDERS for file in FILES)):
            check_writable(folder / path, inputs)
    samples = Samples(data, (trusted or source).model)
    check = GraphCheck(emulator, samples, [*samples.notes, *(check_signatures(trusted, source) if trusted else ())])

    faults: list[Fault] = []
    checked: list[Stage] = []
    comparable = trusted is not None or golden is not None or is_in_half_floats(source.model)
    if mode in ("auto", "graph") and comparable:
        checked.append("graph")
        faults += filter(None, [_graph_fault(source, trusted, golden, check, asked)])
    elif mode == "graph" or (runtime is None and passes is None):
        raise InputError("The graph stage needs something to compare with. Give --reference or --golden.")
    if not faults and mode in ("auto", "pass") and passes is not None:
        checked.append("pass")
        faults += filter(None, [first_bad_pass(source, passes, check, asked)])
    if not faults and runtime is not None and (mode in ("auto", "kernel") or (mode == "pass" and passes is None)):
        optimisers = mode != "kernel" and isinstance(runtime, HostedOrt)
        checked += ["pass", "kernel"] if optimisers else ["kernel"]
        faults += _runtime_faults(source, runtime, check, folder, optimisers=optimisers)

    result = DiagnoseResult(
        verdict=verdict_of([Measurement.counting("faults", faults)]),
        stage=faults[0].stage if faults else None,
        passes=tuple(dict.fromkeys(name for fault in faults for name in fault.passes)),
        nodes=tuple(dict.fromkeys(name for fault in faults for name in fault.nodes)),
        cause=faults[0].cause if faults else None,
        faults=tuple(replace(fault, _surroundings=surroundings(source.model, fault.nodes)) for fault in faults),
        checked=tuple(dict.fromkeys(checked)),
        backend=runtime.name if runtime else backend,
        samples=len(samples),
        launches=runtime.launches if runtime else 0,
        reproducers=(),
        notes=tuple(dict.fromkeys(check.notes)),
        _subject=source.label,
    )
    return result if folder is None else _written(result, folder)


def _check_mode(mode: str, runtime: Remote | None, reference: object, golden: object, passes: object) -> None:
    if mode not in _MODES:
        raise InputError(f"Give --mode as one of {', '.join(_MODES)}.{did_you_mean(mode, _MODES)}")
    if reference is not None and golden is not None:
        raise InputError("Give --reference or --golden, not both.")
    if mode in ("pass", "kernel") and (reference is not None or golden is not None):
        raise InputError(f"--reference and --golden serve the graph stage, which --mode {mode} skips. Leave one out.")
    if mode in ("graph", "kernel") and passes is not None:
        raise InputError(f"--passes serves the pass stage, which --mode {mode} skips. Leave one out.")
    if mode == "pass" and passes is None and not isinstance(runtime, HostedOrt):
        raise InputError("Only ONNX Runtime's passes can be switched off. Give --backend ort, or your own --passes.")
    if mode == "kernel" and runtime is None:
        raise InputError("The emulator has no kernels of its own to check. Give another --backend.")


def _graph_fault(
    source: Loaded, trusted: Loaded | None, golden: GoldenSource | None, check: GraphCheck, asked: Tolerance
) -> Fault | None:
    if golden is not None:
        return GoldenCheck(check, source.model, asked).fault(golden_runs(golden, len(check.samples)))
    if trusted is None:
        return check.alone(source.model)
    evaluator = Evaluator.against(check.emulator.open(trusted.model), trusted.label, SingleCall(check.samples))
    tolerance = asked or tolerance_between(trusted.model, source.model, check.samples[0])
    return check.against(trusted.model, source.model, evaluator, tolerance)


def _runtime_faults(
    source: Loaded, runtime: Remote, check: GraphCheck, folder: Path | None, *, optimisers: bool
) -> list[Fault]:
    model = with_fixed_draws(source.model)
    if model is not source.model:
        check.notes.append("Random ops were replaced by fixed draws, so their kernels were not checked.")
    stored = source.files[0] if source.files and model is source.model else None
    # Kept only until the diagnosis ends: it saves an interrupted one, and cannot outlive a fix to the backend.
    cache = folder / ".launches" if folder is not None else None
    if isinstance(runtime, Command):
        runtime.cache = cache
    faults = list(runtime_faults(model, stored, check.samples, runtime, check.notes, passes=optimisers))
    if cache is not None:
        shutil.rmtree(cache, ignore_errors=True)
    return faults


def _written(result: DiagnoseResult, folder: Path) -> DiagnoseResult:
    reproducers = [fault._reproducer for fault in result.faults if fault._reproducer is not None]
    homes = [folder / name for name in _FOLDERS]
    for reproducer, home in zip(reproducers, homes, strict=False):
        reproducer.write(home)
    result = replace(result, reproducers=tuple(homes[: len(reproducers)]))
    stale = [str(home) for home in homes[len(reproducers) :] if home.exists()]
    result = replace(result, notes=(*result.notes, *(f"{home} is from an earlier diagnosis." for home in stale)))
    write_json(result, folder / "report.json")
    return result
