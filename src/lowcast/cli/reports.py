"""Make the reports that were asked for describe this run, even when it ends in an error."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lowcast.extensions.pulsar2.binding import output_folder
from lowcast.report.files import check_report_suffix, write_claimed_report
from lowcast.support.errors import LowcastError, OutputError, RunError
from lowcast.support.files import check_writable, same_file, transaction

_OWN_REPORT = "report.json"
_COMMANDS_WITH_OWN_REPORT = ("diagnose", "build", "plugin")
_START_OF_A_REPORT = re.compile(rb'\s*(\{\s*"(schema|verdict)"\s*:|<!doctype html|<html|\Z)', re.IGNORECASE)


def claim_report(path: Path, command: str) -> None:
    """Refuse a bad --report before any work. It may be the report that the command writes anyway, but nothing else."""
    check_report_suffix(path)
    may_be_shared = command in _COMMANDS_WITH_OWN_REPORT and path.name == _OWN_REPORT
    check_writable(path, sole=not may_be_shared)


def report_error(error: LowcastError, command: str, options: dict[str, Any]) -> None:
    """Give the verdict "error" to --report and to the command's own report, so that no script reads an earlier pass."""
    refused = error.path if isinstance(error, OutputError) else None
    if "report" in options:
        path = Path(options["report"])
        if refused is None or not same_file(path, refused):
            _replace_report(error, path)
    folder = _folder_of_own_report(command, options)
    if folder is None or (refused is not None and _lies_in(refused, folder)):
        return
    could_not_diagnose = command == "diagnose" and isinstance(error, RunError)
    if could_not_diagnose or _is_report(folder / _OWN_REPORT):
        _replace_report(error, folder / _OWN_REPORT, folder)


def _folder_of_own_report(command: str, options: dict[str, Any]) -> Path | None:
    if command == "build":
        return output_folder(options.get("config"), options.get("overrides", {}))
    if command in _COMMANDS_WITH_OWN_REPORT and "output" in options:
        return Path(options["output"])
    return None


def _lies_in(path: Path, folder: Path) -> bool:
    return any(same_file(each, folder) for each in (path, *path.parents))


def _replace_report(error: LowcastError, path: Path, folder: Path | None = None) -> None:
    """A file that is no report stays, since it may be an input that the command had not reached."""
    with suppress(LowcastError), transaction():
        check_report_suffix(path)
        if folder is not None:
            check_writable(folder, folder=True)
        check_writable(path)
        if not path.exists() or _is_report(path):
            write_claimed_report(error, path)


def _is_report(path: Path) -> bool:
    """An empty file counts, since scripts make one with mktemp."""
    try:
        with path.open("rb") as file:
            return _START_OF_A_REPORT.match(file.read(256)) is not None
    except OSError:
        return False
