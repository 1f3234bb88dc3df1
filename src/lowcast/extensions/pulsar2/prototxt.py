"""Parse protobuf's text format into plain dicts and lists.

Protobuf's own parser needs the vendor's compiled schema. Its tokeniser does not, and the values that it finds are
checked afterwards, as those of any other syntax are.
"""

from collections import defaultdict
from typing import Any

from google.protobuf.text_format import ParseError, Tokenizer

from lowcast.extensions.pulsar2.protobuf import as_list

_CLOSERS = {"{": "}", "<": ">"}


def parse_prototxt(text: str) -> dict[str, Any]:
    """Return the fields of a message, with a list for each that repeats. Raise ValueError if the syntax is wrong."""
    try:
        return _message(Tokenizer(text.splitlines()), closer="")
    except ParseError as error:
        raise ValueError(error) from error


def _message(tokens: Tokenizer, closer: str) -> dict[str, Any]:
    """Read fields up to the closing bracket. The token at the end of the text is empty."""
    found: defaultdict[str, list[Any]] = defaultdict(list)
    while not tokens.TryConsume(closer):
        name = tokens.ConsumeIdentifier()
        tokens.TryConsume(":")
        values = _list(tokens) if tokens.TryConsume("[") else [_value(tokens)]
        found[name] += [_struct(value) for value in values] if name == "attrs" else values
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return {name: values[0] if len(values) == 1 else values for name, values in found.items()}


def _list(tokens: Tokenizer) -> list[Any]:
    values = []
    while not tokens.TryConsume("]"):
        values.append(_value(tokens))
        tokens.TryConsume(",")
    return values


def _value(tokens: Tokenizer) -> Any:
    for opener, closer in _CLOSERS.items():
        if tokens.TryConsume(opener):
            return _message(tokens, closer)
    if tokens.token.startswith(("'", '"')):
        return tokens.ConsumeString()
    if tokens.token in ("true", "false"):
        return tokens.ConsumeBool()
    if tokens.token[:1].isalpha():
        return tokens.ConsumeIdentifier()
    number = tokens.ConsumeFloat()
    return int(number) if number.is_integer() else number


def _struct(message: Any) -> dict[str, Any]:
    """Unwrap a google.protobuf.Struct, which the text format spells as `fields { key: "k" value { ... } }`."""
    try:
        return {field["key"]: _unwrapped(field["value"]) for field in as_list(message["fields"] if message else [])}
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError('attrs is written as in: fields { key: "axis" value { number_value: 1 } }') from error


def _unwrapped(value: dict[str, Any]) -> Any:
    [(kind, item)] = value.items()
    if kind == "list_value":
        return [_unwrapped(each) for each in as_list(item.get("values", []))]
    return item
