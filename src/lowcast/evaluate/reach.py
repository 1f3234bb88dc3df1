"""Where the samples go in a model with branches and loops: which branches each takes, and how often nodes run."""

from collections.abc import Sequence
from itertools import islice

import onnx_ir as ir

from lowcast.evaluate.branches import scores_by_branch
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from lowcast.formats.arrays import Tensors
from lowcast.graph import walk
from lowcast.graph.ops import is_heavy
from lowcast.runtime.branches import Branch, BranchObserver, branches_of
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.profile import count_macs, mean_macs
from lowcast.runtime.tasks import Lazy
from lowcast.support import progress
from lowcast.support.errors import some_of

_MOST_NAMED = 12
_FIRST_CALLS = 2  # a decoder's first step, and a later one


def following_branches(evaluator: Evaluator, reference: ir.Model, emulator: Emulator) -> Evaluator:
    """Return an evaluator whose scores say which of the reference's branches each sample takes."""
    if evaluator.branches or not branches_of(reference):
        return evaluator
    observer = Lazy(BranchObserver, reference, emulator.literal.for_tasks)
    taken = {}
    for index in progress.track(range(len(evaluator)), "Following branches"):
        by_call = evaluator.map_calls(observer, [index], None)
        taken[index] = tuple(dict.fromkeys(name for names in by_call for name in names))
    return evaluator.with_branches(taken)


def macs_per_call(model: ir.Model, emulator: Emulator, evaluator: Evaluator | None) -> dict[str, float]:
    """Count each node's multiply-adds in a mean call, or on made-up inputs if there are no samples."""
    if evaluator is None:
        return count_macs(model, emulator, None)
    calls = (inputs for index in range(len(evaluator)) for inputs in evaluator.workload.calls(index))
    return mean_macs(model, emulator, calls)


def calls_covering_branches(evaluator: Evaluator) -> list[Tensors]:
    """Return the first calls of the first sample, and of one more sample for each branch that those before miss."""
    chosen = [0]
    for index, names in evaluator.branches.items():
        if set(names).difference(*(evaluator.branches[each] for each in chosen)):
            chosen.append(index)
    return [inputs for index in chosen for inputs in islice(evaluator.workload.calls(index), _FIRST_CALLS)]


def branch_notes(reference: ir.Model, evaluator: Evaluator, score: Score | None, tolerance: Tolerance) -> list[str]:
    """Name the branches that miss the tolerance, and those that no sample reached."""
    notes = []
    for name, part in scores_by_branch(score or Score({})).items():
        if not tolerance.met_by(part):
            notes.append(
                f"The samples that take {name} miss the tolerance by themselves: "
                f"{part.sqnr_db:.1f} dB and cosine {part.cosine:.6f} on {len(part.samples)} of them."
            )
    if evaluator.branches:
        reached = {name for names in evaluator.branches.values() for name in names}
        unreached = _outermost([branch for branch in branches_of(reference) if branch.name not in reached])
        if unreached:
            notes.append(
                f"No sample reaches {some_of(map(_describe, unreached), _MOST_NAMED)}, so nothing there was "
                "calibrated or measured. If real inputs go there, add a sample that does."
            )
    return notes


def _outermost(branches: Sequence[Branch]) -> list[Branch]:
    inner = {graph for branch in branches for graph in walk.graphs(branch.graph)[1:]}
    return [branch for branch in branches if branch.graph not in inner]


def _describe(branch: Branch) -> str:
    nodes = sorted(walk.nodes(branch.graph), key=is_heavy, reverse=True)
    others = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
    return f"{branch.name} (node '{nodes[0].name}'{others})"
