"""How the files of a folder or an archive make samples.

Three layouts are tried in turn: ONNX's own test data; files or folders that are named after the model's inputs; and a
whole sample in each file. Whatever is left out is listed in a note.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lowcast.data.archives import ARCHIVE_SUFFIXES, files_in, is_archive, unpacked
from lowcast.data.headerless import RAW_SUFFIXES, read_raw
from lowcast.data.images import IMAGE_SUFFIXES, Images, read_image
from lowcast.data.readers import READERS, holds_arrays, read_runs, read_tensors
from lowcast.data.signature import Decoded, Input
from lowcast.formats.arrays import Tensors
from lowcast.support.errors import InputError, some_of
from lowcast.support.files import PathLike

_FilesByInput = dict[Input, list[Path]]

_HEADERLESS = (*RAW_SUFFIXES, *IMAGE_SUFFIXES)
"""Files that only the model's input can give a type and a shape."""
_SAMPLE_NUMBERS = (r"[-_. ]\d+$", r"\d+$", r"^\D*\d+[-_. ]")
"""The ways in which a sample's number is joined to an input's name."""
_WORDS_FOR_ANSWERS = {"expected", "golden", "gt", "y", "mean", "std"} | {
    word + plural for word in ("output", "label", "mask", "target", "result", "pred") for plural in ("", "s")
}
_ARRAY_SUFFIXES = ", ".join([*READERS, *RAW_SUFFIXES])


class Labelled(NamedTuple):
    """A sample, with what messages call it and what the user should know about how it was read."""

    label: str
    tensors: Tensors
    notes: tuple[str, ...] = ()


def samples_at(source: PathLike, inputs: list[Input]) -> Iterator[Labelled]:
    """Read the samples in a file, a folder or an archive, one at a time."""
    path = Path(source)
    reader = _Reader(inputs, source if isinstance(source, Images) else None)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise InputError(f"{path} does not exist. Give a file of samples, or a folder or an archive of them.")
    if path.is_dir() or is_archive(path):
        with unpacked(path) as folder:
            for sample in reader.read_folder(folder):
                yield sample._replace(label=sample.label.replace(str(folder), str(path), 1))
    elif _suffix(path) in (*READERS, *_HEADERLESS):
        yield from reader.read_file(path)
    else:
        suffixes = f"{_ARRAY_SUFFIXES}, {', '.join(ARCHIVE_SUFFIXES[:3])}"
        raise InputError(f"Cannot read {path} as samples. Give a folder, an image, or a file ending in {suffixes}.")
    if isinstance(source, Images) and not reader.saw_image:
        raise InputError(f"{path} has no images for the image options to apply to. Leave them out.")


