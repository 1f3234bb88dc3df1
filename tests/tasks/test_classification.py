"""A folder and a table go in, and the verdict rests on the classes that the model gives."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from tokenizers import Tokenizer

import lowcast
from lowcast.cli.main import main
from lowcast.data.examples import Example
from lowcast.data.folders import Configs
from lowcast.data.preprocessors import preprocess
from lowcast.data.signature import inputs_of
from lowcast.graph.load import load
from tests import models
from tests.models import graph, normal
from tests.tasks import folders

NAMES = ["BAD", "SO SO", "GOOD"]


def classes_of(folder, texts):
    """By the tokenizer and the runtime alone."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    rows = [np.array([tokenizer.encode(text).ids]) for text in texts]
    return np.array([session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1})[0].argmax() for ids in rows])


@pytest.fixture
def case():
    folder = folders.classifier()
    texts = [folders.sentence(6) for _ in range(40)]
    labels = models.rng.integers(0, 3, 40)
    Path("data.csv").write_text("text,label\n" + "".join(f"{t},{n}\n" for t, n in zip(texts, labels, strict=True)))
    return folder, texts, labels


def noisy(folder):
    return folders.with_changed_weight(folder, "noisy", "v", lambda v: v + normal(*v.shape, scale=0.6))


def test_the_figures_are_those_that_the_runtime_gives_by_itself(case):
    folder, texts, labels = case
    other = noisy(folder)
    want, got = classes_of(folder, texts), classes_of(other, texts)
    result = lowcast.compare(folder, other, data="data.csv", min_agreement=0.95)
    task = result.task
    assert (task.name, task.metric, result.verdict) == ("classification", "accuracy", "fail")
    assert (task.source, task.candidate) == pytest.approx((np.mean(want == labels), np.mean(got == labels)))
    assert task.agreement == pytest.approx(np.mean(want == got))
    assert task.agreement_interval.low < task.agreement < task.agreement_interval.high
    assert {(each.sample, each.source, each.candidate) for each in task.changed} == {
        (f"data.csv:{row + 2}", NAMES[want[row]], NAMES[got[row]]) for row in np.flatnonzero(want != got)
    }
    assert lowcast.compare(folder, other, data="data.csv", min_agreement=task.agreement).verdict == "pass"


def test_the_drop_and_the_divergence_are_bounded(case):
    folder, texts, _ = case
    other = noisy(folder)
    right = classes_of(folder, texts)
    drop = np.mean(right != classes_of(other, texts))
    given = {"data": "data.csv", "labels": right}
    passed = lowcast.compare(folder, other, **given, max_drop=drop)
    assert passed.verdict == "pass" and any("too few to show a drop" in note for note in passed.notes)
    assert lowcast.compare(folder, other, **given, max_drop=drop - 0.01).verdict == "fail"
    assert lowcast.compare(folder, other, **given, max_kl=passed.task.kl * 0.99).verdict == "fail"


def test_a_folder_is_lowered_into_a_folder_that_replays(case, capsys):
    folder, texts, _ = case
    (folder / "model.safetensors").write_bytes(b"another framework's weights")
    words = f"lower {folder} -o out --precision int8 --data data.csv --min-agreement 0.9 --report r.json"
    assert main(words.split()) == 0
    shown = capsys.readouterr().out
    assert "Source's accuracy" in shown and "too few to show an agreement of 0.9" in shown
    assert "model.safetensors" in shown
    assert sorted(file.name for file in Path("out").iterdir()) == ["config.json", "model.onnx", "tokenizer.json"]
    assert np.mean(classes_of(Path("out"), texts) == classes_of(folder, texts)) >= 0.9
    report = json.loads(Path("r.json").read_text())
    assert report["task"]["agreement"] >= 0.9 and len(report["task"]["source_interval"]) == 2
    lowcast.lower(folder, "again", plan="out.plan.json")
    assert Path("again/model.onnx").read_bytes() == Path("out/model.onnx").read_bytes()


