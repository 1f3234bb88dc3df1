"""Models as exporters and caches leave them."""

import hashlib
import resource
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import lowcast
from lowcast.graph import limits
from lowcast.graph.load import load
from tests.models import graph, judged, mlp, normal, on_disk, result_types, samples


@pytest.mark.parametrize("opset", range(7, onnx.defs.onnx_opset_version() + 1))
def test_every_opset_gives_the_same_result(opset):
    """In the emulator alone, since ONNX Runtime lacks kernels for the newest opsets."""
    model, given = mlp(depth=1), {"data": samples(4, h0=(2, 16)), "target": "generic"}
    expected = {precision: lowcast.lower(model, precision=precision, **given) for precision in ("fp16", "int8")}
    model.opset_import[0].version = opset
    for precision, want in expected.items():
        result = lowcast.lower(model, precision=precision, **given)
        assert (result.verdict, result.sqnr_db) == ("pass", pytest.approx(want.sqnr_db))
        assert result.model.opset_import[0].version >= opset
        onnx.checker.check_model(result.model, full_check=True)


@pytest.mark.parametrize("ir_version", [3, 8])
def test_initializers_listed_as_inputs_are_constants(ir_version):
    model, data = mlp(), samples(h0=(2, 16))
    model.ir_version, model.opset_import[0].version = ir_version, 8
    model.graph.input.extend(
        helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in model.graph.initializer
    )
    result = lowcast.lower(model, precision="fp16", data=data)
    assert [each.name for each in result.model.graph.input] == ["h0"]
    assert (result.verdict, result.macs) == ("pass", {"float16": 1})


@pytest.mark.parametrize("spelling", [{"dim_value": -1}, {"dim_param": "?"}, {"dim_param": ""}])
def test_open_dimensions_need_not_be_equal(spelling):
    text = """(float[a,4] x, float[b,4] z) => (float[c,4] y) {
        p = Neg(x)  q = Neg(z)  s = Abs(p)  t = Abs(q)  both = Concat<axis=0>(s, t)  y = MatMul(both, w) }"""
    clean, data = graph(text, w=normal(4, 4)), samples(x=(2, 4), z=(5, 4))
    model = onnx.ModelProto.FromString(clean.SerializeToString())
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].CopyFrom(onnx.TensorShapeProto.Dimension(**spelling))
    result = lowcast.lower(model, precision="fp16", data=data)
    assert (result.verdict, result.notes) == ("pass", ())
    assert judged(clean, result.model, data) > 50


def test_onnx_runtimes_own_ops_are_lowered():
    text = "(float[n,8] x) => (float[n,8] y) { a = MatMul(x, w)  g = com.microsoft.BiasGelu(a, b)  y = MatMul(g, v) }"
    model = graph(text, w=normal(8, 8), b=normal(8), v=normal(8, 8))
    result = lowcast.lower(model, precision="fp16", data=samples(x=(2, 8)))
    assert (result.verdict, result.macs, result.notes) == ("pass", {"float16": 1}, ())
    assert not result.plan.kept


def with_op(op, opset=17):
    text = f"(float[n,32] x) => (float[n,32] y) {{ a = MatMul(x, w)  c = {op}(a)  r = Relu(c)  y = MatMul(r, v) }}"
    return graph(text, opset, w=normal(32, 32), v=normal(32, 32))


