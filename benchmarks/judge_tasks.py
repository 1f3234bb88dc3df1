"""Judge a lowered model by its task, in default ONNX Runtime CPU sessions, with no code of the product.

    python judge_tasks.py language|speech|sentiment|images SOURCE CANDIDATE [--speed] [--strict]

SOURCE is a model's folder, with the folder `data` beside it. CANDIDATE has the same file names, or is one .onnx file.
It needs transformers and soundfile. --strict really rounds float16 tensors (see judge.py). Prints one JSON object:
  language   kl: mean KL(source || candidate) in nats; same_top; ppl_ratio. As llama.cpp measures them: 8 chunks of
             512 tokens, the second half of each scored. cached_kl: the same over 48 steps that feed the cache back.
  speech     wer and source_wer of greedy decoding; changed: the candidate's word error rate against the source's words
  others     accuracy, source_accuracy, and same_top: the share of unchanged answers
  all        megabytes of the ONNX files that were run; with --speed, speedup over the source
"""

import csv
import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import judge
import numpy as np
import onnx

CHUNKS, CHUNK, CACHED_STEPS = 8, 512, 48
Feed = dict[str, np.ndarray]


class Model:
    def __init__(self, path: Path, strict: bool = False) -> None:
        model = onnx.load(path, load_external_data=strict)
        self.bytes = judge.size(path)
        self.session = judge.session(judge.strict(model) if strict else path, optimise=not strict)
        self.inputs = {i.name: i.type.tensor_type for i in model.graph.input}
        self.outputs = [o.name for o in model.graph.output]

    def __call__(self, feed: Feed) -> Feed:
        types = {name: onnx.helper.tensor_dtype_to_np_dtype(t.elem_type) for name, t in self.inputs.items()}
        typed = {name: np.asarray(value, types[name]) for name, value in feed.items() if name in types}
        return dict(zip(self.outputs, self.session.run(None, typed), strict=False))

    def empty_cache(self, head_size: int) -> Feed:
        caches = {name: t.shape.dim for name, t in self.inputs.items() if name.startswith("past_key_values")}
        return {
            name: np.zeros((1, dims[1].dim_value, 0, dims[3].dim_value or head_size)) for name, dims in caches.items()
        }


class Decoder:
    """One sequence, fed in pieces."""

    def __init__(self, model: Model, head_size: int = 64, **fixed: np.ndarray) -> None:
        self.model, self.fixed, self.cache, self.length = model, fixed, model.empty_cache(head_size), 0

    def logits(self, ids: list[int]) -> np.ndarray:
        started, positions = self.length > 0, np.arange(self.length, self.length + len(ids))
        self.length += len(ids)
        feed = {"input_ids": [ids], "attention_mask": np.ones((1, self.length)), "position_ids": positions[None]}
        feed |= {"cache_position": positions, "use_cache_branch": [started]}
        result = self.model(feed | self.fixed | self.cache)
        for name in self.cache:
            if not (started and ".encoder." in name):
                self.cache[name] = result[name.replace("past_key_values", "present")]
        return result["logits"][0]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(want: np.ndarray, got: np.ndarray) -> np.ndarray:
    return (np.exp(want) * (want - got)).sum(-1)