def test_a_metric_that_asks_for_labels_sees_the_whole_set(case):
    folder, texts, labels = case
    other = noisy(folder)

    def accuracy(references, candidates, labels):
        assert len(references) == len(candidates) == 40
        return np.mean([each["logits"].argmax() == int(label) for each, label in zip(candidates, labels, strict=True)])

    expected = np.mean(classes_of(other, texts) == labels)
    result = lowcast.compare(folder, other, data="data.csv", metric=accuracy, min_metric=expected + 0.01)
    assert result.metric == pytest.approx(expected) and result.verdict == "fail"


TABLES = {
    "semicolons.csv": lambda rows: "Text;Label\r\n" + "".join(f'"{text}";{n}\r\n' for text, n in rows),
    "title.csv": lambda rows: (
        "Reviews, May\n\nid, sentence, label\n" + "".join(f"7, {t}, {n}.0\n,,\n" for t, n in rows)
    ),
    "names.tsv": lambda rows: "\ufeffLABEL\ttext\n" + "".join(f"{NAMES[n].lower()}\t{text}\n" for text, n in rows),
    "lines.jsonl": lambda rows: "".join(json.dumps({"Text": text, "label": int(n)}) + "\n\n" for text, n in rows),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_as_people_save_it_reads_like_a_clean_one(case, name):
    folder, texts, labels = case
    Path(name).write_text(TABLES[name](list(zip(texts, labels, strict=True))), newline="")
    result = lowcast.compare(folder, folder, data=name)
    assert result.samples == 40 and result.task.source == pytest.approx(np.mean(classes_of(folder, texts) == labels))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("words,label\nw1,0\n", {}, "no column 'text'; it has words, label"),
        ("w1 w2,0\n", {}, "no header that names a column"),
        ("text,label\nw1,GOOOD\n", {}, r"bad.csv:2 has the label 'GOOOD'.*Did you mean 'GOOD'"),
        ("text,label\nw1,3\n", {}, "the numbers 0 to 2"),
        ("text,label\nw1, w2,0\n", {}, "Line 2 of bad.csv has 3 cells"),
        ("text,label\n", {}, "has no rows"),
        ("text\nw1\n", {"max_drop": 0.01}, "--max-drop needs labels"),
        ("text\nw1\n", {"min_agreement": 99}, "99% as 0.99"),
        ("text\nw1\n", {"task": "clasification"}, "Did you mean 'classification'"),
    ],
)
def test_bad_data_is_named(table, options, message):
    folder = folders.classifier()
    Path("bad.csv").write_text(table)
    with pytest.raises(lowcast.InputError, match=message):
        lowcast.lower(folder, "out", precision="fp16", data="bad.csv", **options)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("removed", "output", "message"),
    [
        ("tokenizer.json", "out", "no tokenizer.json"),
        ("model.onnx", "out", "no .onnx file"),
        (None, "out.onnx", "must name a folder"),
        (None, "classifier/int8", "within the source's folder"),
    ],
)
def test_a_bad_folder_is_named(case, removed, output, message):
    if removed:
        (case[0] / removed).unlink()
    with pytest.raises(lowcast.InputError, match=message):
        lowcast.lower(case[0], output, precision="fp16", data="data.csv")


def test_images_go_through_the_preprocessor_and_take_their_labels_from_subfolders():
    """The class is the brightest channel, once the config has taken more from red than from the others."""
    model = graph(
        "(float[n,3,4,4] pixel_values) => (float[n,3] logits) { m = ReduceMean<axes=[2,3], keepdims=0>(pixel_values) "
        "logits = MatMul(m, w) }",
        w=np.eye(3, dtype=np.float32),
    )
    config = {"architectures": ["ToyForImageClassification"], "id2label": {0: "red", 1: "green, lime", 2: "blue"}}
    steps = {
        "size": {"shortest_edge": 6},
        "do_center_crop": True,
        "crop_size": 4,
        "image_mean": [0.5, 0.1, 0.1],
        "image_std": 1,
    }
    folder = folders.write(
        "vision", {"onnx/model.onnx": model, "config.json": config, "preprocessor_config.json": steps}
    )
    for index, (label, colour) in enumerate([("red", (255, 0, 0)), ("Lime", (150, 100, 0)), ("blue", (255, 0, 0))]):
        Path("photos", label).mkdir(parents=True)
        Image.new("RGB", (30, 20), colour).save(f"photos/{label}/{index}.png")
    result = lowcast.lower(folder, "out", precision="fp16", data="photos")
    assert result.task.source == pytest.approx(2 / 3) and Path("out/onnx/model.onnx").is_file()


