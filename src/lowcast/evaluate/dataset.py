"""The user's data as a model reads it: samples or a script of steps, their labels, and the task that they are for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from lowcast.data.archives import is_archive, unpacked
from lowcast.data.examples import Example, is_corpus, is_raw, is_text_or_audio, read_corpus, read_examples
from lowcast.data.folders import ENCODER, MAIN, Configs
from lowcast.data.images import Images
from lowcast.data.preprocessors import preprocess
from lowcast.data.samples import DataSource, Samples
from lowcast.data.signature import inputs_of
from lowcast.data.tokens import Tokenizer
from lowcast.graph.load import Loaded
from lowcast.runtime.decoder import Decoder, checked_state
from lowcast.runtime.scripts import Continuation, Greedy, Recurrence, Script, Translation
from lowcast.support.errors import InputError, as_known, did_you_mean

GENERATIVE_TASKS = ("language", "speech")
TASKS = ("classification", "embedding", "ctc", "detection", *GENERATIVE_TASKS)

_TASK_BY_ARCHITECTURE = {
    "Classification": "classification",
    "SemanticSegmentation": "classification",
    "ForCTC": "ctc",
    "ObjectDetection": "detection",
    "ForCausalLM": "language",
    "LMHeadModel": "language",
    "ForConditionalGeneration": "language",
    "Model": "embedding",
}
_FEATURE_OUTPUTS = ("last_hidden_state", "token_embeddings", "sentence_embedding")
_CHUNK = 512  # tokens, as llama.cpp measures
_SHORTEST_CHUNK = 32
_FEWEST_CHUNKS = 8  # so that two can be held back
_MOST_CHUNKS = 40
_LONGEST_GENERATION = 224
_FEWEST_RUNS = 8
_LONGEST_RUN = 64


@dataclass(frozen=True)
class DataOptions:
    """What the user says about the data."""

    data: DataSource
    task: str | None = None
    labels: Sequence[Any] | None = None
    state: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Dataset:
    task: str | None
    samples: Samples | None
    """The inputs of the first graph. A language model's text has none, since its script makes each call."""
    script: Script | None
    """None if each sample is one call."""
    labels: Sequence[Any]
    """One for each sample, or None where it has none."""
    examples: Sequence[Example] = ()
    notes: tuple[str, ...] = ()

    @property
    def is_generative(self) -> bool:
        return self.task in GENERATIVE_TASKS


def read_dataset(graphs: Mapping[str, Loaded], configs: Configs, options: DataOptions, *, is_folder: bool) -> Dataset:
    """Read and check all the data, so that a fault in it shows before any long work.

    A lone graph's configs count only where the data needs them, or a task is named.
    """
    task = _known_task(options.task)
    data = options.data
    if isinstance(data, str | os.PathLike) and (is_folder or task) and is_archive(Path(data)):
        with unpacked(Path(data)) as folder:
            inside = replace(data, path=folder) if isinstance(data, Images) else folder
            return read_dataset(graphs, configs, replace(options, data=inside), is_folder=is_folder)
    is_preprocessed = is_raw(data) if is_folder or task else is_text_or_audio(data)
    if task is None and (is_folder or is_preprocessed):
        task = _task_in(configs, graphs, takes_text=is_preprocessed or is_corpus(data))
    if ENCODER in graphs and task not in GENERATIVE_TASKS:
        raise InputError("An encoder-decoder model is judged as --task speech or --task language. Give one of them.")
    if task == "speech" and ENCODER not in graphs:
        raise InputError("--task speech is for a folder with an encoder and a decoder. For one graph, use --task ctc.")
    if task == "language" and ENCODER not in graphs:
        return _chunks_of_text(graphs[MAIN], configs, options)

    first = graphs.get(ENCODER, graphs[MAIN])
    state = {} if ENCODER in graphs else checked_state(options.state, first.model)
    examples: list[Example] = []
    if is_preprocessed:
        assert isinstance(data, str | os.PathLike)
        examples = read_examples(Path(data))
        images = data if isinstance(data, Images) else None
        samples = Samples(preprocess(examples, inputs_of(first.model), configs, images), first.model)
        labels = [example.label for example in examples]
    else:
        samples = Samples(data, first.model, state=state, takes_labels=task is not None)
        labels = samples.truths
    dataset = Dataset(task, samples, None, labels, examples, tuple(samples.notes))
    if ENCODER in graphs:
        dataset = replace(dataset, script=_translation(graphs[MAIN], configs, samples, options.state))
    elif state:
        script = _recurrence(first, samples, state)
        dataset = replace(dataset, script=script, labels=[_labels_of_run(labels, run) for run in script.runs])
    return _with_given_labels(dataset, options.labels)


