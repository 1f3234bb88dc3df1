"""Runs that are broken in ways which a wide estimate of rounding, or an earlier fault, could hide."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import lowcast
from benchmarks import faulty_backend, judge
from lowcast.diagnosis.case import Case, Failure, Miss
from lowcast.diagnosis.optimisers import locate_rewrite
from lowcast.diagnosis.reproducer import Reproducer
from lowcast.graph.load import load
from lowcast.runtime.backends.command import Command
from lowcast.runtime.backends.hosted import HostedOrt
from lowcast.runtime.oracle.estimate import Estimate
from tests.models import graph, mlp, normal, op_types, run_reproducer, samples


@pytest.fixture
def planted(monkeypatch):
    """Like `faulty`, but it runs in this process, which is much quicker. Reproducers cannot be run on it."""

    def backend(*faults):
        def call(self, words):
            model, inputs, outputs = words[1:]
            live = faulty_backend.session(onnx.load(model), faults)
            with np.load(inputs) as feed:
                np.savez(outputs, *live.run(None, dict(feed)))

        monkeypatch.setattr(Command, "_call", call)
        return "cmd:true {model} {inputs} {outputs}"

    return backend


@pytest.mark.parametrize("draws", [None, (np.array([np.nan, 1.0]),)], ids=["open", "unbounded"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_no_tolerance_covers_a_value_that_is_not_finite(draws, value):
    assert Estimate(np.ones(2), draws).wrong(np.float32([value, 1])).tolist() == [True, False]


def test_a_kernel_whose_small_error_becomes_infinite():
    model = graph("(float[4] x) => (float[4] y) { s = Softplus(x)  y = Log(s) }", 20)
    data = [{"x": np.float32([-48, -21, *normal(2)])} for _ in range(2)]
    if np.isfinite(next(lowcast.run(model, data, backend="openvino").outputs())["y"]).all():
        pytest.skip("this OpenVINO's Softplus stays above zero")
    result = lowcast.diagnose(model, data, "out", backend="openvino")
    assert (result.verdict, result.stage, result.nodes) == ("fail", "kernel", ("s_Softplus",))
    assert run_reproducer("out/repro")[0] == 1


def standardise(tail):
    text = f"""(float[1,50,8] x) => (float[1,50,8] y) {{ mean = ReduceMean<axes=[1]>(x)  sq = Mul(x, x)
        power = ReduceMean<axes=[1]>(sq)  mean_sq = Mul(mean, mean)  var = Sub(power, mean_sq)  {tail}
        safe = Add(std, eps)  c = Sub(x, mean)  y = Div(c, safe) }}"""
    return graph(text, eps=1e-5), [{"x": normal(1, 50, 8, scale=2e-3) + 21} for _ in range(2)]


def test_a_nan_from_cancellation_is_the_graphs_fault():
    result = lowcast.diagnose(*standardise("std = Sqrt(var)"), "out")
    assert (result.verdict, result.stage, result.nodes, result.cause) == ("fail", "graph", ("var_Sub",), "cancellation")
    assert run_reproducer("out/repro")[0] == 1


def test_outputs_that_rounding_could_make_anything_do_not_pass(planted):
    result = lowcast.diagnose(*standardise("size = Abs(var)  std = Sqrt(size)"), backend=planted())
    assert (result.verdict, result.faults) == ("unverified", ())
    assert "too wide to judge" in result.notes[0]


@pytest.mark.parametrize(
    ("body", "node", "cause"),
    [
        ("r = Sqrt(x)  y = Neg(r)", "r_Sqrt", "different result"),
        ("a = Mul(x, big)  e = Exp(a)  y = Neg(e)", "e_Exp", "overflow"),
        ("a = Mul(x, big)  e = Exp(a)  s = ReduceSum(e)  y = Div(e, s)", "e_Exp", "overflow"),
        ("n = Abs(x)  a = Mul(n, low)  e = Exp(a)  y = Log(e)", "e_Exp", "underflow"),
    ],
)
def test_other_graphs_that_break_on_any_backend(planted, body, node, cause):
    model = graph(f"(float[n] x) => (float[n] y) {{ {body} }}", big=100.0, low=-100.0)
    result = lowcast.diagnose(model, {"x": np.float32([-2, 0.1, 2])}, backend=planted())
    assert (result.stage, result.nodes, result.cause) == ("graph", (node,), cause)


def test_an_infinity_that_is_meant_passes(planted):
    model = graph("(float[n] x) => (float[n] y) { y = Log(x) }")
    assert lowcast.diagnose(model, {"x": np.float32([0, 2])}, backend=planted()).verdict == "pass"


def test_the_readers_of_a_kernels_nan_are_not_blamed(planted):
    text = "(float[4,8] x) => (float[4,8] y, int64[4,1] k) { t = Tanh(x)  y = Relu(t)  k = ArgMin<axis=1>(t) }"
    result = lowcast.diagnose(graph(text), samples(2, x=(4, 8)), backend=planted({"node": "t_Tanh", "kind": "nan"}))
    assert (result.stage, result.nodes) == ("kernel", ("t_Tanh",))


def quantised_layers(depth, first):
    layers = " ".join(
        f"w{i} = DequantizeLinear(k{i}, unit)  m{i} = MatMul(d{i}, w{i})  q{i + 1} = QuantizeLinear(m{i}, step, mid)"
        f"  d{i + 1} = DequantizeLinear(q{i + 1}, step, mid)"
        for i in range(depth)
    )
    rotations = {f"k{i}": np.rint(np.linalg.qr(normal(32, 32))[0] * 80).astype(np.int8) for i in range(depth)}
    text = f"(float[8,32] x) => (float[8,32] d{depth}) {{ {first}  {layers} }}"
    return graph(text, unit=1 / 80, step=0.03, coarse=0.2, mid=np.uint8(128), **rotations)


DOUBLE_PAIR = """a = QuantizeLinear(x, coarse, mid)  b = DequantizeLinear(a, coarse, mid)
    c = QuantizeLinear(b, step, mid)  d0 = DequantizeLinear(c, step, mid)"""


def test_a_merged_double_pair_before_many_quantised_layers():
    model, data = quantised_layers(12, DOUBLE_PAIR), samples(1, x=(8, 32))
    if judge.agreement(judge.run(model, data), judge.run(model, data, optimise=True))[0] > 27:
        pytest.skip("this ONNX Runtime keeps both pairs")
    result = lowcast.diagnose(model, data, "out")
    assert (result.stage, result.passes) == ("pass", ("DoubleQDQPairsRemover",))
    assert result.nodes == ("a_QuantizeLinear", "b_DequantizeLinear", "c_QuantizeLinear", "d0_DequantizeLinear")
    assert run_reproducer("out/repro")[0] == 1


def test_a_dynamically_quantised_model_names_the_layers_that_lose_most():
    model = mlp(5, 32)
    for index in (1, 3):  # one large weight leaves the others few steps
        weight = onnx.numpy_helper.to_array(model.graph.initializer[index]).copy()
        weight[0, 0] = 40
        model.graph.initializer[index].CopyFrom(onnx.numpy_helper.from_array(weight, f"w{index}"))
    quantization.quantize_dynamic(onnx.load_from_string(model.SerializeToString()), "dynamic.onnx")
    result = lowcast.diagnose("dynamic.onnx", samples(2, h0=(16, 32)), "out", reference=model, mode="graph")
    assert (result.stage, result.cause) == ("graph", "coarse rounding")
    assert set(result.nodes) == {"m1_MatMul_quant", "m3_MatMul_quant"}
    assert len(result.reproducers) == 2


def test_the_fault_with_the_largest_effect_comes_first(planted):
    small = [{"node": f"m{index}_MatMul", "kind": "float16"} for index in range(6)]
    large = {"node": "m4_MatMul", "kind": "tail", "fused_with": "h4_Tanh"}
    result = lowcast.diagnose(mlp(6), samples(2, h0=(4, 16)), backend=planted(*small, large))
    assert result.faults[0].nodes == ("h4_Tanh", "m4_MatMul")
    assert set(result.faults[1].nodes) == {fault["node"] for fault in small}


def test_each_fault_of_one_op_type_gets_its_own_reproducer(planted):
    backend = planted({"node": "m1_MatMul", "kind": "channel"}, {"node": "m4_MatMul", "kind": "tail"})
    result = lowcast.diagnose(mlp(6), samples(2, h0=(4, 16)), "out", backend=backend)
    assert [fault.nodes for fault in result.faults] == [("m4_MatMul",), ("m1_MatMul",)]
    names = [[node.name for node in onnx.load(folder / "model.onnx").graph.node] for folder in result.reproducers]
    assert names == [["m4_MatMul"], ["m1_MatMul"]]


def test_a_second_fault_that_only_a_later_sample_shows(planted):
    data = samples(4, h0=(4, 16))
    data[3]["h0"] *= 20
    backend = planted({"node": "h2_Tanh", "kind": "channel"}, {"node": "m0_MatMul", "kind": "clamp", "limit": 8})
    found = {fault.nodes: fault.sample for fault in lowcast.diagnose(mlp(), data, backend=backend).faults}
    assert found == {("h2_Tanh",): "sample 0", ("m0_MatMul",): "sample 3"}


CELL = "m = MatMul(h, w)  s = Add(m, row)  next = Tanh(s)"
LOOPS = {
    "Loop": f"""Loop(steps, , start) <body = b (int64 i, bool go, float[2,8] h) => (bool more, float[2,8] next) {{
        more = Identity(go)  row = Gather(x, i)  {CELL} }}>""",
    "Scan": f"""Scan(start, x) <num_scan_inputs=1,
        body = b (float[2,8] h, float[2,8] row) => (float[2,8] next) {{ {CELL} }}>""",
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("kind", ["tail", "clamp", None])
def test_the_node_inside_a_loop_is_named(planted, loop, kind):
    text = f"(float[6,2,8] x) => (float[2,8] y) {{ y = {LOOPS[loop]} }}"
    model = graph(text, steps=6, start=normal(2, 8), w=normal(8, 8, scale=0.3))
    sample = {"x": normal(6, 2, 8)}
    sample["x"][3, 0, 0] = 30  # only one iteration in the middle passes the limit
    faults = [{"node": "s_Add", "kind": kind, "limit": 20}] if kind else []
    result = lowcast.diagnose(model, sample, "out", backend=planted(*faults))
    assert (result.verdict, result.nodes) == (("fail", ("s_Add",)) if kind else ("pass", ()))
    if kind:
        assert op_types(onnx.load("out/repro/model.onnx")) == ["Add"]


def test_shrinking_does_not_stray_from_a_large_error_to_a_small_one(planted):
    """As on a backend that computes a float product in float16, and scrambles a quantised one."""
    first = "a = QuantizeLinear(x, step, mid)  d0 = DequantizeLinear(a, step, mid)"
    small = {"node": "m1_MatMul", "kind": "float16"}
    large = {"node": "m1_MatMul", "kind": "tail", "fused_with": "d1_DequantizeLinear"}
    result = lowcast.diagnose(quantised_layers(3, first), samples(1, x=(8, 32)), backend=planted(small, large))
    assert result.faults[0].nodes == ("d1_DequantizeLinear", "m1_MatMul")


def test_a_large_fault_that_every_view_switches_off_is_not_lost_behind_small_ones(planted):
    small = [{"node": f"h{index}_Tanh", "kind": "float16"} for index in (2, 5)]
    large = {"node": "h2_Tanh", "kind": "tail", "fused_with": "m1_MatMul"}
    result = lowcast.diagnose(mlp(5), samples(1, h0=(4, 16)), backend=planted(*small, large))
    assert result.faults[0].nodes == ("m1_MatMul", "h2_Tanh")


def test_a_region_that_an_optimiser_rewrites_is_judged_alone():
    model, data = quantised_layers(4, DOUBLE_PAIR), samples(1, x=(8, 32))
    case, runtime = Case(load(model).model, data[0]), HostedOrt(60)
    if judge.agreement(judge.run(model, data), judge.run(model, data, optimise=True))[0] > 27:
        pytest.skip("this ONNX Runtime keeps both pairs")
    located = locate_rewrite(case, "", runtime, runtime.open(case.model)(case.sample))
    assert located.nodes == ("a_QuantizeLinear", "b_DequantizeLinear", "c_QuantizeLinear", "d0_DequantizeLinear")


def test_a_small_fault_does_not_inherit_the_effect_of_a_large_one_before_it(planted):
    backend = planted({"node": "m0_MatMul", "kind": "tail"}, {"node": "h2_Tanh", "kind": "float16"})
    large, small = lowcast.diagnose(mlp(), samples(1, h0=(4, 16)), backend=backend).faults
    assert (large.nodes, small.nodes) == (("m0_MatMul",), ("h2_Tanh",))
    assert float(re.search(r"outputs at ([\d.]+) dB", small.detail)[1]) > 60


def in_pieces(op):
    return graph(f"(float[4,8] x) => (seq(float[1,8]) y) {{ a = {op}(x)  y = SplitToSequence(a) }}")


@pytest.mark.parametrize("kind", ["nan", "tail", None])
def test_a_fault_that_reaches_only_a_sequence(planted, kind):
    faults = [{"node": "a_Tanh", "kind": kind}] if kind else []
    result = lowcast.diagnose(in_pieces("Tanh"), samples(2, x=(4, 8)), backend=planted(*faults))
    assert (result.verdict, result.nodes) == (("fail", ("a_Tanh",)) if kind else ("pass", ()))


def test_a_nan_that_the_graph_puts_into_a_sequence(planted):
    result = lowcast.diagnose(in_pieces("Sqrt"), samples(1, x=(4, 8)), backend=planted())
    assert (result.verdict, result.stage, result.nodes) == ("fail", "graph", ("a_Sqrt",))


def test_a_kernel_that_builds_a_sequence_wrongly(monkeypatch):
    def call(self, words):
        model, inputs, outputs = words[1:]
        with np.load(inputs) as feed:
            results = faulty_backend.session(onnx.load(model), []).run(None, dict(feed))
        np.savez(outputs, *(each[::-1] if isinstance(each, list) else each for each in results))

    monkeypatch.setattr(Command, "_call", call)
    backend = "cmd:true {model} {inputs} {outputs}"
    result = lowcast.diagnose(in_pieces("Tanh"), samples(1, x=(4, 8)), "out", backend=backend)
    assert (result.verdict, result.nodes) == ("fail", ("y_SplitToSequence",))
    assert op_types(onnx.load("out/repro/model.onnx")) == ["SplitToSequence"]


def test_the_reproducer_of_a_sequence_passes_on_a_sound_backend():
    case = Case(load(in_pieces("Tanh")).model, {"x": normal(4, 8)})
    failure = Failure(case, Miss("y", case.expected["y"], np.zeros(32, np.float32)))
    Path("repro").mkdir()
    Reproducer.of(failure, HostedOrt(60).script()).write(Path("repro"))
    assert np.load("repro/expected.npz")["y"].shape == (32,)
    assert run_reproducer("repro")[0] == 0


def test_a_nan_that_the_graph_makes_inside_a_loop(planted):
    text = """(float[4] x) => (float[4] y) { y = Loop(steps, , x) <body = b (int64 i, bool go, float[4] h)
        => (bool more, float[4] next) { more = Identity(go)  a = Add(h, h)  r = Sqrt(a)  next = Neg(r) }> }"""
    result = lowcast.diagnose(graph(text, steps=3), {"x": np.float32([1, 2, 3, 4])}, backend=planted())
    assert (result.stage, result.nodes) == ("graph", ("r_Sqrt",))


def test_a_number_where_the_exact_output_is_nan_does_not_pass(monkeypatch):
    def call(self, words):
        inputs, outputs = words[2:]
        with np.load(inputs) as feed:
            np.savez(outputs, np.sqrt(np.maximum(feed["x"], 0)))

    monkeypatch.setattr(Command, "_call", call)
    model = graph("(float[2] x) => (float[2] y) { y = Sqrt(x) }")
    data = [{"x": np.float32([1, 2])}, {"x": np.float32([1, -2])}]
    result = lowcast.diagnose(model, data, backend="cmd:true {model} {inputs} {outputs}")
    assert (result.verdict, result.faults) == ("unverified", ())
    assert "On sample 1 the exact outputs hold NaN" in result.notes[0]
