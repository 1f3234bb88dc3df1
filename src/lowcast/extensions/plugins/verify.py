"""Build kernels for the CPU, to time their schedules and to hold them against the trials."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lowcast.extensions.plugins import projects
from lowcast.extensions.plugins.projects import BOUNDS_CHECK, CPU_CHECK
from lowcast.extensions.plugins.spec import Kernel, UnsupportedError
from lowcast.extensions.plugins.toolchain import Toolchain
from lowcast.extensions.plugins.trials import Trial
from lowcast.support import progress
from lowcast.support.files import temporary_folder

_WORTH_TIMING = 1 << 16  # elements in a trial; fewer stay in the cache under any schedule
_REPEATS = 15
_CLEARLY_FASTER = 0.9


def best_verified(schedules: Sequence[Kernel], trials: Sequence[Trial], tools: Toolchain) -> Kernel:
    """The fastest of a plugin's schedules, verified. Raises UnsupportedError.

    Where a formula cancels, as 1 + erf(x) does, the vectorised functions may be too coarse. The C library's then serve.
    """
    kernel = fastest(schedules, trials[0], tools)
    try:
        verify(kernel, trials, tools)
    except UnsupportedError:
        if "elementary::" not in kernel.source:
            raise
        kernel = replace(kernel, source=kernel.source.replace("elementary::", "libm::"))
        verify(kernel, trials, tools)
    return kernel


def verify(kernel: Kernel, trials: Sequence[Trial], tools: Toolchain) -> None:
    """Raise UnsupportedError unless the kernel is right in every trial.

    It runs first with every access checked, on the CPU and on a simulated GPU. Then it runs as it will ship, in each
    instruction set that this CPU has.
    """
    progress.announce(f"Verifying {kernel.name}")
    with temporary_folder() as folder:
        projects.write_project(folder, [kernel], BOUNDS_CHECK, CPU_CHECK)
        files = projects.write_trials(folder, kernel.name, trials)
        for library in (BOUNDS_CHECK, CPU_CHECK):
            if (complaint := library.build(folder, tools)) is not None:
                raise UnsupportedError(f"its kernel does not compile: {complaint}")
            outcomes = projects.run_trials(folder, library, files)
            assert outcomes is not None
            if outcomes.wrong:
                raise UnsupportedError(f"its kernel fails verification: {outcomes.wrong[kernel.name]}")


def fastest(kernels: Sequence[Kernel], trial: Trial, tools: Toolchain) -> Kernel:
    """Time one plugin's schedules on a trial. The first stands unless another is right and clearly faster."""
    if len(kernels) == 1 or trial.elements < _WORTH_TIMING:
        return kernels[0]
    progress.announce(f"Timing {len(kernels)} schedules of {kernels[0].name}")
    timed = replace(trial, arrays=trial.arrays | {"repeats": np.array(_REPEATS)})
    candidates = [_renamed(kernel, f"Schedule{number}") for number, kernel in enumerate(kernels)]
    with temporary_folder() as folder:
        times = _milliseconds(folder, candidates, timed, tools)
    best = int(np.argmin(times))
    return kernels[best] if times[best] < _CLEARLY_FASTER * times[0] else kernels[0]


def _milliseconds(folder: Path, kernels: Sequence[Kernel], trial: Trial, tools: Toolchain) -> list[float]:
    """The time of each kernel, which is infinite for one that does not build or is wrong."""
    projects.write_project(folder, kernels, CPU_CHECK)
    files = [file for kernel in kernels for file in projects.write_trials(folder, kernel.name, [trial])]
    is_built = CPU_CHECK.build(folder, tools) is None
    outcomes = projects.run_trials(folder, CPU_CHECK, files) if is_built else None
    found = outcomes.milliseconds if outcomes else {}
    return [found.get(kernel.name, np.inf) for kernel in kernels]


def _renamed(kernel: Kernel, name: str) -> Kernel:
    source = kernel.source.replace(f"struct Plugin_{kernel.name} ", f"struct Plugin_{name} ")
    return replace(kernel, name=name, source=source.replace(f'"{kernel.name}"', f'"{name}"'))
