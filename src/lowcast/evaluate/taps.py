"""Watch a model's inner values in the emulator, and put other values in their place."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Tensors
from lowcast.graph import edit, walk
from lowcast.graph.expose import Exposer
from lowcast.graph.opset import at_opset
from lowcast.graph.walk import name_of
from lowcast.passes.draws import with_fixed_draws
from lowcast.runtime.emulator import Emulator

TAPPING_OPSET = 10  # for Slice with inputs


def watchable(model: ir.Model) -> dict[str, ir.Value]:
    """The numeric results of nodes, in the order in which they are computed."""
    exposer = Exposer(edit.Editor(model))
    return {
        name_of(value): value
        for node in walk.nodes(model.graph)
        for value in walk.outputs_of(node)
        if exposer.can_reach(value) and value.dtype and value.dtype != ir.DataType.STRING
    }


class Tapped:
    """A model whose `watched` values come out, and whose `replaceable` ones can be given instead.

    A value that is both comes out as its node computed it, while its readers get the one given. Values from
    subgraphs come out flat, and those inside loops cannot be replaced.
    """

    def __init__(
        self, model: ir.Model, emulator: Emulator, watched: Collection[str], replaceable: Collection[str] = ()
    ) -> None:
        model = at_opset(with_fixed_draws(model), TAPPING_OPSET)
        self._editor = edit.Editor(model)
        exposer = Exposer(self._editor)
        values = {name_of(value): value for value in walk.values(model.graph)}
        self._flat, self._start = (self._editor.constant(edit.int64(each), "tap_constant") for each in (-1, 0))
        self.replaceable: dict[str, str] = {}
        """The input through which each is given."""
        self._results = {name_of(value): name_of(value) for value in model.graph.outputs}
        for name in sorted(replaceable):
            if not exposer.repeats(values[name]):
                self.replaceable[name] = self._make_replaceable(values[name])
        self._results |= {name: exposer.tensor(values[name]) for name in watched}
        self._run = emulator.open(model)

    def __call__(self, sample: Tensors, given: Tensors | None = None) -> Tensors:
        given = given or {}
        feed = {port: given[name].ravel() if name in given else np.zeros(0) for name, port in self.replaceable.items()}
        results = self._run(sample | feed)
        return {name: results[output] for name, output in self._results.items()}

    def _make_replaceable(self, value: ir.Value) -> str:
        port = ir.val(self._editor.value_names.fresh(f"{value.name}_given"), value.dtype, ir.Shape([None]))
        self._editor.model.graph.inputs.append(port)

        def build(add: edit.Cursor) -> ir.Value:
            # The first elements of the two joined: the given ones, or the computed ones if none were given.
            flat = add("Reshape", value, self._flat)
            count, shape = (add("Shape", each, type=ir.DataType.INT64) for each in (flat, value))
            return add("Reshape", add("Slice", add("Concat", port, flat, axis=0), self._start, count), shape)

        if value.producer() is None:
            readers, result = list(value.uses()), build(self._editor.after(value))
            for node, index in readers:
                node.replace_input_with(index, result)
        else:
            self._editor.follow_with(value, "computed", build)
        return name_of(port)
