"""Language models in int4: size, divergence and speed within a budget, and what each method adds.

The folder is the one that `benchmarks.tasks` takes.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.common import main, timed
from benchmarks.tasks import judged, lowering

_MEGABYTES = {"smollm2_genai": 92, "smollm2": 94, "distilgpt2": 68}
_METHODS = {"scale-search": "Searched scales", "feedback": "GPTQ", "refitting": "Refitting"}
_TEXT = "data/wikitext2/calib.txt"
_INT4 = {"precision": "int4", "target": "ort-cpu"}


def cells(figures: dict[str, float]) -> list[str]:
    divergences = [f"{figures[name]:.3f}" for name in ("kl", "cached_kl")]
    shares = [f"{figures['same_top']:.0%}", f"{figures['ppl_ratio'] - 1:+.0%}"]
    return [f"{figures['megabytes']:.1f}", *divergences, *shares]


def within_budgets(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    for name in models:
        run = timed(lowering, zoo / name, scratch / name, data=zoo / _TEXT, max_megabytes=_MEGABYTES[name], **_INT4)
        figures = judged("language", zoo / name, scratch / name, "--speed")
        yield [name, *cells(figures), f"{figures['speedup']:.1f}", f"{run.seconds:.0f} s", f"{run.peak_mb:.0f} MB"]


def methods(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    """Each row adds one method to those above it, on the first of the models."""
    source = zoo / models[0]
    for count, title in enumerate(["Rounding to nearest", *_METHODS.values()]):
        skip, output = list(_METHODS)[count:], scratch / f"{count}-methods"
        data = None if "feedback" in skip else zoo / _TEXT
        timed(lowering, source, output, data=data, skip=skip, widen=False, **_INT4)
        yield [title, *cells(judged("language", source, output, "--speed"))]


_FIGURES = ("MB", "KL", "KL, cached", "Same top token", "Perplexity")
TABLES = {
    "int4": (within_budgets, ("Model", *_FIGURES, "Speed-up", "Time to lower", "Memory")),
    "int4 methods": (methods, ("Method", *_FIGURES)),
}

if __name__ == "__main__":
    main(__doc__, TABLES, tuple(_MEGABYTES))
