"""The errors that lowcast raises on purpose. Each message names the cause and, where there is one, the remedy."""

import difflib
from collections.abc import Iterable


class LowcastError(Exception):
    """Base of every error that lowcast raises on purpose."""


class InputError(LowcastError):
    """A model, sample, plan, target or option is unusable. Exit code 2."""


class RunError(LowcastError):
    """A backend could not load or run a model, or a result could not be written. Exit code 3."""


class LaunchError(RunError):
    """A backend in another process gave no result."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause
        """crash, hang or refusal to load."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, with a leading space; empty if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[near[0]]}'?" if near else ""


def one_line(error: BaseException, limit: int = 400) -> str:
    """Another library's error, short enough to quote."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."
