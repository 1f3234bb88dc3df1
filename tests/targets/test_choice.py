import contextlib
import itertools
from pathlib import Path

import numpy as np
import pytest

import lowcast
from lowcast.targets import built_in_names, load_target
from lowcast.targets.resolver import ComputeTypeResolver
from tests.models import graph, mlp, normal, on_disk, samples

XPU = load_target("kunlun-xpu")
# Paddle's order for each type of input, and its default.
PADDLE = {
    "float32": "FLOAT=float32 LOCAL_INT16=float32 TF32=tf32-truncated INT16=int16 INT32=int31 INT32_WITH_LL=int31 "
    "=tf32-truncated",
    "float16": "FLOAT16=float16 INT16=int16 FLOAT=float32 LOCAL_INT16=float32 =float16",
    "bfloat16": "FLOAT=float32 LOCAL_INT16=float32 =tf32-truncated",
    "int8": "=float32",
}
SUFFIXES = ["FLOAT", "LOCAL_INT16", "TF32", "INT16", "INT32", "INT32_WITH_LL", "FLOAT16"]
SUPPORTED = {"float32": {"int16", "float32"}, "float16": {"int16", "float16", "float32"}, "bfloat16": {"float32"}}


@pytest.mark.parametrize("kind", PADDLE)
def test_every_combination_of_paddles_variables(kind, monkeypatch):
    order = dict(entry.split("=") for entry in PADDLE[kind].split())
    for chosen in itertools.product([False, True], repeat=len(SUFFIXES)):
        present = list(itertools.compress(SUFFIXES, chosen))
        with monkeypatch.context() as patch:
            for suffix in present:
                patch.setenv(f"XPU_PADDLE_FC_{suffix}", "0")  # being set is all that counts
            resolved = ComputeTypeResolver(XPU).resolve(kind)
            assert resolved.name == next(name for key, name in order.items() if key in [*present, ""])
            assert len(resolved.warnings) == len(set(present) - set(order))


@pytest.mark.parametrize("kind", PADDLE)
def test_every_combination_of_settings(kind, monkeypatch):
    supported, sources = SUPPORTED.get(kind, {"float32"}), ["set on the node", "the guard", "the argument"]
    for *explicit, variable in itertools.product([None, "int16", "float16", "float32"], repeat=4):
        node, guard, argument = explicit
        monkeypatch.setenv("LOWCAST_COMPUTE_TYPE", variable or "")
        resolver, first = ComputeTypeResolver(XPU, argument), next(filter(None, explicit), None)
        with lowcast.compute_type(guard) if guard else contextlib.nullcontext():
            if first is not None and first not in supported:
                with pytest.raises(lowcast.InputError, match=f"cannot compute {kind} inputs in {first}"):
                    resolver.resolve(kind, node)
                continue
            chosen = resolver.resolve(kind, node)
        if first is not None:
            assert (chosen.name, chosen.why) == (first, sources[explicit.index(first)])
        elif variable in supported:
            assert (chosen.name, chosen.why) == (variable, "the environment's LOWCAST_COMPUTE_TYPE")
        else:
            assert (chosen.name, len(chosen.warnings)) == (PADDLE[kind].rpartition("=")[2], int(bool(variable)))


def test_a_useless_variable_is_one_note_of_each_command(monkeypatch):
    monkeypatch.setenv("XPU_PADDLE_FC_FLOAT16", "1")
    model = mlp()
    data = samples(2, h0=(2, 16))
    results = [
        lowcast.inspect(model, target="kunlun-xpu"),
        lowcast.run(model, data, target="kunlun-xpu"),
        lowcast.compare(model, model, data=data, target="kunlun-xpu"),
        lowcast.lower(model, data=data, precision="fp16", target="kunlun-xpu", keep_ops=["MatMul"]),
    ]
    for result in results:
        assert result.notes.count("XPU_PADDLE_FC_FLOAT16 is ignored for float32 inputs.") == 1


def test_a_useless_variable_is_a_warning_on_arrays(monkeypatch):
    monkeypatch.setenv("XPU_PADDLE_FC_INT32", "1")
    with pytest.warns(UserWarning, match="INT32 is ignored for float16"):
        lowcast.matmul(np.ones((1, 1), np.float16), np.ones((1, 1), np.float16), target="kunlun-xpu")


def test_inspect_says_what_each_node_gets_and_why(cli, monkeypatch):
    monkeypatch.setenv("XPU_PADDLE_FC_INT16", "")
    code, text = cli("inspect", on_disk(mlp(2))[0], "--target", "kunlun-xpu", "--node-compute-type", "m1*=float32")
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert code == 0
    assert "m0_MatMul int16 for float32 the environment's XPU_PADDLE_FC_INT16" in rows
    assert "m1_MatMul float32 for float32 set on the node" in rows


def test_the_reference_is_exact_whatever_the_setting():
    model, data = mlp(), samples(h0=(8, 16))
    with lowcast.compute_type("bfloat16"):
        assert 35 < lowcast.compare(model, model, data=data).sqnr_db < 55


def test_lower_picks_the_cheapest_type_for_each_node():
    """A huge element takes the whole of one op's dynamic scale."""
    text = """(float[n,16] x) => (float[n,16] y) {
        a = MatMul(x, w)  spiked = Add(a, spike)  b = MatMul(spiked, blind)  y = MatMul(b, w) }"""
    blind = normal(16, 16)
    blind[0] = 0
    model = graph(text, w=normal(16, 16, scale=0.05), blind=blind, spike=np.float32([1e4] + [0] * 15))
    result = lowcast.lower(model, "out.onnx", precision="fp16", data=samples(x=(8, 16)), target="kunlun-xpu")
    expected = {"a_MatMul": "int16", "b_MatMul": "float16", "y_MatMul": "int16"}
    assert (result.verdict, {name: each.type for name, each in result.plan.compute.items()}) == ("pass", expected)
    assert {e.node: e.compute_type for e in lowcast.inspect("out.onnx", target="kunlun-xpu").compute_types} == expected
    lowcast.lower(model, "again.onnx", plan="out.plan.json", target="kunlun-xpu")
    assert Path("again.onnx").read_bytes() == Path("out.onnx").read_bytes()


@pytest.mark.parametrize("name", built_in_names())
def test_built_in_targets_load(name):
    assert load_target(name).description


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('[inputs.bfloat16]\ncompute_types = ["int16"]', "cannot have the compute type 'int16'"),
        ('[inputs.float32]\ncompute_types = ["tf32"]\ndefault = "int16"', "not among its compute_types"),
        ('[compute_types.mine]\noperands = "tf33"', "'operands' must be one of"),
        ("[quantisation]\nsymetric = true", "Did you mean 'symmetric'"),
        ("inputs = 3", "must be a table"),
    ],
)
def test_a_bad_target_is_explained(text, complaint):
    Path("t.toml").write_text(f"version = 1\n{text}\n")
    with pytest.raises(lowcast.InputError, match=complaint):
        load_target("t.toml")
