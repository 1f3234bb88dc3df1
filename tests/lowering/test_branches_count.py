"""Nodes in branches and loops get their true sensitivity and their true share, and each branch keeps the tolerance."""

from dataclasses import dataclass

import numpy as np
import pytest

import lowcast
from benchmarks import judge
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.reach import following_branches, macs_per_call
from lowcast.graph.load import load
from lowcast.runtime.emulator import Emulator
from lowcast.targets import load_target
from tests.models import graph, normal

DECODER = """(float[1,t,128] x, float[1,p,128] past, bool[1] cached) => (float[1,t,128] y, float[1,q,128] present) {
    y, present = If(cached) <
      then_branch = later () => (float[1,t,128] y1, float[1,q,128] p1) {
        k1 = MatMul(x, wk)  p1 = Concat<axis=1>(past, k1)  m1 = ReduceMean<axes=[1]>(p1)  h1 = Add(x, m1)
        y1 = MatMul(h1, wo) },
      else_branch = first () => (float[1,t,128] y0, float[1,q,128] p0) {
        p0 = MatMul(x, wk)  m0 = ReduceMean<axes=[1]>(p0)  h0 = Add(x, m0)  y0 = MatMul(h0, wo) }> }"""


def decoder():
    return graph(DECODER, wk=normal(128, 128, scale=0.1), wo=normal(128, 128, scale=0.1))


def step(cached, prompt=9):
    return {
        "x": normal(1, 1 if cached else prompt, 128),
        "past": normal(1, 9 * cached, 128),
        "cached": np.array([cached]),
    }


def steps(count=12, prompt=9):
    return [step(index % 3 > 0, prompt) for index in range(count)]


def test_each_branch_reaches_the_tolerance_and_has_a_true_sensitivity():
    source = decoder()
    # With no target, a CPU without VNNI would get 7-bit weights, with which no layer reaches 45 dB.
    result = lowcast.lower(source, precision="int8", target="generic", data=steps(), min_sqnr=45)
    assert result.verdict == "pass"
    for cached in (False, True):
        unseen = [step(cached) for _ in range(8)]
        assert judge.agreement(judge.run(source, unseen), judge.run(result.model, unseen))[0] > 45
    alone = {node: each.sqnr_db for each in result.sensitivity for node in each.nodes}
    assert all(30 < alone[f"{result}_MatMul"] < 45 for result in ("y0", "y1", "p0"))
    assert 30 < alone["k1_MatMul"] < 60


def test_a_small_branch_cannot_hide_in_the_pool():
    source, data = decoder(), steps(prompt=200)
    later_steps_alone = {"keep_nodes": ["p0_MatMul", "y0_MatMul"], "skip": ["smoothing", "refinement"], "widen": False}
    lowered = lowcast.lower(source, precision="int8", data=data, min_sqnr=45, **later_steps_alone)
    replayed = lowcast.lower(source, plan=lowered.plan, data=data, min_sqnr=45)
    compared = lowcast.compare(source, lowered.model, data=data, min_sqnr=45)
    for result in (lowered, replayed, compared):
        assert result.sqnr_db > 45 and result.verdict == "fail"
        assert any("take the then_branch of 'y_If' miss the tolerance" in note for note in result.notes)


@pytest.mark.parametrize(("precision", "type_name"), [("int8", "int8"), ("fp16", "float16")])
def test_multiply_adds_count_as_often_as_samples_reach_them(precision, type_name):
    source, data = decoder(), steps()  # 4 prompts of 9 tokens, and 8 single tokens
    result = lowcast.lower(source, precision=precision, data=data, keep_nodes=["p0_MatMul", "y0_MatMul"])
    assert result.macs[type_name] == pytest.approx(8 / 44)
    assert lowcast.lower(source, plan=result.plan, data=data).macs[type_name] == pytest.approx(8 / 44)


def test_a_loop_counts_by_its_mean_number_of_turns():
    text = """(float[4,16] x, int64 turns) => (float[4,16] y) {
        h = MatMul(x, w)
        y = Loop(turns, , h) <body = b (int64 i, bool go, float[4,16] s) => (bool on, float[4,16] t) {
            on = Identity(go)  m = MatMul(s, v)  t = Tanh(m) }> }"""
    source = graph(text, w=normal(16, 16, scale=0.2), v=normal(16, 16, scale=0.2))
    data = [{"x": normal(4, 16), "turns": np.array(turns)} for turns in (0, 2, 4, 6)]
    result = lowcast.lower(source, precision="int8", data=data, keep_nodes=["h_MatMul"])
    assert result.macs["int8"] == pytest.approx(3 / 4)
    idle = lowcast.lower(source, precision="int8", data=data[:1])
    assert any("No sample reaches the body of 'y_Loop' (node 'm_MatMul'" in note for note in idle.notes)


@pytest.mark.parametrize("precision", ["int8", "int4", "fp16"])
def test_a_branch_that_no_sample_reaches_is_named(precision):
    source, data = decoder(), [step(False) for _ in range(4)]
    result = lowcast.lower(source, precision=precision, data=data)
    for each in (result, lowcast.compare(source, result.model, data=data)):
        assert any("No sample reaches the then_branch of 'y_If'" in note for note in each.notes)
    assert not any("No sample" in note for note in lowcast.lower(source, precision=precision, data=steps(4)).notes)


def test_a_branch_that_only_every_fourth_sample_takes_is_calibrated():
    result = lowcast.lower(decoder(), precision="int8", data=[step(index % 4 != 3) for index in range(12)])
    assert (result.verdict, result.macs, result.held_back) == ("pass", {"int8": 1.0}, True)


@dataclass(frozen=True)
class Decoding:
    """Each sample is a list of calls."""

    runs: list

    @property
    def labels(self):
        return [str(index) for index in range(len(self.runs))]

    def calls(self, index):
        return self.runs[index]

    def answer(self, run, index):
        return {"y": np.concatenate([run(inputs)["y"] for inputs in self.runs[index]], axis=1)}


def test_a_sample_of_many_calls_takes_the_branches_of_all():
    model, emulator = load(decoder()).model, Emulator(load_target("generic"))
    workload = Decoding([[step(False), step(True), step(True)], [step(False)]])
    evaluator = following_branches(Evaluator.against(emulator.open(model), "it", workload), model, emulator)
    first, later = "the else_branch of 'y_If'", "the then_branch of 'y_If'"
    assert evaluator.branches == {0: (first, later), 1: (first,)}
    macs = macs_per_call(model, emulator, evaluator)
    assert (macs["y0_MatMul"], macs["y1_MatMul"]) == (2 * 9 * 128**2 / 4, 2 * 128**2 / 4)