def speedup(source: Callable[[], object], candidate: Callable[[], object], rounds: int) -> float:
    def seconds(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return round(float(np.median([seconds(source) / seconds(candidate) for _ in range(rounds)])), 2)


def language(folder: Path, source: list[Model], candidate: list[Model], speed: bool) -> dict[str, Any]:
    from tokenizers import Tokenizer

    text = (folder.parent / "data" / "wikitext2" / "test.txt").read_text()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    ids, kl, same, loss = tokenizer.encode(text).ids, [], [], []
    for start in np.linspace(0, len(ids) - CHUNK, CHUNKS).astype(int):
        chunk = ids[start : start + CHUNK]
        want, got = (log_softmax(Decoder(m[0]).logits(chunk)[CHUNK // 2 : -1]) for m in (source, candidate))
        kl.append(divergence(want, got))
        same.append(want.argmax(-1) == got.argmax(-1))
        loss.append((want - got)[np.arange(len(want)), chunk[CHUNK // 2 + 1 :]])
    decoders = Decoder(source[0]), Decoder(candidate[0])
    pieces = [ids[:32], *([token] for token in ids[32 : 32 + CACHED_STEPS])]
    cached = [divergence(*(log_softmax(d.logits(piece)[-1]) for d in decoders)) for piece in pieces][1:]
    figures = {"kl": np.mean(kl), "same_top": np.mean(same), "ppl_ratio": np.exp(np.mean(loss))}
    figures["cached_kl"] = np.mean(cached)
    if speed:
        figures["speedup"] = speedup(*(lambda d=d: d.logits(ids[:1]) for d in decoders), rounds=40)
    return figures


def word_errors(want: list[str], got: list[str]) -> int:
    row = list(range(len(got) + 1))
    for i, word in enumerate(want, 1):
        previous, row = row, [i]
        for j, other in enumerate(got, 1):
            row.append(min(previous[j] + 1, row[-1] + 1, previous[j - 1] + (word != other)))
    return row[-1]


def speech(folder: Path, source: list[Model], candidate: list[Model], speed: bool) -> dict[str, Any]:
    import soundfile
    from transformers import WhisperProcessor

    processor = WhisperProcessor.from_pretrained(folder)
    special = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>", "<|endoftext|>"]
    *prompt, end = processor.tokenizer.convert_tokens_to_ids(special)

    def words(text: str) -> list[str]:
        return re.findall(r"[a-z0-9']+", text.lower())

    def transcribe(models: list[Model], features: np.ndarray) -> list[str]:
        states = models[0]({"input_features": features})["last_hidden_state"]
        decoder, tokens, piece = Decoder(models[1], encoder_hidden_states=states), [], prompt
        while len(tokens) < 120 and (token := int(decoder.logits(piece)[-1, : end + 1].argmax())) != end:
            tokens.append(token)
            piece = [token]
        return words(processor.tokenizer.decode(tokens))

    rows = []
    for row in table(folder.parent / "data" / "librispeech" / "test" / "metadata.csv"):
        audio, rate = soundfile.read(folder.parent / "data" / "librispeech" / "test" / row["file_name"])
        features = processor.feature_extractor(audio, sampling_rate=rate, return_tensors="np").input_features
        rows.append((words(row["text"]), transcribe(source, features), transcribe(candidate, features)))
    pairs = {"source_wer": (0, 1), "wer": (0, 2), "changed": (1, 2)}
    figures = {
        k: sum(word_errors(r[a], r[b]) for r in rows) / sum(len(r[a]) for r in rows) for k, (a, b) in pairs.items()
    }
    if speed:
        figures["speedup"] = speedup(*(lambda m=m: transcribe(m, features) for m in (source, candidate)), rounds=7)
    return figures


def table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def sentences(folder: Path, split: str) -> Iterator[tuple[Feed, int]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    for row in table(folder.parent / "data" / "sst2" / f"{split}.tsv"):
        yield dict(tokenizer(row["sentence"], return_tensors="np")), int(row["label"])


def pictures(folder: Path, split: str) -> Iterator[tuple[Feed, int]]:
    """The images are cropped already, so only the folder's mean and std are applied."""
    from PIL import Image

    config = json.loads((folder / "preprocessor_config.json").read_text())
    for row in table(folder.parent / "data" / "imagenet" / split / "metadata.csv"):
        pixels = np.asarray(Image.open(folder.parent / "data" / "imagenet" / split / row["file_name"])) / 255
        pixels = (pixels - config["image_mean"]) / config["image_std"]
        yield {"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32)}, int(row["label"])


def classify(examples: list[tuple[Feed, int]], source: Model, candidate: Model, speed: bool) -> dict[str, Any]:
    labels = np.array([label for _, label in examples])
    want, got = (np.array([model(feed)["logits"].argmax() for feed, _ in examples]) for model in (source, candidate))
    figures = {
        "source_accuracy": np.mean(want == labels),
        "accuracy": np.mean(got == labels),
        "same_top": np.mean(want == got),
    }
    if speed:
        figures["speedup"] = speedup(*(lambda m=m: m(examples[0][0]) for m in (source, candidate)), rounds=25)
    return figures


def judge_task(task: str, folder: Path, candidate: Path, speed: bool = False, strict: bool = False) -> dict[str, Any]:
    names = ["encoder_model.onnx", "decoder_model_merged.onnx"] if task == "speech" else ["model.onnx"]
    source = [Model(folder / name) for name in names]
    lowered = [Model(candidate if candidate.is_file() else candidate / name, strict) for name in names]
    if task in ("language", "speech"):
        figures = (language if task == "language" else speech)(folder, source, lowered, speed)
    else:
        examples = list((sentences if task == "sentiment" else pictures)(folder, "test"))
        figures = classify(examples, source[0], lowered[0], speed)
    return {k: round(float(v), 4) for k, v in figures.items()} | {
        "megabytes": round(sum(m.bytes for m in lowered) / 1e6, 1)
    }


if __name__ == "__main__":
    task, folder, candidate, *flags = sys.argv[1:]
    print(json.dumps(judge_task(task, Path(folder), Path(candidate), "--speed" in flags, "--strict" in flags)))
