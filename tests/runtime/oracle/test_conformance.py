import math

import numpy as np
import pytest

import lowcast
from lowcast.graph.load import load
from lowcast.runtime.backends.ort import OnnxRuntime
from lowcast.runtime.oracle.interpreter import Oracle
from tests import conformance
from tests.models import graph

EXCLUDED = {
    "test_bernoulli": "random: the oracle uses fixed draws",
    "test_training_dropout": "random: the oracle uses fixed draws",
    "test_flexattention": "a preview op with subgraphs",
    "test_image_decoder": "needs Pillow",
    "test_scan_sum": "Scan at opset 8",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "runtimes and the case disagree",
}


def included():
    for name, case in conformance.cases().items():
        if "expanded" not in name and not name.startswith(tuple(EXCLUDED)):
            yield name, *case


def test_the_oracle_gives_what_every_case_expects():
    wrong, count = [], 0
    for name, model, inputs, outputs, case in included():
        oracle, count = Oracle(load(model).model), count + 1
        got = oracle.exact(inputs)
        # The oracle does not round to 16 bits, and the cases do.
        narrow = any("float16" in array.dtype.name for array in (*inputs.values(), *outputs.values()))
        bounds = (2**-6, 2**-6) if narrow else (case.rtol, max(case.atol, 1e-6))
        if oracle.borrowed or not all(conformance.close(got[key], want, *bounds) for key, want in outputs.items()):
            wrong.append(name)
    assert wrong == []
    assert count > 1000


def test_a_runtime_that_passes_a_case_is_within_the_oracles_bounds():
    alarms, count = [], 0
    for name, (model, inputs, outputs, case) in conformance.one_per_op().items():
        source = load(model).model
        try:
            got = OnnxRuntime().open(source)(inputs)
        except lowcast.RunError:
            continue
        passes = all(conformance.close(got[key], want, case.rtol, case.atol) for key, want in outputs.items())
        if passes and not name.startswith(tuple(EXCLUDED)):
            count += 1
            alarms += [name for key, each in Oracle(source).estimate(inputs, 8).items() if each.wrong(got[key]).any()]
    assert alarms == []
    assert count > 100


@pytest.mark.parametrize(
    ("op", "formula"), [("Erf", math.erf), ("Gelu", lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))))]
)
def test_it_really_computes_in_float64(op, formula):
    x = np.linspace(-7, 7, 1001, dtype=np.float32)
    got = Oracle(load(graph(f"(float[n] x) => (float[n] y) {{ y = {op}(x) }}", 20)).model).exact({"x": x})["y"]
    np.testing.assert_allclose(got, [formula(each) for each in x.tolist()], rtol=0, atol=1e-12)


def test_gather_elements_from_the_last_axis_of_some_rows():
    text = "(float[3,80] x) => (float[2,1] y) { y = GatherElements<axis=-1>(x, at) }"
    oracle = Oracle(load(graph(text, at=[[70], [-1]])).model)
    assert oracle.exact({"x": np.arange(240, dtype=np.float32).reshape(3, 80)})["y"].tolist() == [[70], [159]]


def test_softmax_before_opset_13_flattens():
    model = load(graph("(float[1,2,2] x) => (float[1,2,2] y) { y = Softmax(x) }", 11)).model
    assert Oracle(model).exact({"x": np.zeros((1, 2, 2), np.float32)})["y"].max() == pytest.approx(0.25)


def test_an_op_whose_reference_is_too_slow_is_borrowed_and_named(monkeypatch):
    monkeypatch.setattr("lowcast.runtime.oracle.evaluate._TOO_SLOW", {"Resize"})
    oracle = Oracle(load(graph("(float[2] x) => (float[4] y) { y = Resize(x, , s) }", s=np.float32([2]))).model)
    assert oracle.exact({"x": np.float32([1, 2])})["y"].tolist() == [1, 1, 2, 2]
    assert list(oracle.borrowed) == ["Resize"]
