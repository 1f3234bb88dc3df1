"""Add two models to the zoo in the forms that optimisers and exporters give them.

    exported_zoo.py ZOO WHISPER

`minilm_fused` is the zoo's MiniLM after ONNX Runtime's Transformer optimiser. `whisper_decoder` is the merged decoder
from the folder WHISPER, where `optimum-cli export onnx` has written openai/whisper-tiny. Its samples are first and
later steps of transcribing what the zoo's speech model says. It runs in the environment that builds the zoo.
"""

import shutil
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import onnxruntime

Feed = dict[str, np.ndarray]
SENTENCES = {"calib": 6, "test": 3}
STEPS = (0, 3, 8)  # of each sentence
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
SPOKEN_RATE, HEARD_RATE = 22050, 16000


def minilm_fused(zoo: Path) -> None:
    from onnxruntime.transformers import optimizer

    folder = zoo / "minilm_fused"
    for split in ("calib", "test"):
        shutil.copytree(zoo / "minilm" / split, folder / split, dirs_exist_ok=True)
    model = optimizer.optimize_model(str(zoo / "minilm" / "model.onnx"), "bert", num_heads=12, hidden_size=384)
    model.save_model_to_file(str(folder / "model.onnx"))


def whisper_decoder(zoo: Path, exported: Path) -> None:
    from transformers import WhisperProcessor

    folder = zoo / "whisper_decoder"
    folder.mkdir(exist_ok=True)
    shutil.copy(exported / "decoder_model_merged.onnx", folder / "model.onnx")
    processor = WhisperProcessor.from_pretrained(exported)
    prompt = processor.tokenizer.convert_tokens_to_ids(PROMPT)
    paths = zoo / "vits_full" / "model.onnx", exported / "encoder_model.onnx", folder / "model.onnx"
    speaker, encoder, decoder = map(onnxruntime.InferenceSession, paths)
    for split, count in SENTENCES.items():
        (folder / split).mkdir(exist_ok=True)
        for index, file in enumerate(sorted((zoo / "vits_full" / split).glob("*.npz"))[:count]):
            audio = speaker.run(None, dict(np.load(file)))[0].ravel()
            audio = np.interp(np.arange(0, len(audio), SPOKEN_RATE / HEARD_RATE), np.arange(len(audio)), audio)
            features = processor.feature_extractor(audio, sampling_rate=HEARD_RATE, return_tensors="np").input_features
            (states,) = encoder.run(None, {"input_features": features})
            for step, feed in enumerate(islice(decoding_steps(decoder, states, prompt), max(STEPS) + 1)):
                if step in STEPS:
                    np.savez(folder / split / f"{index:03}_{step}.npz", **feed)


def decoding_steps(decoder: onnxruntime.InferenceSession, states: np.ndarray, prompt: list[int]) -> Iterator[Feed]:
    """The inputs of each step of greedy decoding."""
    ports = {port.name: port for port in decoder.get_inputs()}
    caches = {name: port.shape for name, port in ports.items() if name.startswith("past_key_values")}
    past = {name: np.zeros((1, shape[1], 0, shape[3]), np.float32) for name, shape in caches.items()}
    tokens, length = prompt, 0
    while True:
        feed = {
            "input_ids": np.array([tokens]),
            "encoder_hidden_states": states,
            "cache_position": np.arange(length, length + len(tokens)),
            "use_cache_branch": np.array([length > 0]),
            **past,
        }
        feed = {name: array for name, array in feed.items() if name in ports}
        yield feed
        results = dict(zip((port.name for port in decoder.get_outputs()), decoder.run(None, feed), strict=True))
        # Only the first step computes the keys and values of the encoder's states.
        renewed = [name for name in past if not length or ".encoder." not in name]
        past |= {name: results[name.replace("past_key_values", "present")] for name in renewed}
        tokens, length = [int(results["logits"][0, -1].argmax())], length + len(tokens)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    minilm_fused(Path(sys.argv[1]))
    whisper_decoder(Path(sys.argv[1]), Path(sys.argv[2]))
