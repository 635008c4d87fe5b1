"""The attention template's free choices, and the order in which they are worth trying."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.template import Tactic, ceil_div, power_of_two_above

FEW_KEYS = 128
_MANY_KEYS = 1024
_MOST_SPLITS = 16
# The last program merges all the parts, so more of them pay only if each is this long.
_LONG_SPLIT, _MOST_LONG_SPLITS = 512, 32
_FEW_QUERIES = 64


@dataclass(frozen=True)
class AttentionTactic(Tactic):
    queries: int
    keys: int
    splits: int = 1  # programs that share the keys
    heads: int = 1  # that share their keys, and whose queries take turns as the rows of a tile
    # Ignores the spans, and is only for few keys: there, waiting for them costs more than it saves.
    all_keys: bool = False

    @property
    def family(self) -> Hashable:
        return "all keys" if self.all_keys else self

    def __str__(self) -> str:
        parts = [f"tile {self.queries}x{self.keys}", f"{self.warps} warps", f"{self.stages} stages"]
        if self.splits > 1:
            parts.append(f"split {self.splits}")
        if self.heads > 1:
            parts.append(f"{self.heads} heads together")
        if self.all_keys:
            parts.append("all keys")
        return ", ".join(parts)


@dataclass(frozen=True)
class AttentionSizes:
    heads: int  # of the whole batch
    sharing: int  # how many heads in a row have the same keys and values
    queries: int
    keys: int
    itemsize: int
    query_bytes: int  # of shared memory, for one query
    key_bytes: int  # for one key and its value


def attention_tactics(sizes: AttentionSizes, hardware: Hardware) -> list[AttentionTactic]:
    apart = _tactics(sizes, 1, hardware)
    together = _tactics(sizes, sizes.sharing, hardware)
    if sizes.queries <= _FEW_QUERIES:
        ordered = [*together[:6], *apart[:2], *together[6:]]
    else:
        ordered = [*apart[:4], *together[:3], *apart[4:]]
    return [*dict.fromkeys(ordered), AttentionTactic(16, 16, stages=1)]


def _tactics(sizes: AttentionSizes, heads: int, hardware: Hardware) -> list[AttentionTactic]:
    batch, queries, keys = ceil_div(sizes.heads, heads), sizes.queries * heads, sizes.keys
    most_queries, most_keys = (max(16, power_of_two_above(n)) for n in (queries, keys))

    # Queries, keys, warps and stages. Few keys are read too briefly to fill large tiles.
    long = [(64, 64, 4, 3), (64, 128, 4, 2), (128, 64, 8, 3), (128, 128, 8, 2), (128, 64, 4, 3)]
    short = [(64, 32, 4, 3), (64, 64, 4, 2), (128, 32, 8, 3), (64, 32, 4, 2), (128, 32, 4, 3)]
    small = [(16, 128, 4, 2), (32, 128, 4, 2), (16, 64, 4, 3), (16, 64, 2, 2), (16, 32, 1, 3)]
    shapes = short + long if keys <= 256 else long + short
    idle = batch * ceil_div(queries, 64) < hardware.multiprocessors // 2
    if queries <= 32:
        shapes = small + shapes
    elif idle and keys <= 256:
        shapes = small[:2] + long[:2] + shapes
    found = []
    for rows, columns, warps, stages in shapes + small:
        rows, columns = min(rows, most_queries), min(columns, most_keys)
        column_bytes = sizes.key_bytes * stages * sizes.itemsize
        while columns > 16 and columns * column_bytes > hardware.shared_bytes:
            columns //= 2
        room = hardware.shared_bytes - columns * sizes.key_bytes * (stages - 1)
        while rows > 16 and rows * (sizes.query_bytes + 8 * columns) > room:
            rows, warps = rows // 2, min(warps, 4)
        found.append(AttentionTactic(rows, columns, heads=heads, warps=warps, stages=stages))
    found = list(dict.fromkeys(found))

    def with_split_keys(tactic: AttentionTactic) -> list[AttentionTactic]:
        """Where there are too few queries to fill the GPU."""
        programs = batch * ceil_div(queries, tactic.queries)
        most = min(_MOST_SPLITS, keys // (2 * tactic.keys))
        most = max(most, min(_MOST_LONG_SPLITS, keys // _LONG_SPLIT))
        counts = [min(most, waves * hardware.multiprocessors // programs) for waves in (2, 4)]
        if programs * most < hardware.multiprocessors:  # then even one block for each is worth it
            counts.append(min(_MOST_SPLITS, keys // tactic.keys))
        return [replace(tactic, splits=count) for count in dict.fromkeys(counts) if count > 1]

    split = [each for tactic in found[:3] for each in with_split_keys(tactic)]
    starved = batch * ceil_div(queries, found[0].queries) < hardware.multiprocessors // 2
    lead = 0 if starved and keys >= _MANY_KEYS else 3
    return [*found[:lead], *split[:2], *found[lead:5], *split[2:], *found[5:]]
