"""Kernels are right on values that the trials seldom or never hold."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lowcast
from lowcast.extensions.plugins import make
from lowcast.extensions.plugins.projects import BOUNDS_CHECK
from lowcast.extensions.plugins.sources import check
from tests.models import graph

pytestmark = pytest.mark.usefixtures("cpu_only")


@pytest.fixture
def build(tools, monkeypatch):
    """Gives a function that runs a model's one plugin with the CPU's loops and the GPU's, and yields each's results."""
    monkeypatch.setattr(make, "best_verified", lambda schedules, *_: schedules[0])

    def build(model):
        (made,) = lowcast.plugin(model, "out", nodes=[node.name for node in model.graph.node]).plugins
        assert replace(BOUNDS_CHECK, flags=(*BOUNDS_CHECK.flags, "-O0")).build(Path("out/check"), tools) is None
        library = np.ctypeslib.load_library(BOUNDS_CHECK.name, "out/check")

        def run(x, like):
            for variant in range(len(check.variants(library))):
                results = [np.full_like(each, 77) for each in like]
                check.run(library, made.name, False, [x, *results], variant=variant)
                yield results

        return run

    return build


def test_minima_and_maxima_keep_a_nan_wherever_it_is(build):
    text = """(float[n,t] x) => (float[n,t] relu, float[n,t] clip, float[n,1] top, float[1,t] bottom) {
        a = Neg(x)  relu = Relu(a)  clip = Clip(a, low, high)
        top = ReduceMax<axes=[1]>(a)  bottom = ReduceMin<axes=[0]>(a) }"""
    run = build(graph(text, low=np.float32(-1), high=np.float32(2)))
    a = np.random.default_rng(0).standard_normal((72, 71), np.float32)
    a[range(70), range(70)] = np.nan
    wanted = [np.maximum(a, 0), a.clip(-1, 2), a.max(1, keepdims=True), a.min(0, keepdims=True)]
    for results in run(-a, wanted):
        for got, right in zip(results, wanted, strict=True):
            np.testing.assert_array_equal(got, right)


def test_argmax_and_argmin_give_a_position_within_every_line(build):
    text = """(float[n,t] x) => (int64[n] first, int64[n,1] last, int64[n] bottom, int64[n] in_mask) {
        a = Identity(x)  first = ArgMax<axis=1, keepdims=0>(a)  last = ArgMax<axis=-1, select_last_index=1>(a)
        negated = Neg(a)  bottom = ArgMin<axis=1, keepdims=0>(negated)
        positive = Greater(a, zero)  mask = Cast<to=2>(positive)  in_mask = ArgMax<axis=1, keepdims=0>(mask) }"""
    run = build(graph(text, zero=np.float32(0)))
    x = np.float32([[-np.inf, -np.inf, -np.inf], [9, np.nan, 1], [0, 5, 5]])
    wanted = [[0, 0, 1], [[2], [0], [2]], [0, 0, 1], [0, 0, 1]]
    for results in run(x, list(map(np.int64, wanted))):
        assert [each.tolist() for each in results] == wanted
    with pytest.raises(RuntimeError, match="cannot run"):
        next(run(x[:, :0], list(map(np.int64, wanted))))