class _Reader:
    def __init__(self, inputs: list[Input], images: Images | None) -> None:
        self._inputs = inputs
        self._images = images
        self.saw_image = False

    def read_folder(self, root: Path) -> Iterator[Labelled]:
        files = files_in(root)
        readable = [file for file in files if holds_arrays(file) or _suffix(file) in _HEADERLESS]
        if not readable:
            held = some_of(file.relative_to(root) for file in files) or "nothing"
            raise InputError(f"{root} has no images and no file ending in {_ARRAY_SUFFIXES}. It holds {held}.")

        samples: Iterable[Labelled]
        if test_sets := self._test_sets(readable):
            used = {file for members in test_sets.values() for file in members}
            samples = map(self._read_test_set, test_sets.values())
        elif by_input := self._files_by_input(readable, root):
            used = {file for members in by_input.values() for file in members}
            samples = map(self._read_one_file_per_input, _grouped_by_sample(by_input))
        else:
            chosen = self._of_one_kind(_without_answers(readable, root))
            used = set(chosen)
            samples = (sample for file in chosen for sample in self.read_file(file))

        ignored = [file.relative_to(root).as_posix() for file in files if file not in used]
        notes = [f"Ignored among the samples' files: {some_of(ignored)}."] if ignored else []
        for sample in samples:
            yield sample._replace(notes=(*sample.notes, *notes))

    def read_file(self, path: Path) -> Iterator[Labelled]:
        if _suffix(path) in _HEADERLESS:
            if len(self._inputs) != 1:
                names = ", ".join(wanted.name for wanted in self._inputs) or "nothing"
                raise InputError(f"{path} is one array, but the model takes {names}. Give each a folder of its name.")
            decoded = self._read_input(path, self._inputs[0])
            yield Labelled(str(path), {"": decoded.array}, decoded.notes)
            return
        runs = read_runs(path)
        for index, tensors in enumerate(runs):
            yield Labelled(f"{path}[{index}]" if len(runs) > 1 else str(path), tensors)

    def _read_one_file_per_input(self, files: dict[Input, Path]) -> Labelled:
        decoded = {wanted.name: self._read_input(file, wanted) for wanted, file in files.items()}
        return Labelled(
            label=str(next(iter(files.values()))),
            tensors={name: each.array for name, each in decoded.items()},
            notes=tuple(note for each in decoded.values() for note in each.notes),
        )

    def _read_input(self, file: Path, wanted: Input) -> Decoded:
        if _suffix(file) in RAW_SUFFIXES:
            return read_raw(file, wanted)
        if _suffix(file) in IMAGE_SUFFIXES:
            self.saw_image = True
            return read_image(file, wanted, self._images or Images(file))
        tensors = read_tensors(file)
        if wanted.name in tensors:
            return Decoded(tensors[wanted.name])
        if len(tensors) == 1:
            return Decoded(next(iter(tensors.values())))
        raise InputError(f"{file} should hold the input '{wanted.name}', but holds {some_of(tensors) or 'nothing'}.")

    def _test_sets(self, files: list[Path]) -> dict[Path, list[Path]]:
        """Find ONNX's own layout: a folder for each sample, in which input_N.pb is the model's Nth input."""
        by_folder = defaultdict(list)
        for file in files:
            has_official_name = file.absolute().parent.name.startswith("test_data_set")
            if re.fullmatch(r"input_\d+\.pb", file.name, re.IGNORECASE) and (
                has_official_name or len(self._inputs) > 1
            ):
                by_folder[file.parent].append(file)
        return by_folder

    def _read_test_set(self, files: list[Path]) -> Labelled:
        """The tensors go by their own names if those cover all inputs, and otherwise by the files' numbers."""
        folder = files[0].parent
        input_names = [wanted.name for wanted in self._inputs]
        stored = {int(file.stem[len("input_") :]): next(iter(read_tensors(file).items())) for file in files}
        if {name for name, _ in stored.values()} >= set(input_names):
            return Labelled(str(folder), {name or f"input_{number}": array for number, (name, array) in stored.items()})
        tensors = {}
        for number, (name, array) in stored.items():
            if name in input_names and input_names.index(name) != number:
                raise InputError(f"In {folder}, '{name}' is not numbered as in the model. Name every tensor.")
            tensors[input_names[number] if number < len(input_names) else f"input_{number}"] = array
        return Labelled(str(folder), tensors)

    def _files_by_input(self, files: list[Path], root: Path) -> _FilesByInput:
        """Find each input's files, if they or their folders are named after the inputs. Otherwise return nothing."""
        if len(self._inputs) == 1 and self._inputs[0].name.isdecimal():  # samples are numbered too
            return {}
        by_folders = self._assign(files, root, use_stems=False)
        by_stems = self._assign(files, root, use_stems=True)
        assigned = max(by_folders, by_stems, key=len)
        lacking = [wanted.name for wanted in self._inputs if wanted not in assigned]
        if not lacking:
            return assigned
        if assigned and all(_suffix(file) in (".npy", *_HEADERLESS) for file in files):
            raise InputError(f"{root} has no file or folder named after the input '{lacking[0]}'. Add one.")
        return {}

    def _assign(self, files: list[Path], root: Path, *, use_stems: bool) -> _FilesByInput:
        """Give each file to the input that the innermost part of its path names. An exact spelling wins."""
        inputs = {_as_file_name(wanted.name).lower(): wanted for wanted in self._inputs}
        inputs |= {name: wanted for wanted in self._inputs for name in (_as_file_name(wanted.name), wanted.name)}
        found = defaultdict(list)
        for file in files:
            if _suffix(file) == ".json":
                continue
            words = list(reversed(file.parent.relative_to(root).parts))
            if use_stems and self._stem_may_name_an_input(file):
                words = [file.stem, *(re.sub(number, "", file.stem) for number in _SAMPLE_NUMBERS), *words]
            for word in words:
                owner = inputs.get(word) or inputs.get(_as_file_name(word).lower())
                if owner is not None:
                    found[owner].append(file)
                    break
        return {wanted: self._of_one_kind(found[wanted]) for wanted in self._inputs if wanted in found}

    def _stem_may_name_an_input(self, file: Path) -> bool:
        """It may not if the file has names of its own inside, or is one photo of many that is called 'image'."""
        if _suffix(file) in (".npy", ".pb", *RAW_SUFFIXES):
            return True
        return len(self._inputs) > 1 and _suffix(file) in (".pt", *IMAGE_SUFFIXES)

    def _of_one_kind(self, files: list[Path]) -> list[Path]:
        """Leave out what is no sample: a screenshot or a file of weights among arrays, or a subfolder of results."""
        images = [file for file in files if _suffix(file) in IMAGE_SUFFIXES]
        arrays = [file for file in files if _suffix(file) not in _HEADERLESS]
        if not arrays:
            arrays = [file for file in files if _suffix(file) in RAW_SUFFIXES]
        if images and (self._images or not arrays):
            return images
        top = Path(os.path.commonpath([file.parent for file in arrays]))
        return [file for file in arrays if file.parent == top] or arrays


