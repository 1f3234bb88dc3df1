"""Run one parsed command: call its function, write the report, show the result and choose the exit code."""

import gc
import io
import shutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

import lowcast
from lowcast.api.command import as_step, named_inputs
from lowcast.cli.advice import next_command
from lowcast.cli.imports import import_object
from lowcast.cli.parser import IMAGE_OPTIONS
from lowcast.cli.reports import claim_report, report_error
from lowcast.cli.status import showing_progress
from lowcast.extensions.paddle.saved import refuse_paddle
from lowcast.report.files import write_claimed_report
from lowcast.report.pages import describe
from lowcast.report.terminal import plain, show
from lowcast.support.errors import InputError, LowcastError, OutputError, RunError
from lowcast.support.files import transaction

_EXIT_CODES = {"pass": 0, "unverified": 0, "fail": 1, "error": 3}
_WIDTH_OF_A_LOG = 160


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, which scripts read as "measured and outside tolerance"."""
        raise BrokenPipeError


def execute(command: str, options: dict[str, Any]) -> int:
    gc.freeze()  # what the imports made lives to the end
    gc.set_threshold(200_000)  # graphs are many small objects, which the default would scan again and again
    stdout = _standard_output()
    stderr = _Console(stderr=True, highlight=False)
    try:
        with _only_our_errors(), showing_progress(stderr, every_step=command == "build"):
            result = _run_and_report(command, options)
    except LowcastError as error:
        report_error(error, command, options)
        show(describe(error), stderr)
        return 2 if isinstance(error, InputError) else 3
    show(describe(result), stdout)
    if "report" in options:
        stdout.print(plain(f"Wrote {Path(options['report'])}."), soft_wrap=True)
    stdout.print(plain(f"Next: {next_command(result, options)}", "cyan"), soft_wrap=True)
    return _EXIT_CODES[result.verdict]


def _standard_output() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may hold what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    width = None if sys.stdout.isatty() else shutil.get_terminal_size((_WIDTH_OF_A_LOG, 0)).columns
    return _Console(highlight=False, width=width)


def _run_and_report(command: str, options: dict[str, Any]) -> Any:
    """The report is one of the command's outputs: it is checked before the work, and replaced with the others."""
    with transaction(named_inputs(options)):
        if "report" in options:
            claim_report(Path(options["report"]), command)
        result = _call(command, options)
        if "report" in options:
            write_claimed_report(result, Path(options["report"]))
    return result


def _call(command: str, options: dict[str, Any]) -> Any:
    arguments = _as_arguments(options)
    try:
        with lowcast.custom_ops(*options.get("libraries", ())):
            return as_step(getattr(lowcast, command))(**arguments)
    except InputError as error:
        if command != "lower" and not isinstance(error, OutputError):
            refuse_paddle(*(options.get(name) for name in ("model", "reference", "candidate")))
        raise


def _as_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Turn the options into the keyword arguments of the command's function."""
    arguments = {name: value for name, value in options.items() if name not in ("report", "libraries")}
    if "metric" in options:
        arguments["metric"] = import_object(options["metric"], "--metric")
    if ":" in options.get("passes", "") and not Path(options["passes"]).exists():
        arguments["passes"] = import_object(options["passes"], "--passes")
    if image_options := {name: arguments.pop(name) for name in IMAGE_OPTIONS if name in arguments}:
        if "data" not in arguments:
            raise InputError("The options for images need images to apply to. Give them with --data.")
        arguments["data"] = lowcast.Images(arguments["data"], **image_options)
    return arguments


@contextmanager
def _only_our_errors() -> Iterator[None]:
    """On any other exception Python would exit with 1, which scripts read as "measured and outside tolerance"."""
    try:
        yield
    except LowcastError:
        raise
    except MemoryError as error:
        raise RunError("Out of memory. Try smaller samples, or a larger machine.") from error
    except Exception as error:
        traceback.print_exc()
        raise RunError(f"lowcast failed with {type(error).__name__}. Please report it with the trace above.") from error
