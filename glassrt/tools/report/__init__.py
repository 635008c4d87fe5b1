"""One self-contained web page about an engine."""

from glassrt.tools.report.page import page_for
