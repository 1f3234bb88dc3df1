"""Turn raw examples into a model's inputs, as its own tokenizer and preprocessor_config.json would."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lowcast.data.audio import AUDIO_SUFFIXES, log_mel_spectrogram, read_waveform
from lowcast.data.examples import Example
from lowcast.data.folders import Configs
from lowcast.data.images import Images, decode_image, read_image
from lowcast.data.layouts import Labelled
from lowcast.data.signature import Input
from lowcast.data.tokens import Tokenizer
from lowcast.formats.arrays import Array, Tensors, is_float
from lowcast.support.documents import bind
from lowcast.support.errors import InputError

S = TypeVar("S")

_CONFIG = "preprocessor_config.json"
_LARGEST_CROPPED_SIDE = 384  # from here on, a preprocessor with `crop_pct` stretches instead
_HARMLESS_STEPS = ("do_convert_rgb", "do_convert_annotations", "do_pad", "do_reduce_labels")
_OTHER_STEPS = ("keep_aspect_ratio", "size_divisor", "pad_size", "include_top", "rescale_offset")
"""Keys that change the pixels too, although their names do not start with "do_"."""
_STRETCH_BEFORE_CROPPING = ("DeiT", "Beit")


def preprocess(
    examples: Sequence[Example], inputs: list[Input], configs: Configs, images: Images | None
) -> Iterator[Labelled]:
    """Yield a sample for each example. `images` holds the user's own options, which replace the config's."""
    first = examples[0]
    if first.file is None:
        yield from _tokenised(examples, inputs, Tokenizer.of(configs))
        return
    files = [example.file for example in examples if example.file is not None]
    wanted = _float_input(inputs, first)
    if first.file.suffix.lower() in AUDIO_SUFFIXES:
        audio = _settings(_AudioSettings, configs, "turn audio into the model's input")
        for file in files:
            yield _audio_sample(file, wanted, inputs, audio)
    elif images is not None or not configs.read(_CONFIG):
        for file in files:
            decoded = read_image(file, wanted, images or Images(file))
            yield Labelled(str(file), _with_masks(decoded.array, wanted, inputs), decoded.notes)
    else:
        settings = _settings(_ImageSettings, configs, "turn images into the model's input")
        notes = _notes_on_unknown_steps(configs.read(_CONFIG))
        for file in files:
            yield Labelled(str(file), _with_masks(settings.pixels_of(file)[None], wanted, inputs), notes)


def _tokenised(examples: Sequence[Example], inputs: list[Input], tokenizer: Tokenizer) -> Iterator[Labelled]:
    for example in examples:
        offered = tokenizer.inputs_for(example.texts)
        tensors = {}
        for wanted in inputs:
            if wanted.name not in offered:
                raise InputError(
                    f"The model takes '{wanted.name}' ({wanted}), and a tokenizer gives only {', '.join(offered)}. "
                    "Give data of the kind that the model reads, or arrays."
                )
            tensors[wanted.name] = _to_fixed_length(offered[wanted.name], wanted)
        is_cut = offered["input_ids"].shape[1] >= tokenizer.longest
        notes = (f"Texts were cut to the model's {tokenizer.longest} tokens.",) if is_cut else ()
        yield Labelled(example.name, tensors, notes)


def _to_fixed_length(row: Array, wanted: Input) -> Array:
    """Cut or pad a batch of one to the length that the model fixes, if it does. The mask hides the padding."""
    length = wanted.shape[-1] if wanted.shape else None
    if not isinstance(length, int):
        return row
    return np.pad(row[:, :length], [(0, 0), (0, max(length - row.shape[1], 0))])


def _float_input(inputs: list[Input], example: Example) -> Input:
    found = [each for each in inputs if is_float(each.dtype) or each.dtype == np.uint8]
    found = [each for each in found if not each.name.endswith("_mask")]
    if len(found) != 1:
        names = ", ".join(f"'{each.name}' ({each})" for each in inputs)
        raise InputError(f"The model takes {names}, which {example.name} does not fit. Give data of the model's kind.")
    return found[0]


def _with_masks(array: Array, wanted: Input, inputs: list[Input]) -> Tensors:
    """Nothing is padded in a batch of one, so any mask is all ones."""
    tensors = {wanted.name: array}
    for mask in inputs:
        if mask.name.endswith("_mask") and mask.shape:
            sizes = (1, *array.shape[array.ndim - len(mask.shape) + 1 :])
            shape = [fixed if isinstance(fixed, int) else size for fixed, size in zip(mask.shape, sizes, strict=True)]
            tensors[mask.name] = np.ones(shape, mask.dtype)
    return tensors


def _settings(kind: type[S], configs: Configs, purpose: str) -> S:
    path = configs.required(_CONFIG, purpose)
    known = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    try:
        return bind(
            kind, {key: each for key, each in configs.read(_CONFIG).items() if key in known and each is not None}
        )
    except ValueError as error:
        raise InputError(f"{path} cannot be used to {purpose}: {error}") from error


@dataclass(frozen=True)
class _ImageSettings:
    """The keys of transformers' image processors, with their usual defaults."""

    size: int | dict[str, int | None]
    max_size: int = 0
    image_processor_type: str = ""
    feature_extractor_type: str = ""
    do_resize: bool = True
    resample: int = 2
    crop_pct: float = 0.0
    do_center_crop: bool = False
    crop_size: int | dict[str, int] = 0
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | tuple[float, float, float] = 0.0
    image_std: float | tuple[float, float, float] = 1.0
    do_flip_channel_order: bool = False

    def pixels_of(self, file: Path) -> Array:
        """Return the image as [channels, height, width]."""
        image = decode_image(file, "RGB")
        if self.do_resize:
            image = image.resize(self._resized(*image.size), self.resample)
        if (crop := self._crop()) is not None:
            left, top = (image.width - crop[0]) // 2, (image.height - crop[1]) // 2
            image = image.crop((left, top, left + crop[0], top + crop[1]))
        pixels = np.asarray(image, np.float64)
        if self.do_rescale:
            pixels = pixels * self.rescale_factor
        if self.do_normalize:
            pixels = (pixels - self.image_mean) / self.image_std
        if self.do_flip_channel_order:
            pixels = pixels[..., ::-1]
        return pixels.transpose(2, 0, 1).astype(np.float32)

    @property
    def _sides(self) -> Mapping[str, int]:
        if isinstance(self.size, dict):
            return {name: side for name, side in self.size.items() if side}
        # Older configs give one number. It means the shorter side where the longer has a limit, or a crop follows.
        if self.max_size:
            return {"shortest_edge": self.size, "longest_edge": self.max_size}
        stretches = (self.image_processor_type or self.feature_extractor_type).startswith(_STRETCH_BEFORE_CROPPING)
        if (self.do_center_crop or self.crop_pct) and not stretches:
            return {"shortest_edge": self.size}
        return {"height": self.size, "width": self.size}

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        sides = self._sides
        if "height" in sides and "width" in sides:
            return sides["width"], sides["height"]
        shortest = sides.get("shortest_edge", max(width, height))
        if self.crop_pct and shortest >= _LARGEST_CROPPED_SIDE:
            return shortest, shortest
        if self.crop_pct:
            shortest = int(shortest / self.crop_pct)
        longest = shortest * max(width, height) // min(width, height)
        if longest > sides.get("longest_edge", longest):
            longest = sides["longest_edge"]
            shortest = round(longest * min(width, height) / max(width, height))
        return (shortest, longest) if width <= height else (longest, shortest)

    def _crop(self) -> tuple[int, int] | None:
        """The width and the height that are cut out of the middle."""
        if self.crop_pct and "shortest_edge" in self._sides:
            return self._sides["shortest_edge"], self._sides["shortest_edge"]
        if not self.do_center_crop or not self.crop_size:
            return None
        if isinstance(self.crop_size, int):
            return self.crop_size, self.crop_size
        return self.crop_size["width"], self.crop_size["height"]


