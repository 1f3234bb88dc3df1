"""Run a model node by node in float64, optionally checking a backend's values on the way."""

import itertools
import warnings
from collections import ChainMap, Counter
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Tensors
from lowcast.graph import walk
from lowcast.graph.cut import fixed_values
from lowcast.graph.ops import op
from lowcast.graph.opset import at_opset
from lowcast.graph.tensors import is_large
from lowcast.graph.walk import name_of
from lowcast.passes.draws import with_fixed_draws
from lowcast.runtime.oracle.estimate import Estimate
from lowcast.runtime.oracle.evaluate import Evaluator
from lowcast.runtime.oracle.rounding import Rounding
from lowcast.support.errors import LowcastError, RunError, one_line

Scope = MutableMapping[ir.Value, Estimate]
Callback = Callable[[str, Estimate], Any]
"""Sees each result of the main graph. An array that it returns takes the result's place."""

_OLDEST_OPSET = 11  # `onnx.reference` gives earlier ops their later meaning


class Oracle:
    def __init__(self, model: ir.Model) -> None:
        model = with_fixed_draws(model)
        try:
            self._model = at_opset(model, _OLDEST_OPSET)
        except LowcastError:
            self._model = model
        self._evaluators: dict[ir.Node, Evaluator] = {}
        self._constants: dict[int, _Constants] = {}
        self._large = is_large(self._model)
        self._fixed = fixed_values(self._model.graph, given_shapes=True)
        self._reads = {node: walk.outer_reads(node) for node in self._model.graph}

    @property
    def borrowed(self) -> list[str]:
        """The op types so far that the oracle does not know, and left to ONNX Runtime."""
        return sorted({op(node) for node, evaluate in self._evaluators.items() if evaluate.borrowed})

    def exact(self, sample: Tensors, observe: Callback | None = None) -> Tensors:
        return {name: found.exact for name, found in self.estimate(sample, 0, observe).items()}

    def estimate(self, sample: Tensors, draws: int, observe: Callback | None = None) -> dict[str, Estimate]:
        """The outputs, each with that many draws of its rounding."""
        graph, rounding = self._model.graph, Rounding(draws)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            constants = self._constants.setdefault(draws, _Constants(rounding, keep=not self._large))
            live = {value: rounding.given(value, sample[name_of(value)]) for value in graph.inputs}
            scope, waiting = ChainMap(live, constants), Counter(itertools.chain(*self._reads.values()))
            outputs = {name_of(value): live[value] for value in graph.outputs if value in live}
            for node in graph:
                for value, found in zip(node.outputs, self._node(node, scope, rounding), strict=False):
                    found = _as_stored(found) if value in self._fixed else found
                    if value.is_graph_output():
                        outputs[name_of(value)] = found
                    instead = observe(name_of(value), found) if observe and value.name else None
                    live[value] = found if instead is None else rounding.given(value, instead)
                waiting.subtract(self._reads[node])
                for value in (*self._reads[node], *node.outputs):
                    if not waiting[value]:
                        live.pop(value, None)
        return {name_of(value): outputs[name_of(value)] for value in graph.outputs}

    def _node(self, node: ir.Node, scope: Scope, rounding: Rounding) -> list[Estimate]:
        inputs = [None if value is None else scope[value] for value in node.inputs]
        try:
            if op(node) in ("If", "Loop", "Scan"):
                return _ControlFlow(self._node, node, scope, rounding).run(inputs)
            if node not in self._evaluators:
                self._evaluators[node] = Evaluator(node, self._model.opset_imports)
            return rounding.results(node, self._evaluators[node], inputs)
        except OracleError:
            raise
        except Exception as error:  # NumPy's and the reference's, of any class
            raise OracleError(f"The oracle cannot compute {op(node)} '{node.name}': {one_line(error)}") from error


class _Constants(dict[ir.Value, Estimate]):
    """Widened when they are first read; a large model's at every read, so that one at a time is in float64."""

    def __init__(self, rounding: Rounding, *, keep: bool) -> None:
        self._rounding, self._keep = rounding, keep

    def __missing__(self, value: ir.Value) -> Estimate:
        if value.const_value is None:
            raise KeyError(value)
        found = self._rounding.constant(value, walk.array_of(value))
        return self.setdefault(value, found) if self._keep else found


