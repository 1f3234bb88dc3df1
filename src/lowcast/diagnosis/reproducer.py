"""A folder that shows a fault with nothing but the backend and NumPy."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from lowcast.data.writers import write_npz
from lowcast.diagnosis.trials import Failure, Miss
from lowcast.formats.arrays import Tensors, is_numeric
from lowcast.graph.save import data_path, save
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.portable import feeder, with_portable_io
from lowcast.runtime.oracle.estimate import Estimate, distance
from lowcast.support.files import write_text

Bounds = tuple[float, float, list[int]]
"""rtol, atol, and the flat positions that they do not apply to."""

FILES = ("model.onnx", data_path(Path("model.onnx")).name, "inputs.npz", "expected.npz", "repro.py")
_SCRIPT = '''"""Runs model.onnx on inputs.npz and compares with expected.npz. Exits with 1 while the fault is there."""

import sys
from pathlib import Path

import numpy as np

{backend}

# By output: the rtol and atol that rounding explains, and the elements so near a tie that they may go either way.
BOUNDS = {bounds!r}

here = Path(__file__).resolve().parent
results, expected = run(str(here / "model.onnx"), here / "inputs.npz"), np.load(here / "expected.npz")
faulty = False
for index, (name, (rtol, atol, ties)) in enumerate(BOUNDS.items()):
    want, got = expected[name], results[name if name in results else f"arr_{{index}}"]
    if got.shape != want.shape:
        print(f"{{name!r}} has shape {{got.shape}} instead of {{want.shape}}")
        faulty = True
        continue
    wrong = np.array((got != want) & (want == want))
    if rtol or atol:
        wrong &= ~np.isclose(got.astype(float), want.astype(float), rtol, atol)
    wrong.flat[ties] = False
    if wrong.any():
        print(f"{{name!r}}: {{wrong.sum()}} of {{wrong.size}} elements are wrong, from {{np.argwhere(wrong)[0]}} on")
        print("  expected", want[wrong][:6], "\\n  got     ", got[wrong][:6])
        faulty = True
if not faulty:
    print("The outputs are as expected.")
sys.exit(int(faulty))
'''


@dataclass(frozen=True)
class Reproducer:
    model: ir.Model
    inputs: Tensors
    expected: Tensors
    bounds: dict[str, Bounds]
    backend: str
    """Source that defines `run`."""

    @classmethod
    def of(cls, failure: Failure, backend: str) -> "Reproducer":
        case, symptom = failure.case, failure.symptom
        judged = {name: each for name, each in case.expected.items() if name in case.truth and each.draws is not None}
        bounds = {name: _bounds(each, symptom if isinstance(symptom, Miss) else None) for name, each in judged.items()}
        outputs = [name_of(value) for value in case.model.graph.outputs if value.name in case.truth]
        return cls(case.model, case.sample, {name: case.truth[name] for name in outputs}, bounds, backend)

    def write(self, folder: Path) -> None:
        save(model := with_portable_io(self.model), folder / "model.onnx")
        write_npz(folder / "inputs.npz", feeder(model)(self.inputs))
        write_npz(folder / "expected.npz", self.expected)
        write_text(folder / "repro.py", _SCRIPT.format(backend=self.backend, bounds=self.bounds))


def _bounds(estimate: Estimate, miss: Miss | None) -> Bounds:
    """The oracle's bounds, one for each element, as one pair and its exceptions."""
    if not is_numeric(estimate.exact) or not estimate.exact.size:
        return 0.0, 0.0, []
    atol = np.broadcast_to(estimate.atol, estimate.exact.shape)
    bound = atol.max(where=np.isfinite(atol), initial=0)
    if miss is not None and miss.expected is estimate and miss.got.shape == atol.shape:
        errors = distance(estimate.exact, miss.got)[miss.wrong]
        if errors.max() <= bound + estimate.rtol * np.abs(estimate.exact).max():  # no larger than a flipped tie
            bound = atol[miss.wrong].max()
    shown = float(f"{bound * 1.01:.3g}") if bound % 1 else float(bound)
    return float(f"{estimate.rtol:.3g}"), shown, np.flatnonzero(atol > bound).tolist()
