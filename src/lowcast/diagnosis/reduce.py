"""Find the fewest nodes that still fail."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from lowcast.diagnosis.trials import Case, Failure
from lowcast.graph import walk
from lowcast.graph.cut import ancestors
from lowcast.graph.ops import op
from lowcast.graph.walk import name_of
from lowcast.passes.branches import with_branches
from lowcast.runtime.backends.base import Backend
from lowcast.support import progress
from lowcast.support.bisection import first_true


class Reducer:
    """Tries parts of one case. Only a failure of the same kind counts, and no part is tried twice."""

    def __init__(self, case: Case, backend: Backend, kind: str, *, fused: bool = False) -> None:
        self._case, self._backend, self._kind = case, backend, kind
        self._fewest = 2 if fused else 1
        self._tried: dict[frozenset[ir.Node], Failure | None] = {}

    def fails(self, nodes: Collection[ir.Node]) -> Failure | None:
        if (key := frozenset(nodes)) not in self._tried:
            progress.announce(f"Trying {len(key)} of the nodes on the backend")
            part = self._case.part(key)
            failure = part.on(self._backend) if part.model.graph.outputs else None
            self._tried[key] = failure if failure is not None and failure.kind == self._kind else None
        return self._tried[key]

    def reduce(self, suspects: Collection[ir.Node]) -> Failure | None:
        """Bisect for the last node needed, then widen from it. None if the suspects do not fail alone after all."""
        members = {node for node in suspects if not self._case.unpacks_weight(node)} or set(suspects)
        nodes = [node for node in self._case.nodes if node in members]
        # Arithmetic on shapes makes up most of some graphs, so the first search steps over it.
        ends = [at + 1 for at, node in enumerate(nodes[:-1]) if not self._case.is_fixed(node)] + [len(nodes)]
        first = min(self._fewest, len(ends)) - 1
        step = first_true(lambda index: bool(self.fails(nodes[: ends[index]])), first, len(ends) - 1)
        start, nodes = ends[step - 1] if step else 0, nodes[: ends[step]]
        if len(nodes) - start > 1 and self._fewest == 1 and not self.fails(nodes[-1:]):
            nodes = nodes[
                : first_true(lambda count: bool(self.fails(nodes[:count])), start + 1, len(nodes), len(nodes) - 1)
            ]
        members = set(nodes)
        near = [node for node in ancestors(nodes[-1].outputs) if node in members]
        near = list(dict.fromkeys([*near, *reversed(nodes)]))
        kept = near[: self._shortest(near, guess=self._fewest)]
        # Nearest-first took in all that is as near as the farthest node needed.
        span = max(len(kept) // 4, 1)
        while span and len(kept) > self._fewest and self.fails(kept):
            for end in range(len(kept) - 1, 1, -span):
                if self.fails(fewer := kept[: max(end - span, 1)] + kept[end:]):
                    kept = fewer
            span //= 2
        failure = self.fails(kept)
        return failure and self._inside_branch(failure)

    def _shortest(self, nodes: Sequence[ir.Node], guess: int | None) -> int:
        return first_true(
            lambda count: bool(self.fails(nodes[:count])), min(self._fewest, len(nodes)), len(nodes), guess
        )

    def _inside_branch(self, failure: Failure) -> Failure:
        """If the fault survives with an If replaced by the branch that ran, go on in there."""
        case = failure.case
        conditions = {node: walk.inputs_of(node)[0] for node in case.nodes if op(node) == "If"}
        if not conditions:
            return failure
        taken = {
            name_of(node): "then_branch" if case.truth.get(name_of(value), walk.array_of(value)) else "else_branch"
            for node, value in conditions.items()
        }
        flat = Case(with_branches(case.model, taken), case.sample)
        inner = Reducer(flat, self._backend, self._kind)
        return (inner.fails(flat.nodes) and inner.reduce(flat.nodes)) or failure
