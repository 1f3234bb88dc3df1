"""`plugin`: generate verified kernels for some nodes, as a TensorRT plugin and an ONNX Runtime custom op."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import onnx_ir as ir

from lowcast.api.command import command
from lowcast.api.serialise import write_json
from lowcast.api.shared import check_outputs, emulator_for
from lowcast.data.samples import DataSource, Samples, made_up_sample
from lowcast.data.signature import spell_shape
from lowcast.evaluate.score import Score, agreements_of
from lowcast.evaluate.tolerance import Tolerance, coarsest_ladder
from lowcast.evaluate.verdict import Measurement, Verdict, verdict_of
from lowcast.extensions.plugins import deliver
from lowcast.extensions.plugins.groups import Group, select, swapped
from lowcast.extensions.plugins.make import Made, Workshop, require_tvm
from lowcast.extensions.plugins.observe import observe
from lowcast.extensions.plugins.projects import ONNXRUNTIME, TENSORRT, domain_of
from lowcast.extensions.plugins.spec import UnsupportedError
from lowcast.extensions.plugins.toolchain import Toolchain
from lowcast.formats.arrays import Tensors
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

_SAMPLES, _MADE_UP_EXTENT = 3, 32
_FLOAT32 = Tolerance(min_sqnr=60)


@dataclass(frozen=True)
class Plugin:
    name: str
    ops: tuple[str, ...]
    nodes: tuple[str, ...]
    """All that it replaces."""
    inputs: tuple[str, ...]
    """As in "float[a, 64]", where a letter is a size that is given at run time, and float is float32 or float16."""
    launches: int
    batches: tuple[int, ...]
    """The sizes at which it was verified; empty if it has no batch."""
    trials: int


@dataclass(frozen=True)
class Refusal:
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
    """Of the swapped model in ONNX Runtime, against the source."""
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
    source, folder, tools = load(model), Path(output), Toolchain.find(onnxruntime_root, tensorrt_root)
    notes, given = list(source.notes), [*source.files, *paths_among(data)]
    groups = select(source.model, nodes, ops, notes)
    wanted = _names(groups, names or {})
    check_writable(folder, given, folder=True)
    check_outputs([folder / "model.onnx", folder / "report.json", *_built_earlier(folder)], given)
    require_tvm()
    samples = list(
        islice(Samples(made_up_sample(source.model, _MADE_UP_EXTENT) if data is None else data, source.model), _SAMPLES)
    )
    notes += ["There was no data, so shapes and values come from made-up inputs."] * (data is None)
    runs = observe(source.model, groups, samples, emulator_for("generic", None).literal)
    with temporary_folder() as scratch:
        workshop, made, refused = Workshop(scratch / "work", tools), dict[Group, Made](), []
        for group in groups:
            try:
                made[group] = workshop.make(source.model, group, runs, wanted.get(group))
            except UnsupportedError as error:
                refused.append(Refusal(group.names, str(error).rstrip(".")))
        result = _Delivery(source.model, samples, tools, scratch, folder, notes, refused).run(made)
    write_json(result, folder / "report.json")
    return result


def _names(groups: Sequence[Group], names: Mapping[str, str]) -> dict[Group, str]:
    keys = {group: [*group.names, *(node.op_type for node in group.nodes)] for group in groups}
    for key, name in names.items():
        if not any(key in each for each in keys.values()):
            raise InputError(f"--name gives a name to '{key}', which is not among the chosen nodes or op types.")
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name) or name in standard_op_types():
            raise InputError(f"'{name}' cannot name a plugin. Use ASCII letters, digits and _, and no ONNX op's name.")
    return {group: names[key] for group in groups for key in reversed(keys[group]) if key in names}


@dataclass(frozen=True)
class _Delivery:
    source: ir.Model
    samples: Sequence[Tensors]
    tools: Toolchain
    scratch: Path
    folder: Path
    notes: list[str]
    refused: list[Refusal]

    def run(self, made: dict[Group, Made]) -> PluginResult:
        gpu = deliver.check_on_gpu(self.scratch / "gpu", _distinct(made.values()), self.tools) if made else None
        for group in [group for group, each in made.items() if gpu and each.kernel.name in gpu.wrong]:
            why = gpu.wrong[made.pop(group).kernel.name] if gpu else ""
            self.refused.append(Refusal(group.names, f"its CUDA kernel fails verification: {why}"))
        if gpu is None or not made:
            return self._nothing()
        plugins, staged = _distinct(made.values()), self.scratch / "staged"
        model = swapped(
            self.source,
            [(group, each.kernel.name) for group, each in made.items()],
            _ranks(made),
            domain_of([each.kernel for each in plugins]),
        )
        onnxruntime = deliver.build_onnxruntime(staged / "onnxruntime", plugins, self.tools)
        try:
            score = self._score(model, staged / "onnxruntime" / ONNXRUNTIME.name) if onnxruntime == "built" else None
        except RunError as error:
            return self._nothing(made, f"the swapped model does not run. {error}")
        if score is not None and not self._tolerance.met_by(score):
            return self._nothing(made, f"the swapped model gives {score.sqnr_db:.1f} dB, under {self._tolerance}")
        tensorrt = deliver.build_tensorrt(staged / "tensorrt", plugins, self.tools, self.notes)
        deliver.write_check(staged / "check", plugins)
        self._publish(staged, model)
        return PluginResult(
            verdict=verdict_of([Measurement.counting("refused nodes", self.refused)]),
            plugins=tuple(_describe(each, [group for group in made if made[group] is each]) for each in plugins),
            refused=tuple(self.refused),
            notes=tuple(self.notes),
            output=self.folder,
            cuda_status=gpu.status,
            onnxruntime_status=onnxruntime,
            tensorrt_status=tensorrt,
            sqnr_db=score.sqnr_db if score else None,
            model=self.folder / "model.onnx",
            onnxruntime_library=self.folder / "onnxruntime" / ONNXRUNTIME.name if onnxruntime == "built" else None,
            tensorrt_library=self.folder / "tensorrt" / TENSORRT.name if tensorrt == "built" else None,
        )

    def _nothing(self, groups: Iterable[Group] = (), why: str = "") -> PluginResult:
        refused = (*self.refused, *(Refusal(group.names, why) for group in groups))
        earlier = [f"The model and projects in {self.folder} are from an earlier run."] * (
            self.folder / "model.onnx"
        ).exists()
        return PluginResult(
            verdict_of([Measurement.counting("refused nodes", refused)]),
            (),
            refused,
            (*self.notes, *earlier),
            self.folder,
        )

    @property
    def _tolerance(self) -> Tolerance:
        ladder = coarsest_ladder(self.source)
        return Tolerance.usual_for(ladder) if ladder else _FLOAT32

    def _score(self, model: ir.Model, library: Path) -> Score | None:
        """Against the source in the same runtime or, since that may be the very thing at fault, in the oracle.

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
        score = theirs and Score(dict(enumerate(map(agreements_of, theirs, got))))
        if not score or not self._tolerance.met_by(score):
            with suppress(RunError):
                score = Score(dict(enumerate(map(agreements_of, map(Oracle(self.source).exact, self.samples), got))))
                self.notes.append("ONNX Runtime's results for the source are missing or differ, so the oracle judged.")
        return score or None

    def _publish(self, staged: Path, model: ir.Model) -> None:
        """Libraries and trials of an earlier run go, since they would pass for this one's."""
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


def _distinct(plugins: Iterable[Made]) -> list[Made]:
    by_name: dict[str, Made] = {}
    for each in plugins:
        if by_name.setdefault(each.kernel.name, each) is not each:
            raise InputError(f"Nodes that differ cannot share the name '{each.kernel.name}'. Give one for each node.")
    return list(by_name.values())


def _ranks(made: Mapping[Group, Made]) -> dict[str, int]:
    return {
        name_of(value): each.trials[0].arrays[f"low{index}"].ndim
        for group, each in made.items()
        for index, value in enumerate(group.outputs)
    }


def _describe(made: Made, groups: Sequence[Group]) -> Plugin:
    inputs = (
        ("float" if port.is_real else port.dtype.name)
        + spell_shape(tuple(size if size >= 0 else chr(ord("a") + ~size) for size in port.shape))
        for port in made.spec.inputs
    )
    return Plugin(
        made.kernel.name,
        tuple(node.op_type for node in groups[0].nodes),
        tuple(name for group in groups for name in group.names),
        tuple(inputs),
        made.kernel.launches,
        tuple(sorted({trial.batch for trial in made.trials if trial.batch})),
        len(made.trials),
    )
