"""How the files of a folder or an archive make samples."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from lowcast.data.archives import ARCHIVE_SUFFIXES, files_in, is_archive, unpacked
from lowcast.data.headerless import RAW_SUFFIXES, read_raw
from lowcast.data.images import IMAGE_SUFFIXES, Images, read_image
from lowcast.data.readers import READERS, holds_arrays, read_runs, read_tensors
from lowcast.data.signature import Input
from lowcast.formats.arrays import Array, Tensors
from lowcast.support.errors import InputError, some_of
from lowcast.support.files import PathLike

Labelled = Iterator[tuple[str, Tensors]]
_BARE = (*RAW_SUFFIXES, *IMAGE_SUFFIXES)
"""Files that only the model's input can give a type and a shape."""
_NUMBERS = (r"[-_. ]\d+$", r"\d+$", r"^\D*\d+[-_. ]")
"""How a sample's number is joined to an input's name."""
_ANSWERS = {word + end for word in ("output", "label", "mask", "target", "result", "pred") for end in ("", "s")}
_ANSWERS |= {"expected", "golden", "gt", "y", "mean", "std"}
_KINDS = ", ".join([*READERS, *RAW_SUFFIXES])


def samples_at(source: PathLike, inputs: list[Input], notes: list[str]) -> Labelled:
    """Each sample, with what messages call it."""
    path, reader = Path(source), _Reader(inputs, source if isinstance(source, Images) else None, notes)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise InputError(f"{path} does not exist. Give a file of samples, or a folder or an archive of them.")
    if path.is_dir() or is_archive(path):
        with unpacked(path) as folder:
            for label, sample in reader.folder(folder):
                yield label.replace(str(folder), str(path), 1), sample
    elif path.suffix.lower() in (*READERS, *_BARE):
        yield from reader.file(path)
    else:
        kinds = f"{_KINDS}, {', '.join(ARCHIVE_SUFFIXES[:3])}"
        raise InputError(f"Cannot read {path} as samples. Give a folder, an image, or a file ending in {kinds}.")
    if isinstance(source, Images) and not reader.saw_image:
        raise InputError(f"{path} has no images for the image options to apply to. Leave them out.")


class _Reader:
    def __init__(self, inputs: list[Input], images: Images | None, notes: list[str]) -> None:
        self._inputs, self._images, self._notes = inputs, images, notes
        self.saw_image = False

    def folder(self, root: Path) -> Labelled:
        every = files_in(root)
        usable = [file for file in every if holds_arrays(file) or file.suffix.lower() in _BARE]
        if not usable:
            held = some_of(file.relative_to(root) for file in every) or "nothing"
            raise InputError(f"{root} has no images and no file ending in {_KINDS}. It holds {held}.")
        if test_sets := self._test_sets(usable):
            used = [file for files in test_sets.values() for file in files]
            yield from ((str(folder), self._test_set(files)) for folder, files in test_sets.items())
        elif columns := self._by_input(usable, root):
            used = [file for files in columns.values() for file in files]
            for row in _rows(columns):
                label = str(next(iter(row.values())))
                yield label, {wanted.name: self._array(file, wanted) for wanted, file in row.items()}
        else:
            for file in (used := self._one_kind(_without_answers(usable, root))):
                yield from self.file(file)
        taken = set(used)
        if ignored := [file.relative_to(root).as_posix() for file in every if file not in taken]:
            self._notes.append(f"Ignored among the samples' files: {some_of(ignored)}.")

    def file(self, path: Path) -> Labelled:
        if path.suffix.lower() in _BARE:
            if len(self._inputs) != 1:
                names = ", ".join(wanted.name for wanted in self._inputs) or "nothing"
                raise InputError(f"{path} is one array, but the model takes {names}. Give each a folder of its name.")
            yield str(path), {"": self._array(path, self._inputs[0])}
            return
        runs = read_runs(path)
        for index, tensors in enumerate(runs):
            yield f"{path}[{index}]" if runs[1:] else str(path), tensors

    def _array(self, file: Path, wanted: Input) -> Array:
        if file.suffix.lower() in RAW_SUFFIXES:
            return read_raw(file, wanted, self._notes)
        if file.suffix.lower() in IMAGE_SUFFIXES:
            self.saw_image = True
            return read_image(file, wanted, self._images or Images(file), self._notes)
        tensors = read_tensors(file)
        if wanted.name not in tensors and len(tensors) != 1:
            raise InputError(
                f"{file} should hold the input '{wanted.name}', but holds {some_of(tensors) or 'nothing'}."
            )
        return tensors[wanted.name] if wanted.name in tensors else next(iter(tensors.values()))

    def _test_sets(self, files: list[Path]) -> dict[Path, list[Path]]:
        """ONNX's own layout, in which input_N.pb is the model's Nth input."""
        found = defaultdict(list)
        for file in files:
            official = file.absolute().parent.name.startswith("test_data_set")
            if re.fullmatch(r"input_\d+\.pb", file.name, re.IGNORECASE) and (official or len(self._inputs) > 1):
                found[file.parent].append(file)
        return found

    def _test_set(self, files: list[Path]) -> Tensors:
        names = [wanted.name for wanted in self._inputs]
        held = [(int(file.stem[6:]), *next(iter(read_tensors(file).items()))) for file in files]
        if {name for _, name, _ in held} >= set(names):
            return {name or f"input_{at}": array for at, name, array in held}
        if clashes := [name for at, name, _ in held if name in names and names.index(name) != at]:
            raise InputError(
                f"In {files[0].parent}, '{clashes[0]}' is not numbered as in the model. Name every tensor."
            )
        return {names[at] if at < len(names) else f"input_{at}": array for at, _, array in held}

    def _by_input(self, files: list[Path], root: Path) -> dict[Input, list[Path]]:
        """Each input's files, if they or their folders are named after the inputs."""
        named = {_plain(wanted.name).lower(): wanted for wanted in self._inputs}
        named |= {spelling: wanted for wanted in self._inputs for spelling in (_plain(wanted.name), wanted.name)}
        if len(self._inputs) == 1 and self._inputs[0].name.isdecimal():  # samples are numbered too
            return {}

        def claimed(*, by_stem: bool) -> dict[Input, list[Path]]:
            found = defaultdict(list)
            for file in (each for each in files if each.suffix.lower() != ".json"):
                words = [*reversed(file.parent.relative_to(root).parts)]
                if by_stem and self._named_by_stem(file):
                    words = [file.stem, *(re.sub(end, "", file.stem) for end in _NUMBERS), *words]
                owners = (named.get(word) or named.get(_plain(word).lower()) for word in words)
                if (owner := next(filter(None, owners), None)) is not None:
                    found[owner].append(file)
            return {wanted: self._one_kind(found[wanted]) for wanted in self._inputs if wanted in found}

        columns = max(claimed(by_stem=False), claimed(by_stem=True), key=len)
        lacking = [wanted.name for wanted in self._inputs if wanted not in columns]
        if lacking and columns and all(file.suffix.lower() in (".npy", *_BARE) for file in files):
            raise InputError(f"{root} has no file or folder named after the input '{lacking[0]}'. Add one.")
        return {} if lacking else columns

    def _named_by_stem(self, file: Path) -> bool:
        """Not so a file that has its own names inside, or one photo of many that is called 'image'."""
        suffix = file.suffix.lower()
        return suffix in (".npy", ".pb", *RAW_SUFFIXES) or (len(self._inputs) > 1 and suffix in (".pt", *_BARE))

    def _one_kind(self, files: list[Path]) -> list[Path]:
        """A screenshot or a file of weights among arrays is no sample, nor is a subfolder of results."""
        images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
        arrays = [file for file in files if file.suffix.lower() not in _BARE]
        arrays = arrays or [file for file in files if file.suffix.lower() in RAW_SUFFIXES]
        if images and (self._images or not arrays):
            return images
        top = Path(os.path.commonpath([file.parent for file in arrays]))
        return [file for file in arrays if file.parent == top] or arrays


