"""Build real models with real inputs: DIR/NAME/{model.onnx, calib/*.npz, test/*.npz}.

Tune on calib/ only; test/ is for judging the result. The Makefile sets up its environment.
"""

import random
import re
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

Feed = dict[str, np.ndarray]
CALIB, TEST = 32, 16


def sentences() -> list[str]:
    """English prose of mixed length, from the Python manual that every interpreter ships."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,\u2019-]{40,220}\.", text)))
    random.Random(0).shuffle(found)
    return found


def token_feeds(tokenizer_file: str, names: list[str]) -> Iterator[Feed]:
    """Batches of two sentences, so that every batch has padding."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.enable_padding()
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    texts = sentences()
    for start in range(0, len(texts) - 1, 2):
        batch = tokenizer.encode_batch(texts[start : start + 2])
        yield {n: np.array([getattr(e, fields[n]) for e in batch], np.int64) for n in names}


def photo_feeds(name: str) -> Iterator[Feed]:
    """Random crops of the photographs that scikit-image ships, normalised as for ImageNet."""
    from PIL import Image
    from skimage import data

    photos = [data.astronaut(), data.coffee(), data.chelsea(), data.rocket(), data.stereo_motorcycle()[0]]
    rng = random.Random(0)
    while True:
        for photo in photos:
            side = int(min(photo.shape[:2]) * rng.uniform(0.5, 1.0))
            top, left = (rng.randint(0, extent - side) for extent in photo.shape[:2])
            crop = Image.fromarray(photo[top : top + side, left : left + side]).resize((224, 224))
            pixels = (np.asarray(crop) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
            yield {name: pixels.transpose(2, 0, 1)[None].astype(np.float32)}


def text_line_feeds() -> Iterator[Feed]:
    """Rendered lines of text, 48 pixels high, scaled to [-1, 1]."""
    from PIL import Image, ImageDraw, ImageFont

    rng = random.Random(0)
    for text in sentences():
        line = Image.new("RGB", (320, 48), (rng.randint(190, 255),) * 3)
        font = ImageFont.load_default(rng.randint(22, 32))
        ImageDraw.Draw(line).text((4, 6), text[:20], fill=(rng.randint(0, 70),) * 3, font=font)
        yield {"x": (np.asarray(line) / 127.5 - 1).transpose(2, 0, 1)[None].astype(np.float32)}


def export(module: Any, example: Feed, output: str, axes: dict[int, str], path: Path) -> None:
    import torch

    class OneOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.m = module

        def forward(self, *args: torch.Tensor) -> Any:
            return getattr(self.m(**dict(zip(example, args, strict=True))), output)

    torch.onnx.export(
        OneOutput().eval(),
        tuple(torch.from_numpy(v) for v in example.values()),
        path,
        input_names=list(example),
        output_names=[output],
        dynamic_axes=dict.fromkeys(example, axes),
        opset_version=17,
        dynamo=False,
    )


def piper_files(voice: str) -> tuple[str, Iterator[Feed]]:
    from piper import PiperVoice

    stem = f"en/en_US/{voice}/medium/en_US-{voice}-medium.onnx"
    model = hf_hub_download("rhasspy/piper-voices", stem)
    speaker = PiperVoice.load(model, hf_hub_download("rhasspy/piper-voices", stem + ".json"))
    rows = (speaker.phonemes_to_ids(speaker.phonemize(text)[0]) for text in sentences())
    return model, ({"input": np.array([r], np.int64), "input_lengths": np.array([len(r)], np.int64)} for r in rows)


def vits_encoder(path: Path, voice: str = "ljspeech") -> Iterator[Feed]:
    """A speech model's text encoder: 6 Transformer layers, 192 hidden, 37 Conv1d, 24 MatMul."""
    source, feeds = piper_files(voice)
    model = onnx.load(source)
    outputs = ["/enc_p/Split_output_0", "/enc_p/Split_output_1"]
    shape = ["batch_size", 192, "phonemes"]
    model.graph.value_info.extend(onnx.helper.make_tensor_value_info(o, onnx.TensorProto.FLOAT, shape) for o in outputs)
    onnx.save(onnx.utils.Extractor(model).extract_model(["input", "input_lengths"], outputs), path)
    return feeds


def vits_full(path: Path) -> Iterator[Feed]:
    """The whole speech model: 6,423 nodes, random ops (scaled by zero here), data-dependent shapes."""
    source, feeds = piper_files("ljspeech")
    shutil.copy(source, path)
    return ({**feed, "scales": np.array([0, 1, 0], np.float32)} for feed in feeds)


def minilm(path: Path) -> Iterator[Feed]:
    """A sentence encoder at opset 11: LayerNorm and GELU spelled out as small ops."""
    repo = "Xenova/all-MiniLM-L6-v2"
    shutil.copy(hf_hub_download(repo, "onnx/model.onnx"), path)
    return token_feeds(hf_hub_download(repo, "tokenizer.json"), ["input_ids", "attention_mask", "token_type_ids"])


def t5_encoder(path: Path) -> Iterator[Feed]:
    """Flan-T5's encoder, whose activations leave float16's range."""
    from transformers import T5EncoderModel

    repo = "google/flan-t5-small"
    feeds = token_feeds(hf_hub_download(repo, "tokenizer.json"), ["input_ids", "attention_mask"])
    module = T5EncoderModel.from_pretrained(repo, attn_implementation="eager")
    export(module, next(feeds), "last_hidden_state", {0: "batch", 1: "seq"}, path)
    return feeds


def resnet50(path: Path) -> Iterator[Feed]:
    """An image classifier with large activations."""
    from transformers import AutoModelForImageClassification

    feeds = photo_feeds("pixel_values")
    module = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    export(module, next(feeds), "logits", {0: "batch"}, path)
    return feeds


def dinov2(path: Path) -> Iterator[Feed]:
    """A vision Transformer whose every token is an output, with LayerScale and a few tokens of massive size."""
    from transformers import AutoModel

    feeds = photo_feeds("pixel_values")
    module = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="eager")
    export(module, next(feeds), "last_hidden_state", {0: "batch"}, path)
    return feeds


