"""Find which branches of a model a call takes. A branch is either side of an If, or the body of a Loop."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Tensors
from lowcast.graph import edit, walk
from lowcast.graph.ops import op
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.observer import Observer, Reduction, can_observe

_VISITS = Reduction(lambda add, _: add("Identity", np.float32(1), type=ir.DataType.FLOAT), "ReduceSum")


@dataclass(frozen=True)
class Branch:
    name: str
    """What reports call it, such as "the else_branch of 'decoder'"."""
    graph: ir.Graph
    witness: str
    """A tensor that is computed whenever the branch is taken."""


def branches_of(model: ir.Model) -> list[Branch]:
    """Return the branches that can be observed, outer before inner."""
    nesting = walk.Nesting(model.graph)
    owners = [node for graph in walk.graphs(model.graph) for node in graph if op(node) in ("If", "Loop")]
    found = []
    for node in owners:
        for role, attribute in node.attributes.items():
            if attribute.type != ir.AttributeType.GRAPH:
                continue
            results = [value for inner in attribute.value for value in walk.outputs_of(inner)]
            witness = next((value for value in reversed(results) if can_observe(value, nesting)), None)
            if witness is not None:
                found.append(Branch(f"the {role} of '{node.name}'", edit.graph_of(witness), name_of(witness)))
    return found


class BranchObserver:
    """Called with one set of inputs, it gives the names of the branches that they take."""

    def __init__(self, model: ir.Model, backend: Backend) -> None:
        self._names = {branch.witness: branch.name for branch in branches_of(model)}
        self._observer = Observer(model, backend, reduce={_VISITS: self._names}, outputs=False)

    def __call__(self, inputs: Tensors) -> tuple[str, ...]:
        visits = self._observer.observe(inputs).reduced.get(_VISITS, {})
        return tuple(self._names[witness] for witness, count in visits.items() if count)
