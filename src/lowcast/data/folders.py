"""A model's folder, as Optimum, onnxruntime-genai and transformers.js lay it out: graphs beside their configs."""

import filecmp
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowcast.support.errors import InputError, some_of
from lowcast.support.files import read_json

MAIN = "model"
ENCODER = "encoder"
"""The roles of a folder's graphs. The main one gives the answers, so in an encoder-decoder it is the decoder."""

POOLING = "1_Pooling/config.json"
_GENAI = "genai_config.json"
_CONFIGS = ("config.json", _GENAI, "preprocessor_config.json", "tokenizer.json")
_FURTHER_CONFIGS = ("generation_config.json", "tokenizer_config.json", "vocab.json", POOLING)
_ENCODER_FILE = "encoder_model.onnx"
_MERGED_FILE = "decoder_model_merged.onnx"
_FIRST_STEP_FILE = "decoder_model.onnx"
_LATER_STEPS_FILE = "decoder_with_past_model.onnx"


@dataclass(frozen=True)
class Configs:
    """The JSON files that describe a model. One that is absent reads as empty."""

    folder: Path | None = None
    stand_in: Path | None = None
    """Another export of the same model, whose files take the place of absent ones."""

    @classmethod
    def beside(cls, model: Path) -> "Configs":
        """Find those of a lone graph. transformers.js keeps them one level above its folder of graphs."""
        folder = model.absolute().parent
        if folder.name == "onnx" and not _has_configs(folder):
            folder = folder.parent
        return cls(folder)

    def read(self, name: str) -> Mapping[str, Any]:
        if (path := self._path_of(name)) is None:
            return {}
        document = read_json(path, "config")
        if not isinstance(document, dict):
            raise InputError(f"{path} does not hold a table of settings. Export the model again.")
        return document

    def required(self, name: str, purpose: str) -> Path:
        """Return the path of a file without which the work cannot go on."""
        if (path := self._path_of(name)) is None:
            where = "A model in memory has" if self.folder is None else f"{self.folder} has"
            raise InputError(f"{where} no {name}, which is needed to {purpose}. Put it beside the model's file.")
        return path

    def files_unlike(self, other: "Configs") -> list[str]:
        """The names of the files that only one of the two has, or whose bytes differ."""
        pairs = {name: (self._path_of(name), other._path_of(name)) for name in (*_CONFIGS, *_FURTHER_CONFIGS)}
        return [name for name, (one, two) in pairs.items() if one != two and not _are_alike(one, two)]

    def _path_of(self, name: str) -> Path | None:
        # genai's config overrules the others, so it must not come from another folder.
        folders = (self.folder,) if name == _GENAI else (self.folder, self.stand_in)
        return next((folder / name for folder in folders if folder is not None and (folder / name).exists()), None)

    @property
    def settings(self) -> Mapping[str, Any]:
        """The model's and its generation's settings in one table, under the names that transformers gives them."""
        genai = self.read(_GENAI).get("model", {})
        renamed = {
            "head_dim": genai.get("decoder", {}).get("head_size"),
            "max_position_embeddings": genai.get("context_length"),
            "eos_token_id": genai.get("eos_token_id"),
        }
        every = (self.read("config.json"), self.read("generation_config.json"), renamed)
        return {key: value for table in every for key, value in table.items() if value is not None}

    @property
    def class_names(self) -> tuple[str, ...]:
        names = self.read("config.json").get("id2label") or {}
        return tuple(str(names.get(str(index), index)) for index in range(len(names)))

    @property
    def pooling_modes(self) -> set[str]:
        """How sentence-transformers makes one embedding of a text's tokens."""
        chosen = [key for key, is_on in self.read(POOLING).items() if is_on and key.startswith("pooling_mode_")]
        return {key.removeprefix("pooling_mode_") for key in chosen}


@dataclass(frozen=True)
class Layout:
    """Where a folder's graphs are."""

    root: Path
    main: Path | None
    """None if the decoder comes only in two parts."""
    encoder: Path | None = None
    first_step: Path | None = None
    later_steps: Path | None = None
    """The two parts of a decoder, which hold the same weights as each other and as a merged one."""

    @property
    def graph_files(self) -> list[Path]:
        return [file for file in (self.encoder, self.main, self.first_step, self.later_steps) if file is not None]


def is_model_folder(source: object) -> bool:
    """Whether this is a folder with ONNX graphs or their configs, and so not one of checkpoints or Paddle's."""
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(source):  # noqa: PTH112 (Path raises on a long name)
        return False
    folder = Path(source)
    if any(folder.glob("*.pdiparams")):
        return False
    return _has_configs(folder) or bool(_graphs_in(folder))


def layout_of(root: Path) -> Layout:
    configs = Configs(root)
    if genai := configs.read(_GENAI):
        name = genai.get("model", {}).get("decoder", {}).get("filename", "model.onnx")
        return Layout(root, _existing(root, str(name), "its genai_config.json names"))

    graphs = _graphs_in(root)
    if not graphs:
        raise InputError(
            f"{root} has no .onnx file, and holds no Paddle program. Export the model to ONNX first, as with "
            "`optimum-cli export onnx`, and give that folder."
        )
    by_name = {file.name: file for file in graphs}
    has_decoder = any(name in by_name for name in (_MERGED_FILE, _FIRST_STEP_FILE, _LATER_STEPS_FILE))
    if "model.onnx" in by_name and not has_decoder:
        return Layout(root, by_name["model.onnx"])
    if has_decoder or _ENCODER_FILE in by_name:
        return _decoder_layout(root, graphs[0].parent, by_name, configs)
    if len(graphs) > 1:
        raise InputError(f"{root} has several graphs, {some_of(by_name)}, and none is model.onnx. Give one of them.")
    return Layout(root, graphs[0])


def _decoder_layout(root: Path, home: Path, by_name: Mapping[str, Path], configs: Configs) -> Layout:
    encoder = by_name.get(_ENCODER_FILE)
    if configs.settings.get("is_encoder_decoder"):
        encoder = _existing(home, _ENCODER_FILE, "an encoder-decoder model needs")
    later_steps = by_name.get(_LATER_STEPS_FILE)
    if _MERGED_FILE in by_name:
        return Layout(root, by_name[_MERGED_FILE], encoder, by_name.get(_FIRST_STEP_FILE), later_steps)
    first_step = _existing(home, _FIRST_STEP_FILE, f"a model without {_MERGED_FILE} needs")
    if later_steps is None:
        return Layout(root, first_step, encoder)
    return Layout(root, None, encoder, first_step, later_steps)


def _existing(folder: Path, name: str, why: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"{name}, which {why}, lies outside {folder}. Move it into that folder.")
    if not (folder / name).is_file():
        raise InputError(f"{folder} has no {name}, which {why}. Download or export the model again.")
    return folder / name


def _graphs_in(root: Path) -> list[Path]:
    return sorted(root.glob("*.onnx")) or sorted(root.glob("onnx/*.onnx"))


def _are_alike(one: Path | None, two: Path | None) -> bool:
    return one is not None and two is not None and filecmp.cmp(one, two, shallow=False)


def _has_configs(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _CONFIGS)
