"""The pass and kernel stages: does a backend give what the oracle does, on every sample?"""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx.parser
import onnx_ir as ir

from lowcast.data.samples import Samples
from lowcast.diagnosis.arithmetic import explain_by_arithmetic
from lowcast.diagnosis.finding import Fault, spell_nodes
from lowcast.diagnosis.locate import Located, Locator
from lowcast.diagnosis.optimisers import NO_SATURATION, blame
from lowcast.diagnosis.reproducer import Reproducer
from lowcast.diagnosis.shrink import shrink
from lowcast.diagnosis.symptoms import describe_symptom
from lowcast.diagnosis.trials import Case
from lowcast.formats.arrays import Array, Tensors, is_numeric
from lowcast.graph.load import load
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.backends.hosted import HostedOrt
from lowcast.runtime.backends.remote import Remote
from lowcast.runtime.oracle.estimate import distance
from lowcast.runtime.oracle.interpreter import Oracle, OracleError
from lowcast.support import progress
from lowcast.support.errors import InputError, LaunchError, RunError

_USUAL = 4.0  # times the largest error that was shown to be rounding
_LAUNCHES = 12  # on a costly backend, shrinking stops here
_SHRINKS, _COSTLY_SHRINKS = 40, 3
_TRIVIAL = '<ir_version: 8, opset_import: ["": 13]> g (float[1,4,4,4] x) => (float[1,4,4,4] y) { y = Relu(x) }'


def find_faults(
    model: ir.Model, samples: Samples, backend: Remote, run: Runner, notes: list[str]
) -> tuple[list[Located], str]:
    """The faults on the first sample that shows any, and that sample's label.

    The first sample is examined node by node. That shows how large an error rounding makes, so of the others only
    those with a larger one are.
    """
    oracle, usual = Oracle(model), dict[str, float]()
    try:
        for index in progress.track(range(len(samples)), f"Running {backend.name} and the oracle"):
            sample, label = samples[index], samples.labels[index]
            locator = Locator(Case(model, sample, oracle), backend, notes)
            try:
                got = run(sample)
            except LaunchError as error:
                _check_sample(locator.case, label, error)
                if error.cause == "hang":  # before a search in which every launch might wait
                    _check_backend(backend, error)
                found = locator.failed_launch(error)
                _check_backend(backend, error)
                return found, label
            errors = {name: _error(want.exact, got[name]) for name, want in locator.case.ideal.items()}
            if not usual or any(error > usual[name] * _USUAL for name, error in errors.items()):
                if found := locator.examine(got):
                    return found, label
                usual = {name: max(usual.get(name, 0), e if math.isfinite(e) else 0) for name, e in errors.items()}
        return [], ""
    finally:
        if oracle.borrowed:
            notes.append(f"The oracle left {', '.join(oracle.borrowed)} to ONNX Runtime, so it is no judge of those.")


def runtime_faults(
    model: ir.Model, stored: Path | None, samples: Samples, backend: Remote, notes: list[str], *, passes: bool
) -> Iterator[Fault]:
    found, label = find_faults(model, samples, backend, backend.open(model, stored), notes)
    if found and label != samples.labels[-1]:
        notes.append("Later samples were not run. Diagnose again once this is cured, in case they show another fault.")
    for located in found:
        spare = _LAUNCHES - backend.launches
        budget = _SHRINKS if not backend.costly else spare if 0 <= spare < _COSTLY_SHRINKS else _COSTLY_SHRINKS
        small = replace(located, failure=shrink(located.failure, lambda case: case.on(backend), budget))
        fault = fault_of(small, backend.script(), label)
        yield _with_optimisers(fault, small, backend) if passes and isinstance(backend, HostedOrt) else fault


def fault_of(located: Located, script: str, sample: str) -> Fault:
    failure = located.failure
    before = spell_nodes(failure.case.nodes)
    cause, detail = describe_symptom(failure.symptom)
    if (explained := explain_by_arithmetic(failure)) is not None:
        cause, detail = explained[0], f"{detail} {explained[1]}"
    reproducer = Reproducer.of(failure, script)
    return Fault("kernel", located.nodes, cause, detail, before=before, sample=sample, _reproducer=reproducer)


def _with_optimisers(fault: Fault, located: Located, runtime: HostedOrt) -> Fault:
    if (blamed := blame(located, runtime)) is not None:
        code = "\n".join(blamed.cure.session_code())
        fault = replace(
            fault, stage="pass", passes=blamed.passes, kernels=blamed.kernels, after=blamed.after, workaround=code
        )
    if fault.cause == "saturation" and not located.still_fails(careful := runtime.variant(config=NO_SATURATION)):
        fault = replace(fault, workaround="\n".join(careful.session_code()))  # this keeps the integer kernels
    return fault


def _error(want: Array, got: Array) -> float:
    """The largest, as a share of the element's own size plus a typical one's: a large channel hides no other."""
    if not isinstance(want, np.ndarray):
        return 0.0
    if want.shape != got.shape or not is_numeric(want):
        return 0.0 if np.array_equal(want, got) else math.inf
    sizes = np.nan_to_num(np.abs(want.astype(np.float64)), posinf=0)
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
    return float((distance(want, got) / (sizes + typical)).max(where=want == want, initial=0))


def _check_sample(case: Case, label: str, failure: LaunchError) -> None:
    try:
        case.oracle.exact(case.sample)
    except OracleError as error:
        kind = RunError if failure.cause == "refusal to load" else InputError
        raise kind(f"Neither the oracle nor the backend runs the model on {label}. {error} {failure}") from error


def _check_backend(backend: Remote, failure: LaunchError) -> None:
    """A backend that runs nothing at all is no fault of any node."""
    if backend.has_worked:
        return
    trivial: Tensors = {"x": np.ones((1, 4, 4, 4), np.float32)}
    try:
        backend.open(load(onnx.parser.parse_model(_TRIVIAL)).model)(trivial)
    except LaunchError as error:
        raise RunError(
            f"The backend does not run even a single Relu, so nothing can be diagnosed. {error}"
        ) from failure
