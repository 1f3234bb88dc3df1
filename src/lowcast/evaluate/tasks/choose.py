"""Set up a dataset's task, once the source's answers show how its outputs are laid out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.data.folders import Configs
from lowcast.data.images import decode_image
from lowcast.data.spool import Spool
from lowcast.data.tokens import Tokenizer
from lowcast.evaluate.dataset import Dataset
from lowcast.evaluate.outcomes import Task
from lowcast.evaluate.tasks.boxes import Boxes, BoxReader
from lowcast.evaluate.tasks.classification import Classification
from lowcast.evaluate.tasks.detection import Detection, labelled_boxes
from lowcast.evaluate.tasks.distributions import Scores
from lowcast.evaluate.tasks.embedding import POOLING_MODES, Embedding
from lowcast.evaluate.tasks.language import Language
from lowcast.evaluate.tasks.transcripts import Ctc, Speech
from lowcast.formats.arrays import Tensors
from lowcast.runtime.scripts import PROMPT_TOKENS, Continuation, Translation
from lowcast.support.errors import InputError


def task_for(dataset: Dataset, model: ir.Model, configs: Configs, answers: Spool, names: Sequence[str]) -> Task | None:
    """`names` are what messages call the samples."""
    script = dataset.script
    if isinstance(script, Continuation):
        return Language(Tokenizer.of(configs), PROMPT_TOKENS, script.next_tokens, script.cached_steps)
    if isinstance(script, Translation) and dataset.task == "speech":
        return Speech(Tokenizer.of(configs), len(script.prompt), _transcripts(dataset))
    if isinstance(script, Translation):
        return Language(Tokenizer.of(configs), len(script.prompt), None)
    match dataset.task:
        case "classification":
            return _classification(dataset, configs, answers, names)
        case "embedding":
            return _embedding(dataset, configs, answers, names)
        case "ctc":
            return _ctc(dataset, model, configs, answers)
        case "detection":
            return _detection(dataset, configs, answers, names)
    return None


def _classification(dataset: Dataset, configs: Configs, answers: Spool, names: Sequence[str]) -> Task:
    multi_label = configs.settings.get("problem_type") == "multi_label_classification"
    task = Classification.of(answers, configs.class_names, multi_label=multi_label)
    classes = task.classes(answers[0])
    if _labels_are_folders(dataset) and all(classes.find(label) is None for label in dataset.labels):
        return task  # the images are sorted by something other than their class
    return task.labelled(dataset.labels, answers, names)


def _embedding(dataset: Dataset, configs: Configs, answers: Spool, names: Sequence[str]) -> Task:
    if dataset.samples is None or dataset.script is not None:
        raise InputError("--task embedding takes one call for each sample, so it cannot go with --state.")
    masks = [sample.get("attention_mask") for sample in dataset.samples]
    # A vision Transformer's first token stands for the image.
    usual = "cls_token" if "pixel_values" in dataset.samples[0] else "mean_tokens"
    mode = next((mode for mode in POOLING_MODES if mode in configs.pooling_modes), usual)
    return Embedding.of(answers, masks, names, dataset.labels, pooling_mode=mode)


def _ctc(dataset: Dataset, model: ir.Model, configs: Configs, answers: Spool) -> Task:
    vocabulary: list[str] = []
    if tokens := configs.read("vocab.json"):
        by_id = {index: token for token, index in tokens.items() if isinstance(index, int)}
        vocabulary = [by_id.get(index, "") for index in range(max(by_id, default=-1) + 1)]
    elif characters := model.metadata_props.get("character"):  # PaddleOCR's, between its blank and a space
        vocabulary = ["", *characters.splitlines(), " "]
    labels = _transcripts(dataset)
    if not vocabulary and any(labels):
        configs.required("vocab.json", "compare the model's tokens with the labels")
    return Ctc(Scores.found_in(answers, Ctc.name), vocabulary, configs.settings.get("pad_token_id", 0), labels)


def _detection(dataset: Dataset, configs: Configs, answers: Spool, names: Sequence[str]) -> Task:
    if dataset.samples is None or dataset.script is not None:
        raise InputError("--task detection takes one call for each sample, so it cannot go with --state.")
    extents = [_image_extent(sample) for sample in dataset.samples]
    labels: list[Boxes | None] = []
    for index, label in enumerate(dataset.labels):
        if label is None or _labels_are_folders(dataset):
            labels.append(None)
            continue
        file = dataset.examples[index].file if dataset.examples else None
        size = extents[index] if file is None else decode_image(file, "RGB").size
        labels.append(labelled_boxes(label, size, configs.class_names, names[index]))
    return Detection(BoxReader.found_in(answers, extents), configs.class_names, labels)


def _image_extent(sample: Tensors) -> tuple[int, int]:
    """The width and the height of a sample's image, in either layout."""
    shape = max(sample.values(), key=np.size).shape
    if len(shape) < 3:
        return 1, 1
    return (shape[-2], shape[-3]) if shape[-1] in (1, 3) else (shape[-1], shape[-2])


def _transcripts(dataset: Dataset) -> list[str | None]:
    labels: Sequence[Any] = [None] * len(dataset.labels) if _labels_are_folders(dataset) else dataset.labels
    return [None if label is None else str(label) for label in labels]


def _labels_are_folders(dataset: Dataset) -> bool:
    return any(example.label_is_folder for example in dataset.examples)
