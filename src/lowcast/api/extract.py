"""`extract`: cut part of a model out, with the real values at the cut.

A cut that lies inside a branch first puts that branch in place of its If. The nodes are then selected, a run gives
the values and shapes at their edge, and each If whose condition has become constant is folded.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from lowcast.api.command import command
from lowcast.api.shared import check_outputs, sample_files
from lowcast.data.samples import DataSource, Samples, made_up_sample
from lowcast.data.spool import Spool
from lowcast.data.writers import write_npz
from lowcast.evaluate.verdict import Verdict, verdict_of
from lowcast.formats.arrays import Tensors
from lowcast.graph import walk
from lowcast.graph.cut import ancestors, cut, fixed_values, needs
from lowcast.graph.load import ModelSource, load
from lowcast.graph.ops import op
from lowcast.graph.save import checker_complaint, data_path, save
from lowcast.graph.skeleton import to_proto
from lowcast.graph.walk import name_of
from lowcast.passes.branches import Folded, fold_constant_ifs, ifs_of, notes_on_folding, with_branches
from lowcast.passes.propagate import branch_for, propagate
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


@dataclass(frozen=True)
class _Selection:
    """The nodes to cut out, in order, and the results to hand out."""

    nodes: list[ir.Node]
    outputs: list[ir.Value]

    @property
    def inputs(self) -> list[ir.Value]:
        return [value for value in needs(self.nodes) if not value.is_initializer()]

    @property
    def edge(self) -> list[ir.Value]:
        return [*self.inputs, *self.outputs]


@command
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
    starts, ends, picked = _as_list(from_tensors), _as_list(to_tensors), _as_list(nodes)
    if bool(picked) == bool(starts or ends):
        raise InputError("Say where to cut: with --from and --to, or else with --node.")
    source = load(model, trust_types=False)
    path = None if output is None else Path(output)
    given_files = [*source.files, *paths_among(data)]
    if path is not None:
        check_outputs([path, data_path(path) if path.name else None], given_files)
    samples = None if data is None else Samples(data, source.model)
    notes = list(samples.notes if samples else ())
    if path is not None and samples is not None:
        for suffix in (".inputs", ".outputs"):
            sample_files(path.with_suffix(suffix), len(samples), given_files)

    taken = _branches_holding(source.model, starts + ends, picked)
    conditions = _conditions_for(source.model, taken)
    whole = with_branches(source.model, taken) if taken else source.model
    selection = _around(whole, picked) if picked else _between(whole, starts, ends)
    _check_edge(selection, starts)
    _annotate_past_ifs(whole, selection.edge, conditions)

    if samples is None:
        values = Spool()
        runs = _made_up_values(source.model, whole, selection.edge)
        if runs:
            notes.append("Some ranks come from a run on made-up inputs. Give --data to take them from real ones.")
        shapes = _shapes(selection.edge, runs, all_fixed=False)
    else:
        values = _real_values(source.model, whole, selection.edge, conditions, samples)
        if len(values) < len(samples):
            notes.append(f"Only {len(values)} of the {len(samples)} samples take the branch that the cut lies in.")
        shapes = _shapes(selection.edge, values, all_fixed=_has_fixed_sizes(whole))

    folded = _folded(cut(whole, selection.nodes, selection.outputs, shapes), conditions, starts)
    part = folded.model
    if (complaint := checker_complaint(part)) is not None:
        raise InputError(f"The cut is not a valid model: {complaint} Give --data, so that shapes come from a run.")
    inputs = tuple(map(name_of, part.graph.inputs))
    outputs = tuple(map(name_of, part.graph.outputs))
    if starts and (extra := [name for name in inputs if name not in starts]):
        notes.append(f"The cut also needs the model's {', '.join(extra)}.")

    has_folders = path is not None and len(values) > 0
    result = ExtractResult(
        verdict=verdict_of([]),
        nodes=tuple(map(name_of, part.graph)),
        inputs=inputs,
        outputs=outputs,
        samples=len(values),
        output=path,
        inputs_folder=path.with_suffix(".inputs") if path and has_folders else None,
        outputs_folder=path.with_suffix(".outputs") if path and has_folders else None,
        notes=(*notes, *notes_on_folding(folded)),
        _model=part,
        _values=values,
    )
    _write(result, given_files)
    return result


def _as_list(names: Collection[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _find(names: Sequence[str], items: Iterable[_Item], what: str) -> list[_Item]:
    known = {name_of(item): item for item in items}
    for name in names:
        if name not in known:
            raise InputError(f"The model has no {what} '{name}'.{did_you_mean(name, known)}")
    return [known[name] for name in dict.fromkeys(names)]


def _branches_holding(model: ir.Model, tensors: Sequence[str], nodes: Sequence[str]) -> dict[str, str]:
    """For each If that holds one of the named tensors or nodes, the branch that it lies in."""
    named: list[ir.Node | ir.Value] = [
        *_find(tensors, walk.values(model.graph), "tensor"),
        *_find(nodes, walk.nodes(model.graph), "node"),
    ]
    nesting = walk.Nesting(model.graph)
    taken: dict[str, str] = {}
    for item in named:
        inner = item
        for owner in nesting.around(item):
            if op(owner) != "If":
                raise InputError(
                    f"'{item.name}' is inside the {op(owner)} '{owner.name}'. Cut around that node instead."
                )
            branch = "then_branch" if owner.attributes["then_branch"].value is inner.graph else "else_branch"
            if taken.setdefault(name_of(owner), branch) != branch:
                raise InputError(f"The cut lies in both branches of '{owner.name}'. Cut one at a time.")
            inner = owner
    return taken


def _conditions_for(model: ir.Model, taken: Mapping[str, str]) -> Tensors:
    """The value that each If's condition has when it takes the given branch, by the condition's name."""
    conditions = {}
    for node in ifs_of(model):
        if node.name in taken:
            condition = walk.inputs_of(node)[0]
            rank = 0 if condition.shape is None else len(condition.shape)
            conditions[name_of(condition)] = np.full([1] * rank, taken[name_of(node)] == "then_branch")
    return conditions


def _between(model: ir.Model, starts: Sequence[str], ends: Sequence[str]) -> _Selection:
    """Select the nodes that compute the `ends` from the `starts`."""
    known = set(_find(starts, walk.values(model.graph), "tensor"))
    outputs = _find(ends, walk.values(model.graph), "tensor") or list(model.graph.outputs)
    for value in outputs:
        if value in known or value.producer() is None:
            raise InputError(f"No node lies between the start of the cut and '{value.name}'. Give a later --to.")
    members = set(ancestors(outputs, known))
    return _Selection([node for node in model.graph if node in members], outputs)


def _around(model: ir.Model, names: Sequence[str]) -> _Selection:
    """Select the named nodes, and those that compute their weights."""
    chosen = _find(names, list(model.graph), "node")
    fixed = fixed_values(model.graph, given_shapes=False)
    members = {*chosen, *ancestors(value for value in needs(chosen) if value in fixed)}
    nodes = [node for node in model.graph if node in members]
    read_inside = {value for node in nodes for value in walk.outer_reads(node)}
    read_outside = {value for node in model.graph if node not in members for value in walk.outer_reads(node)}
    written = [value for node in nodes if node in chosen for value in walk.outputs_of(node)]
    outputs = [
        value for value in written if value in read_outside or value not in read_inside or value.is_graph_output()
    ]
    return _Selection(nodes, outputs)


def _check_edge(selection: _Selection, starts: Sequence[str]) -> None:
    needed = set(map(name_of, selection.inputs))
    for name in starts:
        if name not in needed:
            raise InputError(f"Nothing that is asked for depends on '{name}'. Leave it out, or give another --to.")
    for value in selection.edge:
        if not isinstance(value.type, ir.TensorType):
            raise InputError(f"'{value.name}' is a sequence, or of unknown type. Cut at a tensor before or after it.")


def _annotate_past_ifs(model: ir.Model, edge: Sequence[ir.Value], conditions: Tensors) -> None:
    """Give the cut's edge the sizes that ONNX's inference loses at an If, since Ifs within the cut may test them."""
    if not ifs_of(model):
        return
    facts = propagate(model, conditions)
    for value in edge:
        shape = facts[value].shape
        if shape is None or value.is_graph_input():
            continue
        if value.shape is not None and len(value.shape) == len(shape):
            value.shape = ir.Shape([old if new is None else new for old, new in zip(value.shape, shape, strict=True)])
        else:
            value.shape = ir.Shape(shape)


def _made_up_values(source: ir.Model, whole: ir.Model, edge: Sequence[ir.Value]) -> list[Tensors]:
    """The values at the cut on one made-up sample, if a rank is unknown and the model runs on that sample."""
    if all(value.shape is not None for value in edge):
        return []
    try:
        return [_observer(whole, map(name_of, edge))(made_up_sample(source, _MADE_UP_EXTENT))]
    except RunError:
        return []


def _real_values(
    source: ir.Model, whole: ir.Model, edge: Sequence[ir.Value], conditions: Tensors, samples: Samples
) -> Spool:
    """The values at the cut, on each sample that takes the branches which the cut lies in."""
    observe_conditions = _observer(source, conditions) if conditions else None
    observe_edge = _observer(whole, map(name_of, edge))
    dtypes = {name_of(value): value.dtype.numpy() for value in edge if value.dtype}
    values = Spool()
    for sample in progress.track(samples, "Running the model"):
        if observe_conditions is None or _meets(observe_conditions(sample), conditions):
            seen = observe_edge(sample)
            values.append({name: seen[name].astype(dtype) for name, dtype in dtypes.items()})
    if not len(values):
        raise InputError("No sample takes the branch that the cut lies in. Give one that does, or leave out --data.")
    return values


def _meets(seen: Tensors, conditions: Tensors) -> bool:
    """Whether a run met the conditions. One inside a branch that did not run is empty, and is not met."""
    return all(seen[name].size and branch_for(seen[name]) == branch_for(each) for name, each in conditions.items())


def _observer(model: ir.Model, names: Iterable[str]) -> Observer:
    """An observer that runs only what those tensors need, since what comes later may be the part that fails."""
    return Observer(model, Emulator(load_target("generic")), list(names), outputs=False)


def _has_fixed_sizes(model: ir.Model) -> bool:
    """Whether every tensor has the same shape on every run."""
    if any(node.op_type in _SIZED_BY_DATA for node in walk.nodes(model.graph)):
        return False
    return all(value.shape is not None and value.shape.is_static() for value in model.graph.inputs)


def _shapes(edge: Sequence[ir.Value], runs: Iterable[Tensors], *, all_fixed: bool) -> dict[str, list[int | None]]:
    """Take ranks from the runs. A size is fixed if the runs agree on it, and inference does too or `all_fixed`."""
    seen: dict[ir.Value, set[tuple[int, ...]]] = {value: set() for value in edge if not value.is_graph_input()}
    for run in runs:
        for value, found in seen.items():
            found.add(run[name_of(value)].shape)
    shapes = {}
    for value, found in seen.items():
        if not found:
            continue
        by_axis = [set(sizes) for sizes in zip(*found, strict=False)]
        inferred = value.shape if value.shape is not None and len(value.shape) == len(by_axis) else None
        shape: list[int | None] = []
        for axis, sizes in enumerate(by_axis):
            size = sizes.pop()
            is_trusted = all_fixed or (inferred is not None and inferred[axis] == size)
            shape.append(size if is_trusted and not sizes else None)
        shapes[name_of(value)] = shape
    return shapes


def _folded(part: ir.Model, conditions: Tensors, starts: Collection[str]) -> Folded:
    """Fold the cut's constant Ifs, and drop the inputs that only they needed. Those that the user named stay inputs."""
    folded = fold_constant_ifs(part, {name: each for name, each in conditions.items() if name not in starts})
    graph = folded.model.graph
    for value in list(graph.inputs):
        if not value.uses() and not value.is_graph_output() and value.name not in starts:
            graph.inputs.remove(value)
    return folded


def _write(result: ExtractResult, given_files: list[Path]) -> None:
    """Write the model and the folders of values, all or none."""
    if result.output is None:
        return
    sides = {result.inputs_folder: result.inputs, result.outputs_folder: result.outputs}
    files = {folder: sample_files(folder, result.samples, given_files) for folder in sides if folder is not None}
    with together():
        save(result._model, result.output)
        for folder, paths in files.items():
            for path, values in zip(paths, result.values(), strict=True):
                write_npz(path, {name: values[name] for name in sides[folder]})
