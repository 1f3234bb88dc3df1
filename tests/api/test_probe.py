import shlex
import sys
from dataclasses import replace

import numpy as np
import pytest

import lowcast
from lowcast.targets import load_target
from lowcast.targets.compute import BUILT_IN
from tests import obvious
from tests.models import graph, mlp, samples


def backend(setting):
    return f"cmd:{shlex.join([sys.executable, obvious.__file__, setting])} {{model}} {{inputs}} {{outputs}}"


@pytest.mark.parametrize("name", [name for name, unit in BUILT_IN.items() if unit.block == 1])
def test_each_compute_type_is_recovered(name):
    kind = "int8" if name.startswith("int8") else "float32"
    result = lowcast.probe(backend(name), "t.toml")
    assert result.compute_types[kind] == BUILT_IN[name]
    assert load_target("t.toml").inputs[kind].default == name
    assert result.rounds_between_nodes


@pytest.mark.parametrize(
    ("setting", "kind", "change"),
    [
        ("float16,flush", "float32", {"flush_subnormals": True}),
        ("tf32,flush", "float32", {"flush_subnormals": True}),
        ("int8,away", "int8", {"ties": "away"}),
        ("int8,up", "int8", {"ties": "up"}),
    ],
)
def test_subnormals_and_ties(setting, kind, change):
    lowcast.probe(backend(setting), "t.toml")
    assert load_target("t.toml").compute_types[f"probed-{kind}"] == replace(BUILT_IN[setting.split(",")[0]], **change)


def test_the_target_predicts_onnx_runtime_and_marks_what_it_could_not_run(cli):
    assert cli("probe", "--backend", "ort", "-o", "t.toml")[0] == 0
    model, x = graph("(float16[1] x) => (float16[1] y) { sq = Mul(x, x)  y = Div(sq, x) }"), np.float16([300])
    real, predicted = (
        next(lowcast.run(model, x, **how).outputs())["y"] for how in ({"backend": "ort"}, {"target": "t.toml"})
    )
    assert real == predicted
    target = load_target("t.toml")
    assert ("bfloat16" in target.unknown) != ("bfloat16" in target.inputs)


def test_a_backend_that_runs_nothing():
    with pytest.raises(lowcast.RunError, match="ran none of the probes"):
        lowcast.probe(f"cmd:{sys.executable} -c exit(1) {{model}} {{inputs}} {{outputs}}")


@pytest.mark.parametrize("name", ["tf32-truncated", "bfloat16"])
def test_diagnose_names_the_arithmetic(name):
    result = lowcast.diagnose(mlp(1), samples(1, h0=(8, 16)), backend=backend(name))
    assert (result.nodes, result.cause) == (("m0_MatMul",), "coarse rounding")
    assert f"This is {name} arithmetic: emulating it reproduces the output" in result.faults[0].detail


def test_what_fits_no_type_is_unknown():
    assert "float32" in lowcast.probe(backend("float32,coarse-weights")).unknown
