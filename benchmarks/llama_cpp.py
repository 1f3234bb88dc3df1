"""Quantise a language model with llama.cpp, and score it with its own tools on the chunks that our judge reads.

It is not timed, since conda-forge builds its kernels without AVX.
"""

import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

_CHUNKS, _CHUNK = 8, 512
_CALIBRATION_CHUNKS = 32  # as many as lowcast fits weights on
_FIGURES = {"kl": r"Mean\s+KLD", "same_top": "Same top p", "ppl_ratio": r"Mean PPL\(Q\)/PPL\(base\)"}


def judged_formats(source: Path, repository: str, formats: Sequence[str], scratch: Path) -> Iterator[dict[str, float]]:
    """Yield the figures of each format, made with an importance matrix. `source` is the same model's ONNX folder."""
    tasks = source.parent
    exact, matrix, logits, text, small = (scratch / name for name in ("f32.gguf", "i.gguf", "logits", "text", "q.gguf"))

    def llama(tool: str, *words: object) -> str:
        return _output_of(tasks / f".llama/bin/llama-{tool}", *words)

    _output_of(tasks / ".genai/bin/python", Path(__file__).with_name("to_gguf.py"), repository, exact)
    text.write_text(_judged_text(source))
    calibration = tasks / "data/wikitext2/calib.txt"
    llama("imatrix", "-m", exact, "-f", calibration, "-c", _CHUNK, "--chunks", _CALIBRATION_CHUNKS, "-o", matrix)
    scoring = "-c", _CHUNK, "--chunks", _CHUNKS, "--kl-divergence-base", logits
    llama("perplexity", "-m", exact, "-f", text, *scoring)
    for name in formats:
        llama("quantize", "--imatrix", matrix, exact, small, name)
        printed = llama("perplexity", "-m", small, "--kl-divergence", *scoring)
        figures = {key: float(re.findall(rf"{title}\s*:\s*([\d.]+)", printed)[0]) for key, title in _FIGURES.items()}
        yield figures | {"same_top": figures["same_top"] / 100, "megabytes": small.stat().st_size / 1e6}


def _judged_text(source: Path) -> str:
    """The judge's chunks, end to end. One more follows, since a token or two may merge where chunks meet."""
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.no_truncation()
    ids = tokenizer.encode((source.parent / "data/wikitext2/test.txt").read_text()).ids
    starts = [*np.linspace(0, len(ids) - _CHUNK, _CHUNKS).astype(int), 0]
    return "".join(tokenizer.decode(ids[start : start + _CHUNK]) for start in starts)


def _output_of(*words: object) -> str:
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace", check=True).stdout
