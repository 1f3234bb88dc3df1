"""Write a result as a JSON or HTML report."""

from collections.abc import Iterable
from pathlib import Path

from lowcast.api.serialise import write_json
from lowcast.report.html import as_html
from lowcast.report.pages import describe
from lowcast.support.errors import InputError
from lowcast.support.files import PathLike, check_writable, write_text


def check_report_path(path: Path, inputs: Iterable[Path] = ()) -> None:
    if path.suffix.lower() not in (".json", ".html"):
        raise InputError(f"A report is JSON or HTML, so its name must end in .json or .html, unlike {path}.")
    check_writable(path, inputs)


def write_report(result: object, path: PathLike) -> None:
    """Write what a command returned, or the error that it raised. The suffix, .json or .html, picks the format."""
    path = Path(path)
    check_report_path(path)
    page = describe(result)
    if path.suffix.lower() == ".html":
        write_text(path, as_html(page))
    else:
        write_json(result, path)
