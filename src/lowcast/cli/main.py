"""The entry point. It turns every way in which a command can end into an exit code."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from lowcast.cli.parser import build_parser, parse, salvage
from lowcast.support.errors import InputError

_BAD_USAGE = 2
_COULD_NOT_RUN = 3
_INTERRUPTED = 130
_READER_WENT_AWAY = 141


def main(argv: Sequence[str] | None = None) -> int:
    if sys.stdout is None:
        _complain("ERROR  Cannot write to standard output, which is closed.")
        return _COULD_NOT_RUN
    try:
        try:
            return _run(sys.argv[1:] if argv is None else list(argv))
        finally:
            sys.stdout.flush()  # now, while a failure can still change the exit code
    except KeyboardInterrupt:
        _complain("Interrupted.")
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        _discard_output()
        return _READER_WENT_AWAY
    except OSError as error:  # a command's own have become RunErrors, so this one is from printing
        _complain(f"ERROR  Cannot write to standard output: {error.strerror}.")
        _discard_output()
        return _COULD_NOT_RUN


def _run(words: list[str]) -> int:
    """The commands are imported only when they are needed, since that takes a second."""
    parser = build_parser()
    if not words:
        parser.print_help(sys.stderr)
        return _BAD_USAGE
    try:
        options = parse(parser, words)
    except InputError as error:
        _complain(f"ERROR  {error}")
        if options := salvage(words):
            from lowcast.cli.reports import report_error

            report_error(error, words[0], options)
        return _BAD_USAGE
    from lowcast.cli.execute import execute

    return execute(options.pop("command"), options)


def _complain(message: str) -> None:
    with suppress(OSError):
        print(message, file=sys.stderr)


def _discard_output() -> None:
    """Python would try the failed write again as it exits, and then exit with 120."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            os.dup2(nowhere, stream.fileno())
