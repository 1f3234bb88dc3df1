"""A reproducer: a folder that shows a fault with nothing but the backend and NumPy.

It holds a model, its inputs, the expected outputs, and a script that exits with 1 for as long as the fault is there.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lowcast.data.writers import write_npz
from lowcast.diagnosis.case import Failure, Miss
from lowcast.formats.arrays import Tensors, is_numeric
from lowcast.graph.save import data_path, save
from lowcast.runtime.backends.portable import feeder, with_portable_io
from lowcast.runtime.backends.remote import sequence_outputs
from lowcast.runtime.oracle.estimate import Estimate, distance
from lowcast.support.files import write_text

FILES = ("model.onnx", data_path(Path("model.onnx")).name, "inputs.npz", "expected.npz", "repro.py")
_SCRIPT = '''"""Runs model.onnx on inputs.npz and compares with expected.npz. Exits with 1 while the fault is there."""

import sys
from pathlib import Path

import numpy as np

{backend}

# By output: the rtol and atol that rounding explains, and the elements so near a tie that they may go either way.
BOUNDS = {bounds!r}
# These outputs are sequences, and each is compared as one flat array.
SEQUENCES = {sequences!r}

here = Path(__file__).resolve().parent
results, expected = run(str(here / "model.onnx"), here / "inputs.npz"), np.load(here / "expected.npz")
faulty = False
for index, (name, (rtol, atol, ties)) in enumerate(BOUNDS.items()):
    want, got = expected[name], results[name if name in results else f"arr_{{index}}"]
    if name in SEQUENCES:
        got = np.concatenate([np.ravel(item) for item in got] or [[]])
    if got.shape != want.shape:
        print(f"{{name!r}} has shape {{got.shape}} instead of {{want.shape}}")
        faulty = True
        continue
    wrong = np.array((got != want) & (want == want))
    if rtol or atol:
        wrong &= ~np.isclose(got.astype(float), want.astype(float), rtol, atol)
    wrong.flat[ties] = False
    if got.dtype.kind == "f":
        wrong |= np.isfinite(want) & ~np.isfinite(got)
    if wrong.any():
        print(f"{{name!r}}: {{wrong.sum()}} of {{wrong.size}} elements are wrong, from {{np.argwhere(wrong)[0]}} on")
        print("  expected", want[wrong][:6], "\\n  got     ", got[wrong][:6])
        faulty = True
if not faulty:
    print("The outputs are as expected.")
sys.exit(int(faulty))
'''


class Bounds(NamedTuple):
    """How far an output may be from the expected one, in the terms of `numpy.isclose`."""

    rtol: float
    atol: float
    ties: list[int]
    """The flat positions of elements that may have any finite value."""


@dataclass(frozen=True)
class Reproducer:
    model: ir.Model
    inputs: Tensors
    expected: Tensors
    bounds: dict[str, Bounds]
    backend: str
    """Python source that defines `run`, as `Remote.script` gives it."""

    @classmethod
    def of(cls, failure: Failure, backend: str) -> "Reproducer":
        """The reproducer of a backend's failure, with the oracle's values and bounds."""
        case = failure.case
        miss = failure.symptom if isinstance(failure.symptom, Miss) else None
        bounds = {
            name: _bounds(estimate, miss)
            for name, estimate in case.expected.items()
            if estimate.draws is not None or (miss and miss.tensor == name)
        }
        return cls(case.model, case.sample, case.true_outputs, bounds, backend)

    def write(self, folder: Path) -> None:
        model = with_portable_io(self.model)
        save(model, folder / "model.onnx")
        write_npz(folder / "inputs.npz", feeder(model)(self.inputs))
        write_npz(folder / "expected.npz", self.expected)
        bounds = {name: tuple(each) for name, each in self.bounds.items()}
        script = _SCRIPT.format(backend=self.backend, bounds=bounds, sequences=sequence_outputs(model))
        write_text(folder / "repro.py", script)


def _bounds(estimate: Estimate, miss: Miss | None) -> Bounds:
    """Turn the oracle's bound for each element into one bound for all, and a list of exceptions."""
    if not is_numeric(estimate.exact) or not estimate.exact.size:
        return Bounds(0.0, 0.0, [])
    atols = np.broadcast_to(estimate.atol, estimate.exact.shape)
    bound = atols.max(where=np.isfinite(atols), initial=0)
    if miss is not None and miss.expected is estimate and miss.got.shape == atols.shape:
        error = distance(estimate.exact, miss.got)[miss.wrong].max()
        if error <= bound + estimate.rtol * np.abs(estimate.exact).max():  # the widest bound would hide the fault
            bound = atols[miss.wrong].max()
    readable = float(f"{bound * 1.01:.3g}") if bound % 1 else float(bound)
    return Bounds(float(f"{estimate.rtol:.3g}"), readable, np.flatnonzero(atols > bound).tolist())
