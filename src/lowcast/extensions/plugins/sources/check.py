"""Hold the kernels against the float64 oracle's results. Needs only NumPy.

Usage: python check.py LIBRARY TRIAL.npz ...

Prints one line of JSON for each trial. Exit codes: 0 all are right; 1 some are not; 3 there is no GPU.
"""

import ctypes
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


def run(library: Any, name: str, half: bool, arrays: Sequence[Any], repeats: int = 0) -> float:
    """Fills the outputs, which follow the inputs. On a GPU, returns the milliseconds that the repeats took."""
    tensors = (Tensor * len(arrays))(*(Tensor(each.ctypes.data, each.nbytes, each.ndim, each.shape) for each in arrays))
    library.lowcast_run.restype, milliseconds = ctypes.c_char_p, ctypes.c_float()
    if error := library.lowcast_run(name.encode(), half, tensors, repeats, ctypes.byref(milliseconds)):
        raise RuntimeError(error.decode())
    return milliseconds.value


def complaint(library: Any, trial: Any) -> str | None:
    """A trial has inputs, and the lowest and highest right value of each output. NaN there allows anything."""
    inputs, lows, highs = (
        [np.require(trial[key], requirements="C") for key in trial if key.startswith(kind)]
        for kind in ("input", "low", "high")
    )
    outputs = [np.full_like(low, np.nan if low.dtype.kind == "f" else 77) for low in lows]
    try:
        run(library, str(trial["plugin"]), bool(trial["half"]), [*inputs, *outputs])
    except RuntimeError as error:
        return None if trial["may_refuse"] and "cannot run" in str(error) else str(error)
    for index, (got, low, high) in enumerate(zip(outputs, lows, highs, strict=True)):
        if (wrong := ~((low <= got) & (got <= high)) & (low == low)).any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            return (
                f"{wrong.sum():,} of the {wrong.size:,} elements of output {index} are wrong; "
                f"{list(first)} is {got[first]!s}, and should be {low[first]!s} to {high[first]!s}"
            )
    return None


def main(path: str, *trials: str) -> int:
    library, code = ctypes.CDLL(str(Path(path).absolute())), 0
    if not library.lowcast_has_device():
        print("There is no GPU.", file=sys.stderr)
        return 3
    for file in trials:
        with np.load(file) as trial:
            wrong = complaint(library, trial)
            print(
                json.dumps({"plugin": str(trial["plugin"]), "trial": str(trial["label"]), "wrong": wrong}), flush=True
            )
        code |= wrong is not None
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[2:] else __doc__)
