"""`plugin`: generate verified kernels for some nodes, as a TensorRT plugin and an ONNX Runtime custom op."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import onnx_ir as ir

from lowcast.api.command import command
from lowcast.api.serialise import write_json
from lowcast.api.shared import check_outputs, emulator_for
from lowcast.data.samples import DataSource, Samples, made_up_sample
from lowcast.data.signature import spell_shape
from lowcast.evaluate.kinds.rubric import Rubric
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance, coarsest_ladder
from lowcast.evaluate.verdict import Measurement, Verdict, verdict_of
from lowcast.extensions.plugins import deliver, tensorrt
from lowcast.extensions.plugins.groups import Group, select, swapped
from lowcast.extensions.plugins.make import Made, Workshop, require_tvm
from lowcast.extensions.plugins.observe import Runs, observe
from lowcast.extensions.plugins.projects import ONNXRUNTIME, TENSORRT, domain_of
from lowcast.extensions.plugins.spec import Port, UnsupportedError
from lowcast.extensions.plugins.timing import Timing, side_by_side
from lowcast.extensions.plugins.toolchain import Toolchain
from lowcast.formats.arrays import Tensors
from lowcast.graph.cut import cut
from lowcast.graph.load import ModelSource, load
from lowcast.graph.save import save
from lowcast.graph.schemas import standard_op_types
from lowcast.graph.walk import name_of
from lowcast.passes.draws import with_fixed_draws
from lowcast.runtime.backends.libraries import custom_ops
from lowcast.runtime.backends.ort import OnnxRuntime
from lowcast.runtime.oracle.interpreter import Oracle
from lowcast.support.errors import InputError, RunError
from lowcast.support.files import PathLike, check_writable, paths_among, temporary_folder, together, write_bytes

_SAMPLES = 3
_MADE_UP_EXTENT = 32
_SLOWER = 1.1  # times the original, beyond the noise of timing
_FLOAT32 = Tolerance(min_sqnr=60)


@dataclass(frozen=True)
class Plugin:
    """A verified plugin."""

    name: str
    ops: tuple[str, ...]
    nodes: tuple[str, ...]
    """The names of all the nodes that it replaces."""
    inputs: tuple[str, ...]
    """As in "float[a, 64]", where a letter is a size that is given at run time, and float is float32 or float16."""
    launches: int
    """How many launches it takes on a GPU."""
    batches: tuple[int, ...]
    """The sizes at which it was verified; empty if it has no batch."""
    trials: int
    milliseconds: float | None = None
    """Its time on the first sample, in ONNX Runtime on one thread. None if that library was not built."""
    original_milliseconds: float | None = None
    """The time of the nodes that it replaces, in the same way. None if ONNX Runtime cannot run them."""


@dataclass(frozen=True)
class Refusal:
    """Nodes that got no plugin, and stay as they are."""

    nodes: tuple[str, ...]
    why: str


@dataclass(frozen=True)
class PluginResult:
    verdict: Verdict
    plugins: tuple[Plugin, ...]
    """Each was verified on the CPU against the oracle."""
    refused: tuple[Refusal, ...]
    notes: tuple[str, ...]
    output: Path
    cuda_status: str | None = None
    """ "verified", "compiled, not run", or why it was not compiled."""
    onnxruntime_status: str | None = None
    """ "built", or why not."""
    tensorrt_status: str | None = None
    sqnr_db: float | None = None
    """How well the swapped model, run in ONNX Runtime, agrees with the source."""
    model: Path | None = None
    onnxruntime_library: Path | None = None
    tensorrt_library: Path | None = None


@command
def plugin(
    model: ModelSource,
    output: PathLike,
    *,
    nodes: Collection[str] = (),
    ops: Collection[str] = (),
    names: Mapping[str, str] | None = None,
    data: DataSource | None = None,
    onnxruntime_root: PathLike | None = None,
    tensorrt_root: PathLike | None = None,
) -> PluginResult:
    """Named nodes that touch become one plugin, and each node of an op type another. `names` is by node or op type.

    Only plugins that pass verification are written into the folder `output`.
    """
    nodes, ops = ([each] if isinstance(each, str) else each for each in (nodes, ops))
    if not nodes and not ops:
        raise InputError("Say what to make plugins of, with --node NAME or --op TYPE.")
    source = load(model)
    folder = Path(output)
    tools = Toolchain.find(onnxruntime_root, tensorrt_root)
    selection = select(source.model, nodes, ops)
    wanted = _names(selection.groups, names or {})
    given = [*source.files, *paths_among(data)]
    check_writable(folder, given, folder=True)
    check_outputs([folder / "model.onnx", folder / "report.json", *_built_earlier(folder)], given)
    require_tvm()

    notes = [*source.notes, *selection.notes]
    if data is None:
        data = made_up_sample(source.model, _MADE_UP_EXTENT)
        notes.append("There was no data, so shapes and values come from made-up inputs.")
    samples = list(islice(Samples(data, source.model), _SAMPLES))
    runs = observe(source.model, selection.groups, samples, emulator_for("generic", None).literal)

    delivery = _Delivery(source.model, samples, runs, tools, folder, notes)
    delivery.make(selection.groups, wanted)
    with temporary_folder() as staged:
        result = delivery.finish(staged)
    write_json(result, folder / "report.json")
    return result


def _names(groups: Sequence[Group], names: Mapping[str, str]) -> dict[Group, str]:
    """The name that the user gave each group's plugin. One for a node comes before one for its op type."""
    keys = {group: [*group.names, *(node.op_type for node in group.nodes)] for group in groups}
    for key, name in names.items():
        if not any(key in each for each in keys.values()):
            raise InputError(f"--name gives a name to '{key}', which is not among the chosen nodes or op types.")
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name) or name in standard_op_types():
            raise InputError(f"'{name}' cannot name a plugin. Use ASCII letters, digits and _, and no ONNX op's name.")
        if tensorrt.is_parsers_name(name):
            raise InputError(f"'{name}' cannot name a plugin: TensorRT would run its own op of that name instead.")
    return {group: names[key] for group in groups for key in reversed(keys[group]) if key in names}


