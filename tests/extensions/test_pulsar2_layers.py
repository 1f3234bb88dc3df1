"""What `layer_configs` selects, and what the written model then computes in."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import lowcast
from benchmarks import judge
from lowcast.extensions.pulsar2.binding import read_request
from lowcast.extensions.pulsar2.recipe import layer_types_of
from lowcast.graph.load import load
from lowcast.targets import load_target
from tests.models import attention, graph, normal

EVERYTHING = {"start_tensor_names": ["DEFAULT"], "end_tensor_names": ["DEFAULT"]}
NORM = {"m_ReduceMean", "d_Sub", "sq_Mul", "v_ReduceMean", "ve_Add", "sd_Sqrt", "u_Div", "g_Mul", "n_Add"}
SWISH = {"gate_Sigmoid", "sw_Mul"}
GELU = {"h_Div", "e_Erf", "e1_Add", "p_Mul", "ge_Mul"}
DENSE = {"f_MatMul", "fb_Add"}


def block():
    text = """(float[1,6,8] x) => (float[1,6,6] y) {
        m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  sq = Mul(d, d)  v = ReduceMean<axes=[-1]>(sq)  ve = Add(v, tiny)
        sd = Sqrt(ve)  u = Div(d, sd)  g = Mul(u, gain)  n = Add(g, shift)
        f = MatMul(n, w)  fb = Add(f, shift)  gate = Sigmoid(fb)  sw = Mul(fb, gate)
        h = Div(sw, root)  e = Erf(h)  e1 = Add(e, one)  p = Mul(sw, e1)  ge = Mul(p, half)
        r = Add(ge, x)  t = Transpose<perm=[0,2,1]>(r)  s = MatMul(r, t)  y = Sigmoid(s) }"""
    numbers = {"tiny": 1e-5, "root": 2**0.5, "one": 1.0, "half": 0.5}
    return graph(text, opset=13, gain=normal(8), shift=normal(8), w=normal(8, 8, scale=0.3), **numbers)


def types(*entries):
    config = read_request({"quant": {"layer_configs": list(entries)}}, {}).config
    return layer_types_of(load(block()).model, config, load_target("npu"))


def build(model, shape, *entries, **switches):
    onnx.save(model, "m.onnx")
    Path("set").mkdir(exist_ok=True)
    for index in range(8):
        np.save(f"set/{index}", normal(*shape))
    data = {"tensor_name": "DEFAULT", "calibration_dataset": "set", "calibration_format": "Numpy"}
    quant = {"input_configs": [data], "layer_configs": list(entries), **switches}
    return lowcast.build({"input": "m.onnx", "output_dir": "out", "quant": quant})


def stored_as(model, name, index=0):
    """The integer type that a node reads that input from, or None if it reads floats."""
    writers = {output: node for node in model.graph.node for output in node.output}
    writer = writers[next(node for node in model.graph.node if node.name == name).input[index]]
    if writer.op_type != "DequantizeLinear":
        return None
    zero = next(each for each in model.graph.initializer if each.name == writer.input[2])
    return onnx.helper.tensor_dtype_to_np_dtype(zero.data_type).name


@pytest.mark.parametrize(
    ("op_type", "nodes"),
    [
        ("MatMul", {"s_MatMul"}),
        ("FullyConnected", DENSE),
        ("Swish", SWISH),
        ("silu", SWISH),
        ("Gelu", GELU),
        ("LayerNormalization", NORM),
        ("Add", {"r_Add"}),
        ("Sigmoid", {"y_Sigmoid"}),
    ],
)
def test_types_are_matched_after_fusing(op_type, nodes):
    found = types({"op_type": op_type, "data_type": "U16"})
    assert found.pins.precisions == dict.fromkeys(nodes, "int16")
    assert set(found.selections[0].nodes) == nodes and not found.pins.notes


def test_naming_one_node_selects_its_fused_layer():
    assert types({"layer_name": "e_Erf", "data_type": "FP32"}).pins.kept == GELU


@pytest.mark.parametrize("wide", [EVERYTHING, {"start_tensor_names": "x", "end_tensor_names": "y"}])
@pytest.mark.parametrize("order", [1, -1])
def test_a_narrow_range_survives_one_that_contains_it(wide, order):
    narrow = {"start_tensor_names": "r", "end_tensor_names": "y", "data_type": "FP32"}
    found = types(*[narrow, wide | {"data_type": "U16"}][::order])
    assert found.pins.kept == {"s_MatMul", "y_Sigmoid"}
    assert found.pins.forced == NORM | DENSE | SWISH | GELU | {"r_Add"}
    assert found.selections[::order][1].overruled == ("s_MatMul", "y_Sigmoid")


def test_of_two_ranges_that_overlap_the_later_wins():
    first = {"start_tensor_names": "ge", "end_tensor_names": "s", "data_type": "FP32"}
    second = {"start_tensor_names": "r", "end_tensor_names": "y", "data_type": "U16"}
    assert types(first, second).pins.kept == {"r_Add"}


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"op_types": ["Add", "Mul"]}, "every Mul is part of a Gelu or a LayerNormalization or a Swish"),
        ({"op_types": ["Add", "Conv"]}, "the model has no Conv"),
        ({"op_types": ["Add", "Transpose"]}, "no Transpose gets a type, since it only moves"),
        ({"op_type": "InverseSigmoid"}, "has no effect: the model has no InverseSigmoid node"),
        ({"op_type": "SpatialTransformer"}, "does not recognise one that is spelled out"),
        ({"layer_names": ["s_MatMul", "t_Transpose"]}, "'t_Transpose' gets no type, since it only moves"),
        ({"layer_name": "op_1:onnx.FullyConnected"}, "only in Pulsar2's own graph"),
        ({"start_tensor_names": "op_5:AxQuantizedConv_out", "end_tensor_names": "y"}, "name the ONNX tensor"),
        ({"start_tensor_names": "s", "end_tensor_names": "r"}, "no path leads"),
        ({"op_type": "MatMul", "weight_data_type": "S16"}, "weight_data_type S16 has no effect"),
        ({"op_type": "MatMul", "weight_data_type": "FP32"}, "weight_data_type has no effect but on Conv"),
        ({"op_type": "MatMul", "output_data_type": "FP32"}, "output_data_type has no effect but on Conv"),
        ({"op_type": "MatMul", "data_type": "S16"}, "S16 is written as U16"),
    ],
)
def test_what_has_no_effect_gets_its_true_reason(entry, said):
    [note] = types(entry).pins.notes
    assert note.startswith("quant.layer_configs[0]") and said in note


def test_an_entry_that_loses_every_layer_names_the_winner():
    [note] = types({"op_type": "MatMul", "data_type": "U16"}, {"layer_name": "s_MatMul"}).pins.notes
    assert note == "quant.layer_configs[0] has no effect: what it selects goes to quant.layer_configs[1]."


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"op_type": "Gleu"}, "Did you mean 'Gelu'"),
        ({"layer_name": "s_Matmul"}, "no such node"),
        ({"start_tensor_names": "s_MatMul", "end_tensor_names": "y"}, "no such tensor"),
        ({"start_tensor_names": "x"}, "needs one of"),
    ],
)
def test_a_selector_that_cannot_be_meant_is_refused(entry, message):
    with pytest.raises(lowcast.InputError, match=message):
        types(entry)


def test_the_written_model_has_the_types_and_the_report_lists_the_nodes(cli):
    entry = {"op_types": ["MatMul", "LayerNormalization"], "data_type": "U16"}
    result = build(block(), (1, 6, 8), entry)
    reads = [stored_as(result.model, name) for name in ("n_Add", "f_MatMul", "s_MatMul")]
    assert reads == ["uint16", "uint8", "uint16"] and not result.lowered.snapshot.in_float
    [listed] = json.loads(Path("out/report.json").read_text())["layer_configs"]
    assert set(listed["nodes"]) == NORM | {"s_MatMul"}

    data = {"tensor_name": "x", "calibration_dataset": "set", "calibration_format": "Numpy"}
    Path("c.json").write_text(json.dumps({"quant": {"input_configs": data, "layer_configs": entry}}))
    _, printed = cli("build", "--config", "c.json", "--input", "m.onnx", "--output_dir", "out", "--report", "r.html")
    assert "m_ReduceMean" in printed and "sd_Sqrt" in Path("r.html").read_text()


@pytest.mark.parametrize(("reader", "product"), [("U8", "uint8"), ("U16", "uint16")])
def test_a_fully_connected_layer_rounds_no_coarser_than_its_reader_takes(reader, product):
    model = build(block(), (1, 6, 8), {"op_type": "Swish", "data_type": reader}).model
    assert [stored_as(model, name) for name in ("f_MatMul", "fb_Add")] == ["uint8", product]


def test_an_8_bit_op_reads_8_bits_from_a_16_bit_one_and_writes_what_its_reader_takes():
    model = graph("(float[1,8] x) => (float[1,8] y) { t = Tanh(x)  r = Add(t, x)  y = Sigmoid(r) }")
    built = build(model, (1, 8), {"op_types": ["Tanh", "Sigmoid"], "data_type": "U16"}).model
    assert [stored_as(built, "r_Add", index) for index in (0, 1)] == ["uint8", "uint8"]
    assert [stored_as(built, name) for name in ("t_Tanh", "y_Sigmoid")] == ["uint16", "uint16"]


def test_smoothing_that_gains_nothing_says_so():
    model = graph("(float[1,8] x) => (float[1,8] y) { y = Tanh(x) }")
    assert not any("smooth" in note for note in build(model, (1, 8)).notes)
    assert any("changed nothing" in note for note in build(model, (1, 8), enable_smooth_quant=True).notes)


def test_a_type_that_no_entry_asked_for_is_reported():
    model = graph("(float[1,8] x) => (float[1,8] y) { s = Mul(x, k)  y = Sin(s) }", k=normal(8))
    assert any("U16 went to 's_Mul'" in note for note in build(model, (1, 8)).notes)
    assert not any("U16 went" in note for note in build(model, (1, 8), EVERYTHING).notes)


@pytest.mark.parametrize(("output", "stored"), [(None, "uint8"), ("U16", "uint16"), ("FP32", None)])
def test_output_data_type_is_what_a_float_reader_of_a_conv_gets(output, stored):
    text = """(float[1,3,6,6] x) => (float[1,4,6,6] y, float[1,4,6,6] z) {
        c = Conv(x, w)  y = Sigmoid(c)  z = Tanh(c) }"""
    model = graph(text, w=normal(4, 3, 1, 1))
    conv = {"op_type": "Conv", "data_type": "U8", "output_data_type": output}
    result = build(model, (1, 3, 6, 6), conv, {"op_type": "Sigmoid", "data_type": "FP32"})
    assert [stored_as(result.model, "c_Conv", index) for index in (0, 1)] == ["uint8", "int8"]
    assert stored_as(result.model, "y_Sigmoid") == stored
    assert stored_as(result.model, "z_Tanh") == (stored or "uint8")
    assert result.verdict == "pass" and not result.no_effect
    replayed = lowcast.lower("m.onnx", plan="out/compiled.plan.json", target="npu").model
    assert stored_as(replayed, "y_Sigmoid") == stored


@pytest.mark.parametrize("dataset", ["/path/to/dataset", "s3://bucket/data.zip", ""])
def test_a_quantised_model_needs_no_dataset_and_keeps_its_layer_configs(dataset):
    data = [{"x": normal(1, 6, 8)} for _ in range(8)]
    quantised = build(block(), (1, 6, 8), {"op_type": "MatMul", "data_type": "U16"}).model
    onnx.save(quantised, "q.onnx")
    entries = [{"op_type": "MatMul", "data_type": "S16"}, {"op_type": "FullyConnected", "data_type": "U16"}]
    quant = {"input_configs": [{"tensor_name": "DEFAULT", "calibration_dataset": dataset}], "layer_configs": entries}
    result = lowcast.build({"input": "q.onnx", "output_dir": "again", "model_type": "QuantONNX", "quant": quant})
    assert result.verdict == "unverified" and any("is not here" in note for note in result.notes)
    assert [each.nodes for each in result.layer_configs] == [("s_MatMul",), ()]
    assert result.lowered.plan.precision_of("s_MatMul") == "int16"
    assert any("layer_configs[1] has no effect: the model's own Q/DQ nodes" in note for note in result.notes)
    assert judge.agreement(judge.run(quantised, data), judge.run(result.model, data))[1] > 0.99999


def test_attention_builds_wholly_in_integers():
    model, draw = attention()
    onnx.save(model, "m.onnx")
    for index in range(8):
        for name, array in draw().items():
            Path(name).mkdir(exist_ok=True)
            np.save(f"{name}/{name}_{index}", array)
    sets = [{"tensor_name": n, "calibration_dataset": n, "calibration_format": "Numpy"} for n in ("x", "hidden")]
    wide = {"op_types": ["LayerNormalization", "Softmax", "MatMul"], "data_type": "U16"}
    result = lowcast.build(
        {"input": "m.onnx", "output_dir": "out", "quant": {"input_configs": sets, "layer_configs": [wide]}}
    )
    assert result.layer_configs[0].nodes == ("n_LayerNormalization", "s_MatMul", "p_Softmax", "mixed_MatMul")
    assert result.cosine > 0.99 and not result.lowered.snapshot.in_float
