"""A bundle is a model as its user has it: one graph, or a folder of graphs beside their configs and tokenizer."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from lowcast.data.archives import files_in
from lowcast.data.folders import ENCODER, MAIN, Configs, Layout, is_model_folder, layout_of
from lowcast.graph.load import Loaded, ModelSource, load
from lowcast.graph.save import save, stored_bytes
from lowcast.passes.decoders import merge_decoders, step_of
from lowcast.support.errors import InputError, some_of
from lowcast.support.files import atomic, check_writable, note_input, same_file

_OTHER_WEIGHTS = (
    ".onnx",
    ".onnx_data",
    ".data",
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".h5",
    ".msgpack",
    ".ot",
    ".gguf",
)


@dataclass(frozen=True)
class Bundle:
    graphs: Mapping[str, Loaded]
    """By role, in the order in which they run."""
    configs: Configs = field(default_factory=Configs)
    layout: Layout | None = None
    """None for a lone graph."""
    steps: Mapping[Path, Loaded] = field(default_factory=dict)
    """A decoder's separate graphs for first and later steps, which are cut from the main one when it is written."""

    @property
    def main(self) -> Loaded:
        return self.graphs[MAIN]

    @property
    def models(self) -> dict[str, ir.Model]:
        return {role: graph.model for role, graph in self.graphs.items()}

    @property
    def label(self) -> str:
        return self.main.label if self.layout is None else str(self.layout.root)

    @property
    def files(self) -> list[Path]:
        """The files of all its graphs."""
        every = (*self.graphs.values(), *self.steps.values())
        return list(dict.fromkeys(file for graph in every for file in graph.files))

    @property
    def notes(self) -> list[str]:
        return [note for graph in self.graphs.values() for note in graph.notes]

    def bytes_to_load(self, role: str, model: ir.Model) -> int:
        """Return the size of the files that would stand for this lowered graph.

        A loader takes a merged decoder or else its separate steps, so those count only if there is no merged one.
        """
        if self.layout is None:
            return stored_bytes(model)
        if self.graphs[role].files:
            return stored_bytes(model, _data_name(self.graphs[role]))
        return sum(stored_bytes(self.step(model, file), _data_name(like)) for file, like in self.steps.items())

    def without_merged_decoder(self) -> "Bundle | None":
        """The model as a loader of the separate steps has it. Later steps without a first one are no model."""
        if self.layout is None or self.layout.first_step is None:
            return None
        decoder = _merged(*self.steps.values()) if self.layout.later_steps else self.steps[self.layout.first_step]
        return replace(self, graphs={**self.graphs, MAIN: decoder})

    def step(self, decoder: ir.Model, file: Path) -> ir.Model:
        """Cut from a lowered decoder the graph that takes the place of this one among `steps`."""
        assert self.layout is not None
        like = self.steps[file]
        return step_of(decoder, like.model, like.label, cached=file == self.layout.later_steps)


def open_bundle(source: ModelSource, role: str = "the model") -> Bundle:
    if not is_model_folder(source):
        graph = load(source, role)
        return Bundle({MAIN: graph}, Configs.beside(graph.files[0]) if graph.files else Configs())
    assert isinstance(source, str | os.PathLike)
    layout = layout_of(Path(source))
    steps = {file: load(file) for file in (layout.first_step, layout.later_steps) if file is not None}
    graphs = {} if layout.encoder is None else {ENCODER: load(layout.encoder)}
    if layout.main is not None:
        graphs[MAIN] = load(layout.main)
    else:
        graphs[MAIN] = _merged(*steps.values())
    return Bundle(graphs, Configs(layout.root), layout, steps)


def _merged(first: Loaded, later: Loaded) -> Loaded:
    label = f"{first.label} with {later.label}"
    merged = merge_decoders(first.model, later.model, label)
    return Loaded(merged, label, (), first.size + later.size, (*first.notes, *later.notes))


@dataclass(frozen=True)
class OutputFolder:
    """A folder that gets the source's files under the same names, with lowered graphs in place of its own."""

    path: Path
    source: Bundle
    root: Path
    copied: tuple[Path, ...]
    left_out: tuple[Path, ...]
    """Other models in the source's folder, which nothing that loads the result reads."""

    @classmethod
    def claim(cls, path: Path, source: Bundle, inputs: list[Path]) -> "OutputFolder":
        """Make sure that every file can be written, and that none of another model is in the way."""
        assert source.layout is not None
        root = source.layout.root
        if path.suffix.lower() == ".onnx":
            raise InputError(
                f"{root} is a folder, so -o must name a folder too. To get one file, give the model's file."
            )
        if same_file(path, root) or root.resolve() in path.resolve().parents:
            raise InputError(f"{path} is within the source's folder, and inputs are never changed. Choose another -o.")
        check_writable(path, inputs, folder=True)
        others = [file for file in files_in(root) if file not in source.files]
        others = [file for file in others if not any(same_file(file, own) for own in source.files)]
        weights = [file for file in others if file.suffix.lower() in _OTHER_WEIGHTS or ".onnx_data" in file.name]
        left_out = tuple(file for file in weights if not _is_of_later_module(file, root))
        folder = cls(path, source, root, tuple(file for file in others if file not in left_out), left_out)
        graph_files = [
            folder._place(file)
            for graph in (*source.graphs.values(), *source.steps.values())
            for file in _own_files(graph)
        ]
        for file in (*graph_files, *map(folder._place, folder.copied)):
            check_writable(file, inputs)
        if stale := [file for file in path.rglob("*.onnx") if file not in graph_files]:
            raise InputError(f"{stale[0]} would pass for a graph of this model. Remove it, or choose another folder.")
        return folder

    @property
    def notes(self) -> list[str]:
        if not self.left_out:
            return []
        return [f"Other models in the folder were not copied: {some_of(file.name for file in self.left_out)}."]

    def write(self, models: Mapping[str, ir.Model]) -> int:
        """Write the lowered graphs, given by role, and copy the rest. Return the bytes that stand for those graphs."""
        layout = self.source.layout
        assert layout is not None
        size = sum(self._save(models[role], graph) for role, graph in self.source.graphs.items() if graph.files)
        for file, like in self.source.steps.items():
            written = self._save(self.source.step(models[MAIN], file), like)
            if layout.main is None:
                size += written
        for file in self.copied:
            note_input(file)
            with file.open("rb") as original, atomic(self._place(file)) as copy:
                shutil.copyfileobj(original, copy)
        return size

    def _save(self, model: ir.Model, like: Loaded) -> int:
        return save(model, self._place(like.files[0]), _data_name(like))

    def _place(self, file: Path) -> Path:
        return self.path / file.relative_to(self.root)


def _is_of_later_module(file: Path, root: Path) -> bool:
    """sentence-transformers runs layers after the graph. Each has a folder such as 2_Dense, and cannot do without."""
    return (root / "modules.json").is_file() and re.fullmatch(
        r"[1-9]\d*_\w+", file.relative_to(root).parts[0]
    ) is not None


def _data_name(source: Loaded) -> str | None:
    """A loader may count on a graph's external data and its name, so the result has that if the source did."""
    return source.files[1].name if len(source.files) > 1 else None


def _own_files(graph: Loaded) -> list[Path]:
    """The graph's file, and the first of its external data files, as they are named in its folder."""
    return [graph.files[0].with_name(file.name) for file in graph.files[:2]]
