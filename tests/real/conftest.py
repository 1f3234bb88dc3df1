import os
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest


def download(repository, name):
    from huggingface_hub import hf_hub_download

    if os.environ.get("LOWCAST_TEST_OFFLINE"):
        pytest.skip("LOWCAST_TEST_OFFLINE is set")
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def vits():
    """A real speech model's path, and a sample with its noise switched off."""
    path = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    return path, {"input": np.arange(14, 38)[None], "input_lengths": np.array([24]), "scales": np.float32([0, 1, 0])}


@pytest.fixture(scope="session")
def minilm():
    """A real sentence encoder's path, with samples to tune on and samples to judge on."""
    from tokenizers import Tokenizer

    model, vocabulary = (download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json"))
    tokenizer = Tokenizer.from_file(str(vocabulary))
    tokenizer.enable_padding()
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,-]{40,220}\.", text)), key=lambda s: s[::-1])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    batches = (tokenizer.encode_batch(sentences[start : start + 2]) for start in range(0, 96, 2))
    data = [{name: np.array([getattr(row, key) for row in batch]) for name, key in fields.items()} for batch in batches]
    return model, [each for index, each in enumerate(data) if index % 3], data[::3]
