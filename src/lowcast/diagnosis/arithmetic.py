"""Check whether a backend's wrong result is the right one in another compute type, by emulating each in turn."""

from contextlib import suppress

import numpy as np

from lowcast.diagnosis.case import Failure, Miss
from lowcast.diagnosis.causes import Explanation
from lowcast.runtime.arithmetic.rewrite import input_type
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.oracle.estimate import distance
from lowcast.support.errors import LowcastError
from lowcast.targets import Target
from lowcast.targets.compute import BUILT_IN, EXACT
from lowcast.targets.resolver import ComputeTypeResolver

_NEARLY = 1 / 30  # the share of the error that a different order of summation may leave
_DESCRIPTIONS = {
    "int8-saturating": Explanation("saturation", "16-bit saturation of pairs of uint8 x int8 products"),
    "float16-narrow": Explanation("coarse rounding", "a float16 accumulator"),
}


def explain_by_arithmetic(failure: Failure) -> Explanation | None:
    """If a built-in compute type reproduces the wrong result, name it and a remedy in whole sentences."""
    case, miss = failure.case, failure.symptom
    target = Target("generic")
    input_types = {kind for node in case.nodes if (kind := input_type(node, target))}
    if not isinstance(miss, Miss) or len(input_types) != 1 or miss.got.shape != miss.expected.exact.shape:
        return None
    (inputs,) = input_types
    residues = {}
    for name, compute_type in BUILT_IN.items():
        if compute_type != EXACT and compute_type.takes(inputs):
            with suppress(LowcastError):
                run = Emulator(target, ComputeTypeResolver(target, name)).open(case.model)
                if (emulated := run(case.sample).get(miss.tensor)) is not None:
                    residues[name] = float(distance(emulated, miss.got).mean())
    best = min(residues, key=residues.__getitem__, default=None)
    error = distance(miss.expected.exact, miss.got).mean()
    if best is None or not np.isfinite(error) or residues[best] > error * _NEARLY:
        return None

    cause, what = _DESCRIPTIONS.get(best, Explanation("coarse rounding", f"{best} arithmetic"))
    how_well = "the output" if residues[best] else "the output exactly"
    if cause == "saturation":
        remedy = "Quantise with --target x86-avx2, whose 7-bit weights cannot saturate."
    else:
        remedy = (
            f"Set the backend to full precision, or measure the model with `compare --compute-type {inputs}={best}`."
        )
    return Explanation(cause, f"This is {what}: emulating it reproduces {how_well}. {remedy}")
