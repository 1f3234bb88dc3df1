"""Whether a backend's wrong result is just another compute type's right one."""

from contextlib import suppress

import numpy as np

from lowcast.diagnosis.trials import Failure, Miss
from lowcast.runtime.arithmetic.rewrite import input_type
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.oracle.estimate import distance
from lowcast.support.errors import LowcastError
from lowcast.targets import Target
from lowcast.targets.compute import BUILT_IN, EXACT
from lowcast.targets.resolver import ComputeTypeResolver

_NEARLY = 1 / 30  # of the error, that a different order of summation may leave
_DESCRIPTIONS = {
    "int8-saturating": ("saturation", "16-bit saturation of pairs of uint8 x int8 products"),
    "float16-narrow": ("coarse rounding", "a float16 accumulator"),
}


def explain_by_arithmetic(failure: Failure) -> tuple[str, str] | None:
    """The cause, and sentences that name the arithmetic and the remedy."""
    case, miss, target = failure.case, failure.symptom, Target("generic")
    kinds = {kind for node in case.nodes if (kind := input_type(node, target))}
    if not isinstance(miss, Miss) or len(kinds) != 1 or miss.got.shape != miss.expected.exact.shape:
        return None
    kind, error = kinds.pop(), distance(miss.expected.exact, miss.got).mean()
    residues = {}
    for name, unit in BUILT_IN.items():
        if unit != EXACT and unit.takes(kind):
            with suppress(LowcastError):
                emulated = Emulator(target, ComputeTypeResolver(target, name)).open(case.model)(case.sample)[
                    miss.tensor
                ]
                residues[name] = float(distance(emulated, miss.got).mean())
    best = min(residues, key=residues.__getitem__, default=None)
    if best is None or not np.isfinite(error) or residues[best] > error * _NEARLY:
        return None
    cause, what = _DESCRIPTIONS.get(best, ("coarse rounding", f"{best} arithmetic"))
    remedy = (
        "Quantise with --target x86-avx2, whose 7-bit weights cannot saturate."
        if cause == "saturation"
        else f"Set the backend to full precision, or measure the model with `compare --compute-type {kind}={best}`."
    )
    return cause, f"This is {what}: emulating it reproduces the output{'' if residues[best] else ' exactly'}. {remedy}"
