"""The errors that lowcast raises on purpose. Each message names the cause and, where there is one, the remedy."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class LowcastError(Exception):
    """Base of every error that lowcast raises on purpose."""


class InputError(LowcastError):
    """A model, sample, plan, target or option is unusable. Exit code 2."""


class OutputError(InputError):
    """An output's path is unusable: it is an input, another run is writing it, or nothing can be written there."""

    def __init__(self, path: Path, message: str) -> None:
        super().__init__(path, message)
        self.path = path

    def __str__(self) -> str:
        return str(self.args[1])


class RunError(LowcastError):
    """A backend could not load or run a model, or a result could not be written. Exit code 3."""


class UnknownOpError(RunError):
    """A runtime refused a model for an op that nothing here implements."""


class ConflictError(RunError):
    """A runtime refused a model whose shapes or types contradict each other."""


class LaunchError(RunError):
    """A backend in another process gave no result."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause
        """Whether it crashed, hung or refused to load the model."""


@contextmanager
def as_given(label: str) -> Iterator[None]:
    """Wrap the opening of a model that the user gave. A contradiction in it is bad input, and no fault of ours."""
    try:
        yield
    except ConflictError as error:
        raise InputError(f"{label} has shapes or types that do not fit together. Export it again. {error}") from error


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Suggest the nearest known word in a sentence with a leading space, or return nothing if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower_case)
    if not near:
        return ""
    # difflib counts two swapped letters as further off than a dropped one, and so would take 'Tahn' for 'Tan'.
    same_letters = [name for name in near if sorted(name) == sorted(word.lower())]
    return f" Did you mean '{by_lower_case[(same_letters or near)[0]]}'?"


def one_line(error: BaseException, limit: int = 400) -> str:
    """Shorten another library's error so that it can be quoted."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."


def some_of(names: Iterable[object], shown: int = 3) -> str:
    """List the first few names, and say how many more there are."""
    every = list(map(str, names))
    return ", ".join(every[:shown]) + (f" and {len(every) - shown:,} more" if len(every) > shown else "")


def as_known(word: str, known: Iterable[str]) -> str:
    """Return the one known word that differs only in case, hyphens, underscores or spaces, or else the word itself."""

    def folded(text: str) -> str:
        return re.sub(r"[-_\s]", "", text).casefold()

    same = {each for each in known if folded(each) == folded(word)}
    return same.pop() if len(same) == 1 else word
