"""Puts an engine's description, its step times and their floors into the page.

The page holds its data as JSON, and its script makes elements from it one by one. So no name from
a model is ever parsed as markup, and the page's policy lets nothing else run or load.
"""

from __future__ import annotations

import base64
import hashlib
import json
import string
from collections.abc import Mapping
from importlib import resources
from typing import Any

from glassrt.tools.report import ceilings
from glassrt.version import __version__

_SCRIPTS = ("elements.js", "graph.js", "charts.js", "details.js", "report.js")
_MARKUP = {ord(character): f"\\u{ord(character):04x}" for character in "<>&"}


def page_for(
    description: dict[str, Any],
    title: str,
    times: Mapping[str, float] | None = None,
    times_note: str = "",
    device: int = 0,
) -> str:
    """`times` has microseconds by step name. `times_note` says how they came about, or why not."""
    limits = _ceilings_for(description, device)
    steps = [
        step | {"floor": limits.floor(step), "microseconds": _time_of(step, times)}
        for step in description["steps"]
    ]
    notes = {"times": times_note, "floors": _floors_note(limits)}
    if times is None and any(step["microseconds"] is not None for step in steps):
        notes["times"] += " Those shown are the autotuner's, from the build: each kernel alone."
    if steps and all(step["moved_bytes"] is None for step in steps):
        notes["floors"] = "This engine file is too old to give floors and layouts; build it again."
    data = description | {"title": title, "version": __version__, "steps": steps, "notes": notes}
    script, style = "\n".join(map(_asset, _SCRIPTS)), _asset("report.css")
    return string.Template(_asset("report.html")).substitute(
        policy=f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'",
        style=style,
        script=script,
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).translate(_MARKUP),
    )


def _ceilings_for(description: dict[str, Any], device: int) -> ceilings.Ceilings:
    if description["target"] == "cpu":
        return ceilings.of_host()
    if description["target"] == "cuda":
        return ceilings.of_gpu(device)
    return ceilings.of_architecture(int((description["architecture"] or "sm_90")[3:]))


def _time_of(step: dict[str, Any], times: Mapping[str, float] | None) -> float | None:
    if times is not None:
        return times.get(step["name"])
    chosen = step["tactic"].partition(": ")[2]
    trials = (t for t in step.get("tried", []) if (t["point"], t["tactic"]) == ("opt", chosen))
    return next((trial["microseconds"] for trial in trials), None)


def _floors_note(limits: ceilings.Ceilings) -> str:
    gigaflops = 2 * limits.multiply_adds / 1e3
    rate = (
        f"{gigaflops / 1e3:,.0f} TFLOP/s in FP16"
        if limits.tensor_cores
        else f"{gigaflops:,.0f} GFLOP/s"
    )
    return (
        f"A floor is the time to move a step's bytes once at {limits.moved_bytes / 1e3:,.0f} GB/s, "
        f"or to do its matrix products at {rate}, whichever is longer; the rates are from "
        f"{limits.source}. It leaves out the launch, and data in a cache can beat it."
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
