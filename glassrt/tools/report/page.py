"""Makes the web pages.

A page holds its data as JSON, and its script makes elements from it one by one. So no name from
a model is ever parsed as markup, and the page's policy lets nothing else run or load.
"""

from __future__ import annotations

import base64
import hashlib
import json
import string
from collections.abc import Sequence
from importlib import resources
from typing import Any

_SHARED = ("elements.js", "navigation.js")
_REPORT = ("engine.js", "graph.js", "charts.js", "timeline.js", "details.js", "panels.js")
_MARKUP = {ord(character): f"\\u{ord(character):04x}" for character in "<>&"}


def report_page(report: dict[str, Any]) -> str:
    """For what `report_of` returns."""
    return _page("report.html", [*_SHARED, *_REPORT, "report.js"], report)


def comparison_page(comparison: dict[str, Any]) -> str:
    """For what `side_by_side` returns."""
    return _page("comparison.html", [*_SHARED, "comparison.js"], comparison)


def _page(body: str, scripts: Sequence[str], data: dict[str, Any]) -> str:
    script, style = "\n".join(map(_asset, scripts)), _asset("report.css")
    return string.Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'",
        style=style,
        body=_asset(body),
        script=script,
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).translate(_MARKUP),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
