"""Under a budget, the frequent tokens of a table and its head may take more bits than the rare ones."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import lowcast
from tests.models import graph, judged, normal, rng

TOKENS, WIDTH = 8192, 64
FOUR_BITS = TOKENS * WIDTH / 2e6
TIED = "head = Transpose(table)  y = MatMul(h, head)"


def language_model(head=TIED, ids="int64", **weights):
    text = f"""({ids}[b,t] ids) => (float[b,t,{TOKENS}] y) {{ e = Gather(table, ids)  h = Tanh(e)  {head} }}"""
    table = normal(TOKENS, WIDTH)
    table[4096:] *= 0.1  # rare tokens
    return graph(text, table=table, **weights)


def frequent_tokens(count=8):
    return [{"ids": rng.integers(0, 4096, (1, 24))} for _ in range(count)]


def lowered(model, megabytes=1.75 * FOUR_BITS, **options):
    return lowcast.lower(model, precision="int4", target="ort-cpu", max_megabytes=megabytes, **options)


def test_the_budget_goes_to_the_tokens_that_occur():
    model, data, unseen = language_model(), frequent_tokens(), frequent_tokens(2)
    cut, whole = lowered(model, data=data), lowered(model, data=data, skip=["vocabulary-cut"])
    assert cut.verdict == "pass" and cut.megabytes <= 1.75 * FOUR_BITS
    assert cut.plan.precision_of("y_MatMul_0_to_4096") == cut.plan.precision_of("e_Gather_0_to_4096") == "int8-b32"
    assert cut.megabytes == pytest.approx(cut.model.ByteSize() / 1e6, rel=0.01)
    assert not whole.plan.cuts and judged(model, cut.model, unseen) > judged(model, whole.model, unseen) + 10


@pytest.mark.parametrize("ids", ["int32", "int64"])
def test_every_id_finds_its_row_and_one_beyond_the_table_is_an_error(ids):
    model = language_model(ids=ids)
    cuts = {name: {"at": [1, 100, 4096]} for name in ("e_Gather", "y_MatMul")}
    plan = {"version": 2, "precision": "int4", "views": ["head_Transpose"], "cuts": cuts}
    ranges = "0_to_1", "1_to_100", "100_to_4096", "4096_to_8192"
    plan["nodes"] = {f"{name}_{each}": {"precision": "fp32"} for name in cuts for each in ranges}
    Path("plan.json").write_text(json.dumps(plan))
    cut = lowcast.lower(model, plan="plan.json").model
    edges = np.array([[0, 1, 99, 100, 4095, 4096, TOKENS - 1, -1, -4096, -4097, -TOKENS]], ids)
    assert judged(model, cut, [{"ids": edges}]) > 100
    with pytest.raises(Exception, match="out of data bounds"):
        onnxruntime.InferenceSession(cut.SerializeToString()).run(None, {"ids": np.array([[TOKENS]], ids)})


def test_a_head_with_its_own_weights_is_cut_too_and_the_plan_replays():
    model = language_model("y = MatMul(h, own)", own=normal(WIDTH, TOKENS))
    result = lowered(model, 3 * FOUR_BITS, output="out.onnx", data=frequent_tokens())
    assert result.plan.cuts.keys() == {"e_Gather", "y_MatMul"}
    lowcast.lower(model, "again.onnx", plan="out.plan.json")
    assert Path("again.onnx").read_bytes() == Path("out.onnx").read_bytes()


def test_a_table_that_some_node_reads_whole_is_not_cut():
    assert not lowered(language_model(), 3, keep_nodes=["y_MatMul"]).plan.cuts
    assert not lowered(language_model('y = Einsum<equation="btw,vw->btv">(h, table)'), 3).plan.cuts


@pytest.mark.parametrize("at", [[], [0], [200, 100], [TOKENS]], ids=str)
def test_cuts_must_rise_within_the_table(at):
    Path("plan.json").write_text(json.dumps({"version": 2, "precision": "int4", "cuts": {"e_Gather": {"at": at}}}))
    with pytest.raises(lowcast.InputError, match="must rise from 1 to at most 8191"):
        lowcast.lower(language_model(), plan="plan.json")