def script_for(script: Script, main: Loaded, configs: Configs, state: Mapping[str, str]) -> Script:
    """Fit a script to another export of the same model, whose decoder may take other inputs and end elsewhere."""
    if isinstance(script, Continuation | Translation):
        decoder = Decoder.of(main.model, main.label, configs.settings, state)
        return replace(script, decoder=decoder, greedy=_greedy(configs.settings))
    return script


def _known_task(word: str | None) -> str | None:
    task = None if word is None else as_known(word, TASKS)
    if task is not None and task not in TASKS:
        raise InputError(f"Give --task as one of {', '.join(TASKS)}.{did_you_mean(task, TASKS)}")
    return task


def _task_in(configs: Configs, graphs: Mapping[str, Loaded], *, takes_text: bool) -> str | None:
    """What the configs say that the model is for. A decoder that is given arrays is judged call by call."""
    if ENCODER in graphs:
        reads_text = any(each.name == "input_ids" for each in inputs_of(graphs[ENCODER].model))
        return "language" if reads_text else "speech"
    architecture = str(next(iter(configs.settings.get("architectures") or ()), ""))
    task = next((task for ending, task in _TASK_BY_ARCHITECTURE.items() if architecture.endswith(ending)), None)
    outputs = {value.name for value in graphs[MAIN].model.graph.outputs}
    if configs.read("genai_config.json"):
        task = "language"
    elif architecture and "logits" not in outputs and not outputs.isdisjoint(_FEATURE_OUTPUTS):
        task = "embedding"  # the config describes a head that this export leaves out
    elif configs.settings.get("problem_type") == "regression":
        task = None  # its answer is a number, whose sign alone would show next to nothing
    return None if task == "language" and not takes_text else task


def _with_given_labels(dataset: Dataset, labels: Sequence[Any] | None) -> Dataset:
    if labels is None:
        return dataset
    if len(labels) != len(dataset.labels):
        raise InputError(f"There are {len(labels)} labels for {len(dataset.labels)} samples. Give one for each.")
    examples = [replace(example, label_is_folder=False) for example in dataset.examples]
    return replace(dataset, labels=list(labels), examples=examples)


