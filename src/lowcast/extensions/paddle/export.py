"""A Paddle model as float32 ONNX, with Paddle standing by to say what it should compute."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from lowcast.extensions.paddle.graph import name_after_ops, restore_scalars, with_end_types
from lowcast.extensions.paddle.interpreter import Interpreter, StepError
from lowcast.extensions.paddle.layer import HALVES, is_layer, trace
from lowcast.extensions.paddle.options import Listed, PaddleOptions, resolve_lists
from lowcast.extensions.paddle.saved import Saved, locate, names_paddle
from lowcast.graph import walk
from lowcast.graph.load import Loaded, load
from lowcast.plan import Plan, half_part
from lowcast.support import progress
from lowcast.support.errors import InputError, RunError


@dataclass(frozen=True)
class Export:
    source: Loaded
    """What is lowered: `float32`, with inputs and outputs in their saved types if those are kept."""
    float32: ir.Model
    listed: Listed
    interpreter: Interpreter


def export_if_paddle(model: Any, options: PaddleOptions, *, lower_io: bool, plan: Plan | None) -> Export | None:
    """None for an ONNX model."""
    if not is_layer(model) and not names_paddle(model):
        options.refuse()
        return None
    if not is_layer(model) and options.input_spec is not None:
        raise InputError("input_spec is for a live layer, and a saved program has its own inputs. Leave it out.")
    label = type(model).__name__ if is_layer(model) else str(model)
    progress.announce(f"Exporting {label}")
    saved = None if is_layer(model) else locate(Path(model))
    interpreter = Interpreter(options.paddle_python)
    if saved is None:
        traced = trace(model, options.input_spec, interpreter.folder / "layer")
        facts, loaded = _export(traced.saved, label, options, interpreter)
        graph, files = loaded.model.graph, []
        types = traced.types([*map(walk.name_of, graph.inputs)], [*map(walk.name_of, graph.outputs)])
        facts |= {"types": types, "widened": facts["widened"] or traced.widened}
    else:
        facts, loaded = _export(saved, label, options, interpreter)
        files = [saved.program, *map(Path, facts["files"])]

    owners = name_after_ops(loaded.model, facts["producers"])
    restore_scalars(loaded.model)
    listed = resolve_lists(options, loaded.model, owners, facts["kernels"], facts["known"])
    lower_io = lower_io or (plan is not None and half_part(plan).lower_io)
    ends = {} if lower_io or options.keep_io_types is False else facts["types"]
    notes = [f"Exported by {facts['versions']}.", *loaded.notes, *listed.notes]
    if facts["widened"]:
        notes.append(f"{label} has 16-bit floats. They were widened to float32, and each precision was chosen afresh.")
    if options.keep_io_types is False and not lower_io:
        notes.append("Inputs and outputs are float32, like all that a quantised model leaves in float without --rest.")
    if narrow := [name for name, dtype in ends.items() if dtype in HALVES]:
        notes.append(
            f"These inputs and outputs have 16 bits, as saved or as a layer's weights suggest: {', '.join(narrow)}."
        )
    source = replace(
        loaded,
        model=with_end_types(loaded.model, ends),
        label=label,
        files=tuple(files),
        size=sum(file.stat().st_size for file in files) or loaded.size,
        notes=tuple(notes),
    )
    return Export(source, loaded.model, listed, interpreter)


def _export(
    saved: Saved, label: str, options: PaddleOptions, interpreter: Interpreter
) -> tuple[dict[str, Any], Loaded]:
    try:
        facts = interpreter.call(
            "export",
            program=str(saved.program.absolute()),
            parameters=saved.parameters and str(saved.parameters.absolute()),
            listed=[name for names in options.lists.values() for name in names],
        )
    except StepError as error:
        if error.stage == "program":
            raise InputError(
                f"Paddle cannot read the program of {label}: {error} Copy it again, or save it with Paddle 3."
            ) from error
        if error.stage == "parameters":
            remedy = "Copy the parameters that were saved with this program."
            raise InputError(f"Paddle cannot read the parameters of {label}: {error} {remedy}") from error
        if "unsupported operators" in str(error) and (ops := (interpreter.folder / "unsupported").read_text()):
            remedy = "Express that with other ops, or leave it out of the saved model."
            raise RunError(f"paddle2onnx cannot export {label}: it has no converter for {ops}. {remedy}") from error
        raise RunError(f"paddle2onnx cannot export {label}: {error}") from error
    path = interpreter.folder / "float32.onnx"
    try:
        return facts, load(path, trust_types=False)
    except InputError as error:
        said = str(error).replace(str(path), f"Its export of {label}").partition(" If a converter")[0]
        raise RunError(f"paddle2onnx is at fault. {said}") from error
