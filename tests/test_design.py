"""Each of the core's ideas has one home, and can be extended there alone."""

import ast
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import lowcast
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.tolerance import Tolerance
from lowcast.evaluate.verdict import Measurement, verdict_of
from lowcast.formats.format import Format
from lowcast.formats.precisions import FULL, INT8, INT8_WEIGHTS, LADDERS, Ladder, Precision
from lowcast.graph.load import load
from lowcast.lowering.lower import lower_model
from lowcast.lowering.request import Request
from lowcast.runtime.emulator import Emulator
from lowcast.targets import load_target
from tests.models import graph, judged, mlp, normal, samples

SOURCE = Path(lowcast.__file__).parent


def syntax(*skipped):
    for path in sorted(SOURCE.rglob("*.py")):
        name = path.relative_to(SOURCE).as_posix()
        if not name.startswith(skipped):
            yield from (
                (f"{name}:{node.lineno}", node)
                for node in ast.walk(ast.parse(path.read_text()))
                if hasattr(node, "lineno")
            )


def words(node):
    parts = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    if isinstance(node, ast.IfExp):
        return words(node.body) | words(node.orelse)
    return {part.value for part in parts if isinstance(part, ast.Constant)}


def test_only_formats_and_targets_compare_a_precisions_name():
    names = {FULL, *LADDERS}
    comparing = [
        place
        for place, node in syntax("formats/", "targets/")
        if isinstance(node, ast.Compare) and any(words(side) & names for side in (node.left, *node.comparators))
    ]
    assert comparing == []


def test_only_one_function_makes_a_verdict():
    def values(node):
        if isinstance(node, ast.keyword) and node.arg == "verdict":
            return [node.value]
        if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("Result"):
            return node.args[:1]
        return [node.value] if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "verdict" else []

    assert [place for place, node in syntax("evaluate/verdict.py") if any(map(words, values(node)))] == []


@pytest.mark.parametrize(
    ("errors", "verdict"),
    [
        ([0.5, 1], "pass"),
        ([0.5, 2], "fail"),
        ([np.nan], "fail"),
        ([None, 2], "fail"),
        ([None, 0], "unverified"),
        ([], "unverified"),
    ],
)
def test_the_verdict(errors, verdict):
    assert verdict_of([Measurement("error", error, allowed=1) for error in errors]) == verdict


E5M2 = Precision(Format("float8_e5m2", "channel"), Format("float8_e5m2", "tensor"))
NEW_LADDERS = {
    "w8": (Ladder(Precision(INT8_WEIGHTS, Format("float32")), min_sqnr=35), "float32 x int8", 35),
    "e5m2": (Ladder(E5M2, min_sqnr=12), "float8_e5m2", 12),
    "w4a8": (Ladder(Precision(Format("int4", "block", 16), INT8.start.activations), min_sqnr=12), "int4 x int8", 12),
}


@pytest.mark.parametrize("name", NEW_LADDERS)
def test_a_new_format_needs_only_its_definition_and_a_target(name, monkeypatch):
    ladder, operands, least = NEW_LADDERS[name]
    monkeypatch.setitem(LADDERS, name, ladder)
    Path("t.toml").write_text(f'version = 1\nprecisions = ["{name}"]\n')
    model, data = mlp(4, 32), samples(16, h0=(32, 32))
    result = lowcast.lower(model, "out.onnx", precision=name, target="t.toml", data=data)
    assert (result.verdict, result.macs) == ("pass", {operands: 1})
    assert judged(model, result.model, samples(h0=(32, 32))) > least
    assert lowcast.lower(model, plan="out.plan.json", target="t.toml").model == result.model
    searched = lowcast.lower(model, precision=name, target="t.toml", data=data, min_sqnr=result.sqnr_db + 1.5)
    assert searched.verdict == "pass" and searched.macs.keys() == {operands, "float32"}


@dataclass(frozen=True)
class Steps:
    """A workload that feeds the state back for several steps."""

    reference: object
    sequences: list

    @property
    def labels(self):
        return [f"sequence {index}" for index in range(len(self.sequences))]

    def drive(self, run, index):
        state = np.zeros((4, 16), np.float32)
        for x in self.sequences[index]:
            inputs = {"x": x, "state": state}
            state = run(inputs)["next"]
            yield inputs, state

    def answer(self, run, index):
        return {"next": list(self.drive(run, index))[-1][1]}

    def calls(self, index):
        return [inputs for inputs, _ in self.drive(self.reference, index)]


def test_a_workload_with_state_is_calibrated_and_judged_on_its_later_steps():
    text = "(float[4,16] x, float[4,16] state) => (float[4,16] next) { kept = MatMul(state, w)  next = Add(kept, x) }"
    model = load(graph(text, w=np.eye(16, dtype=np.float32) + normal(16, 16, scale=0.01))).model
    emulator = Emulator(load_target("generic"))
    workload = Steps(emulator.open(model), [normal(10, 4, 16) + 1 for _ in range(8)])
    evaluator = Evaluator.against(workload.reference, "the model", workload)
    draft = lower_model(model, Request("int8", emulator, Tolerance(min_sqnr=20)), evaluator)
    assert 20 < draft.score.sqnr_db < 60  # on a first step alone, the state would be zero and the result exact
    assert draft.plan.kept == set()
