"""What `compare` checks of a candidate's folder besides its main graphs: its configs, and a decoder's separate steps.

Both sides are fed the same inputs, which the reference's tokenizer and configs make. The candidate's users get theirs
from its own files, so those must make the same.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from lowcast.api.bundles import Bundle
from lowcast.data.folders import MAIN, POOLING, Configs
from lowcast.data.samples import Samples
from lowcast.data.tokens import Tokenizer
from lowcast.evaluate.dataset import DataOptions, Dataset, read_dataset, script_for
from lowcast.evaluate.evaluation import Evaluation
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.task_figures import task_figures
from lowcast.evaluate.tolerance import Tolerance
from lowcast.evaluate.verdict import Measurement
from lowcast.passes.draws import with_fixed_draws
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.scripts import Continuation, Script, Translation
from lowcast.runtime.tasks import Lazy
from lowcast.support.errors import InputError, some_of


def configs_for(candidate: Bundle, reference: Bundle) -> Configs:
    """A folder's own configs, with the reference's for those that it lacks. A lone graph has none of its own."""
    if candidate.layout is None or reference.layout is None:
        return reference.configs
    return replace(candidate.configs, stand_in=reference.configs.folder)


def fitted_to(evaluation: Evaluation, candidate: Bundle, configs: Configs, state: Mapping[str, str]) -> Evaluation:
    """The same evaluation, with its script fitted to the candidate's decoder."""
    if evaluation.script is None:
        return evaluation
    return replace(evaluation, script=script_for(evaluation.script, candidate.main, configs, state))


def with_companions(evaluation: Evaluation, candidate: Bundle, backend: Backend) -> Evaluator:
    """An evaluator for the candidate's main graph, with its other graphs on this backend."""
    others = {role: with_fixed_draws(graph.model) for role, graph in candidate.graphs.items() if role != MAIN}
    return evaluation.of_graph(MAIN, {role: Lazy(backend.open, model) for role, model in others.items()})


def measure_configs(reference: Bundle, configs: Configs, dataset: Dataset, options: DataOptions) -> list[Measurement]:
    """Read the data again with the candidate's `configs`, and fail each thing that they read in another way."""
    files = configs.files_unlike(reference.configs)
    if not files or not isinstance(options.data, str | os.PathLike):
        return []
    again = read_dataset(reference.graphs, configs, replace(options, task=dataset.task), is_folder=True)
    differences = [
        *_of_samples(dataset.samples, again.samples),
        *_of_scripts(dataset.script, again.script),
        *_of_answers(dataset, reference.configs, configs),
    ]
    remedy = f"Its files that differ: {', '.join(files)}. Copy the reference's, or export it again."
    return [Measurement("configs that differ", 1, finding=f"{configs.folder} {each}. {remedy}") for each in differences]


def _of_samples(wanted: Samples | None, found: Samples | None) -> Iterator[str]:
    if wanted is None or found is None:
        return
    for label, want, got in zip(wanted.labels, wanted, found, strict=True):
        if unlike := [name for name in want if not np.array_equal(want[name], got[name], equal_nan=True)]:
            yield f"turns {label} into another '{unlike[0]}' than the reference does"
            return


def _of_scripts(wanted: Script | None, found: Script | None) -> Iterator[str]:
    match wanted, found:
        case Continuation(chunks=want), Continuation(chunks=got) if not np.array_equal(want, got):
            yield "turns the text into other tokens than the reference does"
        case Translation(prompt=first), Translation(prompt=second) if [*map(set, first)] != [*map(set, second)]:
            yield "starts the decoder with other tokens than the reference does"
    if isinstance(wanted, Continuation | Translation) and isinstance(found, Continuation | Translation):
        # Further end tokens are usual, and the generations show what they do.
        for token in sorted(set(wanted.greedy.ends) - set(found.greedy.ends)):
            yield f"does not end a text at token {token}, as the reference does"


def _of_answers(dataset: Dataset, wanted: Configs, found: Configs) -> Iterator[str]:
    if dataset.is_generative:
        want, got = Tokenizer.of(wanted).vocabulary, Tokenizer.of(found).vocabulary
        if unlike := sorted(index for index in want.keys() & got.keys() if want[index] != got[index]):
            yield f"reads token {unlike[0]} as {got[unlike[0]]!r}, and the reference as {want[unlike[0]]!r}"
    elif dataset.task == "ctc":
        if wanted.read("vocab.json") != found.read("vocab.json"):
            yield "has another vocabulary than the reference"
    elif dataset.task == "embedding":
        if wanted.pooling_modes != found.pooling_modes:
            yield f"pools its tokens in another way than the reference, by its {POOLING}"
    elif dataset.task is not None:
        for index, (name, other) in enumerate(zip(wanted.class_names, found.class_names, strict=False)):
            if name != other:
                yield f"calls class {index} {other!r}, and the reference calls it {name!r}"
                break


def measure_steps(
    evaluation: Evaluation,
    candidate: Bundle,
    configs: Configs,
    state: Mapping[str, str],
    backend: Backend,
    tolerance: Tolerance,
) -> list[Measurement]:
    """Judge the decoder's separate graphs, where they lie beside a merged one. Some loaders take those instead."""
    if not candidate.steps or not candidate.main.files:
        return []
    names = some_of(file.name for file in candidate.steps)
    not_run = f"The merged decoder was run, but not {names}"
    try:
        parts = candidate.without_merged_decoder()
        if parts is None:
            return []
        if evaluation.script is None:
            return [Measurement.missing(f"{not_run}: only text or audio can drive them.")]
        evaluator = with_companions(fitted_to(evaluation, parts, configs, state), parts, backend)
    except InputError as error:
        return [Measurement.missing(f"{not_run}: {error}")]
    score = evaluator.score(backend.open(with_fixed_draws(parts.main.model)), activity=f"Running {names}")
    figures = task_figures(evaluator.task, score, evaluator.workload.labels)
    divergence = "" if figures is None or figures.kl is None else f", with a KL divergence of {figures.kl:.3g}"
    finding = f"A loader may take {names} instead of the merged decoder, and that misses the tolerance{divergence}."
    return [replace(each, finding=finding) for each in tolerance.measure(score)]