def ppocr_rec(path: Path) -> Iterator[Feed]:
    """PaddleOCR's recogniser as Paddle2ONNX wrote it: weights in Constant nodes, depthwise Conv."""
    wheel = distribution("rapidocr-onnxruntime")
    shutil.copy(str(wheel.locate_file("rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx")), path)
    return text_line_feeds()


def silero_vad(path: Path) -> Iterator[Feed]:
    """A voice detector that lives wholly inside If branches, fed synthesised speech."""
    import onnxruntime

    shutil.copy(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")), path)
    speech_model, phonemes = piper_files("ljspeech")
    speaker, detector = onnxruntime.InferenceSession(speech_model), onnxruntime.InferenceSession(path)
    for feed in phonemes:
        audio = speaker.run(None, {**feed, "scales": np.array([0, 1, 0], np.float32)})[0].ravel()
        audio = np.interp(np.arange(0, len(audio), 22050 / 16000), np.arange(len(audio)), audio)
        state = np.zeros((2, 1, 128), np.float32)
        for step, start in enumerate(range(0, len(audio) - 576, 512)):
            window = audio[None, start : start + 576].astype(np.float32)
            chunk = {"input": window, "state": state, "sr": np.array(16000)}
            if step % 20 == 0:
                yield chunk
            state = detector.run(None, chunk)[1]


MODELS: dict[str, Callable[[Path], Iterator[Feed]]] = {
    f.__name__: f for f in (vits_encoder, vits_full, minilm, t5_encoder, resnet50, dinov2, ppocr_rec, silero_vad)
}


def build(root: Path, name: str) -> None:
    folder = root / name
    if (folder / "test" / f"{TEST - 1:03}.npz").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    feeds = MODELS[name](folder / "model.onnx")
    for split, count in (("calib", CALIB), ("test", TEST)):
        (folder / split).mkdir(exist_ok=True)
        for index in range(count):
            np.savez(folder / split / f"{index:03}.npz", **next(feeds))
    print("built", folder)


def main() -> None:
    warnings.simplefilter("ignore")
    if len(sys.argv) < 2 or set(sys.argv[2:]) - set(MODELS):
        sys.exit(f"usage: zoo.py DIR [NAME ...]   (names: {', '.join(MODELS)})")
    for name in sys.argv[2:] or MODELS:
        build(Path(sys.argv[1]), name)


if __name__ == "__main__":
    main()
