import numpy as np

from lowcast.graph.load import load
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.observer import Observer, Reduction
from lowcast.targets import load_target
from tests.models import graph

TEXT = """(float[2,3] x, bool which) => (float[2,3] y) {
    a = Neg(x)
    b = If(which) <then_branch = t () => (float[2,3] p) { p = Abs(a) },
                   else_branch = e () => (float[2,3] q) { q = Neg(a) }>
    y = Loop(twice, "", b) <body = l (int64 i, bool go, float[2,3] s) => (bool on, float[2,3] r) {
        on = Identity(go)  r = Add(s, s) }> }"""
SAMPLE = {"x": np.arange(6, dtype=np.float32).reshape(2, 3), "which": np.array(True)}


def observer(*read, **options):
    return Observer(load(graph(TEXT, twice=2)).model, Emulator(load_target("generic")), read, **options)


def test_a_tensor_is_read_once_for_each_time_that_it_is_computed():
    seen, x = observer("a", "p", "q", "r").observe(SAMPLE), SAMPLE["x"]
    for name, expected in {"a": [-x], "p": [x], "q": [], "r": [2 * x, 4 * x]}.items():
        np.testing.assert_array_equal(seen.occurrences(name), expected)


def test_a_reduction_is_pooled_over_iterations():
    total = Reduction(lambda add, value: add("ReduceSum", value, keepdims=0), "ReduceSum")
    assert observer(reduce={total: ["a", "q", "r"]}).observe(SAMPLE).reduced[total] == {"a": -15, "q": 0, "r": 90}


def test_readers_get_a_replaced_tensor_while_it_is_read_as_computed():
    run = observer("a", replace=["a", "r"])
    results = run(SAMPLE, {"a": np.ones((2, 3), np.float32)})
    assert list(run.replaceable) == ["a"]
    np.testing.assert_array_equal([results["a"], results["y"]], [-SAMPLE["x"], np.full((2, 3), 4)])
    np.testing.assert_array_equal(run(SAMPLE)["y"], 4 * SAMPLE["x"])
