"""The pass and kernel stages for a backend: does it give what the oracle does, on every sample?

Each sample is launched once. The first is examined tensor by tensor, which shows how large an error rounding makes,
so of the others only those with a larger one are. Once a node is known to be wrong, later samples show the tensors
around it, and are judged given those; so further faults are found too. In the end the faults are ranked by their
effect on the outputs, and each is shrunk to a reproducer.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx.parser
import onnx_ir as ir

from lowcast.data.samples import Samples
from lowcast.diagnosis import approximation
from lowcast.diagnosis.arithmetic import explain_by_arithmetic
from lowcast.diagnosis.case import Case, Miss, Seen, noise_between
from lowcast.diagnosis.examine import Examination, examine
from lowcast.diagnosis.finding import MOST_FAULTS, Fault, Findings, list_nodes
from lowcast.diagnosis.locate import Located, locate_hidden, locate_launch_error, locate_suspects
from lowcast.diagnosis.nonfinite import broken_outputs, has_number_for_nan, trace_non_finite
from lowcast.diagnosis.optimisers import NO_SATURATION, blame_optimisers, locate_rewrite
from lowcast.diagnosis.reproducer import Reproducer
from lowcast.diagnosis.shrink_tensors import shrink_tensors
from lowcast.diagnosis.suspects import Guilty, Suspect, boundaries_in, boundary_of, group_by_fault
from lowcast.diagnosis.symptoms import describe_symptom
from lowcast.diagnosis.views import is_quantised
from lowcast.evaluate.agreement import decibels
from lowcast.evaluate.tolerance import coarsest_ladder
from lowcast.formats.arrays import Array, Tensors, is_numeric
from lowcast.graph import walk
from lowcast.graph.load import load
from lowcast.graph.ops import op
from lowcast.runtime.backends.hosted import HostedOrt
from lowcast.runtime.backends.remote import Remote
from lowcast.runtime.oracle.estimate import distance
from lowcast.runtime.oracle.interpreter import Oracle, OracleError
from lowcast.support import progress
from lowcast.support.errors import InputError, LaunchError, RunError, some_of

_UNUSUAL = 4.0  # times the largest error that was shown to be rounding
_DOUBTFUL_NOISE = 1e-4  # 40 dB
_DOUBTFUL_NOISE_IN_LOW_PRECISION = 1e-2
_SHRINKING_LAUNCHES = 40
_COSTLY_SHRINKING_LAUNCHES = 3
_COSTLY_LAUNCHES = 11  # beside one for each sample; shrinking alone does not take a diagnosis beyond this
_ONE_RELU = '<ir_version: 8, opset_import: ["": 13]> g (float[1,4,4,4] x) => (float[1,4,4,4] y) { y = Relu(x) }'


def check_backend(
    model: ir.Model, stored: Path | None, samples: Samples, backend: Remote, *, optimisers: bool
) -> Findings:
    """Find the faults of a backend. `stored` is the model's file, if the backend can run it as it is.

    With `optimisers`, a fault of ONNX Runtime is traced on to the optimisers that bring it in.
    """
    evidence = _Evidence(model, stored, backend)
    for index in progress.track(range(len(samples)), f"Running {backend.name} and the oracle"):
        if not evidence.add_sample(samples[index], samples.labels[index]):
            if index + 1 < len(samples):
                evidence.notes.append("Later samples were not run. Diagnose again once this fault is cured.")
            break

    located, notes = _locate_all(evidence, backend)
    faults = list(evidence.graph_faults)
    for each in located:
        budget = _shrinking_budget(backend, evidence.samples_run)
        each = replace(each, failure=shrink_tensors(each.failure, lambda case: case.on(backend), budget))
        fault = _describe(each, backend, with_effect=len(located) > 1)
        if optimisers and isinstance(backend, HostedOrt):
            fault = _with_optimisers(fault, each, backend)
        faults.append(fault)
    if backend.approximates:
        notes.append(approximation.NOTE)
    if borrowed := ", ".join(evidence.oracle.borrowed):
        notes.append(f"The oracle left {borrowed} to ONNX Runtime, so it is no judge of those.")
    return Findings(tuple(faults), (*evidence.notes, *notes), evidence.doubts())


class _Evidence:
    """What the samples so far have shown of a backend."""

    def __init__(self, model: ir.Model, stored: Path | None, backend: Remote) -> None:
        self.oracle = Oracle(model)
        self.suspects: list[Suspect] = []
        self.located: list[Located] = []
        """The faults that were found by other means than suspects."""
        self.graph_faults: list[Fault] = []
        self.notes: list[str] = []
        self.samples_run = 0
        self._model = model
        self._backend = backend
        self._run = backend.open(model, stored)
        self._run_showing_guilty: Callable[[Tensors], Seen] | None = None
        self._guilty: Guilty = {}
        self._usual_errors: dict[str, float] = {}
        """By tensor, the largest error that an examination has shown to be rounding."""
        self._unjudged_noise: dict[str, float] = {}
        """By sample, the noise of outputs that could not be judged."""
        self._undefined_samples: list[str] = []
        """The samples on which the backend gave a number where the exact output is NaN."""
        self._has_crashed = False

    def add_sample(self, sample: Tensors, label: str) -> bool:
        """Launch a sample, and examine it if it is unusual. Returns whether further samples can tell anything."""
        self.samples_run += 1
        case = Case(self._model, sample, self.oracle)
        try:
            seen = self._launch(sample)
        except LaunchError as error:
            return self._add_launch_error(case, label, error)
        outputs = case.outputs_in(seen)
        if has_number_for_nan(case, outputs):
            self._undefined_samples.append(label)
        if not self._is_unusual(case, seen):
            return True

        faults_before = len(self.suspects) + len(self.located)
        found = examine(case, label, self._backend, outputs, self._guilty)
        self.suspects += found.suspects
        self.notes += found.notes
        if not found.reproduced:
            self._add_hidden_fault(case, label, outputs, found)
        if broken_outputs(case, outputs) and not self._knows_why_outputs_break():
            self._add_non_finite(case, label, outputs)

        if self._update_guilty():
            self._run_showing_guilty = case.observer(self._backend, boundaries_in(self._guilty))
            if found.reproduced and boundaries_in(self._guilty) <= found.seen.keys():
                self._take_as_usual(case, found.seen)
        elif faults_before == len(self.suspects) + len(self.located):
            if not self._guilty and _is_too_far_to_judge(case, outputs, found):
                self._unjudged_noise[label] = case.noise_of(outputs)
            else:
                self._take_as_usual(case, seen)
        # A fault that was not narrowed down to any nodes cannot be told from others on later samples.
        return all(each.nodes for each in self.located)

    def doubts(self) -> tuple[str, ...]:
        doubts = []
        if self._undefined_samples:
            doubts.append(
                f"On {some_of(self._undefined_samples)} the exact outputs hold NaN where the backend gives numbers, "
                "so there is nothing to judge those by."
            )
        if self._unjudged_noise:
            doubts.append(self._doubt_about_noise())
        return tuple(doubts)

    def _doubt_about_noise(self) -> str:
        noise = max(self._unjudged_noise.values())
        how_far = f"agree with the exact ones to only {decibels(noise):.1f} dB"
        if math.isinf(noise):
            how_far = "are nothing like the exact ones"
        return (
            f"On {some_of(self._unjudged_noise)} the outputs {how_far}. Rounding alone could move this model's "
            "outputs as far, so the estimate of its error is too wide to judge the backend by."
        )

    def _launch(self, sample: Tensors) -> Seen:
        if self._run_showing_guilty is not None:
            with suppress(LaunchError):  # the backend may only be unable to show those tensors
                return self._run_showing_guilty(sample)
        return {name: [got] for name, got in self._run(sample).items()}

    def _is_unusual(self, case: Case, seen: Seen) -> bool:
        # In a quantised model, rounding alone moves the outputs as much as many a fault does.
        if not self._usual_errors or is_quantised(self._model):
            return True
        if broken_outputs(case, case.outputs_in(seen)) and not self._knows_why_outputs_break():
            return True
        return any(error > _UNUSUAL * self._usual_errors[name] for name, error in self._errors(case, seen).items())

    def _take_as_usual(self, case: Case, seen: Seen) -> None:
        for name, error in self._errors(case, seen).items():
            self._usual_errors[name] = max(self._usual_errors.get(name, 0.0), error if math.isfinite(error) else 0.0)

    def _errors(self, case: Case, seen: Seen) -> dict[str, float]:
        """The largest error of each output, and of each input of a guilty node, leaving out those nodes' own."""
        if not self._guilty:
            return {name: _largest_error(each.exact, seen[name][0]) for name, each in case.exact.items()}
        watched = boundaries_in(self._guilty) | case.outputs_in(seen).keys()
        errors = dict.fromkeys(watched, 0.0)
        for result in case.compare_given({name: seen[name] for name in watched if name in seen}):
            value = case.values.get(result.tensor)
            if value is None or value.producer() not in self._guilty:
                errors[result.tensor] = max(errors[result.tensor], _largest_error(result.expected.exact, result.got))
        return errors

    def _update_guilty(self) -> bool:
        """Bring the guilty nodes up to date with the faults, and return whether that added any."""
        names = {name for fault in self.graph_faults for name in fault.nodes}
        names.update(name for each in self.located if isinstance(each.failure.symptom, Miss) for name in each.nodes)
        guilty = {node: boundary_of([node]) for node in walk.nodes(self._model.graph) if node.name in names}
        guilty |= {suspect.node: boundary_of(suspect.region) for suspect in self.suspects}
        if guilty == self._guilty:
            return False
        self._guilty = guilty
        self._usual_errors = {}
        return True

    def _knows_why_outputs_break(self) -> bool:
        effects = [each.effect for each in self.suspects]
        effects += [each.effect for each in self.located if not isinstance(each.failure.symptom, LaunchError)]
        return bool(self.graph_faults) or math.inf in effects

    def _add_launch_error(self, case: Case, label: str, error: LaunchError) -> bool:
        """Returns whether to go on. A crash may depend on the sample, so only a second one ends the search."""
        if self._has_crashed:
            return False
        _check_sample(case, label, error)
        if error.cause == "hang":  # checked before a search in which every launch might wait
            _check_runs_at_all(self._backend, error)
        self.located.append(locate_launch_error(case, label, self._backend, error))
        _check_runs_at_all(self._backend, error)
        self._has_crashed = True
        return error.cause == "crash"

    def _add_hidden_fault(self, case: Case, label: str, outputs: Tensors, found: Examination) -> None:
        """Look for a fault that no view showed, unless the known ones account for the run's error."""
        if self._guilty and case.noise_of(outputs) <= _UNUSUAL * found.noise_shown:
            return
        hidden = locate_hidden(case, label, self._backend, outputs, found)
        if hidden is None and isinstance(self._backend, HostedOrt) and not found.suspects:
            hidden = locate_rewrite(case, label, self._backend, outputs)
        if hidden is not None:
            self.located.append(hidden)

    def _add_non_finite(self, case: Case, label: str, outputs: Tensors) -> None:
        traced = trace_non_finite(case, label, self._backend, outputs)
        if isinstance(traced, Fault):
            self.graph_faults.append(traced)
        else:
            self.located.append(traced)