def _without_answers(files: list[Path], root: Path) -> list[Path]:
    """Expected outputs often have the shape of the inputs beside them, so only their names tell them apart."""
    words = (re.findall("[a-z]+", file.relative_to(root).with_suffix("").as_posix().lower()) for file in files)
    return [file for file, each in zip(files, words, strict=True) if _ANSWERS.isdisjoint(each)] or files


def _plain(name: str) -> str:
    """As people write a name that a file cannot have."""
    return re.sub(r'[/\\:*?"<>|]', "_", name)


def _rows(columns: dict[Input, list[Path]]) -> Iterable[dict[Input, Path]]:
    """Files belong together if their paths agree but for the inputs' names, or else in the numbers that they hold."""
    (first, leading), *_ = columns.items()
    if len(columns) == 1 or all(len(files) == 1 for files in columns.values()):
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    root = os.path.commonpath([file.parent for files in columns.values() for file in files])
    keys = {wanted: [_key(file.relative_to(root), wanted) for file in files] for wanted, files in columns.items()}
    for spell in (str, lambda key: tuple(map(int, re.findall(r"\d+", key)))):
        tables = {wanted: dict(zip(map(spell, keys[wanted]), columns[wanted], strict=True)) for wanted in columns}
        whole = all(len(tables[wanted]) == len(files) for wanted, files in columns.items())
        if whole and all(table.keys() == tables[first].keys() for table in tables.values()):
            return ({wanted: table[key] for wanted, table in tables.items()} for key in tables[first])
    for wanted, files in columns.items():
        for other in columns:
            theirs = set(keys[other])
            if lone := [file for key, file in zip(keys[wanted], files, strict=True) if key not in theirs]:
                raise InputError(f"{lone[0]} has no partner for '{other.name}'. Give a sample's files the same name.")
    raise InputError(f"Beside {leading[0]}, an input has two files for one sample. Keep one of each.")


def _key(file: Path, wanted: Input) -> str:
    name = f"{re.escape(_plain(wanted.name))}|{re.escape(wanted.name)}"
    return re.sub(rf"(?<![a-z])({name})(?![a-z])", "", file.with_suffix("").as_posix(), flags=re.IGNORECASE)
