"""Choose the compute type of one matrix op, and say why.

A choice that was asked for, and that the target cannot honour, is an error. An environment variable may be meant for
another program, so one that cannot be honoured is passed over with a warning.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from lowcast.support.errors import InputError, did_you_mean
from lowcast.targets import Target
from lowcast.targets.compute import INPUT_TYPES, INTEGER_INPUT, REFERENCE, ComputeType

VARIABLE = "LOWCAST_COMPUTE_TYPE"
DEFAULT = "the target's default"

Setting = str | Mapping[str, str]
"""One compute type for every input, or one for each type of input."""

_guard: ContextVar[dict[str, str] | None] = ContextVar("compute_type", default=None)


@contextmanager
def compute_type(setting: Setting) -> Iterator[None]:
    """Within the block, in this thread or task alone, matrix ops compute in this type unless a node has its own."""
    token = _guard.set(by_input_type(_guard.get()) | by_input_type(setting))
    try:
        yield
    finally:
        _guard.reset(token)


def by_input_type(setting: Setting | None) -> dict[str, str]:
    """Check a setting, and return the name of the compute type that it gives each type of input."""
    if not isinstance(setting, str | Mapping | None):
        raise InputError(f"A compute type is a name, such as 'tf32', or a dict of them by input type, not {setting!r}.")
    table = _parsed(setting) if isinstance(setting, str) else dict(setting or {})
    for key in table:
        if key not in INPUT_TYPES:
            raise InputError(
                f"'{key}' is no input type; they are {', '.join(INPUT_TYPES)}.{did_you_mean(key, INPUT_TYPES)}"
            )
    return table


def misspelt_in_environment() -> list[str]:
    """Return a warning for each key in lowcast's own variable that is no input type."""
    return [
        f"{VARIABLE} is ignored for '{key}', which is no input type.{did_you_mean(key, INPUT_TYPES)}"
        for key in _parsed(os.environ.get(VARIABLE, ""))
        if key not in INPUT_TYPES
    ]


def _parsed(text: str) -> dict[str, str]:
    """Read "TYPE", which serves every input, or "INPUT=TYPE,INPUT=TYPE"."""
    if "=" not in text:
        return dict.fromkeys(INPUT_TYPES, text)
    table = {}
    for pair in text.split(","):
        input_type, _, name = pair.partition("=")
        table[input_type] = name
    return table


def _is_on(switch: str, environment: Mapping[str, str]) -> bool:
    """Whether the variable "NAME" is set at all, or the variable in "NAME=VALUE" has that value."""
    name, has_value, value = switch.partition("=")
    return environment.get(name) == value if has_value else name in environment


@dataclass(frozen=True)
class ResolvedComputeType:
    name: str
    type: ComputeType
    why: str
    warnings: tuple[str, ...] = ()
    """One for each environment variable that was passed over."""


@dataclass(frozen=True)
class _Surroundings:
    """What a thread or a process brings to the choice."""

    guard: Mapping[str, str]
    environment: Mapping[str, str]


