"""What the pages say, held against figures worked out here."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

import lowcast
from lowcast.diagnosis import survey
from lowcast.report.page import Beside, Chart, Diagram, Table, Views
from lowcast.report.pages import describe
from lowcast.support.errors import RunError
from tests import cases
from tests.models import attention, cnn, graph, judged, mlp, normal, on_disk, result_types, samples


def blocks(inner):
    for block in inner:
        if isinstance(block, Views | Beside):
            yield from blocks(block.full() if isinstance(block, Views) else [*block.main, *block.aside])
        else:
            yield block


def find(result, kind, title):
    return next(each for each in blocks(describe(result).blocks) if isinstance(each, kind) and title in each.title)


def layers(result):
    table = find(result, Table, "Layers")
    return {row[1]: dict(zip(table.columns, row, strict=True)) for row in table.rows}


def points(result, title):
    return {series.name: series.points for series in find(result, Chart, title).series}


def sqnr(want, got):
    return 10 * math.log10((want.astype(float) ** 2).sum() / ((got.astype(float) - want) ** 2).sum())


def test_own_and_inherited_errors_are_those_of_numpy():
    model, x = graph("(float[n] x) => (float[n] y) { e = Exp(x)  y = Sin(e) }"), normal(999)
    result = lowcast.lower(model, plan=lowcast.Plan("fp16"), data={"x": x})

    def half(array):
        return array.astype(np.float16).astype(np.float32)

    want, series = np.sin(np.exp(x)), points(result, "along the depth")
    assert series["Own"][-1].y == pytest.approx(sqnr(want, half(np.sin(half(np.exp(x))))), abs=0.1)
    assert series["With inherited"][-1].y == pytest.approx(sqnr(want, half(np.sin(half(np.exp(half(x)))))), abs=0.1)
    peaks = {point.row: point.y for point in points(result, "float16's range")["In float16"]}
    assert peaks == pytest.approx({"x": abs(x).max(), "e_Exp": np.exp(x).max(), "y_Sin": abs(want).max()})


def test_each_node_has_its_true_type_and_the_plans_reason():
    model, draw = cases.square_overflow()
    result = lowcast.lower(model, precision="fp16", data=[draw() for _ in range(3)])
    rows, types = layers(result), result_types(result.model)
    assert result.plan.kept
    for node in model.graph.node:
        assert rows[node.name]["Precision"] == types[node.name]
    assert all(choice.reason in rows[name]["Why"] for name, choice in result.plan.nodes.items())


@pytest.mark.parametrize(("zero", "clipped"), [(np.uint8(0), True), (np.int8(0), False)])
def test_a_grid_is_held_against_both_ends_of_its_tensor(zero, clipped):
    ports, x = "(float[n] x) => (float[n] y)", np.linspace(-1, 1, 99, dtype=np.float32)
    source = graph(f"{ports} {{ t = Tanh(x)  y = Neg(t) }}")
    text = f"{ports} {{ t = Tanh(x)  q = QuantizeLinear(t, s, z)  d = DequantizeLinear(q, s, z)  y = Neg(d) }}"
    result = lowcast.compare(source, graph(text, s=0.01, z=zero), data={"x": x})
    series, limits = points(result, "their grids"), np.iinfo(zero.dtype)
    assert [point.row for point in series["Clipped" if clipped else "Fits"]] == ["t_Tanh"]
    assert (series["Grid"][0].base, series["Grid"][0].y) == pytest.approx((0.01, max(-limits.min, limits.max) / 100))
    rounded = np.clip(np.rint(np.tanh(x) * 100), limits.min, limits.max) / 100
    assert list(layers(result)) == ["t_Tanh", "y_Neg"]
    assert layers(result)["t_Tanh"]["Own"] == f"{sqnr(np.tanh(x), rounded):.1f} dB"


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (attention, {"precision": "int8"}),
        (attention, {"precision": "int8", "rest": "fp16"}),
        (cnn, {"precision": "int8", "target": "ort-cpu"}),
    ],
)
def test_folded_and_smoothed_layers_have_figures(case, options):
    model, draw = case()
    result = lowcast.lower(model, data=[draw() for _ in range(3)], widen=False, **options)
    assert result.plan.smoothing or result.plan.folds
    heavy = [row for row in layers(result).values() if row["Op"] in ("MatMul", "Conv", "Gemm")]
    assert len(heavy) == sum(node.op_type in ("MatMul", "Conv", "Gemm") for node in model.graph.node)
    assert {row["Precision"] for row in heavy} == set(result.macs)
    assert all(10 < float(row["With inherited"].removesuffix(" dB")) < 70 for row in heavy)


def test_nodes_without_names_are_not_mistaken_for_one_another():
    ports = "(float[n] x) => (float[n] y)"
    source = graph(f"{ports} {{ a = Exp(x)  y = Exp(a) }}")
    text = f"{ports} {{ w = Exp(x)  a = Exp(x)  y = Exp(a) }}"
    candidate = graph(text)
    for node in (*source.graph.node, *candidate.graph.node):
        node.name = ""
    result = lowcast.compare(source, candidate, data=samples(1, x=(9,)))
    assert list(layers(result)) == [each.node for each in result.tensors]


def test_a_float16_search_estimates_its_curve_well():
    model, data = mlp(6, 32), samples(3, h0=(32, 32))
    plain = judged(model, lowcast.lower(model, plan=lowcast.Plan("fp16")).model, data)
    result = lowcast.lower(model, precision="fp16", data=data, min_sqnr=plain + 3)
    series = points(result, "against cost")
    assert (series["Estimated"][-1].x, series["Estimated"][-1].y) == pytest.approx((1, plain), rel=0.04)
    assert (series["This plan"][0].x, series["This plan"][0].y) == pytest.approx(
        (result.macs["float16"], result.sqnr_db)
    )


def test_the_graph_around_a_fault_has_the_models_edges():
    model, draw = cases.square_overflow()
    plain = lowcast.lower(model, plan=lowcast.Plan("fp16"), data=[draw()])
    nodes = {node.name: node for node in plain.model.graph.node}
    for result in (plain, lowcast.compare(model, plain.model, data=[draw()]), lowcast.diagnose(plain.model, [draw()])):
        boxes = find(result, Diagram, "Around the fault").boxes
        assert [box.name for box in boxes if box.kind == "fault"] == ["sq_Mul"]
        drawn = [box for box in boxes if box.kind != "value"]
        edges = {(boxes[at].name, box.name) for box in drawn for at in box.sources if boxes[at] in drawn}
        names = [box.name for box in drawn]
        assert len(edges) > 1
        assert edges == {(a, b) for a in names for b in names if nodes[a].output[0] in nodes[b].input}


def test_a_constant_that_overflowed_is_found_without_a_reference():
    model = graph("(float[n] x) => (float[n] y) { r = Relu(x)  m = Mul(r, low)  y = Softmax(m) }", low=-1e9)
    result = lowcast.diagnose(lowcast.lower(model, plan=lowcast.Plan("fp16")).model, samples(2, x=(9,)))
    assert (result.stage, result.nodes, result.cause) == ("graph", ("m_Mul",), "overflow")
    assert "float16: -inf" in [box.remark for box in find(result, Diagram, "Around the fault").boxes]


def test_only_an_html_report_pays_for_inner_tensors(cli, monkeypatch):
    calls, real = [], survey.Damage
    monkeypatch.setattr(survey, "Damage", lambda *models: calls.append(1) or real(*models))
    source, data = on_disk(mlp(), samples(2, h0=(2, 16)))
    command = ("lower", source, "-o", "out.onnx", "--precision", "fp16", "--data", data, "--report")
    assert (cli(*command, "r.json")[0], calls) == (0, [])
    assert not any(key.startswith("_") for key in json.loads(Path("r.json").read_text()))
    assert (cli(*command, "r.html")[0], calls) == (0, [1])


@pytest.mark.parametrize("failure", [RunError("No room."), MemoryError()])
def test_a_page_says_so_if_inner_tensors_cannot_be_had(monkeypatch, failure):
    def fail(*_):
        raise failure

    monkeypatch.setattr(survey.Damage, "measure", fail)
    result = lowcast.lower(mlp(), precision="fp16", data=samples(2, h0=(2, 16)))
    lowcast.write_report(result, "r.html")
    assert "Inner tensors were not compared" in Path("r.html").read_text("utf-8")
    assert layers(result)["m0_MatMul"]["Precision"] == "float16"


@pytest.mark.parametrize("x", [np.zeros(3), np.zeros(0), np.full(3, 1e-30), np.full(3, np.inf), np.full(3, 1e30)])
def test_extreme_values_leave_every_coordinate_finite(x):
    model = graph("(float[n] x) => (float[n] y) { a = Abs(x)  y = Sqrt(a) }")
    for precision in ("fp16", "bf16"):
        lowcast.write_report(lowcast.lower(model, plan=lowcast.Plan(precision), data={"x": x.astype("f")}), "r.html")
        assert not re.search(r'="[^"]*(nan|inf)[%" h]', Path("r.html").read_text("utf-8"))
