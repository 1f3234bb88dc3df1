"""`diagnose`: from wrong numbers to the op, pass or kernel, with a minimal reproducer."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from lowcast.api.bundles import open_bundle
from lowcast.api.command import command
from lowcast.api.idle import idle_settings
from lowcast.api.serialise import write_json
from lowcast.api.shared import check_signatures, dataset_of
from lowcast.data.folders import MAIN
from lowcast.data.samples import DataSource, Samples
from lowcast.diagnosis.backend_stage import check_backend
from lowcast.diagnosis.finding import MOST_FAULTS, Fault, Findings, Stage
from lowcast.diagnosis.golden import GoldenSource, check_golden
from lowcast.diagnosis.graph_stage import GraphCheck, tolerance_between
from lowcast.diagnosis.pipeline import Pipeline, check_pipeline
from lowcast.diagnosis.reproducer import FILES
from lowcast.diagnosis.steps import check_whole_sequences, shortened, steps_as_samples
from lowcast.diagnosis.surroundings import surroundings
from lowcast.evaluate.evaluation import Evaluation
from lowcast.evaluate.tolerance import Tolerance, is_in_half_floats
from lowcast.evaluate.verdict import Verdict, verdict_of
from lowcast.graph.load import Loaded, ModelSource
from lowcast.passes.draws import with_fixed_draws
from lowcast.runtime.backends.command import Command
from lowcast.runtime.backends.fallback import Fallback
from lowcast.runtime.backends.hosted import HostedOrt
from lowcast.runtime.backends.remote import DEFAULT_TIMEOUT, Remote
from lowcast.runtime.choose import choose_remote
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.tasks import LOCAL
from lowcast.support.errors import InputError, did_you_mean
from lowcast.support.files import PathLike, check_writable, paths_among
from lowcast.targets import load_target

_MODES = ("auto", "graph", "pass", "kernel")
_FOLDERS = ("repro", *(f"repro-{number}" for number in range(2, MOST_FAULTS + 1)))


@dataclass(frozen=True)
class DiagnoseResult:
    verdict: Verdict
    stage: Stage | None
    """The stage of the first fault."""
    passes: tuple[str, ...]
    nodes: tuple[str, ...]
    """The nodes of all the faults, named as in the user's model."""
    cause: str | None
    """The cause of the first fault."""
    faults: tuple[Fault, ...]
    """The one with the largest effect on the outputs comes first."""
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
    state: Mapping[str, str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> DiagnoseResult:
    """Check the graph, then the passes, then the backend's kernels, and stop at the first stage that is wrong.

    With `output`, write report.json and the reproducers into that folder. `passes` is a pipeline of the user's own.
    The tolerance is for the graph stage and that pipeline: a backend is always held to what rounding explains.
    A language or speech model's folder, or a graph whose `state` is named, is followed through its steps.
    """
    asked = Tolerance(min_sqnr, min_cosine)
    emulator = Emulator(load_target(target))
    runtime = None if backend == "emulator" else choose_remote(backend, timeout)
    _check_mode(mode, runtime, reference, golden, passes)
    source = open_bundle(model)
    trusted = None if reference is None else open_bundle(reference, "the reference")
    if trusted is not None and trusted.graphs.keys() != source.graphs.keys():
        raise InputError(f"Only one of {trusted.label} and {source.label} has an encoder. Give both as folders.")
    folder = None if output is None else Path(output)
    if folder is not None:
        inputs = [*source.files, *(trusted.files if trusted else ()), *paths_among(data, golden, passes, target)]
        check_writable(folder, paths_among(data), folder=True)
        for path in ("report.json", *(f"{name}/{file}" for name in _FOLDERS for file in FILES)):
            check_writable(folder / path, inputs)
    dataset = dataset_of(trusted or source, data, None, None, state, asked)
    assert dataset is not None
    if dataset.script is None:
        assert dataset.samples is not None
        samples = {MAIN: dataset.samples}
    elif golden is None and passes is None:
        dataset = replace(dataset, script=shortened(dataset.script), task=None)
        assert dataset.script is not None
        samples = steps_as_samples(dataset.script, source.models, emulator)
    else:
        raise InputError("--golden and --passes describe one call of one graph. Give that graph, and arrays as data.")

    stages = _Stages(mode, emulator, runtime, asked, golden, passes, folder)
    found = Findings(notes=dataset.notes)
    checked: list[Stage] = []
    for role, graph in source.graphs.items():
        of_graph = stages.check(graph, trusted.graphs[role] if trusted else None, samples[role])
        found += of_graph.findings
        checked += of_graph.stages
        if found.faults:
            break
    if not found.faults and trusted is not None and dataset.script is not None and len(source.graphs) == 1:
        evaluation = Evaluation.against(trusted.graphs, trusted.configs, dataset, emulator, None, LOCAL)
        tolerance = asked or tolerance_between(trusted.main.model, graph.model, samples[MAIN][0])
        found += check_whole_sequences(evaluation, trusted.main.model, graph.model, emulator, tolerance)

    faults = found.faults
    result = DiagnoseResult(
        verdict=verdict_of(found.measurements()),
        stage=faults[0].stage if faults else None,
        passes=tuple(dict.fromkeys(name for fault in faults for name in fault.passes)),
        nodes=tuple(dict.fromkeys(name for fault in faults for name in fault.nodes)),
        cause=faults[0].cause if faults else None,
        faults=tuple(replace(fault, _surroundings=surroundings(graph.model, fault.nodes)) for fault in faults),
        checked=tuple(dict.fromkeys([*checked, *(fault.stage for fault in faults)])),
        backend=runtime.name if runtime else backend,
        samples=sum(map(len, samples.values())),
        launches=runtime.launches if runtime else 0,
        reproducers=(),
        notes=tuple(dict.fromkeys([*found.doubts, *found.notes])),
        _subject=source.label,
    )
    return result if folder is None else _written(result, folder)


@dataclass(frozen=True)
class _Checked:
    findings: Findings
    stages: list[Stage]


@dataclass(frozen=True)
class _Stages:
    """The stages that the user's options ask for."""

    mode: str
    emulator: Emulator
    runtime: Remote | None
    tolerance: Tolerance
    golden: GoldenSource | None
    passes: Pipeline | None
    folder: Path | None

    def check(self, source: Loaded, trusted: Loaded | None, samples: Samples) -> _Checked:
        """Run them on one graph, up to the first that finds a fault."""
        mode, runtime, passes = self.mode, self.runtime, self.passes
        found = Findings(notes=tuple(check_signatures(trusted, source) if trusted else ()))
        found += Findings(notes=tuple(idle_settings(self.emulator, source.model)))
        check = GraphCheck(self.emulator, samples)
        stages: list[Stage] = []
        is_comparable = trusted is not None or self.golden is not None or is_in_half_floats(source.model)
        if mode in ("auto", "graph") and is_comparable:
            stages.append("graph")
            found += _graph_stage(check, source, trusted, self.golden, self.tolerance)
        elif mode == "graph" or (runtime is None and passes is None):
            raise InputError("The graph stage needs something to compare with. Give --reference or --golden.")
        if not found.faults and passes is not None:
            stages.append("pass")
            found += check_pipeline(check, source, passes, self.tolerance)
        asks_for_backend = mode in ("auto", "kernel") or (mode == "pass" and passes is None)
        if not found.faults and runtime is not None and asks_for_backend:
            optimisers = mode != "kernel" and isinstance(runtime, HostedOrt)
            stages += ["pass", "kernel"] if optimisers else ["kernel"]
            found += _backend_stages(source, samples, runtime, self.folder, optimisers=optimisers)
        return _Checked(found, stages)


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


def _graph_stage(
    check: GraphCheck, source: Loaded, trusted: Loaded | None, golden: GoldenSource | None, asked: Tolerance
) -> Findings:
    if golden is not None:
        return check_golden(check, source.model, golden, asked)
    if trusted is None:
        return check.against_itself(source.model)
    answers = check.answers_of(trusted.model, trusted.label)
    tolerance = asked or tolerance_between(trusted.model, source.model, check.samples[0])
    return check.against(trusted.model, source.model, answers, tolerance)


def _backend_stages(
    source: Loaded, samples: Samples, runtime: Remote, folder: Path | None, *, optimisers: bool
) -> Findings:
    # The results of launches are kept only until the diagnosis ends. So they let an interrupted one resume, and
    # cannot outlive a fix to the backend.
    cache = None if folder is None else folder / ".launches"
    if isinstance(runtime, Command):
        runtime.cache = cache
    model = with_fixed_draws(source.model)
    is_as_stored = model is source.model and bool(source.files)
    found = check_backend(model, source.files[0] if is_as_stored else None, samples, runtime, optimisers=optimisers)
    if cache is not None:
        shutil.rmtree(cache, ignore_errors=True)
    fallback = next(iter(runtime.fallbacks.values()), Fallback())  # the first launch is of the whole model
    found += Findings(doubts=tuple(fallback.notes)) if fallback.is_total else Findings(notes=tuple(fallback.notes))
    if model is not source.model:
        found += Findings(notes=("Random ops were replaced by fixed draws, so their kernels were not checked.",))
    return found


def _written(result: DiagnoseResult, folder: Path) -> DiagnoseResult:
    """Write the reproducers and the report, and return the result with their paths."""
    reproducers = [fault._reproducer for fault in result.faults if fault._reproducer is not None]
    homes = [folder / name for name in _FOLDERS]
    for reproducer, home in zip(reproducers, homes, strict=False):
        reproducer.write(home)
    stale = [f"{home} is from an earlier diagnosis." for home in homes[len(reproducers) :] if home.exists()]
    result = replace(result, reproducers=tuple(homes[: len(reproducers)]), notes=(*result.notes, *stale))
    write_json(result, folder / "report.json")
    return result
