"""If, Loop and Scan in the oracle.

The exact values steer. If some draw would steer otherwise, the draws no longer describe the same computation, and
the node's results are left open.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.ops import op
from lowcast.runtime.oracle.estimate import Estimate
from lowcast.runtime.oracle.rounding import Rounding

RunBody = Callable[[ir.Graph, Sequence[Estimate]], list[Estimate]]
"""Runs a subgraph once on its arguments, and returns its results."""


class ControlFlow:
    """One run of one If, Loop or Scan node."""

    def __init__(self, node: ir.Node, run_body: RunBody, rounding: Rounding) -> None:
        self._node = node
        self._run_body = run_body
        self._rounding = rounding
        self._is_certain = True

    def run(self, inputs: list[Any]) -> list[Estimate]:
        if op(self._node) == "If":
            branch = "then_branch" if self._decide(inputs[0]) else "else_branch"
            results = self._run_body(self._node.attributes[branch].as_graph(), [])
        elif op(self._node) == "Loop":
            results = self._loop(*inputs)
        else:
            results = self._scan(inputs)
        return results if self._is_certain else [Estimate(each.exact, None) for each in results]

    def _decide(self, condition: Estimate) -> Any:
        self._is_certain &= condition.certain
        return condition.exact.item()

    def _loop(self, trips: Estimate | None, condition: Estimate | None = None, *initial: Estimate) -> list[Estimate]:
        body = walk.subgraphs(self._node)[0]
        going = condition or self._rounding.constant(body.inputs[1], np.array(True))
        state = list(initial)
        scans: list[list[Estimate]] = [[] for _ in self._node.outputs[len(state) :]]
        for index in itertools.count() if trips is None else range(self._decide(trips)):
            if not self._decide(going):
                break
            counter = self._rounding.constant(body.inputs[0], np.array(index))
            going, *results = self._run_body(body, [counter, going, *state])
            state = results[: len(state)]
            for scan, result in zip(scans, results[len(state) :], strict=False):
                scan.append(result)
        return state + [_stack(scan, 0) for scan in scans]

    def _scan(self, inputs: list[Estimate]) -> list[Estimate]:
        body = walk.subgraphs(self._node)[0]
        carried = len(inputs) - self._node.attributes["num_scan_inputs"].as_int()
        state = inputs[:carried]
        sequences = [
            _unstack(whole, self._setting("scan_input_axes", index))[self._order("scan_input_directions", index)]
            for index, whole in enumerate(inputs[carried:])
        ]
        scans: list[list[Estimate]] = [[] for _ in self._node.outputs[carried:]]
        for elements in zip(*sequences, strict=True):
            results = self._run_body(body, [*state, *elements])
            state = results[:carried]
            for scan, result in zip(scans, results[carried:], strict=False):
                scan.append(result)
        return state + [
            _stack(scan[self._order("scan_output_directions", index)], self._setting("scan_output_axes", index))
            for index, scan in enumerate(scans)
        ]

    def _setting(self, name: str, index: int) -> int:
        return int(self._node.attributes[name].as_ints()[index]) if name in self._node.attributes else 0

    def _order(self, directions: str, index: int) -> slice:
        return slice(None, None, -1 if self._setting(directions, index) else 1)


def _stack(parts: list[Estimate], axis: int) -> Estimate:
    if not parts:
        return Estimate(np.zeros(0), None)
    exact = np.stack([part.exact for part in parts], axis)
    draws = [part.draws for part in parts]
    if any(each is None for each in draws):
        return Estimate(exact, None)
    stacked = tuple(np.stack(column, axis) for column in zip(*draws, strict=True))
    return Estimate(exact, stacked, parts[0].number_format, certain=all(part.certain for part in parts))


def _unstack(whole: Estimate, axis: int) -> list[Estimate]:
    def part(index: int) -> Estimate:
        draws = whole.draws and tuple(np.asarray(draw.take(index, axis)) for draw in whole.draws)
        return replace(whole, exact=np.asarray(whole.exact.take(index, axis)), draws=draws)

    return [part(index) for index in range(whole.exact.shape[axis])]
