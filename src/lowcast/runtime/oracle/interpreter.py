"""The oracle's interpreter: it runs a model node by node, and lets a hook read or replace each value on the way."""

import itertools
import warnings
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Tensors
from lowcast.graph import walk
from lowcast.graph.cut import fixed_values
from lowcast.graph.ops import CONTROL_FLOW, op
from lowcast.graph.opset import at_opset
from lowcast.graph.tensors import is_large
from lowcast.graph.walk import name_of
from lowcast.passes.draws import with_fixed_draws
from lowcast.runtime.oracle.control_flow import ControlFlow
from lowcast.runtime.oracle.estimate import Estimate
from lowcast.runtime.oracle.evaluate import NodeEvaluator
from lowcast.runtime.oracle.rounding import Rounding
from lowcast.support.errors import LowcastError, RunError, one_line

Scope = Mapping[ir.Value, Estimate]
Hook = Callable[[str, Estimate], Any]
"""Is shown each node's result and each subgraph's argument by name, every time that it is computed.

An array that it returns takes the value's place for all later nodes.
"""

_OLDEST_OPSET = 11  # `onnx.reference` gives earlier ops their later meaning


class OracleError(RunError):
    """The oracle cannot compute some node on the given sample."""


@dataclass(frozen=True)
class _Run:
    """The settings of one run through the model."""

    rounding: Rounding
    hook: Hook | None

    def passed_on(self, value: ir.Value, estimate: Estimate) -> Estimate:
        """What the value's readers get, once the hook has seen it."""
        instead = self.hook(name_of(value), estimate) if self.hook and value.name else None
        return estimate if instead is None else self.rounding.given(value, instead)


class Oracle:
    def __init__(self, model: ir.Model) -> None:
        model = with_fixed_draws(model)
        try:
            self._model = at_opset(model, _OLDEST_OPSET)
        except LowcastError:
            self._model = model
        self._evaluators: dict[ir.Node, NodeEvaluator] = {}
        self._constants_by_draws: dict[int, _Constants] = {}
        self._is_large = is_large(self._model)
        self._fixed = fixed_values(self._model.graph, given_shapes=True)
        self._reads = {node: walk.outer_reads(node) for node in self._model.graph}

    @property
    def borrowed(self) -> list[str]:
        """The op types that the oracle has met and does not know, and so has left to ONNX Runtime."""
        return sorted({op(node) for node, evaluate in self._evaluators.items() if evaluate.borrowed})

    def exact(self, sample: Tensors, hook: Hook | None = None) -> Tensors:
        """The outputs, with floats in float64."""
        return {name: estimate.exact for name, estimate in self.estimate(sample, 0, hook).items()}

    def estimate(self, sample: Tensors, draws: int, hook: Hook | None = None) -> dict[str, Estimate]:
        """The outputs, each with that many draws of its rounding. The hook cannot replace an output itself."""
        graph = self._model.graph
        run = _Run(Rounding(draws), hook)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            constants = self._constants_by_draws.setdefault(draws, _Constants(run.rounding, keep=not self._is_large))
            live = {value: run.rounding.given(value, sample[name_of(value)]) for value in graph.inputs}
            scope = ChainMap(live, constants)
            outputs = {name_of(value): live[value] for value in graph.outputs if value in live}
            reads_left = Counter(itertools.chain(*self._reads.values()))
            for node in graph:
                for value, estimate in zip(node.outputs, self._run_node(node, scope, run), strict=False):
                    if value in self._fixed:
                        estimate = _as_stored(estimate)
                    if value.is_graph_output():
                        outputs[name_of(value)] = estimate
                    live[value] = run.passed_on(value, estimate)
                reads_left.subtract(self._reads[node])
                for value in (*self._reads[node], *node.outputs):
                    if not reads_left[value]:
                        live.pop(value, None)
        return {name_of(value): outputs[name_of(value)] for value in graph.outputs}

    def _run_node(self, node: ir.Node, scope: Scope, run: _Run) -> list[Estimate]:
        inputs = [None if value is None else scope[value] for value in node.inputs]
        try:
            if op(node) in CONTROL_FLOW:
                return ControlFlow(node, partial(self._run_body, scope, run), run.rounding).run(inputs)
            if node not in self._evaluators:
                self._evaluators[node] = NodeEvaluator(node, self._model.opset_imports)
            return run.rounding.results(node, self._evaluators[node], inputs)
        except OracleError:
            raise
        except Exception as error:  # NumPy's and the reference's, of any class
            raise OracleError(f"The oracle cannot compute {op(node)} '{node.name}': {one_line(error)}") from error

    def _run_body(self, outer: Any, run: _Run, body: ir.Graph, arguments: Sequence[Estimate]) -> list[Estimate]:
        local = {value: run.passed_on(value, each) for value, each in zip(body.inputs, arguments, strict=True)}
        scope = ChainMap(local, outer)
        for node in body:
            for value, estimate in zip(node.outputs, self._run_node(node, scope, run), strict=False):
                local[value] = run.passed_on(value, estimate)
        return [scope[value] for value in body.outputs]


class _Constants(dict[ir.Value, Estimate]):
    """Constants, widened when first read. A large model's are not kept, so that one at a time is in float64."""

    def __init__(self, rounding: Rounding, *, keep: bool) -> None:
        self._rounding = rounding
        self._keep = keep

    def __missing__(self, value: ir.Value) -> Estimate:
        if value.const_value is None:
            raise KeyError(value)
        estimate = self._rounding.constant(value, walk.array_of(value))
        return self.setdefault(value, estimate) if self._keep else estimate


def _as_stored(estimate: Estimate) -> Estimate:
    """Round a result of arithmetic on shapes to its own type, where log(16) / 2.7725887 gives a whole number."""
    limits = estimate.number_format
    if limits is None or limits.dtype.itemsize < 4 or not isinstance(estimate.exact, np.ndarray):
        return estimate
    return replace(estimate, exact=np.asarray(limits.store(estimate.exact), np.float64))
