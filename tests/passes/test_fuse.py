"""Spelled-out activations and norms are found, whatever their spelling, and become the target's ops."""

import onnx
import pytest

import lowcast
from lowcast.graph.load import load
from lowcast.graph.patterns import find_patterns
from lowcast.graph.skeleton import to_proto
from lowcast.passes.apply import prepare
from lowcast.plan import Fusion, Plan
from tests.models import graph, judged, normal, op_types, samples

NUMBERS = {"half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "zero": 0.0, "tiny": 1e-5, "down": -0.5}
NUMBERS |= {"root": 1.4142135, "unroot": 0.7071, "cubic": 0.044715, "slope": 0.7978846}

ERF = "d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)"
RMS = "p = Pow(x, two)  v = ReduceMean<axes=[-1]>(p)  e = Add(v, tiny)"
CENTRED = "u = ReduceMean<axes=[2]>(x)  c = Sub(x, u)  p = Mul(c, c)  v = ReduceMean<axes=[-1]>(p)  e = Add(tiny, v)"
SPELLINGS = [
    ("Gelu", ERF),
    ("Gelu", "h = Mul(half, x)  d = Mul(unroot, x)  e = Erf(d)  a = Add(one, e)  y = Mul(a, h)"),
    (
        "Gelu",
        "h = Mul(x, half)  p = Pow(x, three)  c = Mul(p, cubic)  s = Add(x, c)  k = Mul(s, slope)  t = Tanh(k) "
        "a = Add(t, one)  y = Mul(h, a)",
    ),
    (
        "Gelu",
        "k = Mul(x, slope)  c = Mul(x, cubic)  q = Mul(c, x)  s = Add(q, one)  i = Mul(k, s)  t = Tanh(i) "
        "a = Add(t, one)  h = Mul(a, half)  y = Mul(x, h)",
    ),
    ("Swish", "s = Sigmoid(x)  y = Mul(s, x)"),
    ("Swish", "n = Neg(x)  e = Exp(n)  a = Add(e, one)  y = Div(x, a)"),
    ("HardSwish", "a = Add(x, three)  c = Clip(a, zero, six)  m = Mul(x, c)  y = Div(m, six)"),
    ("HardSwish", "s = HardSigmoid<alpha=0.1666667>(x)  y = Mul(x, s)"),
    ("RMSNormalization", f"{RMS}  r = Sqrt(e)  i = Div(one, r)  n = Mul(x, i)  y = Mul(gain, n)"),
    ("RMSNormalization", f"{RMS}  i = Pow(e, down)  y = Mul(i, x)"),
    ("LayerNormalization", f"{CENTRED}  r = Sqrt(e)  n = Div(c, r)  g = Mul(n, gain)  y = Add(g, bias)"),
    ("LayerNormalization", f"{CENTRED}  r = Sqrt(e)  i = Reciprocal(r)  c2 = Sub(x, u)  y = Mul(c2, i)"),
]
LOOKALIKES = [
    "d = Div(x, two)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)",
    "s = HardSigmoid(x)  y = Mul(x, s)",
    "c = Min(x, six)  s = Sigmoid(x)  y = Mul(c, s)",
    "s = Sigmoid(x)  m = Mul(x, s)  y = Add(m, s)",
    "d = Div(x, root)  e = Erf(d)  a = Add(e, gain)  m = Mul(x, a)  y = Mul(m, half)",
    "p = Pow(x, two)  v = ReduceMean<axes=[1]>(p)  e = Add(v, tiny)  r = Sqrt(e)  y = Div(x, r)",
    f"{RMS}  r = Sqrt(e)  y = Div(r, x)",
    f"{RMS}  r = Sqrt(e)  y = Mul(x, r)",
    f"{RMS}  r = Sqrt(e)  n = Div(x, r)  y = Add(n, v)",
    f"{CENTRED}  r = Sqrt(e)  y = Div(x, r)",
]


def spelled(body):
    constants = NUMBERS | {"gain": normal(16), "bias": normal(16), "w": normal(16, 16, scale=0.25)}
    used = {name: value for name, value in constants.items() if f"{name})" in body or f"{name}," in body}
    return graph(f"(float[n,5,16] x) => (float[n,5,16] y) {{ {body} }}", opset=13, **used)


@pytest.mark.parametrize(("op_type", "body"), SPELLINGS)
def test_a_pattern_becomes_one_op_that_computes_the_same(op_type, body):
    source = spelled(body)
    model = load(source).model
    (pattern,) = find_patterns(model.graph)
    fused = to_proto(prepare(model, Plan("int8", opset=24, fusions={pattern.last.name: Fusion(op_type)})))
    assert op_types(fused) == [op_type]
    assert judged(source, fused, [{"x": normal(2, 5, 16, scale=3) + 1}]) > 100


@pytest.mark.parametrize("body", LOOKALIKES)
def test_what_only_looks_like_a_pattern_is_left_alone(body):
    assert not find_patterns(load(spelled(body)).model.graph)


def test_a_target_gets_the_ops_that_it_asks_for_and_the_plan_replays(tmp_path):
    source = spelled(f"{RMS}  r = Sqrt(e)  o = Div(x, r)  k = MatMul(o, w)  s = Sigmoid(k)  y = Mul(k, s)")
    data = samples(x=(2, 5, 16))
    result = lowcast.lower(source, tmp_path / "out.onnx", precision="int8", target="npu", data=data)
    assert {"RMSNormalization", "Swish"} <= set(op_types(result.model))
    assert result.plan.fusions["y_Mul"].nodes == ("s_Sigmoid", "y_Mul")
    assert judged(source, result.model, data) > 25
    assert lowcast.lower(source, plan=result.plan_file).model == onnx.load(tmp_path / "out.onnx")
    assert not lowcast.lower(source, precision="int8", data=data).plan.fusions


def test_a_pin_on_a_whole_pattern_goes_to_its_op_and_one_on_a_part_prevents_fusing():
    options = {"precision": "int8", "target": "npu", "data": samples(x=(2, 5, 16)), "widen": False}
    whole = lowcast.lower(spelled(ERF), force_nodes=["*"], **options)
    assert "Gelu" in op_types(whole.model) and not any("no effect" in note for note in whole.notes)
    assert "Erf" in op_types(lowcast.lower(spelled(ERF), keep_ops=["Erf"], **options).model)


def test_a_plan_that_fuses_what_the_model_lacks_is_refused():
    with pytest.raises(lowcast.InputError, match="fuses a Swish that ends at 'y_Mul'"):
        lowcast.lower(spelled(ERF), plan=Plan("fp16", opset=24, fusions={"y_Mul": Fusion("Swish")}))
    with pytest.raises(lowcast.InputError, match="'opset' must be 20 or more"):
        lowcast.lower(spelled(ERF), plan=Plan("fp16", fusions={"y_Mul": Fusion("Gelu")}))
