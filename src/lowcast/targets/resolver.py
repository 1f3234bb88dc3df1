"""Choose the compute type of one matrix op, and say why."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from lowcast.support.errors import InputError, did_you_mean
from lowcast.targets import Target
from lowcast.targets.compute import INPUT_TYPES, ComputeType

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
    if not isinstance(setting, str | Mapping | None):
        raise InputError(f"A compute type is a name, such as 'tf32', or a dict of them by input type, not {setting!r}.")
    table = _parsed(setting) if isinstance(setting, str) else dict(setting or {})
    for key in table.keys() - set(INPUT_TYPES):
        raise InputError(f"'{key}' is no input type; they are {', '.join(INPUT_TYPES)}.")
    return table


def _parsed(text: str) -> dict[str, str]:
    """TYPE, or INPUT=TYPE,..."""
    return (
        dict(pair.partition("=")[::2] for pair in text.split(",")) if "=" in text else dict.fromkeys(INPUT_TYPES, text)
    )


@dataclass(frozen=True)
class ResolvedComputeType:
    name: str
    type: ComputeType
    why: str


@dataclass(frozen=True)
class ComputeTypeResolver:
    """By priority: the node's own setting, the guard, the argument, the environment, the default."""

    target: Target
    argument: Setting | None = None
    most_exact: bool = False
    """Whether the target's most exact type stands in for its default."""
    warnings: list[str] = field(default_factory=list, compare=False)

    def __post_init__(self) -> None:
        for name in by_input_type(self.argument).values():
            if name not in self.known:
                raise InputError(self._unknown(name))

    @property
    def known(self) -> dict[str, ComputeType]:
        return self.target.known_compute_types

    def offered(self, input_type: str) -> tuple[str, ...]:
        """Empty if the target says nothing of this input type."""
        return self.target.inputs[input_type].compute_types if input_type in self.target.inputs else ()

    def resolve(self, input_type: str, own: str | None = None) -> ResolvedComputeType:
        for setting, why in ((own, "set on the node"), (_guard.get(), "the guard"), (self.argument, "the argument")):
            if name := by_input_type(setting).get(input_type):
                if (obstacle := self._obstacle(name, input_type)) is not None:
                    raise InputError(f"{obstacle} It was asked for by {why.replace('set on ', '')}.")
                return ResolvedComputeType(name, self.known[name], why)
        usable = []
        for variable, name in self._environment(input_type):
            if (obstacle := self._obstacle(name, input_type)) is None:
                usable.append(ResolvedComputeType(name, self.known[name], f"the environment's {variable}"))
            elif (warning := f"{variable} is ignored. {obstacle}") not in self.warnings:
                self.warnings.append(warning)
        if usable:
            return usable[0]
        offered = self.offered(input_type)
        name = "float32" if not offered else offered[-1] if self.most_exact else self.target.inputs[input_type].default
        return ResolvedComputeType(name, self.known[name], DEFAULT)

    def _environment(self, input_type: str) -> Iterator[tuple[str, str]]:
        """The variables that are set, in order. One that serves only other input types gets a warning."""
        if name := _parsed(os.environ.get(VARIABLE, "")).get(input_type):
            yield VARIABLE, name
        own = self.target.inputs[input_type].environment if input_type in self.target.inputs else {}
        yield from ((variable, name) for variable, name in own.items() if variable in os.environ)
        for support in self.target.inputs.values():
            for variable in (each for each in support.environment if each in os.environ and each not in own):
                if (warning := f"{variable} is ignored for {input_type} inputs.") not in self.warnings:
                    self.warnings.append(warning)

    def _obstacle(self, name: str, input_type: str) -> str | None:
        """float32 is always there, as the reference."""
        if name not in self.known:
            return self._unknown(name)
        offered = self.offered(input_type) or [each for each, kind in self.known.items() if kind.takes(input_type)]
        if name in offered or name == "float32":
            return None
        return (
            f"The target {self.target.name} cannot compute {input_type} inputs in {name}; it has {', '.join(offered)}."
        )

    def _unknown(self, name: str) -> str:
        hint = (
            did_you_mean(name, self.known) or f" Give one of {', '.join(self.known)}, or the --target that defines it."
        )
        return f"There is no compute type '{name}'.{hint}"
