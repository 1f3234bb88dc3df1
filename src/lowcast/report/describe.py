"""The name under which the command line imports `pages.describe`."""

from lowcast.report.pages import describe

__all__ = ["describe"]
