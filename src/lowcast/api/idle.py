"""Notes on names and settings that match nothing in the model, or that have no effect on it.

None is an error, since a target or a script may serve many models. But a misspelt name must not pass in silence.
"""

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.schemas import standard_op_types
from lowcast.runtime.arithmetic.rewrite import input_type
from lowcast.runtime.emulator import Emulator
from lowcast.support.errors import did_you_mean
from lowcast.targets import Target, built_in_names
from lowcast.targets.compute import INPUT_TYPES
from lowcast.targets.resolver import Setting, by_input_type, misspelt_in_environment


def idle_settings(emulator: Emulator, model: ir.Model) -> list[str]:
    notes = _unknown_ops(emulator.target, model) + misspelt_in_environment()
    if emulator.resolver is not None and emulator.resolver.argument:
        notes += _idle_compute_types(emulator.resolver.argument, emulator.target, model)
    return notes


def _unknown_ops(target: Target, model: ir.Model) -> list[str]:
    """A standard op that the model lacks gets no note, since a target describes the hardware and not one model."""
    listed = dict.fromkeys(target.float32_ops, "float32_ops")
    if target.name not in built_in_names():  # whose lists may be ahead of the installed ONNX
        listed |= {name: "missing_kernels" for name in sorted(target.missing_kernels.ops) if "." not in name}
    if not listed:
        return []
    known = standard_op_types() | {node.op_type for node in walk.nodes(model.graph)}
    return [
        f"The target {target.name} lists '{name}' in {key}, but neither ONNX nor the model has that op, "
        f"so it has no effect.{did_you_mean(name, known)}"
        for name, key in listed.items()
        if name not in known
    ]


def _idle_compute_types(setting: Setting, target: Target, model: ir.Model) -> list[str]:
    present = {input_type(node, target) for node in walk.nodes(model.graph)} & set(INPUT_TYPES)
    if not present:
        return ["The model has no matrix op that takes a compute type, so --compute-type has no effect."]
    if isinstance(setting, str) and "=" not in setting:  # it is meant for whichever types there are
        return []
    return [
        f"No matrix op has {kind} inputs, so the compute type {name} for those has no effect. "
        f"The model's have {', '.join(sorted(filter(None, present)))}."
        for kind, name in by_input_type(setting).items()
        if kind not in present
    ]
