"""A candidate's folder is more than its main graph: its users also get its configs, and perhaps other decoders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lowcast
from tests.tasks import folders


@pytest.fixture
def text():
    Path("text.txt").write_text("\n".join(folders.sentence(32) for _ in range(16)))
    return "text.txt"


def edited(source, file, edit):
    shutil.copytree(source, "candidate")
    document = json.loads((source / file).read_text())
    edit(document)
    return folders.write("candidate", {file: document})


def swap_two_words(tokenizer):
    words = tokenizer["model"]["vocab"]
    words["w0"], words["w1"] = words["w1"], words["w0"]


FAULTS = {
    "other tokens": (folders.language_model, "tokenizer.json", swap_two_words),
    "another 'input_ids'": (folders.classifier, "tokenizer.json", swap_two_words),
    "reads token 4 as 'w1'": (folders.speech_model, "tokenizer.json", swap_two_words),
    "does not end a text at token 2": (
        lambda: folders.language_model(genai=True),
        "genai_config.json",
        lambda config: config["model"].update(eos_token_id=3),
    ),
    "starts the decoder": (folders.speech_model, "config.json", lambda config: config.update(decoder_start_token_id=3)),
    "another 'input_features'": (folders.speech_model, "preprocessor_config.json", lambda each: each.update(n_fft=200)),
    "calls class 0 'GOOD'": (folders.classifier, "config.json", lambda each: each["id2label"].update({"0": "GOOD"})),
}


@pytest.mark.parametrize("finding", FAULTS)
def test_the_same_graphs_fail_with_configs_that_change_the_answers(text, finding):
    make, file, edit = FAULTS[finding]
    source = make()
    data = folders.clips() if make is folders.speech_model else text
    result = lowcast.compare(source, edited(source, file, edit), data=data)
    assert result.verdict == "fail" and result.origin is None
    assert finding in result.failures[0] and file in result.failures[0]


def test_configs_may_be_absent_or_differ_in_what_changes_nothing(text):
    source = folders.language_model()
    candidate = edited(source, "config.json", lambda config: config.update(eos_token_id=[0, 2], made_by="another tool"))
    (candidate / "tokenizer.json").unlink()
    assert lowcast.compare(source, candidate, data=text).verdict == "pass"


@pytest.mark.parametrize("file", ["decoder_model.onnx", "decoder_with_past_model.onnx"])
def test_a_broken_step_fails_beside_a_sound_merged_decoder(file):
    source, clips = folders.speech_model(), folders.clips()
    assert lowcast.compare(source, source, data=clips).verdict == "pass"
    result = lowcast.compare(source, folders.with_changed_weight(source, "broken", "wo", np.negative, file), data=clips)
    assert result.verdict == "fail" and file in result.failures[0]
