"""The pass stage for a user's own pipeline: check that the model is valid and right after each pass.

A pipeline is a list of Python passes, a folder of models that were dumped after each pass, or one of lowcast's plans.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from lowcast.data.archives import natural_order
from lowcast.diagnosis.finding import Fault, Findings, list_nodes
from lowcast.diagnosis.graph_stage import GraphCheck, nodes_between, tolerance_between
from lowcast.evaluate.tolerance import Tolerance, coarsest_ladder
from lowcast.formats.precisions import Ladder
from lowcast.graph import walk
from lowcast.graph.infer import type_name
from lowcast.graph.load import Loaded, ModelSource, as_saved, load
from lowcast.graph.save import checker_complaint
from lowcast.graph.skeleton import skeleton, to_proto
from lowcast.graph.tensors import is_large
from lowcast.graph.walk import name_of
from lowcast.passes.apply import steps
from lowcast.plan import Plan
from lowcast.support import progress
from lowcast.support.errors import InputError, LowcastError, one_line
from lowcast.support.files import PathLike

Pipeline = PathLike | Plan | Callable[..., Any] | Iterable[Callable[..., Any]]
_AnyModel = onnx.ModelProto | ir.Model


class _Pass(NamedTuple):
    name: str
    run: Callable[[], ModelSource]
    """Gives the model after this pass. Passes must be run in order."""


def check_pipeline(check: GraphCheck, source: Loaded, pipeline: Pipeline, asked: Tolerance) -> Findings:
    """Find the first pass that raises, leaves an invalid model, or takes the outputs beyond the tolerance."""
    answers = check.answers_of(source.model, source.label)
    before = source.model
    starts_valid = _checker_complaint(source.files[0] if source.files else before, before) is None
    tolerances: dict[Ladder | None, Tolerance] = {}
    count = 0
    found = Findings()
    for count, (name, run) in enumerate(_passes_of(pipeline, source), 1):
        progress.announce(f"Checking the pass {name}", count)
        try:
            result = run()
        except Exception as error:  # the user's code
            detail = f"The pass raised {type(error).__name__}: {one_line(error)}"
            return Findings((Fault("pass", (), "crash", detail, (name,)),))
        try:
            after = load(result, "its result").model
        except LowcastError as error:
            return _invalid(name, before, str(error))
        complaint = _change_of_signature(before, after)
        if complaint is None and starts_valid:
            complaint = _checker_complaint(result, after)
        if complaint is not None:
            return _invalid(name, before, complaint)

        ladder = coarsest_ladder(after)
        if ladder not in tolerances:
            tolerances[ladder] = asked or tolerance_between(source.model, after, check.samples[0])
        found = check.against(before, after, answers, tolerances[ladder])
        if found.faults:
            return replace(found, faults=tuple(_blamed_on_pass(fault, name, before) for fault in found.faults))
        before = after
    return found + Findings(notes=(f"The model is valid and right after each of the {count} passes.",))


def _passes_of(pipeline: Pipeline, source: Loaded) -> Iterator[_Pass]:
    if isinstance(pipeline, str | os.PathLike) and Path(pipeline).is_dir():
        files = sorted(Path(pipeline).glob("[!.]*.onnx"), key=lambda file: natural_order(file.name))
        if not files:
            raise InputError(f"The folder {pipeline} has no .onnx file. Dump the model there after each pass.")
        yield from (_Pass(file.stem, partial(Path, file)) for file in files)
    elif isinstance(pipeline, Plan | str | os.PathLike):
        plan = pipeline if isinstance(pipeline, Plan) else Plan.load(pipeline)
        yield from (_Pass(name, model.clone) for name, model in steps(source.model, plan))
    else:
        yield from _python_passes(pipeline, source)


def _python_passes(pipeline: Any, source: Loaded) -> Iterator[_Pass]:
    # The passes get the model as it was saved, and not in lowcast's normal form.
    model: _AnyModel = as_saved(source.files[0]) if source.files else to_proto(source.model)

    def advance(transform: Callable[..., Any]) -> _AnyModel:
        nonlocal model
        model = _transformed(model, transform)
        return model

    for transform in _flattened(pipeline):
        yield _Pass(getattr(transform, "__name__", type(transform).__name__), partial(advance, transform))


def _flattened(pipeline: Any) -> Iterator[Callable[..., Any]]:
    if isinstance(pipeline, ir.passes.Sequential):
        pipeline = list(pipeline.passes) * getattr(pipeline, "steps", 1)
    if callable(pipeline):
        yield pipeline() if isinstance(pipeline, type) else pipeline
    elif isinstance(pipeline, Iterable) and not isinstance(pipeline, str):
        for each in pipeline:
            yield from _flattened(each)
    else:
        raise InputError(f"A pass must be a function of a model or an onnx-ir pass, not {pipeline!r}.")


def _transformed(model: _AnyModel, transform: Callable[..., Any]) -> _AnyModel:
    model = _as_ir(model) if _takes_ir(transform) else _as_proto(model)
    returned = transform(model)
    returned = getattr(returned, "model", returned)  # an onnx-ir pass wraps its result
    if isinstance(returned, _AnyModel):  # otherwise it worked in place
        model = returned
    # What counts is the model as it would be saved, but a protobuf would copy all of a large one's weights.
    return model if isinstance(model, ir.Model) and is_large(model) else _as_proto(model)


def _as_ir(model: _AnyModel) -> ir.Model:
    return model if isinstance(model, ir.Model) else ir.from_proto(model)


def _as_proto(model: _AnyModel) -> onnx.ModelProto:
    return ir.to_proto(model) if isinstance(model, ir.Model) else model


def _takes_ir(transform: Callable[..., Any]) -> bool:
    if isinstance(transform, ir.passes.PassBase):
        return True
    try:
        first = next(iter(inspect.signature(transform).parameters.values()))
    except (ValueError, StopIteration):
        return False
    return first.annotation is ir.Model or str(first.annotation).endswith("ir.Model")


def _checker_complaint(raw: ModelSource, loaded: ir.Model) -> str | None:
    """What ONNX's checker objects to. Loading mends some things, so the model is also checked as the pass left it."""
    if isinstance(raw, onnx.ModelProto) and is_large(loaded):
        raw = _as_ir(raw)
    try:
        onnx.checker.check_model(skeleton(raw)[0] if isinstance(raw, ir.Model) else raw)
    except onnx.checker.ValidationError as error:
        return one_line(error)
    return checker_complaint(loaded)


