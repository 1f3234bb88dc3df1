"""Models that run step by step: language models, encoder-decoders, and any graph with state."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from tokenizers import Tokenizer

import lowcast
from lowcast.diagnosis.damage import Damage
from lowcast.evaluate.tasks.language import derailment
from tests.models import graph, normal
from tests.tasks import folders
from tests.tasks.folders import CACHE, WIDTH


@pytest.fixture
def text():
    Path("text.txt").write_text(folders.sentence(512))
    return "text.txt"


def log_probabilities(folder, text):
    """Of the second half of each chunk, by the runtime alone and without a cache."""
    ids = (
        Tokenizer.from_file(str(folder / "tokenizer.json")).encode(Path(text).read_text(), add_special_tokens=False).ids
    )
    chunks = np.reshape(ids, (8, 64))
    chunks[:, 0] = folders.START
    feed = {"input_ids": chunks, "attention_mask": chunks * 0 + 1, CACHE: np.zeros((8, 1, 0, WIDTH), np.float32)}
    logits = onnxruntime.InferenceSession(folder / "model.onnx").run(["logits"], feed)[0][:, 32:-1].astype(float)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True)), chunks[:, 33:]


def test_a_language_model_is_measured_as_llama_cpp_does(text):
    source = folders.language_model()
    other = folders.with_changed_weight(source, "other", "wo", lambda w: w + normal(*w.shape, scale=0.02))
    (want, truth), (got, _) = log_probabilities(source, text), log_probabilities(other, text)
    result = lowcast.compare(source, other, data=text)
    task = result.task
    assert result.verdict == "fail" and task.metric == "perplexity"
    assert task.kl == pytest.approx((np.exp(want) * (want - got)).sum(-1).mean(), rel=1e-3)
    assert task.agreement == pytest.approx(np.mean(want.argmax(-1) == got.argmax(-1)))
    assert task.source == pytest.approx(np.exp(-np.take_along_axis(want, truth[..., None], -1).mean()), rel=1e-3)
    assert any(each.source != each.candidate and each.label for each in task.changed)


def test_a_fault_that_only_the_cache_shows_is_not_drowned_by_the_other_tokens(text):
    source = folders.language_model()
    broken = folders.with_changed_weight(source, "broken", "", None)
    model = onnx.load(broken / "model.onnx")
    for node in model.graph.node:
        node.input[:] = ["negated" if name == CACHE else name for name in node.input]
    model.graph.node.insert(0, onnx.helper.make_node("Neg", [CACHE], ["negated"]))
    onnx.save(model, broken / "model.onnx")
    assert np.array_equal(log_probabilities(source, text)[0], log_probabilities(broken, text)[0])
    pooled = lowcast.compare(source, broken, data=text).task.kl
    result = lowcast.compare(source, broken, data=text, max_kl=1.5 * pooled)
    assert result.verdict == "fail" and "through the cache" in result.failures[0]


@pytest.mark.parametrize("name", ["wiki.test.raw", "corpus", "notes/first.md"])
def test_text_is_read_under_the_names_that_corpora_have(text, name):
    source = folders.language_model()
    other = folders.with_changed_weight(source, "other", "wo", lambda w: w * 1.1)
    folders.write(".", {name: Path(text).read_text()})
    found, wanted = (lowcast.compare(source, other, data=data).task.kl for data in (Path(name).parts[0], text))
    assert found == wanted


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_a_genai_folder_keeps_its_files(text, precision):
    source = folders.language_model(genai=True)
    result = lowcast.lower(source, "out", precision=precision, data=text, target="ort-cpu")
    assert result.verdict == "pass" and result.size < 0.8 and result.runtime.speedup > 0
    assert {file.name for file in Path("out").iterdir()} == {file.name for file in source.iterdir()}
    (want, _), (got, _) = log_probabilities(source, text), log_probabilities(Path("out"), text)
    assert (np.exp(want) * (want - got)).sum(-1).mean() < 1.5 * result.tolerance.max_kl


def test_a_report_measures_a_decoders_layers_on_a_step_of_one_token(text, monkeypatch):
    surveyed, measure = [], Damage.measure
    monkeypatch.setattr(Damage, "measure", lambda self, samples: surveyed.extend(samples) or measure(self, samples))
    lowcast.write_report(lowcast.lower(folders.language_model(), precision="fp16", data=text), "report.html")
    assert [sample["input_ids"].shape for sample in surveyed] == [(1, 1), (1, 1)]
    assert "Error along the depth" in Path("report.html").read_text()


def transcribe(folder, files, features):
    """Greedy decoding by the runtime alone, with one merged decoder or with the two parts."""

    def run(name, feed):
        session = onnxruntime.InferenceSession(folder / name)
        results = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
        return dict(zip([each.name for each in session.get_outputs()], results, strict=True))

    feed = {"encoder_hidden_states": run("encoder_model.onnx", {"input_features": features})["last_hidden_state"]}
    feed |= {f"past_key_values.0.{side}.key": np.zeros((1, 1, 0, WIDTH), np.float32) for side in ("decoder", "encoder")}
    logits, token = [], folders.START
    for step in range(6):
        step_inputs = {"input_ids": np.array([[token]]), "use_cache_branch": np.array([step > 0])}
        outputs = run(files[min(step, len(files) - 1)], feed | step_inputs)
        feed |= {name.replace("present", "past_key_values"): array for name, array in outputs.items() if array.size}
        logits.append(outputs["logits"][0, -1])
        token = 5 + step
    return np.array(logits)


@pytest.mark.parametrize(("precision", "merged"), [("int8", True), ("fp16", False), ("int8", False)])
def test_every_decoder_of_a_speech_folder_is_lowered_alike(precision, merged):
    source = folders.speech_model(merged=merged)
    result = lowcast.lower(source, "out", precision=precision, data=folders.clips(), max_kl=0.01)
    assert result.verdict == "pass" and result.task.metric == "word error rate"
    assert result.macs.get("float32", 0) < 0.02  # attention has no weights to put in blocks
    assert {file.name for file in Path("out").iterdir()} == {file.name for file in source.iterdir()}
    features = normal(1, 8, 100, scale=0.3)
    layouts = [["decoder_model.onnx", "decoder_with_past_model.onnx"]] + [["decoder_model_merged.onnx"]] * merged
    for files in layouts:
        np.testing.assert_allclose(
            transcribe(Path("out"), files, features), transcribe(source, files, features), atol=0.6
        )
        assert all(Path("out", file).stat().st_size < 0.7 * (source / file).stat().st_size for file in files)
    assert lowcast.compare(source, "out", data="clips", backend="ort", max_kl=0.01).verdict == "pass"
    lowcast.lower(source, "again", plan="out.plan.json")
    assert all(file.read_bytes() == Path("again", file.name).read_bytes() for file in Path("out").iterdir())


def test_a_deaf_encoder_changes_the_words():
    source = folders.speech_model(parts=False)
    deaf = folders.with_changed_weight(source, "deaf", "w", np.zeros_like, "encoder_model.onnx")
    result = lowcast.compare(source, deaf, data=folders.clips(), min_agreement=0.9)
    assert result.verdict == "fail" and result.task.changed[0].source != result.task.changed[0].candidate


def test_loops_and_early_stops_are_caught():
    sound = np.arange(30)
    assert derailment(sound, np.array([*range(10), *[7, 8, 9] * 6])).amount == 1
    assert derailment(sound, sound[:4]).amount == 1
    assert derailment(sound, sound[::-1]).amount == 0
    assert derailment(np.ones(30), np.zeros(30)).amount == 0  # the source loops too


def test_what_is_missing_is_named(text):
    Path("short.txt").write_text(folders.sentence(100))
    language, speech, clips = folders.language_model(genai=True), folders.speech_model(), folders.clips()

    def refusal(model, data):
        with pytest.raises(lowcast.InputError) as caught:
            lowcast.lower(model, "out", precision="fp16", data=data)
        assert not Path("out").exists()
        return str(caught.value)

    assert "100 tokens, which is too short" in refusal(language, "short.txt")
    assert "needs text" in refusal(language, clips)
    Path("wide.txt").write_text(Path(text).read_text(), "utf-16-le")
    assert "UTF-16" in refusal(language, "wide.txt")
    (language / "model.onnx.data").unlink()
    assert "model.onnx.data" in refusal(language, text)
    with pytest.raises(lowcast.InputError, match="cannot run without its encoder"):
        lowcast.lower(speech / "decoder_model.onnx", precision="fp16", data=text, task="language")
    (clips / "3.wav").write_text("not a sound")
    assert "3.wav as audio" in refusal(speech, clips)
    (speech / "encoder_model.onnx").unlink()
    assert "no encoder_model.onnx" in refusal(speech, clips)


def leaky_sum(decay):
    text = """(float[1,4] x, float[1,4] state) => (float[1,4] y, float[1,4] next) {
        kept = Mul(state, decay)  next = Add(kept, x)  y = MatMul(next, w) }"""
    return graph(text, decay=decay, w=np.eye(4, dtype=np.float32))


def test_named_state_is_fed_back():
    steps = [{"x": normal(1, 4), "state": np.zeros((1, 4), np.float32)} for _ in range(40)]
    assert lowcast.compare(leaky_sum(0.9), leaky_sum(0.5), data=steps).verdict == "pass"
    assert lowcast.compare(leaky_sum(0.9), leaky_sum(0.5), data=steps, state={"state": "next"}).verdict == "fail"
    only_inputs = [{"x": step["x"]} for step in steps]
    assert lowcast.lower(leaky_sum(0.9), precision="int8", data=only_inputs, state={"state": "next"}).verdict == "pass"
    with pytest.raises(lowcast.InputError, match=r"no such output\. Did you mean 'next'"):
        lowcast.compare(leaky_sum(0.9), leaky_sum(0.5), data=steps, state={"state": "nxt"})


def test_diagnose_follows_an_overflow_that_takes_many_steps():
    text = """(float[1,4] x, float[1,4] state) => (float[1,4] y, float[1,4] next) {
        next = Add(state, x)  half = Cast<to=10>(next)  square = Mul(half, half)  y = Cast<to=1>(square) }"""
    steps = {"x": np.full((12, 1, 4), 100, np.float32), "state": np.zeros((12, 1, 4), np.float32)}
    assert lowcast.diagnose(graph(text), steps, backend="emulator").verdict == "pass"
    result = lowcast.diagnose(graph(text), steps, backend="emulator", state={"state": "next"})
    assert (result.nodes, result.cause) == (("square_Mul",), "overflow")


def test_diagnose_names_an_error_that_only_adds_up():
    steps = {"x": np.ones((512, 1, 4), np.float32)}
    options = {"reference": leaky_sum(1.0), "backend": "emulator", "state": {"state": "next"}, "min_sqnr": 40}
    result = lowcast.diagnose(leaky_sum(0.998), steps, **options)
    assert result.nodes == ("kept_Mul",) and any("adds up" in note for note in result.notes)


def test_diagnose_takes_a_language_models_folder(text):
    source = folders.language_model()
    other = folders.with_changed_weight(source, "other", "wo", lambda w: w * 1.2)
    assert lowcast.diagnose(other, text, reference=source, backend="emulator").nodes == ("h_MatMul",)
    assert lowcast.diagnose(source, text, reference=source, backend="emulator").verdict == "pass"
