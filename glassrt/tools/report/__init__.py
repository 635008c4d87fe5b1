"""Self-contained web pages about one engine, or about two side by side."""

from glassrt.tools.report.figures import Times, report_of
from glassrt.tools.report.page import comparison_page, report_page
from glassrt.tools.report.pairing import side_by_side
