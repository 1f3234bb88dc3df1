"""Shrink a failing case to the fewest nodes that still fail.

Each trial cuts some nodes out and feeds them true values. The search bisects for the last node that the failure
needs, widens backwards from that node until the failure shows, and then drops what it took in needlessly. If an If,
a Loop or a Scan is left, it goes on inside.
"""

from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from lowcast.diagnosis.case import Case, Failure, Trial
from lowcast.graph import walk
from lowcast.graph.cut import ancestors
from lowcast.graph.ops import op
from lowcast.graph.walk import name_of
from lowcast.passes.branches import with_branches
from lowcast.support import progress
from lowcast.support.bisection import first_true


class Parts:
    """Puts parts of one case to a trial, and remembers the outcomes so that no part is launched twice."""

    def __init__(self, case: Case, trial: Trial) -> None:
        self.case = case
        self.trial = trial
        self._outcomes: dict[frozenset[ir.Node], Failure | None] = {}

    def failure_of(self, nodes: Collection[ir.Node]) -> Failure | None:
        key = frozenset(nodes)
        if key not in self._outcomes:
            progress.announce(f"Trying {len(key)} of the nodes on the backend")
            part = self.case.part(key)
            self._outcomes[key] = self.trial(part) if part.model.graph.outputs else None
        return self._outcomes[key]

    def fail(self, nodes: Collection[ir.Node]) -> bool:
        return self.failure_of(nodes) is not None


def shrink_graph(parts: Parts, suspects: Collection[ir.Node], fewest: int = 1) -> Failure | None:
    """The failure of the smallest part of the suspects, or None if they do not fail by themselves after all.

    No part of fewer than `fewest` nodes is tried.
    """
    members = {node for node in suspects if not parts.case.unpacks_weight(node)} or set(suspects)
    nodes = _shortest_failing_prefix(parts, [node for node in parts.case.nodes if node in members], fewest)
    nodes = _nearest_to_the_last(parts, nodes, fewest)
    failure = parts.failure_of(_without_needless(parts, nodes, fewest))
    if failure is None:
        return None
    for inner in _cases_inside(failure.case):
        inner_parts = Parts(inner, parts.trial)
        if inner_parts.fail(inner.nodes):
            return shrink_graph(inner_parts, inner.nodes) or failure
    return failure


def _shortest_failing_prefix(parts: Parts, nodes: list[ir.Node], fewest: int) -> list[ir.Node]:
    # Arithmetic on shapes makes up most of some graphs, so the first bisection steps over it.
    ends = [at + 1 for at, node in enumerate(nodes[:-1]) if not parts.case.is_fixed(node)] + [len(nodes)]
    step = first_true(lambda index: parts.fail(nodes[: ends[index]]), min(fewest, len(ends)) - 1, len(ends) - 1)
    start = ends[step - 1] if step else 0
    end = ends[step]
    if end - start > 1 and fewest == 1 and not parts.fail([nodes[end - 1]]):
        end = first_true(lambda count: parts.fail(nodes[:count]), start + 1, end, guess=end - 1)
    return nodes[:end]


def _nearest_to_the_last(parts: Parts, nodes: Sequence[ir.Node], fewest: int) -> list[ir.Node]:
    """The last node and as few of the others as the failure needs, taken nearest first."""
    members = set(nodes)
    feeders = [node for node in ancestors(nodes[-1].outputs) if node in members]
    ordered = list(dict.fromkeys([*feeders, *reversed(nodes)]))
    count = first_true(lambda count: parts.fail(ordered[:count]), min(fewest, len(ordered)), len(ordered), fewest)
    return ordered[:count]


def _without_needless(parts: Parts, nodes: list[ir.Node], fewest: int) -> list[ir.Node]:
    """Try dropping ever shorter runs of nodes. The first and the last are known to be needed."""
    span = max(len(nodes) // 4, 1)
    while span and len(nodes) > fewest and parts.fail(nodes):
        for end in range(len(nodes) - 1, 1, -span):
            fewer = nodes[: max(end - span, 1)] + nodes[end:]
            if parts.fail(fewer):
                nodes = fewer
        span //= 2
    return nodes


def _cases_inside(case: Case) -> Iterator[Case]:
    """The case with each If replaced by the branch that runs, then the first and the last iteration of each loop."""
    taken = {name_of(node): _branch_taken(case, node) for node in case.nodes if op(node) == "If"}
    if taken:
        yield Case(with_branches(case.model, taken), case.sample)
    for node in case.nodes:
        if op(node) in ("Loop", "Scan"):
            for index in (0, -1):
                if (iteration := case.iteration(walk.subgraphs(node)[0], index)) is not None:
                    yield iteration


def _branch_taken(case: Case, node: ir.Node) -> str:
    condition = walk.inputs_of(node)[0]
    return "then_branch" if case.truth.get(name_of(condition), walk.array_of(condition)) else "else_branch"
