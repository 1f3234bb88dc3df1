"""--max-megabytes: the best model within a size, for every precision."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import lowcast
from lowcast.graph.load import load
from lowcast.graph.save import save, stored_bytes
from lowcast.lowering.budget import in_bytes
from lowcast.lowering.weights.raking import divergences
from tests.models import graph, judged, mlp, normal, samples
from tests.tasks import folders

WIDTH = 128


def branches():
    """Four layers of one size, of which the third matters most by far."""
    layers = " ".join(f"m{i} = MatMul(x, w{i})" for i in range(4))
    text = f"(float[n,{WIDTH}] x) => (float[n,{WIDTH}] y) {{ {layers}  y = Sum(m0, m1, m2, m3) }}"
    return graph(text, **{f"w{i}": normal(WIDTH, WIDTH, scale=1 if i == 2 else 0.2) for i in range(4)})


def smallest_megabytes(model, output="refused.onnx", **options):
    with pytest.raises(lowcast.InputError, match=r"No plan fits into 0\.001 MB") as refusal:
        lowcast.lower(model, output, max_megabytes=0.001, **options)
    assert not list(Path().glob("refused*"))
    return float(re.search(r"smallest possible takes ([\d.]+) MB", str(refusal.value))[1])


@pytest.mark.parametrize(
    ("options", "bytes_to_widen"),
    [
        ({"precision": "int4"}, 0.65),
        ({"precision": "int4", "rest": "fp16"}, 0.7),
        ({"precision": "int4", "target": "generic"}, 3.7),
        ({"precision": "int8", "target": "generic"}, 3.2),
        ({"precision": "fp16"}, 2.2),
    ],
    ids=str,
)
def test_the_budget_is_kept_and_goes_to_the_layer_that_matters(options, bytes_to_widen):
    model, data = branches(), samples(x=(32, WIDTH))
    least = smallest_megabytes(model, data=data, **options)
    budgets = least, least + bytes_to_widen * WIDTH * WIDTH / 1e6
    results = [lowcast.lower(model, f"{each}.onnx", data=data, max_megabytes=each, **options) for each in budgets]
    for budget, result in zip(budgets, results, strict=True):
        assert budget * 0.9 < result.output.stat().st_size / 1e6 <= budget
    assert "m2_MatMul" in results[1].plan.nodes and "the budget has room" in results[1].plan.nodes["m2_MatMul"].reason
    assert judged(model, results[1].model, data) > judged(model, results[0].model, data)
    assert lowcast.lower(model, plan=results[1].plan).model == results[1].model


@pytest.mark.parametrize("genai", [False, True])
def test_a_folder_fits_into_the_smallest_size_that_was_named(genai):
    source = folders.language_model(genai=genai)
    Path("text.txt").write_text(folders.sentence(512))
    options = {"precision": "int4", "data": "text.txt"}
    least = smallest_megabytes(source, "refused", **options)
    result = lowcast.lower(source, "out", max_megabytes=least, **options)
    assert sum(file.stat().st_size for file in Path("out").glob("model.onnx*")) <= least * 1e6
    assert result.task.kl > lowcast.lower(source, "roomy", max_megabytes=least * 1.5, **options).task.kl


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("precision", ["fp16", "int4"])
def test_the_budget_counts_an_encoder_and_both_steps_of_a_decoder(precision, external):
    source = Path(folders.speech_model(merged=False))
    if external:
        for file in list(source.glob("*.onnx")):
            onnx.save(onnx.load(file), file, save_as_external_data=True, location=f"{file.name}_data")

    def megabytes(folder):
        return sum(file.stat().st_size for file in Path(folder).glob("*.onnx*")) / 1e6

    options = {"precision": precision, "target": "ort-cpu"}
    lowcast.lower(source, "usual", **options)
    least = smallest_megabytes(source, "refused", **options)
    assert least <= megabytes("usual") * 1.02
    for budget in (least, least * 1.3):
        lowcast.lower(source, "out", max_megabytes=budget, **options)
        assert megabytes("out") <= budget
    assert lowcast.lower(source, plan="out.plan.json", max_megabytes=megabytes("out") * 0.9).verdict == "fail"


def test_the_size_with_external_data_is_known_to_the_byte():
    model = load(mlp(3, 36)).model
    assert stored_bytes(model, "weights.bin") == save(model, Path("out.onnx"), "weights.bin")


def test_a_budget_in_megabytes_loses_no_byte():
    assert all(in_bytes(float(f"0.00{size}")) == size for size in range(1000, 10000))


def test_a_tight_budget_takes_longer_blocks():
    model = mlp(2, 256)
    usual = lowcast.lower(model, precision="int4").model.ByteSize() / 1e6
    result = lowcast.lower(model, precision="int4", max_megabytes=usual * 0.98)
    assert {choice.precision for choice in result.plan.nodes.values()} & {"int4-b64", "int4-b128"}


def test_a_budget_does_not_excuse_a_missed_tolerance():
    model, options = branches(), {"precision": "int4", "data": samples(x=(32, WIDTH)), "min_sqnr": 40}
    assert lowcast.lower(model, max_megabytes=smallest_megabytes(model, **options), **options).verdict == "fail"


def test_a_replayed_plan_beyond_the_budget_fails():
    model = branches()
    plan = lowcast.lower(model, precision="fp16").plan
    result = lowcast.lower(model, plan=plan, data=samples(x=(4, WIDTH)), max_megabytes=0.1)
    assert result.verdict == "fail" and any("more than the 0.1 MB" in note for note in result.notes)


@pytest.mark.parametrize("budget", [0, -1, float("nan"), float("inf")])
def test_a_budget_is_a_size(budget):
    with pytest.raises(lowcast.InputError, match="--max-megabytes"):
        lowcast.lower(mlp(), precision="fp16", max_megabytes=budget)


def test_a_deep_model_takes_a_trial_for_each_block_and_each_role():
    depth, shapes = 20, [(16, 32), (32, 48), (48, 16)]
    layers = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(3 * depth))
    text = f"(float[n,16] h0) => (float[n,16] y) {{ {layers}  y = MatMul(h{3 * depth}, last) }}"
    model = load(graph(text, last=normal(16, 16), **{f"w{i}": normal(*shapes[i % 3]) for i in range(3 * depth)})).model
    own = np.exp(normal(3 * depth + 1))
    truth = own * np.append(np.outer(np.exp(normal(depth)), [1, 10, 0.1]), 50)
    nodes = list(model.graph)
    trials = []

    def trial(group):
        trials.append(group)
        return sum(truth[nodes.index(node)] for node in group)

    assert divergences(nodes, own, trial) == pytest.approx(truth, rel=0.01)
    assert len(trials) == depth + len(shapes) + 1
