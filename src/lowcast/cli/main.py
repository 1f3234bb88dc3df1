"""Parse the arguments, call one function, show its result and set the exit code."""

import os
import sys
from collections.abc import Sequence

from lowcast.cli.parser import build_parser, parse
from lowcast.support.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments = sys.argv[1:] if argv is None else list(argv)
    if not arguments:
        parser.print_help(sys.stderr)
        return 2
    try:
        options = parse(parser, arguments)
    except InputError as error:
        print(f"ERROR  {error}", file=sys.stderr)
        return 2
    try:
        from lowcast.cli.execute import execute  # only now, since it takes a second

        return execute(options.pop("command"), options)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