@dataclass(frozen=True)
class ComputeTypeResolver:
    """Takes the first that is set of: the node's own type, the guard, the argument, the environment, the default."""

    target: Target
    argument: Setting | None = None
    most_exact: bool = False
    """Whether the target's most exact type stands in for its default."""
    captured: _Surroundings | None = None
    """If set, it stands in for the guard and the environment of whoever asks."""

    def __post_init__(self) -> None:
        for name in by_input_type(self.argument).values():
            if name not in self.known:
                raise InputError(self._unknown(name))

    @property
    def known(self) -> dict[str, ComputeType]:
        return self.target.known_compute_types

    def for_op(self, op_type: str) -> "ComputeTypeResolver":
        """Return the resolver for nodes of this op type, for which the target may offer other compute types."""
        if op_type not in self.target.op_inputs:
            return self
        inputs = {**self.target.inputs, **self.target.op_inputs[op_type]}
        return replace(self, target=replace(self.target, inputs=inputs))

    def settled(self) -> "ComputeTypeResolver":
        """Return one that chooses in any thread or process as this one does here."""
        return replace(self, captured=self._surroundings())

    def for_half_floats(self) -> "ComputeTypeResolver":
        """Return a settled one that leaves ops exact unless their inputs are 16-bit floats."""
        here = self._surroundings()
        guard = {**here.guard, "float32": REFERENCE, INTEGER_INPUT: REFERENCE}
        return replace(self, captured=replace(here, guard=guard))

    def offered(self, input_type: str) -> tuple[str, ...]:
        """Return the target's compute types for this input type, cheapest first, or none if it says nothing of it."""
        return self.target.inputs[input_type].compute_types if input_type in self.target.inputs else ()

    def resolve(self, input_type: str, own: str | None = None) -> ResolvedComputeType:
        """Choose for an op with this type of input, given the compute type that is set on its node, if any."""
        settings = {"the node": own, "the guard": self._surroundings().guard, "the argument": self.argument}
        for source, setting in settings.items():
            if name := by_input_type(setting).get(input_type):
                if (obstacle := self._obstacle(name, input_type)) is not None:
                    raise InputError(f"{obstacle} It was asked for by {source}.")
                why = "set on the node" if source == "the node" else source
                return ResolvedComputeType(name, self.known[name], why)
        return self._from_environment(input_type)

    def _surroundings(self) -> _Surroundings:
        if self.captured is not None:
            return self.captured
        tables = [self.target.inputs, *self.target.op_inputs.values()]
        switches = [switch for table in tables for support in table.values() for switch in support.environment]
        names = [VARIABLE, *(switch.partition("=")[0] for switch in switches)]
        return _Surroundings(_guard.get() or {}, {name: os.environ[name] for name in names if name in os.environ})

    def _from_environment(self, input_type: str) -> ResolvedComputeType:
        """Follow the first variable that can be honoured, or else the default, with a warning for each that cannot."""
        environment = self._surroundings().environment
        asked = self._variables_for(input_type, environment)
        usable = []
        warnings = []
        for variable, name in asked.items():
            if (obstacle := self._obstacle(name, input_type)) is None:
                usable.append(variable)
            else:
                warnings.append(f"{variable} is ignored. {obstacle}")
        every_variable = dict.fromkeys(each for support in self.target.inputs.values() for each in support.environment)
        for variable in every_variable:
            if _is_on(variable, environment) and variable not in asked:
                warnings.append(f"{variable} is ignored for {input_type} inputs.")
        name = asked[usable[0]] if usable else self._default(input_type)
        why = f"the environment's {usable[0]}" if usable else DEFAULT
        return ResolvedComputeType(name, self.known[name], why, tuple(warnings))

    def _variables_for(self, input_type: str, environment: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that are set for this input type, by priority, each with the type that it asks for."""
        asked = {}
        if name := _parsed(environment.get(VARIABLE, "")).get(input_type):
            asked[VARIABLE] = name
        if input_type in self.target.inputs:
            targets_own = self.target.inputs[input_type].environment
            asked |= {variable: name for variable, name in targets_own.items() if _is_on(variable, environment)}
        return asked

    def _default(self, input_type: str) -> str:
        offered = self.offered(input_type)
        if not offered:
            return REFERENCE
        return offered[-1] if self.most_exact else self.target.inputs[input_type].default

    def _obstacle(self, name: str, input_type: str) -> str | None:
        """Say why the target cannot compute this type of input in that compute type, or return None if it can."""
        if name not in self.known:
            return self._unknown(name)
        offered = self.offered(input_type) or [each for each, kind in self.known.items() if kind.takes(input_type)]
        if name in offered or name == REFERENCE:
            return None
        return (
            f"The target {self.target.name} cannot compute {input_type} inputs in {name}; it has {', '.join(offered)}."
        )

    def _unknown(self, name: str) -> str:
        hint = (
            did_you_mean(name, self.known) or f" Give one of {', '.join(self.known)}, or the --target that defines it."
        )
        return f"There is no compute type '{name}'.{hint}"
