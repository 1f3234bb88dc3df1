"""Each command's result as a page."""

from functools import singledispatch

from lowcast.report.page import Page
from lowcast.report.pages.build import build_page
from lowcast.report.pages.compare import compare_page
from lowcast.report.pages.diagnose import diagnose_page
from lowcast.report.pages.inspect import inspect_page
from lowcast.report.pages.lower import lower_page
from lowcast.report.pages.plugin import plugin_page
from lowcast.report.pages.probe import probe_page
from lowcast.report.pages.rebatch import rebatch_page
from lowcast.report.pages.short import demo_page, error_page, extract_page, run_page
from lowcast.support.errors import InputError


@singledispatch
def describe(result: object) -> Page:
    """Return the page for any command's result, or for an error."""
    raise InputError(f"Expected the result of a lowcast command, not {type(result)}.")


describe.register(build_page)
describe.register(compare_page)
describe.register(demo_page)
describe.register(diagnose_page)
describe.register(error_page)
describe.register(extract_page)
describe.register(inspect_page)
describe.register(lower_page)
describe.register(plugin_page)
describe.register(probe_page)
describe.register(rebatch_page)
describe.register(run_page)
