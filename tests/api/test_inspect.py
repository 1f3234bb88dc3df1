from pathlib import Path

import lowcast
from tests import cases
from tests.models import mlp, normal


def test_multiply_adds_by_precision():
    model = lowcast.lower(mlp(depth=4), precision="fp16", keep_nodes=["m0_MatMul"]).model
    result = lowcast.inspect(model, data={"h0": normal(5, 16)})
    assert result.total_macs == 4 * 5 * 16 * 16
    assert result.macs == {"float16": 0.75, "float32": 0.25}
    assert result.ops["MatMul"] == 4


def test_risky_constants():
    assert [each.name for each in lowcast.inspect(cases.mask_constant()[0]).risky_constants] == ["lowest"]
    assert [each.name for each in lowcast.inspect(mlp()).risky_constants] == []


def test_a_target_without_a_kernel_is_obeyed_and_checked():
    Path("t.toml").write_text('version = 1\nfloat32_ops = ["Tanh"]\n')
    careless, careful = (lowcast.lower(mlp(1), precision="fp16", target=each).model for each in ("generic", "t.toml"))
    assert [each.name for each in lowcast.inspect(careless, target="t.toml").violations] == ["h1_Tanh"]
    assert lowcast.inspect(careful, target="t.toml").violations == ()
