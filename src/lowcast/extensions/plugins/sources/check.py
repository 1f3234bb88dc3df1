"""Hold the kernels against the float64 oracle's results. Needs only NumPy.

Usage: python check.py LIBRARY TRIAL.npz ...

Runs each trial in every variant that the library has, and prints one line of JSON for it. A trial that holds a number
of "repeats" is timed as well.

Exit codes: 0 all are right; 1 some are not; 3 there is no GPU.
"""

import ctypes
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_int64),
        ("rank", ctypes.c_int),
        ("dims", ctypes.c_int64 * 8),
    )


def variants(library: Any) -> list[str]:
    """The ways in which the library can run its kernels on this machine, with the fastest last."""
    library.lowcast_variant.restype = ctypes.c_char_p
    names = map(library.lowcast_variant, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def run(library: Any, name: str, half: bool, arrays: Sequence[Any], repeats: int = 0, variant: int = -1) -> float:
    """Fill the outputs, which follow the inputs. With repeats, return the milliseconds that one run takes."""
    tensors = (Tensor * len(arrays))(*(Tensor(each.ctypes.data, each.nbytes, each.ndim, each.shape) for each in arrays))
    milliseconds = ctypes.c_float()
    variant %= len(variants(library))
    library.lowcast_run.restype = ctypes.c_char_p
    if error := library.lowcast_run(name.encode(), variant, half, tensors, repeats, ctypes.byref(milliseconds)):
        raise RuntimeError(error.decode())
    return milliseconds.value


def arrays_of(trial: Any, kind: str) -> list[Any]:
    """A trial has an "input" for each port, and the "low" and "high" right value of each output's elements."""
    return [np.require(trial[key], requirements="C") for key in trial if key.startswith(kind)]


def complaint(library: Any, trial: Any, variant: int) -> str | None:
    """What is wrong with the results of a trial, if anything. A bound of NaN allows any value."""
    lows, highs = arrays_of(trial, "low"), arrays_of(trial, "high")
    outputs = [np.full_like(low, np.nan if low.dtype.kind == "f" else 77) for low in lows]
    try:
        run(library, str(trial["plugin"]), bool(trial["half"]), [*arrays_of(trial, "input"), *outputs], 0, variant)
    except RuntimeError as error:
        return None if trial["may_refuse"] and "cannot run" in str(error) else str(error)
    for index, (got, low, high) in enumerate(zip(outputs, lows, highs, strict=True)):
        wrong = ~((low <= got) & (got <= high)) & (low == low)
        if wrong.any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            return (
                f"{wrong.sum():,} of the {wrong.size:,} elements of output {index} are wrong; "
                f"{list(first)} is {got[first]!s}, and should be {low[first]!s} to {high[first]!s}"
            )
    return None


def outcome(library: Any, trial: Any) -> dict[str, Any]:
    """The line that is printed for a trial."""
    line: dict[str, Any] = {"plugin": str(trial["plugin"]), "trial": str(trial["label"]), "wrong": None}
    for variant, name in enumerate(variants(library)):
        if (wrong := complaint(library, trial, variant)) is not None:
            return line | {"wrong": f"{wrong} (with {name})"}
    if "repeats" in trial:
        arrays = [*arrays_of(trial, "input"), *map(np.empty_like, arrays_of(trial, "low"))]
        line["milliseconds"] = run(library, line["plugin"], bool(trial["half"]), arrays, int(trial["repeats"]))
    return line


def main(path: str, *trials: str) -> int:
    library = ctypes.CDLL(str(Path(path).absolute()))
    if not variants(library):
        print("There is no GPU.", file=sys.stderr)
        return 3
    all_right = True
    for file in trials:
        with np.load(file) as trial:
            line = outcome(library, dict(trial))
        print(json.dumps(line), flush=True)
        all_right &= line["wrong"] is None
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[2:] else __doc__)
