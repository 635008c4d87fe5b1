"""The parts of reports that several commands share. They take `Engine.describe()`'s data."""

from __future__ import annotations

from typing import Any

from glassrt.cli import output
from glassrt.support.units import in_units

_CELL_WIDTH = 40


def place(description: dict[str, Any]) -> str:
    """Such as "cuda (sm_90), fp16"."""
    target, architecture = description["target"], description["architecture"]
    detail = f" ({architecture})" if architecture not in (None, target) else ""
    weights = description.get("weight_precision")
    rounded = f" with {weights} weights" if weights else ""
    return f"{target}{detail}, {description['precision']}{rounded}"


def show_summary(description: dict[str, Any]) -> None:
    facts = [
        output.counted(len(description["steps"]), "step"),
        f"weights {in_units(description['weight_bytes'])}",
        f"arena {in_units(description['arena_bytes'])}",
    ]
    output.say(f"{place(description)}: {', '.join(facts)}")
    if description.get("host_bytes"):
        streamed = output.counted(sum("slabs" in step for step in description["steps"]), "step")
        output.say(
            f"To stay within {in_units(description['memory_limit'])}, it streams {streamed} "
            f"from {in_units(description['host_bytes'])} of pinned host memory."
        )
    if description.get("graph_launches"):
        launches = output.counted(description["graph_launches"], "graph launch")
        waits = output.counted(description["host_synchronizations"], "host synchronization")
        output.say(f"A run takes {launches} and {waits}.")
    for reason in description.get("extra_launches", []):
        output.say(f"Extra: {reason}.")
    if state := description["state"]:
        copied = [tensor["input"] for tensor in state if not tensor["in_place"]]
        output.say(
            f"A context keeps {output.counted(len(state), 'tensor')} as state, in "
            f"{in_units(sum(tensor['bytes'] for tensor in state))}."
            + (f" Each run copies {first_nodes(copied)} whole." if copied else "")
        )
    if "specialized_on" in description:
        what = ", ".join(description["specialized_on"]) or "the input shapes"
        output.say(f"The engine is compiled at first use, for {what}.")
    rows = [
        (kind, tensor["name"], tensor["dtype"], output.shape(tensor["shape"]), _range(tensor))
        for kind in ("input", "output")
        for tensor in description[f"{kind}s"]
    ]
    output.table([""] * 5, rows)


def _range(tensor: dict[str, Any]) -> str:
    if all(isinstance(dim, int) or dim == "..." for dim in tensor["shape"]):
        return ""
    typical = f"typically {output.shape(tensor['opt'])}"
    if "min" not in tensor:
        return typical
    return f"{output.shape(tensor['min'])} to {output.shape(tensor['max'])}, {typical}"


def first_nodes(nodes: list[str]) -> str:
    """As many names as fit a table's cell, and a count of the others."""
    shown = nodes[:1]
    for node in nodes[1:]:
        if len(", ".join([*shown, node])) > _CELL_WIDTH:
            return f"{', '.join(shown)} +{len(nodes) - len(shown)}"
        shown.append(node)
    return ", ".join(shown)
