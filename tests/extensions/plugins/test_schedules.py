"""Every schedule gives right results, not only the one that is fastest here."""

import random
from dataclasses import replace

import numpy as np
import pytest

import lowcast
from lowcast.extensions.plugins import make, projects, verify
from lowcast.extensions.plugins.spec import Kernel, UnsupportedError
from lowcast.support.files import temporary_folder
from tests.models import graph, normal

pytestmark = pytest.mark.usefixtures("cpu_only")

STEPS = [
    "Y = Softmax<axis=A>(X)",
    "Y = LogSoftmax<axis=A>(X)",
    "Y_m = ReduceMax<axes=[A]>(X)  Y = Sub(X, Y_m)",
    "Y_m = ReduceMean<axes=[2,3]>(X)  Y = Mul(X, Y_m)",
    "Y_s = Sigmoid(X)  Y_t = Mul(Y_s, X)  Y = Erf(Y_t)",
    "Y_t = Transpose<perm=[0,3,1,2]>(X)  Y_u = Softmax<axis=A>(Y_t)  Y = Transpose<perm=[0,2,3,1]>(Y_u)",
    "Y_r = Reshape(X, rows)  Y_s = Softmax(Y_r)  Y = Reshape(Y_s, back)",
    "Y_c = CumSum<reverse=1>(X, axisA)  Y = Tanh(Y_c)",
    "Y_k, Y_i = TopK<axis=A>(X, two)  Y_m = ReduceMin<axes=[A]>(Y_k)  Y = Max(X, Y_m)",
    "Y_m = ReduceSum(X, first)  Y = Add(X, Y_m)",
]


class GeneratedError(Exception):
    """Carries the schedules out, before one is chosen."""


def schedules_and_trials(monkeypatch, model, data):
    def stop(kernels, trials, tools):
        raise GeneratedError(kernels, trials)

    monkeypatch.setattr(make, "best_verified", stop)
    with pytest.raises(GeneratedError) as caught:
        lowcast.plugin(model, "out", nodes=[node.name for node in model.graph.node], data=data)
    return caught.value.args


def random_group(seed):
    chance = random.Random(seed)
    sizes = [chance.choice([2, 3, 8, 13]) for _ in range(3)]
    steps = [STEPS[seed % len(STEPS)], *chance.sample(STEPS, 2)]
    body = " ".join(
        step.replace("X", f"v{at}").replace("Y", f"v{at + 1}").replace("=A", f"={axis}").replace("[A]", f"[{axis}]")
        .replace("axisA", f"axis{axis}")
        for at, (step, axis) in enumerate(zip(steps, chance.choices([1, 2, 3], k=3), strict=True))
    )  # fmt: skip
    shape = f"[n,{sizes[0]},{sizes[1]},{'w' if seed % 2 and 'Reshape' not in body else sizes[2]}]"
    inner_output = f", float{shape} v1" if seed % 3 == 0 else ""
    constants = {"rows": [0, sizes[0], -1], "back": [0, *sizes], "two": [2], "first": [0]}
    constants |= {f"axis{axis}": axis for axis in (1, 2, 3)}
    used = {name: value for name, value in constants.items() if name in body}
    model = graph(f"(float{shape} v0) => (float{shape} v3{inner_output}) {{ {body} }}", **used)
    return model, {"v0": np.random.default_rng(seed).standard_normal((2, *sizes), np.float32)}


@pytest.mark.parametrize("seed", [0, 5, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 30))])
def test_random_groups_are_right_under_every_schedule(seed, tools, monkeypatch):
    from lowcast.extensions.plugins.generate import cpu

    # Tiles and blocks so small that these tensors have several, and a ragged last one.
    monkeypatch.setattr(cpu, "SCHEDULES", (cpu.Schedule(tile=16, block=5), cpu.Schedule(tile=None, block=8)))
    monkeypatch.setattr(cpu, "_TRANSPOSED_ROWS", 2)
    monkeypatch.setattr(cpu, "_TRANSPOSED_COLUMNS", 5)
    kernels, trials = schedules_and_trials(monkeypatch, *random_group(seed))
    kernels = [verify._renamed(kernel, f"Schedule{number}") for number, kernel in enumerate(kernels)]
    library = replace(projects.BOUNDS_CHECK, flags=(*projects.BOUNDS_CHECK.flags, "-O0"))
    with temporary_folder() as folder:
        projects.write_project(folder, kernels, *projects.CHECKS)
        files = [file for kernel in kernels for file in projects.write_trials(folder, kernel.name, trials)]
        assert library.build(folder, tools) is None
        assert projects.run_trials(folder, library, files).wrong == {}


def test_a_softmax_is_one_pass_over_memory_on_the_cpu(monkeypatch):
    model = graph("(float[n,6,9,16] x) => (float[n,6,9,16] y) { m = Mul(x, x)  y = Softmax<axis=2>(m) }")
    kernels, _ = schedules_and_trials(monkeypatch, model, {"x": normal(2, 6, 9, 16)})
    on_cpu = kernels[0].source.partition("Gpu& device")[0]
    assert on_cpu.count("device.launch") == 1 and "device.scratch" not in on_cpu


def test_a_fault_in_only_the_gpus_loops_is_found_without_a_gpu(tools, monkeypatch):
    model = graph("(float[n,100] x) => (float[n,1] y) { y = ReduceSum(x, last) }", last=[1])
    kernels, trials = schedules_and_trials(monkeypatch, model, {"x": normal(2, 100)})
    broken = replace(kernels[0], source=kernels[0].source.replace("+= step", "+= 2 * step"))
    with pytest.raises(UnsupportedError, match="simulated GPU"):
        verify.verify(broken, trials, tools)


@pytest.mark.parametrize(("times", "winner"), [([1, 0.5, 0.7], 1), ([1, 0.95, 2], 0), ([1, np.inf, 0.8], 2)])
def test_another_schedule_is_taken_only_if_it_is_clearly_faster(times, winner, tools, monkeypatch):
    monkeypatch.setattr(verify, "_milliseconds", lambda *_: times)
    kernels = [Kernel("Any", f"// {number}", 1) for number in range(3)]
    trial = verify.Trial("large", None, {"input0": np.zeros(1 << 17)})
    assert verify.fastest(kernels, trial, tools) is kernels[winner]
