"""What a front end asks of a lowering."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from lowcast.evaluate.tolerance import Tolerance
from lowcast.formats.precisions import LADDERS, Precision, half_ladders
from lowcast.graph.save import stored_bytes
from lowcast.lowering.last_word import Runtime
from lowcast.lowering.pins import Pins
from lowcast.runtime.emulator import Emulator
from lowcast.support.errors import InputError, did_you_mean
from lowcast.targets import Target
from lowcast.targets.scheme import Scheme

CALIBRATION_METHODS = ("mse", "minmax", "percentile", "kl")
STEPS = (
    "smoothing",
    "feedback",
    "bias-correction",
    "refinement",
    "splitting",
    "scale-search",
    "refitting",
    "vocabulary-cut",
)


@dataclass(frozen=True)
class Recipe:
    """Which methods a quantisation may use."""

    calibration: str | None = None
    """One of `CALIBRATION_METHODS`, or None for the usual one."""
    skipped: frozenset[str] = frozenset()
    """Some of `STEPS`."""
    folds_batch_norms: bool = True
    finer_inputs: frozenset[str] = frozenset()
    """The layers whose inputs will be split or have 16 bits, so that their smoothing need only suit the weights."""
    smooths_with_wide_ops: bool = False
    """Whether smoothing may add Muls in 16-bit integers, on a target that has no floats for them."""

    @property
    def method(self) -> str:
        return self.calibration or "mse"

    def uses(self, step: str) -> bool:
        assert step in STEPS
        return step not in self.skipped


@dataclass(frozen=True)
class Request:
    ladder: str
    """What `--precision` names."""
    emulator: Emulator
    """It holds the target, and the user's compute types."""
    tolerance: Tolerance
    pins: Pins = field(default_factory=Pins)
    recipe: Recipe = field(default_factory=Recipe)
    rest: str | None = None
    """The 16-bit float for what a quantised model leaves in float."""
    lower_io: bool = False
    widen: bool = True
    """Whether to search. If not, the first plan is only measured."""
    max_megabytes: float | None = None
    """With a budget, the search looks for the best plan within it, and not for the cheapest that passes."""
    size_of: Callable[[ir.Model], int] = stored_bytes
    """The bytes that a lowered model would take in its files, which the budget bounds."""
    runtime: Runtime | None = None
    """The real backend in which the result must pass too."""
    why_no_runtime: str = ""
    """A sentence for the report, if the target names a backend that is not installed."""
    second_target: Target | None = None
    """The target to lower for instead, if the runtime objects to a quantised result for the first."""
    source_file: Path | None = None
    """The user's own file, which the prepared model is checked against."""

    @property
    def target(self) -> Target:
        return self.emulator.target

    @property
    def scheme(self) -> Scheme:
        """How the model is to be quantised. Among 16-bit floats, scales are stored in those and not in bytes."""
        scheme = self.target.quantisation
        return replace(scheme, blocks=replace(scheme.blocks, byte_scales=False)) if self.rest else scheme

    @property
    def precision(self) -> Precision:
        """The precision that every node starts in."""
        return self.target.quantisation.adapt(LADDERS[self.ladder].start)

    @property
    def half_ladder(self) -> str | None:
        """The 16-bit float that the result is to have, if any."""
        return self.rest if self.precision.is_quantised else self.ladder

    def for_generation(self) -> "Request":
        """The same request for a model that generates. One that names a way to calibrate wants static ranges."""
        ladder = self.target.ladder_for_generation(self.ladder)
        if ladder == self.ladder or self.recipe.calibration is not None:
            return self
        return replace(self, ladder=ladder, second_target=None)

    def for_second_target(self) -> "Request":
        assert self.second_target is not None
        return replace(self.for_target(self.second_target), second_target=None)

    def for_target(self, target: Target) -> "Request":
        resolver = self.emulator.resolver and replace(self.emulator.resolver, target=target)
        return replace(self, emulator=Emulator(target, resolver))


def check_request(request: Request) -> None:
    """Refuse options that the target lacks, or that have no meaning for the precision."""
    ladder, target, recipe = request.ladder, request.target, request.recipe
    if ladder not in target.precisions:
        raise InputError(f"The target {target.name} has no {ladder}; it offers {', '.join(target.precisions)}.")
    if not request.precision.is_quantised and (request.rest or recipe.calibration or recipe.skipped):
        raise InputError(f"--rest, --calibration and --skip are for quantised models, not {ladder}. Leave them out.")
    if request.lower_io and request.half_ladder is None:
        raise InputError("--lower-io gives inputs and outputs a 16-bit float type, so it needs --rest fp16 here.")
    if request.rest is not None:
        halves = [name for name in half_ladders() if name in target.precisions]
        if not halves:
            raise InputError(f"The target {target.name} has no 16-bit floats for --rest. Leave it out.")
        _check_word("--rest", request.rest, halves)
    if request.max_megabytes is not None and not 0 < request.max_megabytes < math.inf:
        raise InputError(f"--max-megabytes must be a size above 0, not {request.max_megabytes:g}.")
    for step in sorted(recipe.skipped):
        _check_word("--skip", step, STEPS)
    if recipe.calibration is not None:
        _check_word("--calibration", recipe.calibration, CALIBRATION_METHODS)
        if not request.precision.clips_activations:
            raise InputError(f"--calibration chooses where to clip, and {ladder} has no need to clip. Leave it out.")


def _check_word(option: str, word: str, known: Sequence[str]) -> None:
    if word not in known:
        raise InputError(f"Give {option} as one of {', '.join(known)}.{did_you_mean(word, known)}")