def _locate_all(evidence: _Evidence, backend: Remote) -> tuple[list[Located], list[str]]:
    """The faults from the largest effect down, and a note on each that there is no room for."""
    # A type that is too narrow overflows again wherever the large values go, so only the first overflow counts.
    overflows = [each for each in evidence.suspects if describe_symptom(each.worst).cause == "overflow"]
    repeats = {each.tensor for each in overflows[1:]}
    groups = group_by_fault([each for each in evidence.suspects if each.tensor not in repeats])
    room = max(MOST_FAULTS - len(evidence.located) - len(evidence.graph_faults), 0)
    located = [*evidence.located, *(locate_suspects(group, backend) for group in groups[:room])]
    distinct: dict[tuple[str, ...], Located] = {}
    for each in sorted(located, key=lambda each: -each.effect):
        distinct.setdefault(each.nodes, each)
    left = [group[0].node for group in groups[room:]]
    notes = [f"{op(node)} '{node.name}' is wrong too, and was not followed up." for node in left]
    return list(distinct.values())[: MOST_FAULTS - len(evidence.graph_faults)], notes


def _shrinking_budget(backend: Remote, samples: int) -> int:
    if not backend.costly:
        return _SHRINKING_LAUNCHES
    spare = _COSTLY_LAUNCHES + samples - backend.launches
    return spare if 0 <= spare < _COSTLY_SHRINKING_LAUNCHES else _COSTLY_SHRINKING_LAUNCHES


