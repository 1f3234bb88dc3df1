"""Build HTML in which every string is text, unless it was built here."""

from collections.abc import Iterable
from html import escape

from lowcast.report.page import visible


class Markup(str):
    """A string that is HTML already, and so is not escaped again."""

    __slots__ = ()


Content = str | Iterable["Content"]


def tag(name: str, /, *contents: Content, **attributes: str | float | None) -> Markup:
    """Build an element. `class_` stands for class and `aria_label` for aria-label, and None leaves one out."""
    return Markup(f"{void(name, **attributes)}{join(contents)}</{name}>")


def void(name: str, /, **attributes: str | float | None) -> Markup:
    """Build an element that has no end tag."""
    given = {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items() if value is not None}
    return Markup("<" + name + "".join(f' {key}="{_spelled(value)}"' for key, value in given.items()) + ">")


def join(content: Content) -> Markup:
    """Flatten nested content into HTML, escaping every string that is not Markup."""
    if isinstance(content, Markup):
        return content
    return Markup(escape(visible(content)) if isinstance(content, str) else "".join(map(join, content)))


def lines(texts: Iterable[str]) -> Markup:
    return Markup("\n".join(map(join, texts)))


def figure(title: str, caption: str, *contents: Content) -> Markup:
    return tag("figure", tag("h2", title), contents, tag("figcaption", caption) if caption else "", class_="card")


def _spelled(value: str | float) -> str:
    return join(value) if isinstance(value, str) else f"{round(value, 2):g}"
