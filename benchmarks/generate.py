"""Generate text from a language model's folder in the library that exported it, and print how fast that goes.

    python generate.py FOLDER

It needs onnxruntime-genai and Optimum, and prints one JSON object: the text, and the tokens that came each second.
"""

import json
import os
import sys
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

from tokenizers import Tokenizer

TOKENS = 64
PROMPT = "The history of"

Generate = Callable[[list[int]], Sequence[int]]


def in_genai(folder: Path) -> Generate:
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))

    def generate(prompt: list[int]) -> Sequence[int]:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(min_length=len(prompt) + TOKENS, max_length=len(prompt) + TOKENS, do_sample=False)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        return generator.get_sequence(0)

    return generate


def in_optimum(folder: Path) -> Generate:
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM

    model = ORTModelForCausalLM.from_pretrained(folder)
    return lambda prompt: model.generate(torch.tensor([prompt]), min_new_tokens=TOKENS, max_new_tokens=TOKENS)[0]


def generated(folder: Path) -> dict[str, object]:
    generate = in_genai(folder) if (folder / "genai_config.json").exists() else in_optimum(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(PROMPT).ids
    text = tokenizer.decode(list(map(int, generate(prompt))))
    return {"text": text, "tokens_a_second": TOKENS / min(timeit.repeat(lambda: generate(prompt), number=1, repeat=3))}


if __name__ == "__main__":
    print(json.dumps(generated(Path(sys.argv[1]))))