def _describe(located: Located, backend: Remote, *, with_effect: bool) -> Fault:
    failure = located.failure
    symptom = describe_symptom(failure.symptom)
    arithmetic = explain_by_arithmetic(failure)
    sentences = [symptom.text, located.remark, arithmetic.text if arithmetic else ""]
    if with_effect and 0 < located.effect < math.inf:
        sentences.append(f"It leaves the outputs at {decibels(located.effect):.1f} dB.")
    return Fault(
        stage="kernel",
        nodes=located.nodes,
        cause=(arithmetic or symptom).cause,
        detail=" ".join(filter(None, sentences)),
        before=list_nodes(failure.case.nodes),
        sample=located.sample,
        _reproducer=Reproducer.of(failure, backend.script()),
    )


def _with_optimisers(fault: Fault, located: Located, runtime: HostedOrt) -> Fault:
    if (blame := blame_optimisers(located, runtime)) is not None:
        fault = replace(fault, stage="pass", passes=blame.passes, kernels=blame.kernels, after=blame.after)
        fault = replace(fault, workaround=blame.cure.session_code())
    if fault.cause == "saturation":
        careful = runtime.variant(config=NO_SATURATION)  # a better cure, since it keeps the integer kernels
        if not located.still_fails(careful):
            fault = replace(fault, workaround=careful.session_code())
    return fault


