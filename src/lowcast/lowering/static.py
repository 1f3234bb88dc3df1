"""Decide the fixed shapes for a target that needs them, and work out the tensors that then never change."""

from dataclasses import replace

import onnx_ir as ir

from lowcast.data.samples import made_up_sample
from lowcast.evaluate.evaluator import Evaluator
from lowcast.graph import walk
from lowcast.graph.ops import QUANTISERS, RANDOM, SHAPE_ONLY, op
from lowcast.graph.walk import name_of
from lowcast.passes.propagate import Fact, propagate
from lowcast.passes.static import make_static
from lowcast.plan import Constant, Plan, Shape
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.observer import Observer
from lowcast.runtime.workload import first_call
from lowcast.support.errors import InputError


def with_static_shapes(plan: Plan, tidied: ir.Model, emulator: Emulator, evaluator: Evaluator | None) -> Plan:
    """Return the plan with `shapes` and `constants`. Sizes that the model leaves open are taken from the samples."""
    model = tidied.clone()
    inputs = [value for value in model.graph.inputs if _is_open(value)]
    shapes = {name_of(value): _sampled_shape(value, emulator.target.name, evaluator) for value in inputs}
    make_static(model, shapes, {})
    facts = propagate(model)
    for value in filter(_is_open, model.graph.outputs):
        sizes = facts[value].shape
        if sizes is not None and None not in sizes:
            shapes[name_of(value)] = Shape(tuple(size or 0 for size in sizes), "it follows from the inputs' shapes")
    names = [name_of(value) for value in _last_fixed_results(model.graph, facts)]
    if not names:
        return replace(plan, shapes=shapes)
    sample = made_up_sample(model, 1) if evaluator is None else first_call(evaluator.workload)
    tensors = Observer(model, emulator, names, outputs=False).observe(sample).tensors
    return replace(plan, shapes=shapes, constants={name: Constant(tensors[name]) for name in names})


def fixed_inputs_notes(plan: Plan, source: ir.Model, target: str) -> list[str]:
    """Say which inputs have lost their open sizes, if any has."""
    inputs = [name for name in map(name_of, source.graph.inputs) if name in plan.shapes]
    if not inputs:
        return []
    listed = ", ".join(f"'{name}' {list(plan.shapes[name].sizes)}" for name in inputs)
    return [f"The target {target} needs fixed shapes, so the result takes only those of the samples: {listed}."]


def _is_open(value: ir.Value) -> bool:
    return value.shape is None or not value.shape.is_static()


def _sampled_shape(value: ir.Value, target: str, evaluator: Evaluator | None) -> Shape:
    problem = f"The target {target} needs fixed shapes, and the input '{value.name}' has open sizes"
    if evaluator is None:
        raise InputError(f"{problem}. Give --data with samples of one shape, or export the model with fixed ones.")
    calls = (call for index in range(len(evaluator)) for call in evaluator.workload.calls(index))
    first, *others = dict.fromkeys(call[name_of(value)].shape for call in calls)
    if others:
        raise InputError(
            f"{problem}, which differ among the samples: {list(first)} and {list(others[0])}. "
            "Pad or cut the samples to the shape that the model will run with."
        )
    return Shape(first, "every sample has it")


def _last_fixed_results(graph: ir.Graph, facts: dict[ir.Value, Fact]) -> list[ir.Value]:
    """The results that are the same on every run, and are read by a node whose own results are not.

    A shape that depends on the data, as after NonZero, is not fixed. Quantised weights stay behind their Q/DQ nodes.
    """
    fixed = set(graph.initializers.values())
    folded = []
    for node in graph:
        if op(node) in SHAPE_ONLY:
            is_fixed = facts[node.outputs[0]].contents is not None
        else:
            may_fold = not node.domain and op(node) not in RANDOM | QUANTISERS and not walk.subgraphs(node)
            is_fixed = may_fold and fixed.issuperset(walk.inputs_of(node))
        gives_inner_tensors = all(
            isinstance(value.type, ir.TensorType) and not value.is_graph_output() for value in walk.outputs_of(node)
        )
        if is_fixed and gives_inner_tensors:
            fixed.update(node.outputs)
            folded.append(node)
    gone = set(folded)
    return [value for node in folded for value in node.outputs if any(use.node not in gone for use in value.uses())]