def _change_of_signature(before: ir.Model, after: ir.Model) -> str | None:
    """A sentence on a new input, a lost output, or an output whose new type is not a 16-bit float."""
    if added := set(map(name_of, after.graph.inputs)) - set(map(name_of, before.graph.inputs)):
        return f"The model now takes an input '{min(added)}'."
    types = {value.name: value.dtype for value in after.graph.outputs}
    for value in before.graph.outputs:
        if value.name not in types:
            return f"The output '{value.name}' is gone."
        if types[value.name] not in (value.dtype, ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            return f"The output '{value.name}' is now {type_name(types[value.name])}."
    return None


def _invalid(name: str, before: ir.Model, complaint: str) -> Findings:
    mentioned = tuple(node for node in map(name_of, walk.nodes(before.graph)) if node in complaint)
    return Findings((Fault("pass", mentioned, "invalid model", complaint, (name,)),))


def _blamed_on_pass(fault: Fault, name: str, before: ir.Model) -> Fault:
    """Turn a fault of the graph after a pass into a fault of that pass, with the nodes as they were before it."""
    fault = replace(fault, stage="pass", passes=(name,), before=(), after=fault.before)
    reproducer = fault._reproducer
    if reproducer is None:
        return fault
    results = [value for node in before.graph for value in node.outputs if value.name in reproducer.expected]
    nodes = nodes_between(before, reproducer.inputs, results)
    return replace(fault, nodes=tuple(map(name_of, nodes)), before=list_nodes(nodes)) if nodes else fault
