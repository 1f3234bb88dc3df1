"""The pass stage for a user's own pipeline: check validity and numbers after each pass."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from lowcast.data.archives import natural_order
from lowcast.diagnosis.finding import Fault, spell_nodes
from lowcast.diagnosis.graph import GraphCheck, segment, tolerance_between
from lowcast.evaluate.evaluator import Evaluator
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
from lowcast.runtime.workload import SingleCall
from lowcast.support import progress
from lowcast.support.errors import InputError, LowcastError, one_line
from lowcast.support.files import PathLike

Pipeline = PathLike | Plan | Callable[..., Any] | Iterable[Callable[..., Any]]
Stage = tuple[str, Callable[[], ModelSource]]
"""A pass's name, and a call that runs it. Stages are called in order."""
_Held = onnx.ModelProto | ir.Model


def stages_of(pipeline: Pipeline, source: Loaded) -> Iterator[Stage]:
    if isinstance(pipeline, str | os.PathLike) and Path(pipeline).is_dir():
        files = sorted(Path(pipeline).glob("[!.]*.onnx"), key=lambda file: natural_order(file.name))
        if not files:
            raise InputError(f"The folder {pipeline} has no .onnx file. Dump the model there after each pass.")
        yield from ((file.stem, partial(Path, file)) for file in files)
    elif isinstance(pipeline, Plan | str | os.PathLike):
        plan = pipeline if isinstance(pipeline, Plan) else Plan.load(pipeline)
        yield from ((name, model.clone) for name, model in steps(source.model, plan))
    else:
        # The passes get the model as it was saved, not in lowcast's normal form.
        state = [as_saved(source.files[0]) if source.files else to_proto(source.model)]
        for each in _flat(pipeline):
            yield getattr(each, "__name__", type(each).__name__), partial(_apply, each, state)


def _flat(pipeline: Any) -> Iterator[Callable[..., Any]]:
    if isinstance(pipeline, ir.passes.Sequential):
        pipeline = list(pipeline.passes) * getattr(pipeline, "steps", 1)
    if callable(pipeline):
        yield pipeline() if isinstance(pipeline, type) else pipeline
    elif isinstance(pipeline, Iterable) and not isinstance(pipeline, str):
        for each in pipeline:
            yield from _flat(each)
    else:
        raise InputError(f"A pass must be a function of a model or an onnx-ir pass, not {pipeline!r}.")


def _apply(transform: Callable[..., Any], state: list[_Held]) -> _Held:
    model = _as_ir(state[0]) if _takes_ir(transform) else _as_proto(state[0])
    result = transform(model)
    result = getattr(result, "model", result)
    result = result if isinstance(result, _Held) else model  # it worked in place
    # What counts is the model as it would be saved, but a protobuf would copy all of a large one's weights.
    state[0] = result if isinstance(result, ir.Model) and is_large(result) else _as_proto(result)
    return state[0]


def _as_ir(model: _Held) -> ir.Model:
    return model if isinstance(model, ir.Model) else ir.from_proto(model)


def _as_proto(model: _Held) -> onnx.ModelProto:
    return ir.to_proto(model) if isinstance(model, ir.Model) else model


def _takes_ir(transform: Callable[..., Any]) -> bool:
    if isinstance(transform, ir.passes.PassBase):
        return True
    try:
        first = next(iter(inspect.signature(transform).parameters.values()))
    except (ValueError, StopIteration):
        return False
    return first.annotation is ir.Model or str(first.annotation).endswith("ir.Model")


def first_bad_pass(source: Loaded, pipeline: Pipeline, check: GraphCheck, asked: Tolerance) -> Fault | None:
    evaluator = Evaluator.against(check.emulator.open(source.model), source.label, SingleCall(check.samples))
    before, checked, tolerances = source.model, 0, dict[Ladder | None, Tolerance]()
    strict = _complaint(source.files[0] if source.files else before, before) is None
    for checked, (name, run) in enumerate(stages_of(pipeline, source), 1):
        progress.announce(f"Checking the pass {name}", checked)
        try:
            result = run()
        except Exception as error:  # the user's code
            return Fault("pass", (), "crash", f"The pass raised {type(error).__name__}: {one_line(error)}", (name,))
        try:
            after = load(result, "its result").model
            complaint = _changed_signature(before, after) or (_complaint(result, after) if strict else None)
        except LowcastError as error:
            complaint = str(error)
        if complaint is not None:
            named = [name_of(node) for node in walk.nodes(before.graph) if name_of(node) in complaint]
            return Fault("pass", tuple(named), "invalid model", complaint, (name,))
        if (ladder := coarsest_ladder(after)) not in tolerances:
            tolerances[ladder] = asked or tolerance_between(source.model, after, check.samples[0])
        if (fault := check.against(before, after, evaluator, tolerances[ladder])) is not None:
            return _as_pass(fault, name, before)
        before = after
    check.notes.append(f"The model is valid and right after each of the {checked} passes.")
    return None


def _complaint(raw: ModelSource, loaded: ir.Model) -> str | None:
    """Loading mends some things, such as the order of nodes, so the model is also checked as the pass left it."""
    if isinstance(raw, onnx.ModelProto) and is_large(loaded):
        raw = _as_ir(raw)
    try:
        onnx.checker.check_model(skeleton(raw)[0] if isinstance(raw, ir.Model) else raw)
    except onnx.checker.ValidationError as error:
        return one_line(error)
    return checker_complaint(loaded)


def _changed_signature(before: ir.Model, after: ir.Model) -> str | None:
    for name in sorted({name_of(v) for v in after.graph.inputs} - {name_of(v) for v in before.graph.inputs}):
        return f"The model now takes an input '{name}'."
    types = {value.name: value.dtype for value in after.graph.outputs}
    for value in before.graph.outputs:
        if value.name not in types:
            return f"The output '{value.name}' is gone."
        if (dtype := types[value.name]) != value.dtype and dtype not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            return f"The output '{value.name}' is now {type_name(dtype)}."
    return None


def _as_pass(fault: Fault, name: str, before: ir.Model) -> Fault:
    """Blame the nodes as they were before the pass."""
    fault = replace(fault, stage="pass", passes=(name,), before=(), after=fault.before)
    if (reproducer := fault._reproducer) is None:
        return fault
    outputs = [value for node in before.graph for value in node.outputs if value.name in reproducer.expected]
    nodes = segment(before, outputs, reproducer.inputs)
    return replace(fault, nodes=tuple(map(name_of, nodes)), before=spell_nodes(nodes)) if nodes else fault