@pytest.mark.parametrize(("precision", "least"), [("fp16", 50), ("bf16", 30), ("int4", 10)])
@pytest.mark.parametrize("op", ["local.Mine<alpha=0.5>", "Mine<alpha=0.5>"])
def test_an_unknown_op_is_kept_and_reported(op, precision, least):
    model, data = with_op(op, opset=11), samples(x=(2, 32))
    result = lowcast.lower(model, precision=precision, data=data)
    assert result.verdict == "unverified"
    assert "Mine (1 node)" in result.notes[0]
    assert "samples were not used" in result.notes[1]
    lowered = result.model
    kept, original = (next(node for node in each.graph.node if node.op_type == "Mine") for each in (lowered, model))
    assert (kept.domain, kept.name, kept.attribute) == (original.domain, original.name, original.attribute)
    for node in (kept, original):  # the result is sound, whatever the op turns out to be
        node.domain, node.op_type = "", "Elu"
    onnx.checker.check_model(lowered, full_check=True)
    assert result_types(lowered)["c_Mine"] == "float32"
    assert result_types(lowered)["y_MatMul"] == {"fp16": "float16", "bf16": "bfloat16", "int4": "float32"}[precision]
    assert judged(model, lowered, data) > least


@pytest.mark.parametrize(
    "command",
    [
        "run -o out",
        "run -o out --backend ort",
        "compare model.onnx",
        "diagnose -o out",
        "lower -o out --precision int8",
    ],
)
def test_what_must_run_an_unknown_op_names_it(command, cli):
    model, data = on_disk(with_op("local.Mine"), samples(2, x=(2, 32)))
    code, text = cli(*command.split(), model, "--data", data)
    assert code == 3
    assert "local::Mine (node 'c_Mine') cannot run" in " ".join(text.split())
    assert "local::Mine (1 node)" in cli("inspect", model)[1]


def external(folder="m", location="m.data", **options):
    """Returns a check that the model at a path gives what the source gives."""
    model, data = mlp(width=32), samples(1, h0=(2, 32))
    expected = next(lowcast.run(model, data).outputs())
    Path(folder).mkdir(parents=True)
    onnx.save(model, f"{folder}/m.onnx", save_as_external_data=True, location=location, **options)
    return lambda path: np.testing.assert_equal(next(lowcast.run(path, data).outputs()), expected)


