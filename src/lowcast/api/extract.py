"""`extract`: cut part of a model out, with the real values at the cut."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import onnx
import onnx_ir as ir

from lowcast.api.shared import check_outputs, sample_files
from lowcast.data.samples import DataSource, Samples, made_up_sample
from lowcast.data.spool import Spool
from lowcast.data.writers import write_npz
from lowcast.evaluate.verdict import Verdict, verdict_of
from lowcast.formats.arrays import Tensors
from lowcast.graph import walk
from lowcast.graph.cut import ancestors, cut, fixed_values, needs, with_branches
from lowcast.graph.load import ModelSource, load
from lowcast.graph.ops import op
from lowcast.graph.save import checker_complaint, data_path, save
from lowcast.graph.skeleton import to_proto
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.observer import Observer
from lowcast.support import progress
from lowcast.support.errors import InputError, RunError, did_you_mean
from lowcast.support.files import PathLike, paths_among, together
from lowcast.targets import load_target

_Item = TypeVar("_Item", ir.Node, ir.Value)
_MADE_UP_EXTENT = 32
_SIZED_BY_DATA = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Range", "Unique"}


@dataclass(frozen=True)
class ExtractResult:
    verdict: Verdict
    """Always "unverified": nothing was compared."""
    nodes: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    samples: int
    output: Path | None
    inputs_folder: Path | None
    outputs_folder: Path | None
    notes: tuple[str, ...]
    _model: ir.Model = field(repr=False, compare=False)
    _values: Spool = field(repr=False, compare=False)

    @property
    def model(self) -> onnx.ModelProto:
        return to_proto(self._model)

    def values(self) -> Iterator[Tensors]:
        """For each sample, the cut's inputs and outputs as they are in the whole model."""
        return iter(self._values)


def extract(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    from_tensors: Collection[str] = (),
    to_tensors: Collection[str] = (),
    nodes: Collection[str] = (),
    data: DataSource | None = None,
) -> ExtractResult:
    """Cut between tensors, or around nodes. `from_tensors` defaults to the inputs, and `to_tensors` to the outputs.

    With `data` and `output`, each sample's values go into OUT.inputs/ and OUT.outputs/.
    """
    starts, ends, picked = (
        [each] if isinstance(each, str) else list(each) for each in (from_tensors, to_tensors, nodes)
    )
    if bool(picked) == bool(starts or ends):
        raise InputError("Say where to cut: with --from and --to, or else with --node.")
    source, notes = load(model, trust_types=False), list[str]()
    path, given = None if output is None else Path(output), [*source.files, *paths_among(data)]
    check_outputs([path, data_path(path) if path is not None and path.name else None], given)
    samples = None if data is None else Samples(data, source.model)
    notes += samples.notes if samples else ()

    named: list[ir.Node | ir.Value] = [*_find(starts + ends, walk.values(source.model.graph), "tensor")]
    named += _find(picked, walk.nodes(source.model.graph), "node")
    taken = _branches(source.model, named)
    whole = with_branches(source.model, taken) if taken else source.model
    members, results = _between(whole, starts, ends) if not picked else _around(whole, picked)
    fed = [value for value in needs(members) if not value.is_initializer()]
    if unused := [name for name in starts if name not in map(name_of, fed)]:
        raise InputError(f"Nothing that is asked for depends on '{unused[0]}'. Leave it out, or give another --to.")
    if starts and (extra := [name_of(value) for value in fed if value.name not in starts]):
        notes.append(f"The cut also needs the model's {', '.join(extra)}.")

    for value in (each for each in (*fed, *results) if not isinstance(each.type, ir.TensorType)):
        raise InputError(f"'{value.name}' is a sequence, or of unknown type. Cut at a tensor before or after it.")
    values = _values_at(source.model, whole, [*fed, *results], taken, samples, notes)
    part = cut(whole, members, results, _shapes(whole, [*fed, *results], values, real=samples is not None))
    if (complaint := checker_complaint(part)) is not None:
        raise InputError(f"The cut is not a valid model: {complaint} Give --data, so that shapes come from a run.")
    values = values if samples is not None else Spool()
    inputs, outputs = (tuple(map(name_of, side)) for side in (fed, results))
    fed_in, given_out = (path.with_suffix(end) if path and len(values) else None for end in (".inputs", ".outputs"))
    files = [sample_files(folder, len(values), given) if folder else [] for folder in (fed_in, given_out)]
    with together():
        if path is not None:
            save(part, path)
        for names, paths in zip((inputs, outputs), files, strict=True):
            for file, found in zip(paths, values, strict=False):
                write_npz(file, {name: found[name] for name in names})
    names = tuple(map(name_of, members))
    return ExtractResult(
        verdict_of([]), names, inputs, outputs, len(values), path, fed_in, given_out, tuple(notes), part, values
    )