def _suffix(file: Path) -> str:
    return file.suffix.lower()


def _without_answers(files: list[Path], root: Path) -> list[Path]:
    """Expected outputs often have the shape of the inputs beside them, so only their names tell them apart."""

    def is_answer(file: Path) -> bool:
        words = re.findall("[a-z]+", file.relative_to(root).with_suffix("").as_posix().lower())
        return not _WORDS_FOR_ANSWERS.isdisjoint(words)

    return [file for file in files if not is_answer(file)] or files


def _as_file_name(name: str) -> str:
    """Spell an input's name as people do when it has characters that a file's name cannot."""
    return re.sub(r'[/\\:*?"<>|]', "_", name)


def _grouped_by_sample(by_input: _FilesByInput) -> list[dict[Input, Path]]:
    """Files belong together if their paths agree but for the inputs' names, or else in the numbers that they hold."""
    if len(by_input) == 1 or all(len(files) == 1 for files in by_input.values()):
        return [dict(zip(by_input, row, strict=True)) for row in zip(*by_input.values(), strict=True)]
    root = os.path.commonpath([file.parent for files in by_input.values() for file in files])
    keys = {
        wanted: {file: _without_input_name(file.relative_to(root), wanted) for file in files}
        for wanted, files in by_input.items()
    }
    if samples := _matched(keys, str) or _matched(keys, _numbers_in):
        return samples
    for own_keys in keys.values():
        for other, other_keys in keys.items():
            partners = set(other_keys.values())
            if lone := [file for file, key in own_keys.items() if key not in partners]:
                raise InputError(f"{lone[0]} has no partner for '{other.name}'. Give a sample's files the same name.")
    example = next(iter(by_input.values()))[0]
    raise InputError(f"Beside {example}, an input has two files for one sample. Keep one of each.")


def _matched(keys: dict[Input, dict[Path, str]], simplify: Callable[[str], Hashable]) -> list[dict[Input, Path]]:
    """Group the files by their simplified keys. Return nothing unless each group has one file for every input."""
    groups: dict[Hashable, dict[Input, Path]] = defaultdict(dict)
    for wanted, files in keys.items():
        for file, key in files.items():
            group = groups[simplify(key)]
            if wanted in group:
                return []
            group[wanted] = file
    return list(groups.values()) if all(len(group) == len(keys) for group in groups.values()) else []


def _numbers_in(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _without_input_name(file: Path, wanted: Input) -> str:
    name = f"{re.escape(_as_file_name(wanted.name))}|{re.escape(wanted.name)}"
    return re.sub(rf"(?<![a-z])({name})(?![a-z])", "", file.with_suffix("").as_posix(), flags=re.IGNORECASE)
