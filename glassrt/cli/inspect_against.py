"""What glassrt inspect --against prints."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from glassrt.cli import output, summaries

_ROWS_SHOWN = 15


def show_comparison(comparison: dict[str, Any], page: Path | None) -> None:
    for letter, engine in zip("AB", comparison["engines"]):
        steps, run = output.counted(len(engine["steps"]), "step"), engine["run_microseconds"]
        time = f", {output.duration(run)}" if run is not None else ""
        output.say(f"{letter} is {engine['title']}: {summaries.place(engine)}, {steps}{time}")
    notes = (x["notes"]["times"] for x in comparison["engines"] if x["run_microseconds"] is None)
    for note in dict.fromkeys(notes):
        output.say(note)
    if page:
        output.say(f"Wrote {page}.")
        return
    rows = [row for row in comparison["rows"] if row["difference"] or row["differs"]]
    if not rows:
        output.say("Their steps are alike.")
        return
    rows.sort(key=lambda row: -abs(row["difference"]))
    output.heading(f"The largest differences in {comparison['basis']}")
    output.table([">A", ">B", ">A - B", "what differs", "nodes"], map(_row, rows[:_ROWS_SHOWN]))
    if len(rows) > _ROWS_SHOWN:
        output.say()
        output.say(f"Add --html FILE or --json for all {len(rows):,}.")


def _row(row: dict[str, Any]) -> tuple[str, ...]:
    difference = ("-" if row["difference"] < 0 else "+") + output.duration(abs(row["difference"]))
    times = map(output.duration, row["microseconds"])
    others = f" +{len(row['nodes']) - 1}" if row["nodes"][1:] else ""
    return *times, difference, ", ".join(row["differs"]), row["name"] + others
