"""Replace an If by one of its branches: one that the caller picks, or the only one that can run.

Most devices take no If, and exporters write many that merely test a size or a rank.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.infer import infer_types
from lowcast.graph.ops import op
from lowcast.graph.walk import name_of
from lowcast.passes.propagate import branch_for, propagate
from lowcast.support.errors import some_of


@dataclass(frozen=True)
class Folded:
    model: ir.Model
    ifs: tuple[str, ...]
    """The names of the Ifs that gave way to a branch."""


def ifs_of(model: ir.Model) -> list[ir.Node]:
    """Every If of the model, in subgraphs too."""
    return [node for node in walk.nodes(model.graph) if op(node) == "If"]


def fold_constant_ifs(model: ir.Model, assumed: Mapping[str, Array] | None = None) -> Folded:
    """Fold each If whose condition follows from constants, the inputs' fixed sizes and the `assumed` tensors.

    The result is a copy without the nodes that are then unused, or the model itself if there is nothing to fold.
    Inputs and outputs stay as they are.
    """
    ifs = ifs_of(model)
    facts = propagate(model, assumed) if ifs else {}
    taken = {}
    for node in ifs:
        is_reached = node.outputs[0] in facts
        if is_reached and (condition := facts[walk.inputs_of(node)[0]].contents) is not None:
            taken[name_of(node)] = branch_for(condition)
    if not taken:
        return Folded(model, ())
    folded = with_branches(model, taken)
    edit.prune(folded.graph)
    return Folded(folded, tuple(taken))


def notes_on_folding(folded: Folded) -> list[str]:
    """Say which Ifs were folded, and which are left."""
    notes = []
    if folded.ifs:
        notes.append(f"Each If whose condition is constant gave way to its branch: {some_of(folded.ifs)}.")
    if left := ifs_of(folded.model):
        notes.append(
            f"Each If whose condition may vary stays: {some_of(map(name_of, left))}. To remove one, fix the sizes "
            "that it tests with `lowcast rebatch --dim`, or name a tensor in one branch to `lowcast extract --to`."
        )
    return notes


def with_branches(model: ir.Model, taken: Mapping[str, str]) -> ir.Model:
    """Return a copy in which each named If is replaced by its 'then_branch' or its 'else_branch'."""
    model = model.clone()
    editor = edit.Editor(model)
    for node in ifs_of(model):
        if node.name in taken:
            _inline(editor, node, node.attributes[taken[name_of(node)]].as_graph())
    infer_types(model, "The model, with a branch in place of its If,")
    return model


def _inline(editor: edit.Editor, node: ir.Node, branch: ir.Graph) -> None:
    graph = edit.graph_of(node)
    results = list(branch.outputs)
    moved = list(branch)
    constants = list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(moved)
    for value in constants:
        graph.initializers.add(value)
    graph.insert_before(node, moved)

    # An Identity lets both names live on: the branch's for its result, and the If's.
    for old, result in zip(node.outputs, results, strict=True):
        copy = editor.before(node)("Identity", result)
        old.replace_all_uses_with(copy, replace_graph_outputs=True)
        copy.name, copy.type, copy.shape = old.name, old.type, old.shape

    # The other branch must let go of the outer values that it reads, or they would still count as used.
    for body in walk.subgraphs(node):
        for inner in walk.nodes(body):
            inner.resize_inputs(0)
    graph.remove(node, safe=True)
