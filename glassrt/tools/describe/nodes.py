"""Describes what became of each ONNX node."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from glassrt.plan.account import Account, NodeRecord, Reason
from glassrt.tools.describe.tensors import Entry

# Operators that do no arithmetic. They go with the step before or after them, as it suits.
MOVING_OPS = {"Cast", "Expand", "Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_HEAVY_OPS = re.compile("Conv|MatMul|Gemm|Einsum|Attention|Softmax|Norm|Pool|Sample|Loop|Scan|If")
_MOST_NEAR = 4
_REASONS: dict[str, str] = {
    Reason.UNUSED: "No output of the model depends on it.",
    Reason.NEVER_RUN: "It is in a branch or a loop that never runs.",
    Reason.INLINED: "Its path is known at build time, so its subgraph's nodes stand in its place.",
    Reason.CONSTANT: "Its result is a constant, which the build used or wrote into kernels.",
    Reason.SIZES: "Its result is made of sizes, which steps get as numbers.",
    Reason.ONLY_MEASURED: "Only the shape of its result is used.",
    Reason.UNCHANGED: "It changes nothing: its result is a tensor that exists already.",
    Reason.VIEW: "It only moves, repeats or pads elements, which its readers do as they load them.",
    Reason.DUPLICATE: 'Its result is computed already, for "{}".',
    Reason.BYPASSED: "No step needs its result, once the nodes after it are simplified.",
}


def describe_nodes(
    account: Account | None, steps: list[Entry], tensors: dict[int, Entry]
) -> list[Entry]:
    """`tensors` is by buffer. Also tells each step its main node.

    A plan with no account knows only the nodes that steps compute.
    """
    holders: defaultdict[str, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        for name in step["nodes"]:
            holders[name].append(position)
    records = account.nodes if account else [NodeRecord(name, "", [], []) for name in holders]
    positions = {number: position for position, number in enumerate(tensors)}
    entries = [_entry(record, holders.get(record.name, []), positions) for record in records]
    for record, entry in reversed(list(zip(records, entries))):
        if entry["fate"] == "folded":
            near = [step for n in record.weights if n in tensors for step in tensors[n]["read_by"]]
        else:
            readers = (entries[reader] for reader in record.readers)
            near = holders.get(record.same_as or "") or [
                step for reader in readers for step in reader["steps"] or reader["near"]
            ]
        entry["near"] = sorted(set(near))[:_MOST_NEAR]
    op_types = {record.name: record.op_type for record in records}

    def rank(name: str) -> tuple[bool, bool, bool]:
        op_type = op_types.get(name, "")
        return not _HEAVY_OPS.search(op_type), len(holders[name]) > 1, op_type in MOVING_OPS

    for step in steps:
        step["main_node"] = min(step["nodes"], key=rank, default=None)
    return entries


def _entry(record: NodeRecord, steps: list[int], positions: dict[int, int]) -> dict[str, Any]:
    weights = sorted({positions[number] for number in record.weights if number in positions})
    fate = "computed" if steps else "folded" if weights else "removed"
    reason = record.reason if fate == "removed" else None
    return {
        "name": record.name,
        "op_type": record.op_type,
        "outputs": list(record.outputs),
        "sources": list(record.sources),
        "fate": fate,
        "steps": list(steps),
        "weights": weights,
        "reason": reason and str(reason),
        "why": reason and _REASONS.get(reason, reason).replace("{}", record.same_as or ""),
        "same_as": reason and record.same_as,
        "near": [],
    }
