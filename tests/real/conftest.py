import os
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest


@pytest.fixture(scope="session")
def minilm():
    """A real sentence encoder's path, with samples to tune on and samples to judge on."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    if os.environ.get("LOWCAST_TEST_OFFLINE"):
        pytest.skip("LOWCAST_TEST_OFFLINE is set")
    try:
        model, vocabulary = (
            hf_hub_download("Xenova/all-MiniLM-L6-v2", n) for n in ("onnx/model.onnx", "tokenizer.json")
        )
    except Exception as error:
        pytest.skip(f"MiniLM cannot be downloaded: {error}")
    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.enable_padding()
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,-]{40,220}\.", text)), key=lambda s: s[::-1])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    batches = (tokenizer.encode_batch(sentences[start : start + 2]) for start in range(0, 96, 2))
    data = [{name: np.array([getattr(row, key) for row in batch]) for name, key in fields.items()} for batch in batches]
    return Path(model), [each for index, each in enumerate(data) if index % 3], data[::3]