def _as_stored(found: Estimate) -> Estimate:
    """Arithmetic on shapes is written for its own type: log(16) / 2.7725887 is meant to give a whole number."""
    if found.number_format is None or not isinstance(found.exact, np.ndarray) or found.number_format.dtype.itemsize < 4:
        return found
    return replace(found, exact=np.asarray(found.number_format.store(found.exact), np.float64))


class OracleError(RunError):
    pass


class _ControlFlow:
    """The exact values steer. If rounding could steer otherwise, the results are left open."""

    def __init__(
        self,
        step: Callable[[ir.Node, Scope, Rounding], list[Estimate]],
        node: ir.Node,
        scope: Scope,
        rounding: Rounding,
    ) -> None:
        self._step, self._node, self._scope, self._rounding = step, node, scope, rounding
        self._sure = True

    def run(self, inputs: list[Any]) -> list[Estimate]:
        if op(self._node) == "If":
            branch = "then_branch" if self._decide(inputs[0]) else "else_branch"
            results = self._body(self._node.attributes[branch].as_graph(), [])
        else:
            results = self._loop(*inputs) if op(self._node) == "Loop" else self._scan(inputs)
        return results if self._sure else [Estimate(each.exact, None) for each in results]

    def _decide(self, condition: Estimate) -> Any:
        self._sure &= condition.certain
        return condition.exact.item()

    def _body(self, body: ir.Graph, arguments: Sequence[Estimate]) -> list[Estimate]:
        scope = ChainMap(dict(zip(body.inputs, arguments, strict=True)), self._scope)
        for node in body:
            scope.update(zip(node.outputs, self._step(node, scope, self._rounding), strict=False))
        return [scope[value] for value in body.outputs]

    def _loop(self, trips: Estimate | None, condition: Estimate | None = None, *initial: Estimate) -> list[Estimate]:
        body, state, rows = walk.subgraphs(self._node)[0], list(initial), []
        going = condition or self._rounding.constant(body.inputs[1], np.array(True))
        for index in itertools.count() if trips is None else range(self._decide(trips)):
            if not self._decide(going):
                break
            counter = self._rounding.constant(body.inputs[0], np.array(index))
            going, *results = self._body(body, [counter, going, *state])
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        return state + [self._stack([row[i] for row in rows], 0) for i in range(len(self._node.outputs) - len(state))]

    def _scan(self, inputs: list[Estimate]) -> list[Estimate]:
        def setting(name: str, index: int) -> int:
            return int(self._node.attributes[name].as_ints()[index]) if name in self._node.attributes else 0

        kept = len(inputs) - self._node.attributes["num_scan_inputs"].as_int()
        body, state, rows = walk.subgraphs(self._node)[0], inputs[:kept], []
        scanned = [
            _unstack(each, setting("scan_input_axes", i))[:: -1 if setting("scan_input_directions", i) else 1]
            for i, each in enumerate(inputs[kept:])
        ]
        for elements in zip(*scanned, strict=True):
            results = self._body(body, [*state, *elements])
            state = results[:kept]
            rows.append(results[kept:])
        return state + [
            self._stack(
                [row[i] for row in rows][:: -1 if setting("scan_output_directions", i) else 1],
                setting("scan_output_axes", i),
            )
            for i in range(len(self._node.outputs) - kept)
        ]

    @staticmethod
    def _stack(parts: list[Estimate], axis: int) -> Estimate:
        if not parts:
            return Estimate(np.zeros(0), None)
        exact, draws = np.stack([part.exact for part in parts], axis), [part.draws for part in parts]
        if any(each is None for each in draws):
            return Estimate(exact, None)
        stacked = tuple(np.stack(column, axis) for column in zip(*draws, strict=True))
        return Estimate(exact, stacked, parts[0].number_format, certain=all(part.certain for part in parts))


def _unstack(whole: Estimate, axis: int) -> list[Estimate]:
    def part(index: int) -> Estimate:
        draws = whole.draws and tuple(np.asarray(draw.take(index, axis)) for draw in whole.draws)
        return replace(whole, exact=np.asarray(whole.exact.take(index, axis)), draws=draws)

    return [part(index) for index in range(whole.exact.shape[axis])]
