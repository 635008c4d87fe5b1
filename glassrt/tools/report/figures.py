"""Adds the steps' times and floors to an engine's description."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from glassrt.tools.report import ceilings
from glassrt.version import __version__

Step = dict[str, Any]


@dataclass(frozen=True)
class Times:
    """In microseconds. `note` says how they came about, or why there are none."""

    note: str = ""
    steps: Mapping[str, float] | None = None  # by name
    run: float | None = None  # less than the sum if steps overlap


def report_of(
    description: dict[str, Any], title: str, times: Times | None = None, device: int = 0
) -> dict[str, Any]:
    times, limits = times or Times(), _ceilings_for(description, device)
    steps = [
        step | {"floor": limits.floor(step), "microseconds": _time_of(step, times.steps)}
        for step in description["steps"]
    ]
    scratch = {x["name"] for x in description.get("tensors", []) if x["scratch"]}
    for step in reversed(steps):
        results = [x for x in step["outputs"] if x["name"] not in scratch]
        step["outputs"] = results or step["outputs"]  # an old plan has no shapes to tell them by
        if step["kind"] in ("if", "loop"):
            step["floor"] = _floor_of_blocks(step, steps)
        if description["target"] == "cpu" and step["operand_type"] in ("tf32", "tf32x3"):
            step["operand_type"] = "float32"  # NumPy has no tensor cores
    notes = {"times": times.note, "floors": _floors_note(limits)}
    if times.steps is None and any(step["microseconds"] is not None for step in steps):
        notes["times"] += " Those shown are the autotuner's, from the build: each kernel alone."
    if steps and all(step["moved_bytes"] is None for step in steps):
        notes["floors"] = "This engine file is too old to give floors and layouts; build it again."
    return description | {
        "title": title,
        "version": __version__,
        "steps": steps,
        "run_microseconds": times.run,
        "notes": notes,
    }


def _floor_of_blocks(holder: Step, steps: list[Step]) -> dict[str, Any] | None:
    """One trip of a Loop, or the cheaper branch of an If."""
    totals: dict[str | None, float] = {}
    for step in steps:
        if step["inside"] == holder["name"] and step["floor"]:
            totals[step["branch"]] = totals.get(step["branch"], 0) + step["floor"]["microseconds"]
    return {"microseconds": min(totals.values()), "bound": "the steps inside"} if totals else None


def _ceilings_for(description: dict[str, Any], device: int) -> ceilings.Ceilings:
    if description["target"] == "cpu":
        return ceilings.of_host()
    if description["target"] == "cuda":
        return ceilings.of_gpu(device)
    return ceilings.of_architecture(int((description["architecture"] or "sm_90")[3:]))


def _time_of(step: Step, times: Mapping[str, float] | None) -> float | None:
    launches_nothing = step.get("launches") == []
    if times is not None:
        return times.get(step["name"], 0.0 if launches_nothing and not step["inside"] else None)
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
