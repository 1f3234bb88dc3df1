import numpy as np
import onnx
import pytest

from benchmarks import judge
from lowcast.graph.load import load
from lowcast.graph.skeleton import to_proto
from lowcast.passes.branches import fold_constant_ifs
from tests.models import graph, normal, op_types

CONSTANTS = {"zero": 0, "one": 1, "two": 2, "six": 6, "first": [0], "second": [1], "halves": [2, 3], "half": 0.5}


def choice(name, condition, source="x", then="Neg", otherwise="Abs"):
    return f"""{name} = If({condition}) <
        then_branch = a () => ({name}_a) {{ {name}_a = {then}({source}) }},
        else_branch = b () => ({name}_b) {{ {name}_b = {otherwise}({source}) }}>"""


def folded_ops(body):
    """The ops that are left after folding, once it is sure that the results have stayed the same."""
    source = graph(f"(float[n,6] x, bool flag) => (float[n,6] y) {{ {body} }}", **CONSTANTS)
    folded = to_proto(fold_constant_ifs(load(source).model).model)
    onnx.checker.check_model(folded)
    data = [{"x": normal(rows, 6), "flag": np.array(flag)} for rows in (1, 2, 6) for flag in (True, False)]
    np.testing.assert_equal(judge.run(folded, data), judge.run(source, data))
    return op_types(folded)


@pytest.mark.parametrize(
    "condition",
    [
        "c = Less(two, one)",
        "s = Shape(x)  d = Gather(s, one)  c = Equal(d, six)",
        "s = Shape(x)  rank = Size(s)  c = Equal(rank, two)",
        """s = Shape(x)  rows = Slice(s, first, second)  target = Concat<axis=0>(rows, halves)
           r = Reshape(x, target)  t = Shape(r)  d = Gather(t, one)  c = Equal(d, two)""",
        f"""k = Less(one, two)  {choice("m", "k", then="Transpose")}
            s = Shape(m)  d = Gather(s, zero)  c = Equal(d, six)""",
    ],
    ids=["constants", "a fixed size", "a rank", "a computed shape", "the result of another If"],
)
def test_a_constant_condition_is_folded(condition):
    assert not {"If", "Shape", "Equal"} & set(folded_ops(f"{condition}  {choice('y', 'c')}"))


@pytest.mark.parametrize(
    "condition",
    [
        "c = Not(flag)",
        "s = Shape(x)  d = Gather(s, zero)  c = Equal(d, one)",
        "s = Shape(x)  f = Cast<to=6>(s)  g = Gather(f, zero)  d = Cast<to=7>(g)  c = Equal(d, one)",
        "d = Size(x)  c = Equal(d, six)",
        "r = RandomUniform<shape=[1], seed=1.0>()  c = Less(r, half)",
        f"{choice('m', 'flag', then='Transpose')}  s = Shape(m)  d = Gather(s, one)  c = Equal(d, six)",
    ],
    ids=["an input", "an open size", "an open size in int32", "a count", "a draw", "the result of another If"],
)
def test_a_condition_that_may_vary_is_not_folded(condition):
    assert folded_ops(f"{condition}  {choice('y', 'c')}")[-2:] == ["Neg", "Abs"]


@pytest.mark.parametrize(("tested", "stays"), [("x", False), ("grown", True)])
def test_in_a_loop_only_outer_shapes_are_constant(tested, stays):
    body = f"""z, all = Loop(two, , x) <
        body = l (int64 i, bool go, float[n,6] grown) => (bool on, more, float[n,6] e) {{
        on = Identity(go)  more = Concat<axis=1>(grown, x)
        s = Shape({tested})  d = Gather(s, one)  c = Equal(d, six)  {choice("e", "c")} }}>
        y = Gather(all, one)"""
    assert ("If" in folded_ops(body)) == stays
