"""One change of sizes from start to end: find the batch, rewrite the model, and measure it against the source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.data.samples import Samples, made_up_sample
from lowcast.data.signature import inputs_of
from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.kinds.comparison import Comparison
from lowcast.evaluate.kinds.rubric import compare_alone
from lowcast.evaluate.score import Score
from lowcast.extensions.batching.axes import Found, find_batch
from lowcast.extensions.batching.follow import Opener, Trail
from lowcast.extensions.batching.ports import GivenAxes, Ports
from lowcast.extensions.batching.resize import resized, with_dimensions
from lowcast.extensions.batching.trials import trials_for
from lowcast.formats.arrays import Tensors
from lowcast.graph import edit, walk
from lowcast.graph.opset import at_opset
from lowcast.passes.branches import fold_constant_ifs
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.emulator import Emulator
from lowcast.support import progress
from lowcast.support.errors import InputError, RunError, as_given

_CHECKED_SIZES = (1, 5)  # of an open batch
_MADE_UP_EXTENT = 32
_EXPAND_OPSET = 8


@dataclass(frozen=True)
class Resized:
    model: ir.Model
    score: Score
    """Against the source. Each of its samples is one run."""
    batches: tuple[int, ...] = ()
    """The batch sizes of those runs, if the batch was changed."""
    rewritten: tuple[str, ...] = ()
    """The nodes that had the batch baked in."""
    folded: tuple[str, ...] = ()
    """The Ifs whose condition was constant."""
    notes: tuple[str, ...] = ()


def rebatched(
    source: ir.Model, size: int | None, axes: GivenAxes, samples: Samples | None, emulator: Emulator
) -> Resized:
    """Change the batch size, or leave it open if `size` is None. Raises StuckError if a node stands in the way."""
    open_ = _opener_without_noise(emulator)
    with as_given("The model"):
        run_source = open_(source)
    try:
        found = find_batch(source, axes, samples, open_)
        checked = trials_for(source, found.ports, samples).checked
        expected = [run_source(sample) for sample in checked]
    except RunError as error:
        inputs = "made-up inputs. Give --data" if samples is None else "the samples, once they are cut to one shape"
        raise InputError(f"The model does not run on {inputs}. {error}") from error

    ports = found.ports
    trail = found.trail
    open_model = resized(found.source.model, ports, trail, _name_for_batch(source, ports))
    if size is None:
        model = open_model
        candidates = dict.fromkeys(_CHECKED_SIZES, model)
    else:  # a model of fixed size cannot run at a second one, so its twin with an open batch stands in
        model = resized(found.source.model, ports, trail, size)
        candidates = {size: model, 3 if size == 2 else 2: open_model}
    notes = _notes(source, found, axes)
    score = Score({})
    for count, candidate in progress.track(candidates.items(), "Checking row by row"):
        try:
            got = open_(candidate)(ports.first_rows(ports.batch_of(checked), count))
        except RunError as error:  # a repair held only for the samples that it was chosen on
            score |= Score.of_failure([count])
            notes.append(f"The result does not run at batch {count}. {error}")
        else:
            score |= Score.of({count: _compare_rows(expected, got, trail, ports.size, count)})
    return Resized(model, score, tuple(sorted(candidates)), tuple(trail.repairs), found.source.ifs, tuple(notes))


def with_fixed_sizes(
    source: ir.Model, sizes: Mapping[str, int], samples: Samples | None, emulator: Emulator
) -> Resized:
    """Fix named dimensions, and fold each If whose condition is then constant."""
    folded = fold_constant_ifs(with_dimensions(source, sizes))
    inputs = inputs_of(folded.model)
    fitting = (each for each in samples or () if all(port.takes(each[port.name].shape) for port in inputs))
    real = next(fitting, None)
    sample = made_up_sample(folded.model, _MADE_UP_EXTENT) if real is None else real
    open_ = _opener_without_noise(emulator)
    try:
        expected = open_(source)(sample)
    except RunError as error:
        what = "made-up inputs" if real is None else "a sample"
        raise InputError(f"The model does not run on {what} of those sizes. {error}") from error
    score = Score.of({0: compare_alone(expected, open_(folded.model)(sample))})
    return Resized(folded.model, score, folded=folded.ifs)


def _name_for_batch(source: ir.Model, ports: Ports) -> str:
    if isinstance(ports.declared, str) and ports.declared != "?":
        return ports.declared
    taken = {size for each in inputs_of(source) for size in each.shape or () if isinstance(size, str)}
    return edit.Names(taken).fresh("batch")


def _compare_rows(expected: Sequence[Tensors], got: Tensors, trail: Trail, old: int, new: int) -> Comparison:
    """Compare the outputs for a batch of `new` rows with the source's for its batches of `old` rows."""
    wanted, found = {}, {}
    for name, layout in trail.layouts.items():
        if layout is None and name in trail.shape_outputs:  # it may rightly change with the batch
            wanted[name] = found[name] = got[name]
        elif layout is None:
            wanted[name], found[name] = expected[0][name], got[name]
        elif got[name].size * old != expected[0][name].size * new:
            return Comparison.of_numbers({name: Agreement(wrong_shapes=1)})
        else:
            rows = [row for outputs in expected for row in layout.rows(outputs[name], old)]
            wanted[name] = np.concatenate([rows[row % len(rows)] for row in range(new)])
            found[name] = np.concatenate(layout.rows(got[name], new))
    return compare_alone(wanted, found)


def _notes(source: ir.Model, found: Found, given: GivenAxes) -> list[str]:
    """Say wherever the batch is not simply the first axis."""
    notes = []
    for each in inputs_of(source):
        axis = found.ports.axes.get(each.name)
        if each.name not in given and axis != 0:
            taken = "is shared by all rows" if axis is None else f"has the batch on axis {axis}"
            notes.append(f"The input '{each.name}' {taken}. If not, say so with --batch-axis.")
    notes += found.notes
    for name, layout in found.trail.layouts.items():
        if layout is None:
            notes.append(f"The output '{name}' has no rows.")
        elif layout.added:
            notes.append(f"The output '{name}' gains the batch as axis {layout.axis}.")
        elif layout.outer > 1:
            notes.append(f"The output '{name}' has its rows interleaved along axis {layout.axis}.")
    return notes


def _opener_without_noise(emulator: Emulator) -> Opener:
    """Open models with a constant in place of random noise, which would differ with a row's place in the batch."""

    def is_noise(node: ir.Node) -> bool:
        return node.op_type in ("RandomNormalLike", "RandomUniformLike")

    def open_(model: ir.Model) -> Runner:
        if any(map(is_noise, walk.nodes(model.graph))):
            model = at_opset(model, _EXPAND_OPSET)
            editor = edit.Editor(model)
            for node in filter(is_noise, walk.nodes(model.graph)):
                add = editor.before(node)
                filled = add("Expand", np.float32(0.5), add("Shape", node.inputs[0], type=ir.DataType.INT64))
                edit.replace(node, add.cast(filled, node.outputs[0].dtype or ir.DataType.FLOAT))
        return emulator.open(model)

    return open_
