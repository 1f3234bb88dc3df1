"""The choice between static, dynamic and float. Times are planted, since real ones vary with the machine."""

import pytest

import lowcast
from lowcast.graph import walk
from lowcast.graph.load import load
from lowcast.lowering import speed
from lowcast.runtime import kernel_times
from tests.models import attention, mlp, normal

PRODUCTS = {"s_MatMul", "mixed_MatMul"}
LAYERS = {"q0_MatMul", "k0_MatMul", "v0_MatMul", "out_MatMul"}


@pytest.fixture
def lowered(monkeypatch):
    """Lower attention, given the share of time that float products and dynamic layers would add."""
    model, draw = attention()
    data = [draw() for _ in range(8)]
    monkeypatch.setattr(speed, "_FEWEST_MACS", 0)

    def lowered(floats, dynamic, **options):
        def is_dynamic(model):
            return any(node.op_type == "MatMulInteger" for node in walk.nodes(model.graph))

        monkeypatch.setattr(speed, "added_time", lambda model, *_: dynamic if is_dynamic(model) else floats)
        return lowcast.lower(model, precision="int8", data=data, **{"target": "ort-cpu"} | options)

    return lowered


def in_precision(result, precision):
    return {node for node, choice in result.plan.nodes.items() if choice.precision == precision}


@pytest.mark.parametrize(
    ("floats", "dynamic", "kept", "made_dynamic"),
    [(-0.1, 0.3, PRODUCTS, set()), (0.3, -0.1, set(), LAYERS), (0.3, 0.3, set(), set())],
)
def test_each_kind_takes_its_quicker_form(lowered, floats, dynamic, kept, made_dynamic):
    result = lowered(floats, dynamic)
    assert result.verdict == "pass"
    assert (in_precision(result, "fp32"), in_precision(result, "int8-dynamic")) == (kept, made_dynamic)
    assert not kept & result.plan.smoothing.keys()


def test_noise_around_a_tie_changes_no_byte(lowered):
    first, second = lowered(-0.03, 0.03), lowered(0.03, -0.03)
    assert first.model == second.model and first.plan.to_dict() == second.plan.to_dict()


@pytest.mark.parametrize("options", [{"widen": False}, {"target": "generic"}, {"force_ops": ["MatMul"]}])
def test_time_decides_nothing_against_what_was_asked(lowered, options):
    result = lowered(-0.5, -0.5, **options)
    assert not in_precision(result, "fp32") | in_precision(result, "int8-dynamic")


def test_quicker_dynamic_layers_are_not_taken_if_they_are_much_noisier(monkeypatch):
    """One huge input sets a dynamic scale, while calibration clips it, since no weight reads it."""
    monkeypatch.setattr(speed, "_FEWEST_MACS", 0)
    monkeypatch.setattr(speed, "added_time", lambda *_: -0.5)
    model = mlp(1, 32)
    weights = model.graph.initializer[0]
    weights.raw_data = bytes(4 * 32) + weights.raw_data[4 * 32 :]
    data = [{"h0": normal(64, 32) * ([30] + [1] * 31)} for _ in range(8)]
    result = lowcast.lower(model, precision="int8", data=data, target="ort-cpu", skip="smoothing", min_sqnr=5)
    assert result.verdict == "pass" and not result.plan.nodes


def test_only_the_kernels_that_differ_count(monkeypatch):
    """The shared kernels are slow in one session alone, as on a busy machine."""
    planted = iter([{"Tanh": [900] * 3, "QGemm": [50] * 3}, {"Tanh": [100] * 3, "Gemm": [100] * 3}])
    monkeypatch.setattr(kernel_times._ProfiledSession, "durations", lambda self: next(planted))
    model = load(mlp(1)).model
    assert kernel_times.added_time(model, model, [{"h0": normal(2, 16)}]) == pytest.approx(-0.25)


def test_the_profile_names_each_kernel_once_for_each_run():
    session = kernel_times._ProfiledSession(load(mlp(3)).model)
    session.run({"h0": normal(2, 16)})
    assert {kernel.op_type: len(runs) for kernel, runs in session.durations().items()} == {"MatMul": 3, "Tanh": 3}


def test_dynamic_layers_that_miss_the_tolerance_are_taken_if_static_ones_are_noisier(monkeypatch):
    """The samples differ in size, so one calibrated range suits few of them."""
    monkeypatch.setattr(speed, "_FEWEST_MACS", 0)
    monkeypatch.setattr(speed, "added_time", lambda *_: -0.5)
    data = [{"h0": normal(16, 32, scale=scale)} for scale in (8, 1, 1, 1, 1, 1, 1, 1)]
    options = {"precision": "int8", "data": data, "target": "ort-cpu"}
    model = mlp(4, 32)
    all_dynamic = lowcast.lower(model, **options, min_sqnr=5)
    assert len(in_precision(all_dynamic, "int8-dynamic")) == 4
    result = lowcast.lower(model, **options, min_sqnr=all_dynamic.sqnr_db + 1)
    assert result.verdict == "pass" and len(result.plan.nodes) == 4 and in_precision(result, "int8-dynamic")