@dataclass
class _Delivery:
    """Takes groups to a folder of libraries, and drops those that fail a check on the way."""

    source: ir.Model
    samples: Sequence[Tensors]
    runs: Runs
    tools: Toolchain
    folder: Path
    notes: list[str]
    made: dict[Group, Made] = field(default_factory=dict)
    refused: list[Refusal] = field(default_factory=list)

    def make(self, groups: Sequence[Group], names: Mapping[Group, str]) -> None:
        """Generate each group's plugin and verify it on the CPU."""
        workshop = Workshop(self.tools)
        for group in groups:
            try:
                self.made[group] = workshop.make(self.source, group, self.runs, names.get(group))
            except UnsupportedError as error:
                self.refused.append(Refusal(group.names, str(error).rstrip(".")))

    def finish(self, staged: Path) -> PluginResult:
        """Check the plugins on a GPU and in the whole model, and publish what was built in the folder `staged`."""
        if not self.made:
            return self._nothing()
        gpu = deliver.check_on_gpu(self._plugins, self.tools)
        for each in self._plugins:
            if each.kernel.name in gpu.wrong:
                self._refuse(
                    self._groups_of(each), f"its CUDA kernel fails verification: {gpu.wrong[each.kernel.name]}"
                )
        if not self.made:
            return self._nothing()

        model = self._swapped(self.source, list(self.made))
        onnxruntime_status = deliver.build_onnxruntime(staged / "onnxruntime", self._plugins, self.tools)
        library = staged / "onnxruntime" / ONNXRUNTIME.name if onnxruntime_status == deliver.BUILT else None
        try:
            score = self._score(model, library) if library else None
        except RunError as error:
            self._refuse(list(self.made), f"the swapped model does not run. {error}")
            return self._nothing()
        if score is not None and not self._tolerance.met_by(score):
            self._refuse(list(self.made), f"the swapped model gives {score.sqnr_db:.1f} dB, under {self._tolerance}")
            return self._nothing()

        plugins = tuple(self._described(each, library) for each in self._plugins)
        tensorrt_status = self._build_tensorrt(staged / "tensorrt")
        deliver.write_check(staged / "check", self._plugins)
        self._publish(staged, model)
        has_tensorrt = tensorrt_status.startswith(deliver.BUILT)
        return PluginResult(
            verdict=self._verdict,
            plugins=plugins,
            refused=tuple(self.refused),
            notes=(*self.notes, *_notes_on_speed(plugins)),
            output=self.folder,
            cuda_status=gpu.status,
            onnxruntime_status=onnxruntime_status,
            tensorrt_status=tensorrt_status,
            sqnr_db=score.sqnr_db if score else None,
            model=self.folder / "model.onnx",
            onnxruntime_library=self.folder / "onnxruntime" / ONNXRUNTIME.name if library else None,
            tensorrt_library=self.folder / "tensorrt" / TENSORRT.name if has_tensorrt else None,
        )

    @property
    def _plugins(self) -> list[Made]:
        """Each plugin once, however many groups share it."""
        by_name: dict[str, Made] = {}
        for each in self.made.values():
            if by_name.setdefault(each.kernel.name, each) is not each:
                raise InputError(
                    f"Nodes that differ cannot share the name '{each.kernel.name}'. Give one for each node."
                )
        return list(by_name.values())

    @property
    def _verdict(self) -> Verdict:
        return verdict_of([Measurement.counting("refused nodes", self.refused)])

    @property
    def _tolerance(self) -> Tolerance:
        ladder = coarsest_ladder(self.source)
        return Tolerance.usual_for(ladder) if ladder else _FLOAT32

    def _groups_of(self, plugin: Made) -> list[Group]:
        return [group for group, each in self.made.items() if each is plugin]

    def _refuse(self, groups: Iterable[Group], why: str) -> None:
        for group in groups:
            del self.made[group]
            self.refused.append(Refusal(group.names, why))

    def _nothing(self) -> PluginResult:
        if (self.folder / "model.onnx").exists():
            self.notes.append(f"The model and projects in {self.folder} are from an earlier run.")
        return PluginResult(self._verdict, (), tuple(self.refused), tuple(self.notes), self.folder)

    def _swapped(self, model: ir.Model, groups: Sequence[Group]) -> ir.Model:
        """A copy of the source, or of a part of it, with plugins in place of the groups."""
        ranks = {
            name_of(value): self.made[group].trials[0].arrays[f"low{index}"].ndim
            for group in groups
            for index, value in enumerate(group.outputs)
        }
        names = [(group, self.made[group].kernel.name) for group in groups]
        return swapped(model, names, ranks, domain_of([each.kernel for each in self._plugins]))

    def _score(self, model: ir.Model, library: Path) -> Score | None:
        """Compare the swapped model with the source in ONNX Runtime or, since that may be at fault, in the oracle.

        Raises RunError if only the source runs.
        """
        theirs = None
        with suppress(RunError):
            theirs = list(map(OnnxRuntime().open(with_fixed_draws(self.source)), self.samples))
        try:
            with custom_ops(library):
                got = list(map(OnnxRuntime().open(with_fixed_draws(model)), self.samples))
        except RunError as error:
            if theirs is not None:
                raise
            self.notes.append(f"The swapped model was not checked: like its source, it does not run. {error}")
            return None
        score = None if theirs is None else _agreement(theirs, got)
        if score is None or not self._tolerance.met_by(score):
            with suppress(RunError):
                score = _agreement(map(Oracle(self.source).exact, self.samples), got)
                self.notes.append("ONNX Runtime's results for the source are missing or differ, so the oracle judged.")
        return score

    def _described(self, made: Made, library: Path | None) -> Plugin:
        groups = self._groups_of(made)
        timing = self._timing(groups[0], library) if library else None
        return Plugin(
            name=made.kernel.name,
            ops=tuple(node.op_type for node in groups[0].nodes),
            nodes=tuple(name for group in groups for name in group.names),
            inputs=tuple(map(_spelled, made.spec.inputs)),
            launches=made.kernel.launches,
            batches=tuple(sorted({trial.batch for trial in made.trials if trial.batch})),
            trials=len(made.trials),
            milliseconds=timing.plugin_ms if timing else None,
            original_milliseconds=timing.original_ms if timing else None,
        )

    def _timing(self, group: Group, library: Path) -> Timing | None:
        part = cut(self.source, group.members, group.outputs, {})
        sample = {name_of(value): self.runs.values[0][name_of(value)] for value in part.graph.inputs}
        try:
            return side_by_side(part, self._swapped(part, [group]), library, sample)
        except RunError as error:
            self.notes.append(f"{self.made[group].kernel.name} could not be timed. {error}")
            return None

    def _build_tensorrt(self, folder: Path) -> str:
        """Build the plugins that TensorRT would take, and return the status of their library."""
        usable = []
        for each in self._plugins:
            if why := tensorrt.objection(self.source.graph, each.spec, self._groups_of(each)):
                self.notes.append(
                    f"{each.kernel.name} is for ONNX Runtime only, so TensorRT cannot build model.onnx: {why}."
                )
            else:
                usable.append(each)
        status = deliver.build_tensorrt(folder, usable, self.tools)
        if status == deliver.BUILT and len(usable) < len(self._plugins):
            return f"{status}, but without some plugins that model.onnx needs"
        return status

    def _publish(self, staged: Path, model: ir.Model) -> None:
        """Move the files into the folder. Libraries and trials of an earlier run go, as they would mislead."""
        files = [file.relative_to(staged) for file in staged.rglob("*") if file.is_file()]
        with together() as outputs:
            for file in files:
                write_bytes(self.folder / file, (staged / file).read_bytes())
            save(model, self.folder / "model.onnx")
            outputs.removals += _built_earlier(self.folder) - {self.folder / file for file in files}


def _built_earlier(folder: Path) -> set[Path]:
    """Find the libraries and trials that an earlier run left in the folder."""
    patterns = ("onnxruntime/liblowcast_*.so", "tensorrt/liblowcast_*.so", "check/trials/*.[0-9][0-9].npz")
    return {file for pattern in patterns for file in folder.glob(pattern)}


def _agreement(references: Iterable[Tensors], results: Iterable[Tensors]) -> Score:
    answers = list(references)
    rubric = Rubric(answers)
    return Score.of({index: rubric.compare(index, answers[index], got) for index, got in enumerate(results)})


def _spelled(port: Port) -> str:
    sizes = tuple(size if size >= 0 else chr(ord("a") + ~size) for size in port.shape)
    return ("float" if port.is_real else port.dtype.name) + spell_shape(sizes)


def _notes_on_speed(plugins: Iterable[Plugin]) -> list[str]:
    return [
        f"{each.name} is slower than what it replaces: it takes {each.milliseconds / each.original_milliseconds:.1f} "
        "times as long in ONNX Runtime on this CPU."
        for each in plugins
        if each.milliseconds and each.original_milliseconds and each.milliseconds > _SLOWER * each.original_milliseconds
    ]