def _chunks_of_text(decoder: Loaded, configs: Configs, options: DataOptions) -> Dataset:
    data = options.data
    if not isinstance(data, str | os.PathLike) or (Path(data).exists() and not is_raw(data) and not is_corpus(data)):
        raise InputError("--task language needs text. Give --data a text file, or leave out --task to use arrays.")
    path = Path(data)
    tokenizer = Tokenizer.of(configs)
    signature = Decoder.of(decoder.model, decoder.label, configs.settings, options.state)
    if signature.needs_encoder:
        raise InputError(
            f"{decoder.label} is the decoder of an encoder-decoder, which cannot run without its encoder. Give the "
            "folder that holds both, with the encoder as encoder_model.onnx."
        )
    ids = tokenizer.ids_of(read_corpus(path))
    length = min(_CHUNK, tokenizer.longest, len(ids) // _FEWEST_CHUNKS)
    if length < _SHORTEST_CHUNK:
        raise InputError(
            f"{path} has {len(ids):,} tokens, which is too short to judge a language model. Give at least "
            f"{_FEWEST_CHUNKS * _SHORTEST_CHUNK}; {_MOST_CHUNKS * _CHUNK:,} are best."
        )
    starts = np.linspace(0, len(ids) - length, min(len(ids) // length, _MOST_CHUNKS)).astype(int)
    chunks = ids[starts[:, None] + np.arange(length)]
    chunks[:, : len(tokenizer.opening)] = tokenizer.opening
    names = [f"{path}, from token {start:,}" for start in starts]
    note = f"The text was read as {len(chunks)} chunks of {length} tokens, from {len(ids):,} in all."
    script = Continuation(signature, _greedy(configs.settings), chunks, names)
    return Dataset("language", None, script, list(script.next_tokens), notes=(note,))


def _translation(decoder: Loaded, configs: Configs, samples: Samples, state: Mapping[str, str]) -> Translation:
    settings = configs.settings
    signature = Decoder.of(decoder.model, decoder.label, settings, state)
    longest = min(_LONGEST_GENERATION, settings.get("max_target_positions", _LONGEST_GENERATION))
    return Translation(signature, _greedy(settings), samples, _prompt(configs), longest)


def _prompt(configs: Configs) -> tuple[tuple[int, ...], ...]:
    """The tokens that start a decoder's text. Whisper's name the language, which the model finds, and the task."""
    settings = configs.settings
    if "decoder_start_token_id" not in settings:
        path = configs.required("config.json", "start the decoder")
        raise InputError(f"{path} has no decoder_start_token_id, which is needed to start the decoder. Add it.")
    prompt = [(settings["decoder_start_token_id"],)]
    if settings.get("is_multilingual") and "lang_to_id" in settings:
        prompt += [tuple(settings["lang_to_id"].values()), (settings["task_to_id"]["transcribe"],)]
    else:
        prompt += [(token,) for _, token in settings.get("forced_decoder_ids", ()) if token is not None]
    for key in ("no_timestamps_token_id", "forced_bos_token_id"):
        if key in settings and (settings[key],) not in prompt[1:]:
            prompt.append((settings[key],))
    return tuple(prompt)


def _greedy(settings: Mapping[str, Any]) -> Greedy:
    ends = np.ravel(settings.get("eos_token_id", ())).tolist()
    suppressed = list(settings.get("suppress_tokens", ()))
    if "no_timestamps_token_id" in settings:  # Whisper's timestamps follow that token
        suppressed += range(settings["no_timestamps_token_id"], settings.get("vocab_size", 0))
    return Greedy(tuple(ends), tuple(suppressed))


def _recurrence(graph: Loaded, samples: Samples, state: Mapping[str, str]) -> Recurrence:
    """Steps that are stacked in one file are one sequence. Files of one step each are one sequence together.

    Long sequences are cut into runs, each of which starts from zeros, so that there are enough to hold some back.
    """
    files = [label.rpartition("[")[0] if label.endswith("]") else label for label in samples.labels]
    lengths = [len(list(steps)) for _, steps in groupby(files)]
    if max(lengths) == 1:
        lengths = [len(samples)]
    longest = _LONGEST_RUN if len(lengths) >= _FEWEST_RUNS else min(max(len(samples) // _FEWEST_RUNS, 4), _LONGEST_RUN)
    runs = []
    start = 0
    for length in lengths:
        runs += [range(at, min(at + longest, start + length)) for at in range(start, start + length, longest)]
        start += length
    return Recurrence(state, _first_state(graph, samples, state), samples, runs)


def _first_state(graph: Loaded, samples: Samples, state: Mapping[str, str]) -> dict[str, Any]:
    """Zeros, in which an open axis is taken for the batch."""
    batch = next((len(array) for array in samples[0].values() if array.ndim > 1), 1)
    zeros = {}
    for wanted in inputs_of(graph.model):
        if wanted.name in state:
            shape = [size if isinstance(size, int) else batch for size in wanted.shape or ()]
            zeros[wanted.name] = np.zeros(shape, wanted.dtype)
    return zeros


def _labels_of_run(labels: Sequence[Any], run: range) -> list[Any] | None:
    found = [labels[step] for step in run]
    return None if any(label is None for label in found) else found
