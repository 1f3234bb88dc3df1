from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes import common

import lowcast
from tests import cases
from tests.models import graph, mlp, normal, on_disk, op_types, run_reproducer, samples


@pytest.mark.parametrize("with_reference", [True, False])
def test_an_overflow_is_the_graphs_fault(with_reference):
    model, draw = cases.square_overflow()
    plain = lowcast.lower(model, plan=lowcast.Plan("fp16")).model
    result = lowcast.diagnose(plain, [draw() for _ in range(3)], "out", reference=model if with_reference else None)
    assert (result.stage, result.nodes, result.cause) == ("graph", ("sq_Mul",), "overflow")
    assert op_types(onnx.load("out/repro/model.onnx")) == ["Mul"]
    assert run_reproducer("out/repro")[0] == 1


def test_clipping_by_a_quantiser():
    ports = "(float[n] x) => (float[n] y)"
    source = graph(f"{ports} {{ e = Exp(x)  y = Sqrt(e) }}")
    text = f"{ports} {{ e = Exp(x)  q = QuantizeLinear(e, s)  d = DequantizeLinear(q, s)  y = Sqrt(d) }}"
    result = lowcast.diagnose(graph(text, s=0.002), samples(x=(99,)), reference=source)
    assert (result.stage, result.cause) == ("graph", "clipping")


def test_in_float32_a_difference_at_60_db_is_a_fault_but_reordering_is_not():
    text = "(float[n] x) => (float[n] y) {{ a = Tanh(x)  b = {}  y = Add(b, x) }}"
    source, data = graph(text.format("Div(a, c)"), c=3.0), samples(x=(99,))
    assert lowcast.diagnose(graph(text.format("Mul(a, c)"), c=1 / 3), data, reference=source).verdict == "pass"
    result = lowcast.diagnose(graph(text.format("Mul(a, c)"), c=0.333), data, reference=source)
    assert (result.nodes, result.cause) == (("b_Mul",), "different result")


def original_framework(model, x, checkpoints, activation):
    for index, weight in enumerate(map(onnx.numpy_helper.to_array, model.graph.initializer)):
        checkpoints.save("linear", (x := x @ weight).T)
        checkpoints.save("act", x := activation(x) if index == 1 else np.tanh(x))


@pytest.mark.parametrize("activation", [np.sin, np.cos], ids=["similar", "unrelated"])
def test_golden_checkpoints_with_other_names_and_layouts(activation):
    model, data = mlp(), samples(1, h0=(5, 16))
    original_framework(model, data[0]["h0"], lowcast.Checkpoints("right"), np.tanh)
    original_framework(model, data[0]["h0"], lowcast.Checkpoints("other"), activation)
    assert lowcast.diagnose(model, data, golden="right", mode="graph").verdict == "pass"
    result = lowcast.diagnose(model, data, "out", golden="other", mode="graph")
    assert (result.stage, result.nodes) == ("graph", ("h2_Tanh",))
    assert run_reproducer("out/repro")[0] == 1


def test_golden_outputs_are_checked_on_every_sample():
    model, data = mlp(), samples(3, h0=(5, 16))
    lowcast.run(model, data, "golden")
    assert lowcast.diagnose(model, data, golden="golden", mode="graph").verdict == "pass"
    np.savez("golden/002.npz", h3=normal(5, 16))
    assert lowcast.diagnose(model, data, golden="golden", mode="graph").faults[0].sample == "sample 2"


def harmless(model):
    model.doc_string = "seen"


def tanh_to_softsign(model: ir.Model):
    model.graph[3].op_type = "Softsign"


def drops_a_node(model):
    del model.graph.node[0]
    return model


def raises(model):
    raise KeyError("weights")


@pytest.mark.parametrize(
    ("bad", "cause"), [(tanh_to_softsign, "different result"), (drops_a_node, "invalid model"), (raises, "crash")]
)
def test_the_first_bad_pass_of_a_pipeline(bad, cause):
    passes = [harmless, ir.passes.Sequential(common.RemoveUnusedNodesPass()), bad, raises]
    result = lowcast.diagnose(mlp(), samples(h0=(4, 16)), passes=passes, mode="pass")
    assert (result.stage, result.passes, result.cause) == ("pass", (bad.__name__,), cause)


def test_a_folder_of_dumps(cli):
    model = mlp()
    path, data = on_disk(model, samples(h0=(4, 16)))
    Path("dumps").mkdir()
    onnx.save(model, "dumps/2_fold.onnx")
    model.graph.node[3].op_type = "Softsign"
    for name in ("9_fuse", "10_clean"):
        onnx.save(model, f"dumps/{name}.onnx")
    code, text = cli("diagnose", path, "--data", data, "-o", "out", "--passes", "dumps")
    assert code == 1
    assert "9_fuse is at fault" in text
    assert text.index("h2 = Tanh(m1)") < text.index("h2 = Softsign(m1)")
    assert run_reproducer("out/repro")[0] == 1


def test_lowcasts_own_passes():
    model, draw = cases.square_overflow()
    data = [draw() for _ in range(3)]
    careful = lowcast.lower(model, precision="fp16", data=data).plan
    assert lowcast.diagnose(model, data, passes=careful, mode="pass").verdict == "pass"
    result = lowcast.diagnose(model, data, passes=lowcast.Plan("fp16"), mode="pass")
    assert (result.passes, result.nodes) == (("lower_types",), ("sq_Mul",))
