"""Language models in int4: size, divergence and speed within a budget, beside other tools, and what each method adds.

The folder is the one that `benchmarks.tasks` takes, with llama.cpp installed in `.llama`.
"""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.common import main, timed
from benchmarks.tasks import judged, lowering, printed_by


@dataclass(frozen=True)
class Case:
    megabytes: int
    repository: str
    llama_formats: tuple[str, ...] = ()
    builder_settings: tuple[str, ...] = ()
    text_bytes: int | None = None
    """How much of the calibration text lowcast gets, if all of it would take too long."""


_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = {
    "smollm2_genai": Case(92, _SMOLLM2, ("Q4_0", "IQ4_NL", "Q4_K_M"), ("default", "k_quant_mixed")),
    "smollm2": Case(94, _SMOLLM2),
    "distilgpt2": Case(60, "distilbert/distilgpt2", ("IQ4_NL", "Q4_K_M")),
    "gpt2_large": Case(460, "openai-community/gpt2-large", ("IQ4_NL",), text_bytes=26_000),
}
_METHODS = {"scale-search": "Searched scales", "feedback": "GPTQ", "refitting": "Refitting"}
_TEXT = "data/wikitext2/calib.txt"
_INT4 = {"precision": "int4", "target": "ort-cpu"}

_SCORES = {
    "MB": ("megabytes", ".1f"),
    "KL": ("kl", ".3f"),
    "KL, cached": ("cached_kl", ".3f"),
    "Same top token": ("same_top", ".1%"),
    "Perplexity ratio": ("ppl_ratio", ".3f"),
}
_SCORES_AND_SPEED = _SCORES | {"Speed-up": ("speedup", ".2f"), "Tokens a second": ("tokens_a_second", ".0f")}


def cells(figures: Mapping[str, float], columns: Mapping[str, tuple[str, str]]) -> list[str]:
    return [format(figures[key], form) if key in figures else "-" for key, form in columns.values()]


def judged_and_timed(source: Path, candidate: Path) -> list[str]:
    figures = judged("language", source, candidate, "--speed") | printed_by("generate.py", source.parent, candidate)
    return cells(figures, _SCORES_AND_SPEED)


def within_budgets(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    for name in models:
        case, text = CASES[name], scratch / "calib.txt"
        text.write_bytes((zoo / _TEXT).read_bytes()[: case.text_bytes])
        run = timed(lowering, zoo / name, scratch / name, data=text, max_megabytes=case.megabytes, **_INT4)
        costs = f"{run.seconds:.0f} s", f"{run.peak_mb:.0f} MB"
        yield [name, run.result, *judged_and_timed(zoo / name, scratch / name), *costs]


def peers(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    for name in models:
        case = CASES[name]
        for setting in case.builder_settings:
            builder = [zoo / ".genai/bin/python", "-m", "onnxruntime_genai.models.builder", "-m", case.repository]
            options = ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false", f"algo_config={setting}"]
            folders = ["-o", scratch / setting, "-c", scratch / "downloads"]
            subprocess.run([*builder, *folders, *options], capture_output=True, check=True)
            yield [name, f"genai's builder, {setting}", *judged_and_timed(zoo / name, scratch / setting)]
        if case.llama_formats:
            results = llama_cpp.judged_formats(zoo / name, case.repository, case.llama_formats, scratch)
            for llama_format, figures in zip(case.llama_formats, results, strict=True):
                yield [name, f"llama.cpp, {llama_format}", *cells(figures, _SCORES_AND_SPEED)]


def methods(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    """Each row adds one method to those above it, on the first of the models."""
    source = zoo / models[0]
    for count, title in enumerate(["Rounding to nearest", *_METHODS.values()]):
        skip, output = list(_METHODS)[count:], scratch / f"{count}-methods"
        data = None if "feedback" in skip else zoo / _TEXT
        timed(lowering, source, output, data=data, skip=skip, widen=False, **_INT4)
        yield [title, *cells(judged("language", source, output), _SCORES)]
    budget = CASES[models[0]].megabytes
    for title, skip in {f"Widths chosen for {budget} MB": ["vocabulary-cut"], "A cut vocabulary": []}.items():
        output = scratch / title
        timed(lowering, source, output, data=zoo / _TEXT, skip=skip, max_megabytes=budget, **_INT4)
        yield [title, *cells(judged("language", source, output), _SCORES)]


TABLES = {
    "int4": (within_budgets, ("Model", "Verdict", *_SCORES_AND_SPEED, "Time to lower", "Memory")),
    "int4 peers": (peers, ("Model", "Tool", *_SCORES_AND_SPEED)),
    "int4 methods": (methods, ("Method", *_SCORES)),
}

if __name__ == "__main__":
    main(__doc__, TABLES, tuple(CASES))