def _find(names: Sequence[str], items: Iterable[_Item], what: str) -> list[_Item]:
    known = {name_of(item): item for item in items}
    for name in names:
        if name not in known:
            raise InputError(f"The model has no {what} '{name}'.{did_you_mean(name, known)}")
    return [known[name] for name in dict.fromkeys(names)]


def _branches(model: ir.Model, named: Sequence[ir.Node | ir.Value]) -> dict[str, str]:
    """The branch of each If that holds something named."""
    nesting, taken = walk.Nesting(model.graph), dict[str, str]()
    for item in named:
        owners = nesting.around(item)
        for inner, owner in zip([item, *owners], owners, strict=False):
            if op(owner) != "If":
                raise InputError(
                    f"'{item.name}' is inside the {op(owner)} '{owner.name}'. Cut around that node instead."
                )
            branch = "then_branch" if owner.attributes["then_branch"].value is inner.graph else "else_branch"
            if taken.setdefault(name_of(owner), branch) != branch:
                raise InputError(f"The cut lies in both branches of '{owner.name}'. Cut one at a time.")
    return taken


def _between(model: ir.Model, starts: list[str], ends: list[str]) -> tuple[list[ir.Node], list[ir.Value]]:
    known = set(_find(starts, walk.values(model.graph), "tensor"))
    results = _find(ends, walk.values(model.graph), "tensor") or list(model.graph.outputs)
    for value in results:
        if value in known or value.producer() is None:
            raise InputError(f"No node lies between the start of the cut and '{value.name}'. Give a later --to.")
    members = set(ancestors(results, known))
    return [node for node in model.graph if node in members], results


def _around(model: ir.Model, names: list[str]) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes, with those that compute their weights."""
    chosen = set(_find(names, list(model.graph), "node"))
    fixed = fixed_values(model.graph, given_shapes=False)
    members = chosen | {*ancestors(value for value in needs(list(chosen)) if value in fixed)}
    nodes = [node for node in model.graph if node in members]
    inside = {value for node in nodes for value in walk.outer_reads(node)}
    outside = {value for node in model.graph if node not in members for value in walk.outer_reads(node)}
    written = (value for node in nodes if node in chosen for value in walk.outputs_of(node))
    return nodes, [value for value in written if value in outside or value not in inside or value.is_graph_output()]


def _values_at(
    source: ir.Model,
    whole: ir.Model,
    ports: list[ir.Value],
    taken: dict[str, str],
    samples: Samples | None,
    notes: list[str],
) -> Spool:
    """From the samples that take the branches in question, or else from made-up inputs, if those run."""
    names, found = list(map(name_of, ports)), Spool()
    if samples is None:
        if any(value.shape is None for value in ports):
            with suppress(RunError):
                sample = made_up_sample(source, _MADE_UP_EXTENT)
                results = _watch(whole, names)(sample)
                found.append({name: results[name] for name in names})
                notes.append("Some ranks come from a run on made-up inputs. Give --data to take them from real ones.")
        return found
    wanted = {name_of(walk.inputs_of(n)[0]): taken[name_of(n)] for n in walk.nodes(source.graph) if n.name in taken}
    conditions, run = _watch(source, wanted) if wanted else None, _watch(whole, names)
    for sample in progress.track(samples, "Running the model"):
        seen = conditions(sample) if conditions else {}
        if all(seen[name].size and seen[name].all() == (branch == "then_branch") for name, branch in wanted.items()):
            results = run(sample)
            found.append({name_of(v): results[name_of(v)].astype(v.dtype.numpy()) for v in ports if v.dtype})
    if not len(found):
        raise InputError("No sample takes the branch that the cut lies in. Give one that does, or leave out --data.")
    if len(found) < len(samples):
        notes.append(f"Only {len(found)} of the {len(samples)} samples take the branch that the cut lies in.")
    return found


def _watch(model: ir.Model, names: Collection[str]) -> Runner:
    """Runs only what those tensors need, since what comes later may be the part that fails."""
    return Observer(model, Emulator(load_target("generic")), names, outputs=False)


def _shapes(model: ir.Model, ports: list[ir.Value], values: Spool, *, real: bool) -> dict[str, list[int | str | None]]:
    """Ranks come from the run. A size is fixed if inference and the run agree on it, or if all inputs' sizes are."""
    static = real and all(value.shape is not None and value.shape.is_static() for value in model.graph.inputs)
    static &= not any(node.op_type in _SIZED_BY_DATA for node in walk.nodes(model.graph))
    runs = [{name: array.shape for name, array in each.items()} for each in values]
    shapes: dict[str, list[int | str | None]] = {}
    for value in ports:
        seen = {run[name_of(value)] for run in runs if value.name in run}
        if seen and not value.is_graph_input():
            axes = [set(sizes) for sizes in zip(*seen, strict=False)]
            inferred = list(value.shape) if value.shape is not None and len(value.shape) == len(axes) else None
            shapes[name_of(value)] = [
                min(sizes) if len(sizes) == 1 and (static or (inferred and inferred[axis] == min(sizes))) else None
                for axis, sizes in enumerate(axes)
            ]
    return shapes
