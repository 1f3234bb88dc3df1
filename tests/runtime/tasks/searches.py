"""Searches that must widen something, and ways to watch them."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np

from lowcast.support import progress
from tests.models import attention, cnn, graph, mlp, normal, samples


def closeness(want, got):
    return -max(float(np.abs(want[name] - got[name]).max()) for name in want)


def _drawn(make):
    model, draw = make()
    return model, [draw() for _ in range(8)]


def _branching():
    text = """(float[n,64] x) => (float[n,64] y) {
        m = MatMul(x, w)  s = ReduceSum<keepdims=0>(m)  up = Greater(s, zero)
        y = If(up) <then_branch = a () => (float[n,64] p) { p = MatMul(m, v) },
                    else_branch = b () => (float[n,64] q) { q = Tanh(m) }> }"""
    return graph(text, w=normal(64, 64, scale=0.1), v=normal(64, 64, scale=0.1), zero=0.0), samples(x=(4, 64))


def search(name):
    """The arguments of `lower`."""
    make, options = SEARCHES[name]
    model, data = make()
    return {"model": model, "data": data} | options


SEARCHES = {
    "fp16": (lambda: (mlp(4, 48), samples(h0=(4, 48))), {"precision": "fp16", "min_sqnr": 65}),
    "metric": (
        lambda: (mlp(6, 48), samples(h0=(4, 48))),
        {"precision": "bf16", "metric": closeness, "min_metric": -4e-3},
    ),
    "int8": (lambda: _drawn(attention), {"precision": "int8", "min_sqnr": 46, "rest": "fp16"}),
    "convolutions": (lambda: _drawn(cnn), {"precision": "int8", "min_sqnr": 44, "target": "npu"}),
    "wide": (lambda: (mlp(2, 320), samples(h0=(200, 320))), {"precision": "int4"}),
    "branches": (_branching, {"precision": "fp16", "target": "nvidia"}),
}


def written(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def figures(result):
    return result.verdict, result.sqnr_db, result.metric, result.sensitivity, result.curve


@contextmanager
def once_at(activity, step, action):
    """Do something in the middle of the work."""
    done = []

    def listen(announced, steps, total):
        if announced.startswith(activity) and steps >= step and not done:
            done.append(True)
            action()

    with progress.listening(listen):
        yield
    assert done