def relocate(location):
    model = onnx.load("m/m.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    Path("m/m.onnx").write_bytes(model.SerializeToString())


@pytest.mark.parametrize("shared", [(), ("m.data",), ("m.onnx",), ("m.onnx", "m.data")])
def test_a_hugging_face_cache(shared):
    """`shared` are the files that the cache keeps in its store for all repositories."""
    check = external(snapshot := Path("hub/models--org--name/snapshots/abc/onnx"))
    for file in list(snapshot.iterdir()):
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        blob, stored = Path("hub/models--org--name/blobs", digest), Path("hub/blobs", digest[:2], digest)
        for path in (blob, stored):
            path.parent.mkdir(parents=True, exist_ok=True)
        file.rename(blob)
        file.symlink_to(f"../../../blobs/{digest}")
        if file.name in shared:
            blob.rename(stored)
            blob.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    check(snapshot / "m.onnx")
    assert lowcast.diagnose(snapshot / "m.onnx", samples(1, h0=(2, 32)), passes=[lambda model: model]).verdict == "pass"


def test_weights_behind_a_linked_model_a_hard_link_and_a_windows_path():
    check = external()
    Path("latest.onnx").symlink_to("m/m.onnx")
    check("latest.onnx")
    assert lowcast.diagnose("latest.onnx", samples(1, h0=(2, 32))).verdict == "pass"
    Path("m/weights").mkdir()
    Path("m/weights/m.data").hardlink_to("m/m.data")
    relocate("weights\\m.data")
    check("m/m.onnx")


@pytest.mark.parametrize("location", ["../private", "{here}/private", "link", "up/private", "a\\..\\..\\private"])
def test_weights_cannot_come_from_outside_the_folder(location, tmp_path):
    external()
    Path("m/m.data").rename("private")
    Path("m/link").symlink_to("../private")
    Path("m/up").symlink_to("..")
    relocate(location.format(here=tmp_path))
    with pytest.raises(lowcast.InputError, match="outside its own folder"):
        load("m/m.onnx")


def test_small_constants_and_attributes_may_be_external_within_the_same_bounds():
    text = "(float[4] x) => (float[2,2] y) { r = Reshape(x, to)  c = ConstantOfShape(to)  y = Add(r, c) }"
    model = graph(text, to=[2, 2])
    model.graph.node[1].attribute.append(
        helper.make_attribute("value", onnx.numpy_helper.from_array(normal(1) * 0 + 7))
    )
    Path("m").mkdir()
    onnx.save(model, "m/m.onnx", save_as_external_data=True, location="w", size_threshold=0, convert_attribute=True)
    assert next(lowcast.run("m/m.onnx", np.ones(4)).outputs())["y"].tolist() == [[8, 8], [8, 8]]
    model.graph.node[1].attribute[0].t.external_data[0].value = "../private"
    Path("m/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(lowcast.InputError, match="outside its own folder"):
        load("m/m.onnx")


def test_packed_weights_may_be_external():
    lowered, data = lowcast.lower(mlp(width=64), precision="int4").model, samples(1, h0=(2, 64))
    expected = next(lowcast.run(lowered, data).outputs())
    onnx.save(lowered, "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    np.testing.assert_equal(next(lowcast.run("m.onnx", data).outputs()), expected)


@pytest.mark.parametrize("one_file", [True, False])
def test_more_weights_than_a_process_may_open_files(one_file):
    onnx.save(mlp(depth=300, width=20), "m.onnx", save_as_external_data=True, all_tensors_to_one_file=one_file)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        assert len(load("m.onnx").files) == (2 if one_file else 301)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def nested(depth):
    body = "v0 = Neg(x)"
    for at in range(1, depth + 1):
        branches = f"then_branch = t () => (float[2] v{at - 1}) {{ {body} }}"
        body = f"v{at} = If(c) <{branches}, else_branch = e () => (float[2] e{at}) {{ e{at} = Abs(x) }}>"
    return graph(f"(float[2] x, bool c) => (float[2] v{depth}) {{ {body} }}")


def test_nesting_is_limited():
    sample = {"x": np.float32([1, 2]), "c": np.True_}
    assert lowcast.lower(nested(limits.DEEPEST), precision="fp16", data=sample).verdict == "pass"
    with pytest.raises(lowcast.InputError, match="nested more than 24 deep"):
        load(nested(limits.DEEPEST + 1))
    body = (deep := nested(1)).graph
    for _ in range(60):  # beyond what protobuf parses
        body = body.node.add(op_type="If").attribute.add(name="then_branch").g
    Path("deep.onnx").write_bytes(deep.SerializeToString())
    with pytest.raises(lowcast.InputError, match="nested more than 24 deep"):
        load("deep.onnx")


@pytest.mark.parametrize(
    ("levels", "calls", "last", "complaint"),
    [(40, 2, "Neg", "more than 1,000,000 nodes"), (99, 1, "Neg", "nested more than 64"), (2, 1, "F0", "calls itself")],
)
def test_functions_cannot_stand_for_endless_nodes(levels, calls, last, complaint):
    model = graph("(float[2] x) => (float[2] y) { y = local.F0(x) }")
    for level in range(levels):
        op = f"F{level + 1}" if level + 1 < levels else last
        body = [helper.make_node(op, [f"v{i}"], [f"v{i + 1}"], domain="local" * (op != "Neg")) for i in range(calls)]
        model.functions.append(
            helper.make_function("local", f"F{level}", ["v0"], [f"v{calls}"], body, model.opset_import)
        )
    with pytest.raises(lowcast.InputError, match=complaint):
        load(model)


def test_an_input_too_large_to_make_up_is_not_allocated():
    model = graph("(float[1000000,1000000] x) => (float[1000000,1000000] y) { y = MatMul(x, x) }")
    assert lowcast.lower(model, precision="bf16").verdict == "unverified"
    with pytest.raises(lowcast.InputError, match="too large to make up"):
        lowcast.compare(model, model)