def _is_too_far_to_judge(case: Case, outputs: Tensors, found: Examination) -> bool:
    """Whether outputs in which no fault was found are so far from the exact ones that they must not pass."""
    if coarsest_ladder(case.model) is None:
        most = _DOUBTFUL_NOISE
    elif found.reproduced:  # low precision is meant to be coarse, and every region of this run was judged
        return False
    else:
        most = _DOUBTFUL_NOISE_IN_LOW_PRECISION
    far = [name for name, each in case.exact.items() if noise_between(each.exact, outputs[name]) > most]
    return any(not case.expected[name].differs_only_at_ties(outputs[name]) for name in far)


def _largest_error(want: Array, got: Array) -> float:
    """Each error is a share of its element's size plus a typical element's, so that a large channel hides no other."""
    if want.shape != got.shape or not is_numeric(want):
        return 0.0 if np.array_equal(want, got) else math.inf
    sizes = np.nan_to_num(np.abs(want.astype(np.float64)), posinf=0)
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
    return float((distance(want, got) / (sizes + typical)).max(where=want == want, initial=0))


def _check_sample(case: Case, label: str, error: LaunchError) -> None:
    """Raise if the oracle cannot run the sample either, for then the backend is not to blame."""
    try:
        case.oracle.exact(case.sample)
    except OracleError as second:
        kind = RunError if error.cause == "refusal to load" else InputError
        raise kind(f"Neither the oracle nor the backend runs the model on {label}. {second} {error}") from second


def _check_runs_at_all(backend: Remote, error: LaunchError) -> None:
    """Raise if the backend runs no model at all, for then no node is to blame."""
    if backend.has_worked:
        return
    try:
        backend.open(load(onnx.parser.parse_model(_ONE_RELU)).model)({"x": np.ones((1, 4, 4, 4), np.float32)})
    except LaunchError as second:
        raise RunError(f"The backend does not run even a single Relu, so nothing can be diagnosed. {second}") from error
