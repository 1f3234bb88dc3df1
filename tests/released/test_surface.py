"""What programs may rely on. A line may be added to surface.txt, but none may change or go."""

import argparse
import dataclasses
import inspect
import typing
from pathlib import Path

import lowcast
from lowcast.cli.parser import build_parser


def callable_lines(name, function):
    """A positional argument is pinned with its place."""
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{name}({'*' if each.kind is each.KEYWORD_ONLY else place}, {each.name}{default})"


def field_lines(name, kind, above=()):
    """These are also the keys of JSON reports."""
    for inner in typing.get_args(kind):
        yield from field_lines(name, inner, above)
    if dataclasses.is_dataclass(kind) and kind not in above and (kind is not lowcast.Plan or not above):
        hints = typing.get_type_hints(kind)
        for field in (each.name for each in dataclasses.fields(kind) if not each.name.startswith("_")):
            yield f"{name}.{field}"
            yield from field_lines(f"{name}.{field}", hints[field], (*above, kind))


def surface():
    for name in lowcast.__all__:
        if not isinstance(item := getattr(lowcast, name), type):
            yield from callable_lines(name, item)
            continue
        made_by_users = name in ("Checkpoints", "Images")
        yield from [*(callable_lines(name, item) if made_by_users else [name]), *field_lines(name, item)]
        for member in (each for each in vars(item) if not each.startswith("_")):
            found = getattr(item, member)
            yield from callable_lines(f"{name}.{member}", found) if inspect.isroutine(found) else [f"{name}.{member}"]
    commands = next(each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        yield from (
            f"lowcast {command} {word}" for each in parser._actions for word in each.option_strings or [each.metavar]
        )


def test_the_public_surface_is_the_pinned_one():
    assert set(surface()) == set(Path(__file__).with_name("surface.txt").read_text().splitlines())
