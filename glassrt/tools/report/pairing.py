"""Sets two engines' steps side by side, in rows that compute the same ONNX nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from glassrt.tools.describe.nodes import MOVING_OPS
from glassrt.tools.report.figures import Step

Report = dict[str, Any]
Place = tuple[int, int]  # an engine, and a position among its steps

_MOST_HOLDERS = 4  # a node in more steps than this is a cheap one that each computes again
_ASPECTS: dict[str, Callable[[Step], object]] = {
    "precision": lambda step: (step["operand_type"], sorted({x["dtype"] for x in step["outputs"]})),
    "packing": lambda step: "unpack" in step["name"],
    "layout": lambda step: step["layout"],
    "sizes": lambda step: (step["multiply_adds"], [x["shape"] for x in step["outputs"]]),
    "tactic": lambda step: step["tactic"],
}


def side_by_side(first: Report, second: Report) -> dict[str, Any]:
    """Each difference is the first's less the second's: of times if both have them, else floors."""
    engines = [first, second]
    timed = all(any(step["microseconds"] is not None for step in x["steps"]) for x in engines)
    nodes = (node for engine in engines for node in engine.get("nodes", []))
    moving = {node["name"] for node in nodes if node["op_type"] in MOVING_OPS}
    rows = [_row(engines, places, timed, moving) for places in _matched(engines, moving)]
    left_out = ("tensors", "kernels", "nodes")
    return {
        "engines": [{key: x[key] for key in x if key not in left_out} for x in engines],
        "basis": "time" if timed else "floor",
        "rows": rows,
    }


def _matched(engines: list[Report], moving: set[str]) -> list[list[Place]]:
    """The smallest sets of steps that keep each node's steps together, in the order of the runs."""
    steps = {(side, n): x for side in (0, 1) for n, x in enumerate(engines[side]["steps"])}
    holders: defaultdict[str, list[Place]] = defaultdict(list)
    for place, step in steps.items():
        for name in step["nodes"]:
            holders[name].append(place)
    row_of = {place: [place] for place in steps}

    def unite(places: list[Place]) -> None:
        rows = {id(row_of[place]): row_of[place] for place in places}
        united = sorted(place for row in rows.values() for place in row)
        row_of.update(dict.fromkeys(united, united))

    # A reshape that changed sides, or a mask that each layer computes, would chain rows together.
    for name, places in holders.items():
        if name not in moving and [side for side, _ in places] == [0, 1]:
            unite(places)
    # A step that is still alone goes by any of its nodes, or else by its own name.
    named = {(place[0], step["name"]): place for place, step in steps.items()}
    for place, step in steps.items():
        found = [holders[name] for name in reversed(step["nodes"])]
        twin = named.get((1 - place[0], step["name"]))
        found += [[place, twin]] if twin and step["nodes"] == steps[twin]["nodes"] else []
        usable = (places for places in found if 1 < len(places) <= _MOST_HOLDERS)
        if len(row_of[place]) == 1:
            unite(next(usable, []))
    rows = {id(row): row for row in row_of.values()}.values()
    return sorted(rows, key=lambda row: row[0][1] / len(engines[row[0][0]]["steps"]))


def _row(
    engines: list[Report], places: list[Place], timed: bool, moving: set[str]
) -> dict[str, Any]:
    positions = [[n for side, n in places if side == own] for own in (0, 1)]
    sides = [[engine["steps"][n] for n in own] for engine, own in zip(engines, positions)]
    totals = [sum(_cost(step, timed) for step in side) for side in sides]
    main = max((step for side in sides for step in side), key=lambda x: x["multiply_adds"] or 0)
    return {
        "name": main["main_node"] or main["name"],
        "nodes": list(dict.fromkeys(x for side in sides for step in side for x in step["nodes"])),
        "steps": positions,
        "microseconds": totals,
        "difference": totals[0] - totals[1],
        "differs": _differences(sides[0], sides[1], moving),
    }


def _cost(step: Step, timed: bool) -> float:
    """That of a step inside an If or a Loop is counted in the step that holds it."""
    if step["inside"]:
        return 0.0
    return (step["microseconds"] if timed else step["floor"] and step["floor"]["microseconds"]) or 0


def _differences(first: list[Step], second: list[Step], moving: set[str]) -> list[str]:
    if not first or not second:
        return [f"only in {'A' if first else 'B'}"]
    if len(first) != len(second):
        types = [{step["operand_type"] for step in side} - {None} for side in (first, second)]
        return ["fusion", *["precision"] * (types[0] != types[1])]
    nodes = [[set(step["nodes"]) - moving for step in side] for side in (first, second)]
    found = [name for name, of in _ASPECTS.items() if [*map(of, first)] != [*map(of, second)]]
    return ["fusion"] * (nodes[0] != nodes[1]) + found
