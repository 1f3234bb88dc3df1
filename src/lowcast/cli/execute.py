"""Run one parsed command."""

import gc
import io
import shutil
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console

import lowcast
from lowcast.cli.advice import next_command
from lowcast.cli.imports import import_object
from lowcast.cli.parser import IMAGE_OPTIONS
from lowcast.cli.status import showing_progress
from lowcast.extensions.paddle.saved import paddle_files, refuse_paddle
from lowcast.report.files import check_report_path, write_report
from lowcast.report.pages import describe
from lowcast.report.terminal import plain, show
from lowcast.support.errors import InputError, LowcastError, RunError
from lowcast.support.files import paths_among

_EXIT_CODES = {"pass": 0, "unverified": 0, "fail": 1, "error": 3}
_FILE_OPTIONS = ("model", "reference", "candidate", "data", "plan", "target", "output", "golden", "passes", "config")


def execute(command: str, options: dict[str, Any]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may hold what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    width = None if sys.stdout.isatty() else shutil.get_terminal_size((160, 0)).columns
    out, err = Console(highlight=False, width=width), Console(stderr=True, highlight=False)
    gc.set_threshold(200_000)  # graphs are many small objects, which the default would scan again and again
    asked, report = options.pop("report", None), None
    try:
        if asked is not None:
            files = paths_among(*(options.get(name) for name in _FILE_OPTIONS)) + paddle_files(options.get("model"))
            check_report_path(Path(asked), [*files, *(file.with_suffix(".plan.json") for file in files if file.name)])
            report = Path(asked)
        result = _call(command, options, err)
        if report is not None:
            with showing_progress(err):
                write_report(result, report)
    except LowcastError as error:
        show(describe(error), err)
        # A diagnosis that could not run must not leave an earlier one's verdict standing.
        unfinished = (
            [Path(options["output"], "report.json")] if command == "diagnose" and isinstance(error, RunError) else []
        )
        # Scripts read the verdict in a JSON report. A page is for people, who saw the message.
        if (
            report is not None
            and report.suffix.lower() == ".html"
            and report.exists()
            and isinstance(error, InputError)
        ):
            report = None
        for path in filter(None, (report, *unfinished)):
            with suppress(LowcastError):
                write_report(error, path)
        return 2 if isinstance(error, InputError) else 3
    show(describe(result), out)
    if report is not None:
        out.print(plain(f"Wrote {report}."), soft_wrap=True)
    out.print(plain(f"Next: {next_command(result, options)}", "cyan"), soft_wrap=True)
    return _EXIT_CODES[result.verdict]


def _call(command: str, options: dict[str, Any], console: Console) -> Any:
    arguments = options | ({"metric": import_object(options["metric"], "--metric")} if "metric" in options else {})
    if ":" in options.get("passes", "") and not Path(options["passes"]).exists():
        arguments["passes"] = import_object(options["passes"], "--passes")
    if image_options := {name: arguments.pop(name) for name in IMAGE_OPTIONS if name in arguments}:
        if "data" not in arguments:
            raise InputError("The options for images need images to apply to. Give them with --data.")
        arguments["data"] = lowcast.Images(arguments["data"], **image_options)
    try:
        with (
            lowcast.custom_ops(*arguments.pop("libraries", ())),
            showing_progress(console, every_step=command == "build"),
        ):
            return getattr(lowcast, command)(**arguments)
    except LowcastError as error:
        if isinstance(error, InputError) and command != "lower":
            refuse_paddle(*(options.get(name) for name in ("model", "reference", "candidate")))
        raise
    except MemoryError as error:
        raise RunError("Out of memory. Try smaller samples, or a larger machine.") from error
    except Exception as error:  # Python would exit with 1, which scripts read as "measured and outside tolerance"
        traceback.print_exc()
        raise RunError(f"lowcast failed with {type(error).__name__}. Please report it with the trace above.") from error
