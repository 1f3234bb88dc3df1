"""Make one group's plugin: generate its kernel, pick the fastest schedule, and verify it on the CPU.

If that fails, there are two things to fall back on: ONNX's definitions of the ops in place of TVM's versions, and
shapes with fewer open sizes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from lowcast.extensions.plugins.expand import expanded
from lowcast.extensions.plugins.groups import Group, settings_of
from lowcast.extensions.plugins.observe import Runs, Shapes, guesses
from lowcast.extensions.plugins.spec import Kernel, Port, Spec, UnsupportedError
from lowcast.extensions.plugins.toolchain import Toolchain
from lowcast.extensions.plugins.trials import Trial, trials_for
from lowcast.extensions.plugins.verify import best_verified
from lowcast.graph.infer import type_name
from lowcast.graph.ops import CONTROL_FLOW, RANDOM, op
from lowcast.support import progress
from lowcast.support.errors import InputError

_MOST_PORTS, _MOST_AXES = 32, 8  # as in runtime.h


@dataclass(frozen=True)
class Made:
    """A verified kernel, with what it was made from and the trials that it passed."""

    spec: Spec
    kernel: Kernel
    trials: list[Trial]


@dataclass
class Workshop:
    """Makes plugins, and gives a group that is like an earlier one the same plugin."""

    tools: Toolchain
    _outcomes: dict[tuple[str, str], Made | UnsupportedError] = field(default_factory=dict)

    def make(self, model: ir.Model, group: Group, runs: Runs, name: str | None) -> Made:
        """Raises UnsupportedError if the group can have no plugin."""
        _check(group)
        alone = group.alone(model)
        errors = []
        for shapes in guesses(group, runs):
            spec = _spec(alone, group, shapes)
            chosen = name or f"Lowcast{''.join(node.op_type for node in group.nodes[:3])}_{spec.digest[:6]}"
            if (chosen, spec.digest) not in self._outcomes:
                self._outcomes[chosen, spec.digest] = self._first_right(chosen, spec, shapes)
            outcome = self._outcomes[chosen, spec.digest]
            if isinstance(outcome, Made):
                return outcome
            errors.append(outcome)
        raise errors[-1]

    def _first_right(self, name: str, spec: Spec, shapes: Shapes) -> Made | UnsupportedError:
        """The plugin from the first spelling of the ops that passes, or else the error of the first."""
        from lowcast.extensions.plugins.generate.kernels import generate

        progress.announce(f"Generating {name}")
        errors = []
        trials: list[Trial] = []
        for model in _spellings(spec):
            try:
                schedules = generate(name, spec, model)
                trials = trials or trials_for(spec, shapes)
                if shapes.guessed and len({trial.batch for trial in trials} - {None}) < 2:
                    raise UnsupportedError("the ops take no other batch size")
                return Made(spec, best_verified(schedules, trials, self.tools), trials)
            except UnsupportedError as error:
                errors.append(error)
        return errors[0]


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
    second = expanded(spec.model, spec.inputs, is_known, every=True)
    if len(second.graph) != len(first.graph):
        yield second


def _check(group: Group) -> None:
    """Raise UnsupportedError for a group that no kernel could serve."""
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
        for value in settings_of(node):
            if value in group.inputs:
                raise UnsupportedError(
                    f"'{value.name}' shapes the loops of {node.op_type}, and is known only at run time"
                )


def _spec(model: ir.Model, group: Group, shapes: Shapes) -> Spec:
    if any(len(shape) > _MOST_AXES for shape in shapes.inputs):
        raise UnsupportedError(f"an input has more than {_MOST_AXES} axes")
    input_types = [np.dtype(type_name(value.dtype)) for value in group.inputs]
    output_types = [np.dtype(type_name(value.dtype)) for value in group.outputs]
    floats = {dtype for dtype in (*input_types, *output_types) if dtype in (np.float16, np.float32)}
    # Runtimes pick between float32 and float16 by the inputs, so one must be a float, and no port may be the other.
    real = floats & set(input_types) if len(floats) == 1 else set()
    inputs = (Port(dtype, shape, dtype in real) for dtype, shape in zip(input_types, shapes.inputs, strict=True))
    return Spec(model, tuple(inputs), tuple(Port(dtype, is_real=dtype in real) for dtype in output_types))
