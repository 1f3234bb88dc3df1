"""Generate one group's kernel and verify it on the CPU, trying other ways until one is right."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from lowcast.extensions.plugins import projects
from lowcast.extensions.plugins.expand import expanded
from lowcast.extensions.plugins.groups import SETTINGS, Group
from lowcast.extensions.plugins.observe import Runs, Shapes, guesses
from lowcast.extensions.plugins.spec import Kernel, Port, Spec, UnsupportedError
from lowcast.extensions.plugins.toolchain import Toolchain
from lowcast.extensions.plugins.trials import Trial, trials_for
from lowcast.graph import walk
from lowcast.graph.infer import type_name
from lowcast.graph.ops import CONTROL_FLOW, RANDOM, op
from lowcast.support import progress
from lowcast.support.errors import InputError

_MOST_PORTS, _MOST_AXES = 32, 8  # as in runtime.h


@dataclass(frozen=True)
class Made:
    spec: Spec
    kernel: Kernel
    trials: list[Trial]


@dataclass
class Workshop:
    folder: Path
    tools: Toolchain
    _outcomes: dict[tuple[str, str], Made | UnsupportedError] = field(default_factory=dict)

    def make(self, model: ir.Model, group: Group, runs: Runs, name: str | None) -> Made:
        """Raises UnsupportedError. A group like an earlier one gets the same plugin."""
        _check(group)
        alone, errors = group.alone(model), []
        for shapes in guesses(group, runs):
            spec = _spec(alone, group, shapes)
            key = name or f"Lowcast{''.join(node.op_type for node in group.nodes[:3])}_{spec.digest[:6]}", spec.digest
            if key not in self._outcomes:
                self._outcomes[key] = self._first_right(key[0], spec, shapes)
            if isinstance(outcome := self._outcomes[key], Made):
                return outcome
            errors.append(outcome)
        raise errors[-1]

    def _first_right(self, name: str, spec: Spec, shapes: Shapes) -> Made | UnsupportedError:
        from lowcast.extensions.plugins.generate.kernels import generate

        progress.announce(f"Generating {name}")
        errors, trials = [], None
        for model in _spellings(spec):
            try:
                kernel = generate(name, spec, model)
                trials = trials or trials_for(spec, shapes)
                if shapes.guessed and len({trial.batch for trial in trials} - {None}) < 2:
                    raise UnsupportedError("the ops take no other batch size")
                self._verify(kernel, trials)
                return Made(spec, kernel, trials)
            except UnsupportedError as error:
                errors.append(error)
        return errors[0]

    def _verify(self, kernel: Kernel, trials: list[Trial]) -> None:
        progress.announce(f"Verifying {kernel.name}")
        projects.write_project(self.folder, [kernel], projects.CPU_CHECK)
        if (complaint := projects.CPU_CHECK.build(self.folder, self.tools)) is not None:
            raise UnsupportedError(f"its kernel does not compile: {complaint}")
        files = projects.write_trials(self.folder, kernel.name, trials)
        wrong = projects.failures(self.folder, projects.CPU_CHECK, files)
        for file in files:
            file.unlink()
        if wrong:
            raise UnsupportedError(f"its kernel fails verification: {wrong[kernel.name]}")


def require_tvm() -> None:
    try:
        import lowcast.extensions.plugins.generate.kernels  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"Plugins need Apache TVM ({error}). Install it with: pip install 'lowcast[plugin]'"
        ) from error


def _spellings(spec: Spec) -> Iterator[ir.Model]:
    """TVM's own version of each op, and then ONNX's definition of it in simpler ops."""
    from lowcast.extensions.plugins.generate.importer import is_known

    first = expanded(spec.model, spec.inputs, is_known, every=False)
    yield first
    if len((second := expanded(spec.model, spec.inputs, is_known, every=True)).graph) != len(first.graph):
        yield second


def _check(group: Group) -> None:
    for value in (*group.inputs, *group.outputs):
        dtype = value.dtype.numpy() if isinstance(value.type, ir.TensorType) and value.dtype else None
        if dtype is None or dtype.isbuiltin != 1 or dtype.kind not in "biuf":
            what = type_name(value.dtype) if isinstance(value.type, ir.TensorType) else "no tensor of a known type"
            raise UnsupportedError(f"'{value.name}' is {what}")
    if not 0 < len(group.inputs) <= _MOST_PORTS or len(group.outputs) > _MOST_PORTS:
        raise UnsupportedError(f"a plugin needs 1 to {_MOST_PORTS} inputs that are not small constants")
    for node in group.members:
        if op(node) in CONTROL_FLOW | RANDOM:
            raise UnsupportedError(f"{node.op_type} is {'random' if op(node) in RANDOM else 'control flow'}")
        for value in filter(None, (walk.operand(node, at) for at in SETTINGS.get(op(node), ()))):
            if value in group.inputs:
                raise UnsupportedError(
                    f"'{value.name}' shapes the loops of {node.op_type}, and is known only at run time"
                )


def _spec(model: ir.Model, group: Group, shapes: Shapes) -> Spec:
    if any(len(shape) > _MOST_AXES for shape in shapes.inputs):
        raise UnsupportedError(f"an input has more than {_MOST_AXES} axes")
    inputs, outputs = ([np.dtype(type_name(value.dtype)) for value in side] for side in (group.inputs, group.outputs))
    floats = {dtype for dtype in (*inputs, *outputs) if dtype in (np.float16, np.float32)}
    # Runtimes pick between float32 and float16 by the inputs.
    real = floats & {*inputs} if len(floats) == 1 else set()
    ports = [Port(dtype, is_real=dtype in real) for dtype in (*inputs, *outputs)]
    shaped = (replace(port, shape=shape) for port, shape in zip(ports, shapes.inputs, strict=False))
    return Spec(model, tuple(shaped), tuple(ports[len(inputs) :]))
