"""The `qnn` target against Qualcomm's own compiler, and its simulator of the HTP."""

import pytest

import lowcast
from lowcast.runtime.choose import choose_runtime
from tests.models import cnn, graph, normal, rng, samples


@pytest.fixture(scope="module", autouse=True)
def _qnn():
    try:
        choose_runtime("qnn")
    except lowcast.RunError as error:
        pytest.skip(str(error))


def encoder():
    """A padded batch of tokens through one layer, with its norm and its GELU spelled out."""
    text = """(int64[b,t] ids, int64[b,t] mask) => (float[b,t,32] y) {
        e = Gather(table, ids)  flags = Cast<to=1>(mask)  hidden = Sub(one, flags)  low = Mul(hidden, lowest)
        mean = ReduceMean<axes=[-1]>(e)  c = Sub(e, mean)  squares = Mul(c, c)  v = ReduceMean<axes=[-1]>(squares)
        safe = Add(v, tiny)  root = Sqrt(safe)  unit = Div(c, root)  n = Mul(unit, gain)
        q = MatMul(n, wq)  k = MatMul(n, wk)  kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, kt)  masked = Add(s, low)
        p = Softmax<axis=-1>(masked)  mixed = MatMul(p, n)  middle = Add(mixed, e)  up = MatMul(middle, wu)
        z = Div(up, root2)  erf = Erf(z)  gate = Add(erf, one)  gated = Mul(up, gate)  active = Mul(gated, half)
        down = MatMul(active, wd)  y = Sigmoid(down) }"""
    weights = {name: normal(32, 32, scale=0.1) for name in ("wq", "wk", "wu", "wd")}
    scalars = {"one": 1.0, "half": 0.5, "root2": 2**0.5, "tiny": 1e-12, "lowest": -3.4e38}
    model = graph(text, table=normal(200, 32), gain=1 + normal(32, scale=0.1), **weights, **scalars)
    return model, lambda: {"ids": rng.integers(0, 200, (1, 24)), "mask": (rng.random((1, 24)) < 0.7).astype("int64")}


@pytest.mark.parametrize(("case", "min_sqnr"), [(cnn, 30), (encoder, 30), (encoder, 50)])
def test_the_simulator_takes_the_whole_graph_and_gives_what_was_predicted(case, min_sqnr):
    model, draw = case()
    result = lowcast.lower(model, precision="int8", target="qnn", data=[draw() for _ in range(6)], min_sqnr=min_sqnr)
    assert (result.verdict, result.runtime.backend, result.runtime.fallback) == ("pass", "qnn", {})
    assert not result.snapshot.in_float and not lowcast.inspect(result.model, target="qnn").violations
    assert result.runtime.sqnr_db == pytest.approx(result.sqnr_db, abs=2)


def test_a_node_that_it_refuses_is_named():
    model, data = graph("(float[1,64] x) => (float[1,64] y) { t = Tanh(x)  y = Erf(t) }"), samples(2, x=(1, 64))
    lowered = lowcast.lower(model, precision="int8", target="npu", data=data).model
    assert any("'y_Erf'" in note for note in lowcast.compare(model, lowered, data=data, backend="qnn").notes)
    assert [each.name for each in lowcast.inspect(lowered, target="qnn").violations] == ["y_Erf"]


SILENT_FAULTS = {
    "int16": ("n = LayerNormalization(x, gain, gain)  y = MatMul(n, w)", "n_LayerNormalization"),
    "int8": ("a = Add(t, one)  m = Mul(x, a)  h = Mul(m, half)  y = MatMul(h, w)", "h_Mul"),
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", SILENT_FAULTS)
def test_a_silent_fault_is_named_by_diagnose_and_avoided_by_the_target(precision):
    body, culprit = SILENT_FAULTS[precision]
    constants = {"gain": 1 + normal(64, scale=0.1), "w": normal(64, 64, scale=0.1), "one": 1.0, "half": 0.5}
    text = f"(float[1,16,64] x, float[1,16,64] t) => (float[1,16,64] y) {{ {body} }}"
    model = graph(text, **{name: value for name, value in constants.items() if name in body})
    data = samples(4, x=(1, 16, 64), t=(1, 16, 64))

    careful = lowcast.lower(model, precision=precision, target="qnn", data=data, widen=False)
    assert careful.runtime.sqnr_db > 25 and not careful.runtime.fallback
    assert not lowcast.diagnose(careful.model, data=data[:1], backend="qnn").faults

    careless = lowcast.lower(model, precision=precision, target="npu", data=data, widen=False).model
    assert "y_MatMul" in [each.name for each in lowcast.inspect(careless, target="qnn").violations]
    if lowcast.compare(model, careless, data=data, backend="qnn").sqnr_db > 15:
        pytest.skip("This version of QNN does not have the fault.")
    (fault,) = lowcast.diagnose(careless, data=data[:1], backend="qnn").faults
    assert {culprit, "y_MatMul"} <= set(fault.nodes)
