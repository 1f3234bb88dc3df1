"""Write a result as a JSON or HTML report."""

from pathlib import Path

from lowcast.api.serialise import write_json
from lowcast.report.html import as_html
from lowcast.report.pages import describe
from lowcast.support.errors import InputError
from lowcast.support.files import PathLike, check_writable, transaction, write_text


def check_report_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".html"):
        raise InputError(f"A report is JSON or HTML, so its name must end in .json or .html, unlike {path}.")


def write_report(result: object, path: PathLike) -> None:
    """Write what a command returned, or the error that it raised. The suffix, .json or .html, picks the format."""
    path = Path(path)
    check_report_suffix(path)
    with transaction():
        check_writable(path)
        write_claimed_report(result, path)


def write_claimed_report(result: object, path: Path) -> None:
    """Write a report to a path that has been checked already."""
    page = describe(result)  # which also refuses what is no result
    if path.suffix.lower() == ".html":
        write_text(path, as_html(page))
    else:
        write_json(result, path)
