"""One change of batch size from start to end: follow, rewrite, and check row by row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.data.samples import Samples
from lowcast.data.signature import inputs_of
from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.score import Score
from lowcast.extensions.batching.follow import Trail, follow
from lowcast.extensions.batching.ports import Ports, find_ports, trial_samples
from lowcast.extensions.batching.resize import resized
from lowcast.formats.arrays import Tensors
from lowcast.graph import edit, walk
from lowcast.graph.opset import at_opset
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.emulator import Emulator
from lowcast.support import progress
from lowcast.support.errors import InputError, RunError, as_given

_CHECKED = (1, 5)


@dataclass(frozen=True)
class Rebatched:
    model: ir.Model
    rewritten: tuple[str, ...]
    score: Score
    """Against the source's rows, by batch size."""
    notes: tuple[str, ...] = ()


def rebatched(
    source: ir.Model, size: int | None, axes: Mapping[str, int | None], samples: Samples | None, emulator: Emulator
) -> Rebatched:
    """A `size` of None leaves the batch open. Raises StuckError."""
    ports, open_ = find_ports(source, axes), _steady_opener(emulator)
    with as_given("The model"):
        run = open_(source)
    followed, checked = trial_samples(source, ports, samples)
    try:
        expected = [run(sample) for sample in checked]
        trail = follow(source, ports, followed, open_)
    except RunError as error:
        inputs = "made-up inputs. Give --data" if samples is None else "the samples, once they are cut to one shape"
        raise InputError(f"The model does not run on {inputs}. {error}") from error
    open_model = resized(source, ports, trail, _symbol(source, ports))
    model = open_model if size is None else resized(source, ports, trail, size)
    # A model of fixed size cannot run at a second one, so its twin with an open batch stands in.
    trials = dict.fromkeys(_CHECKED, open_model) if size is None else {size: model, 2 + (size == 2): open_model}
    agreements = {}
    for count, candidate in progress.track(trials.items(), "Checking row by row"):
        got = open_(candidate)(ports.rows(ports.batch_of(checked), 0, count))
        agreements[count] = _by_rows(expected, got, trail, ports.size, count)
    return Rebatched(model, tuple(trail.repairs), Score(agreements), tuple(_notes(source, ports, trail, axes)))


def _symbol(source: ir.Model, ports: Ports) -> str:
    if ports.symbol not in (None, "?"):
        return str(ports.symbol)
    taken = {size for each in inputs_of(source) for size in each.shape or () if isinstance(size, str)}
    return edit.Names(taken).fresh("batch")


def _by_rows(expected: Sequence[Tensors], got: Tensors, trail: Trail, old: int, new: int) -> dict[str, Agreement]:
    found = {}
    for name, layout in trail.layouts.items():
        if layout is None:
            found[name] = Agreement() if name in trail.sizes else Agreement.between(expected[0][name], got[name])
        elif got[name].size * old != expected[0][name].size * new:
            found[name] = Agreement(wrong_shapes=1)
        else:
            rows = [row for outputs in expected for row in layout.rows(outputs[name], old)]
            want = np.concatenate([rows[row % len(rows)] for row in range(new)])
            found[name] = Agreement.between(want, np.concatenate(layout.rows(got[name], new)))
    return found


def _notes(source: ir.Model, ports: Ports, trail: Trail, given: Mapping[str, int | None]) -> list[str]:
    notes = []
    for name in (each.name for each in inputs_of(source) if each.name not in given):
        if (axis := ports.axes.get(name)) != 0:
            taken = "is shared by all rows" if axis is None else f"has the batch on axis {axis}"
            notes.append(f"The input '{name}' {taken}. If not, say so with --batch-axis.")
    for name, layout in trail.layouts.items():
        if layout is None:
            notes.append(f"The output '{name}' has no rows.")
        elif layout.added or layout.outer > 1:
            how = "gains the batch as" if layout.added else "has its rows interleaved along"
            notes.append(f"The output '{name}' {how} axis {layout.axis}.")
    return notes


def _steady_opener(emulator: Emulator) -> Callable[[ir.Model], Runner]:
    """Opens models with a constant in place of noise, which would differ with a row's place in the batch."""

    def is_noise(node: ir.Node) -> bool:
        return node.op_type in ("RandomNormalLike", "RandomUniformLike")

    def open_(model: ir.Model) -> Runner:
        if any(map(is_noise, walk.nodes(model.graph))):
            editor = edit.Editor(model := at_opset(model, 8))
            for node in filter(is_noise, walk.nodes(model.graph)):
                add = editor.before(node)
                filled = add("Expand", np.float32(0.5), add("Shape", node.inputs[0], type=ir.DataType.INT64))
                edit.replace(node, add.cast(filled, node.outputs[0].dtype or ir.DataType.FLOAT))
        return emulator.open(model)

    return open_