def _notes_on_unknown_steps(config: Mapping[str, Any]) -> tuple[str, ...]:
    known = {*_HARMLESS_STEPS, *(field.name for field in fields(_ImageSettings))}
    steps = [key for key, on in config.items() if on and (key.startswith("do_") or key in _OTHER_STEPS)]
    unknown = [key for key in steps if key not in known]
    if not unknown:
        return ()
    return (f"These steps of {_CONFIG} were left out: {', '.join(unknown)}. If they matter, give arrays as data.",)


@dataclass(frozen=True)
class _AudioSettings:
    """The keys of Whisper's feature extractor, and of those that take a plain waveform, such as wav2vec 2.0's."""

    sampling_rate: int
    feature_size: int = 1
    do_normalize: bool = False
    chunk_length: int = 0
    n_fft: int = 0
    hop_length: int = 0

    def __post_init__(self) -> None:
        if self.feature_size > 1 and not (self.chunk_length and self.n_fft and self.hop_length):
            raise ValueError("lowcast computes only waveforms and Whisper's spectrograms. Give arrays as data.")


def _audio_sample(file: Path, wanted: Input, inputs: list[Input], settings: _AudioSettings) -> Labelled:
    rate = settings.sampling_rate
    waveform = read_waveform(file, rate)
    if settings.do_normalize:
        waveform = (waveform - waveform.mean()) / np.sqrt(waveform.var() + 1e-7)
    if settings.feature_size == 1:
        return Labelled(str(file), _with_masks(waveform[None], wanted, inputs))
    length = settings.chunk_length * rate
    notes = (f"Audio was cut to the model's {settings.chunk_length} seconds.",) if len(waveform) > length else ()
    chunk = np.pad(waveform[:length], (0, max(length - len(waveform), 0)))
    features = log_mel_spectrogram(chunk, rate, settings.n_fft, settings.hop_length, settings.feature_size)
    return Labelled(str(file), _with_masks(features[None], wanted, inputs), notes)