@pytest.mark.parametrize(
    ("steps", "shape", "left_out"),
    [
        ({"size": 8, "max_size": 20}, (8, 12), None),
        ({"size": 8, "max_size": 9}, (6, 9), None),
        ({"size": 8, "do_center_crop": True, "feature_extractor_type": "CLIPFeatureExtractor"}, (8, 12), None),
        ({"size": 8, "do_center_crop": True, "feature_extractor_type": "DeiTFeatureExtractor"}, (8, 8), None),
        ({"size": 8, "keep_aspect_ratio": True}, (8, 8), "keep_aspect_ratio"),
    ],
)
def test_a_size_of_one_number_means_what_it_does_to_transformers(steps, shape, left_out):
    Image.new("RGB", (30, 20)).save("photo.png")
    configs = Configs(folders.write("vision", {"preprocessor_config.json": steps}))
    inputs = inputs_of(load(graph("(float[n,3,h,w] x) => (float[n,3,h,w] y) { y = Relu(x) }")).model)
    ((_, tensors, notes),) = preprocess([Example("photo", file=Path("photo.png"))], inputs, configs, None)
    assert tensors["x"].shape[2:] == shape
    assert [left_out in note for note in notes] == ([True] if left_out else [])


def test_a_failed_bound_names_the_node_and_leads_to_a_diagnosis(capsys):
    source = folders.classifier()
    folders.with_changed_weight(source, "negated", "w", np.negative)
    Path("text.txt").write_text("\n".join(folders.sentence(4) for _ in range(8)))
    assert main(["compare", str(source), "negated", "--data", "text.txt", "--min-agreement", "0.9"]) == 1
    printed = capsys.readouterr().out
    assert "The damage starts at MatMul 'h_MatMul'" in printed
    assert main(printed.split("Next: lowcast ")[1].split()) == 1
    assert "Nodes: h_MatMul" in capsys.readouterr().out


def test_arrays_carry_their_labels_and_a_lone_logit_is_a_yes_or_no():
    model = graph("(float[1,2] x) => (float[1,1] y) { y = MatMul(x, w) }", w=np.float32([[1], [0]]))
    shifted = graph("(float[1,2] x) => (float[1,1] y) { y = MatMul(x, w) }", w=np.float32([[1], [1]]))
    data = {"x": np.float32([[1, 0], [-1, 2], [-1, 0], [2, 0]]), "label": np.array([1, 0, 0, 0])}
    task = lowcast.compare(model, shifted, data=data, task="classification").task
    assert (task.source, task.candidate, task.agreement) == (0.75, 0.5, 0.75)
    with pytest.raises(lowcast.InputError, match="Give --task"):
        lowcast.compare(model, shifted, data=data, min_agreement=0.9)


@pytest.mark.parametrize(
    ("changed", "passes"), [({0, 1}, True), ({0, 1, 2}, False), ({3}, False)], ids=["luck", "too many", "held back"]
)
def test_changed_answers_are_bounded_on_all_samples_and_on_those_held_back(changed, passes):
    """The classes tie in float16 on the chosen samples. Two of 100 are within the bound, though two of 75 are not."""
    model = graph("(float[1,2] x) => (float[1,2] y) { y = MatMul(x, w) }", w=np.eye(2, dtype=np.float32))
    data = [{"x": np.float32([[1, 1.0001 if index in changed else 3]])} for index in range(100)]
    options = {"task": "classification", "min_agreement": 0.98, "widen": False, "target": "generic"}
    assert (lowcast.lower(model, precision="fp16", data=data, **options).verdict == "pass") == passes
