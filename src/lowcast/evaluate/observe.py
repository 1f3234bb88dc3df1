"""Get inner tensors out of the emulator with their shapes, even from inside subgraphs."""

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array, Tensors
from lowcast.graph import edit, walk
from lowcast.graph.expose import Exposer
from lowcast.graph.walk import name_of
from lowcast.runtime.emulator import Emulator

_INT64 = ir.DataType.INT64


class Observer:
    def __init__(self, model: ir.Model, emulator: Emulator, names: Collection[str], *, in_loops: bool = True) -> None:
        model = model.clone()
        editor, wanted = edit.Editor(model), set(names)
        exposer = Exposer(editor)
        self._ports: dict[str, list[str]] = {}
        for value in [each for each in walk.values(model.graph) if each.name in wanted and exposer.can_reach(each)]:
            if not in_loops and exposer.repeats(value):
                continue
            parts = [value]
            if value.graph is not model.graph:
                add = editor.after(value)
                parts += [shape := add("Shape", value, type=_INT64), add("Size", shape, type=_INT64)]
            self._ports[name_of(value)] = [exposer.tensor(each) for each in parts]
        self._run = emulator.open(model)

    def __call__(self, sample: Tensors) -> dict[str, list[Array]]:
        """Each observed tensor, once for every time that it was computed."""
        results = self._run(sample)
        return {name: _split(*(results[port] for port in ports)) for name, ports in self._ports.items()}


def _split(contents: Array, sizes: Array | None = None, ranks: Array | None = None) -> list[Array]:
    if sizes is None or ranks is None:
        return [contents]
    shapes = np.split(sizes, np.cumsum(ranks))[:-1]
    parts = np.split(contents, np.cumsum([math.prod(shape) for shape in shapes], dtype=np.int64))
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]
