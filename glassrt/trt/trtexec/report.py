"""The summary and the JSON exports, in the layouts that people's scripts parse."""

from __future__ import annotations

import json
import math
import os
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from glassrt import trt
from glassrt.plan.axis_order import as_stored
from glassrt.support.files import read_bytes
from glassrt.trt.trtexec.flags import Options
from glassrt.trt.trtexec.log import Log
from glassrt.trt.trtexec.saving import check_files, write_file
from glassrt.trt.trtexec.timing import Run, Trace
from glassrt.trt.trtexec.values import TYPES, shape_text

_SUMMARY = {
    "Latency": "latency",
    "Enqueue Time": "enqueue",
    "H2D Latency": "h2d",
    "GPU Compute Time": "compute",
    "D2H Latency": "d2h",
}
_TIME_KEYS = [
    f"{end}{stage}Ms" for stage in ("Enq", "H2d", "Compute", "D2h") for end in ("start", "end")
]
_MOST_TRACE_LINES = 200


def figure(value: float) -> str:
    """Six digits and never an exponent, because the patterns in users' scripts expect none."""
    return np.format_float_positional(value, 6, unique=False, fractional=False, trim="-")


def percentile(ordered: Sequence[float], percent: float) -> float:
    left_out = math.floor((100 - percent) * len(ordered) / 100)
    return ordered[max(len(ordered) - 1 - left_out, 0)]


def _spread(times: Sequence[float], percents: Sequence[float]) -> str:
    ordered = sorted(times)
    figures = [
        ("min", ordered[0]),
        ("max", ordered[-1]),
        ("mean", statistics.fmean(ordered)),
        ("median", statistics.median(ordered)),
        *((f"percentile({p:g}%)", percentile(ordered, p)) for p in percents),
    ]
    return ", ".join(f"{name} = {figure(value)} ms" for name, value in figures)


def print_summary(trace: Trace, options: Options, log: Log) -> None:
    runs, size = trace.runs, options["avgRuns"]
    seconds = (max(run.d2h_end for run in runs) - runs[0].h2d_start) / 1e3
    log.info(f"Warmup completed {trace.warm_up_runs} queries over {figure(options['warmUp'])} ms")
    log.info(f"Timing trace has {len(runs)} queries over {figure(seconds)} s")
    log.info("\n=== Trace details ===")
    log.info(f"Trace averages of {size} runs:")
    starts = range(0, len(runs) - size + 1, size)
    half = _MOST_TRACE_LINES // 2
    for line, start in enumerate(starts):
        if line < half or line >= len(starts) - half:
            compute, latency, enqueue = (
                figure(statistics.fmean(getattr(run, part) for run in runs[start : start + size]))
                for part in ("compute", "latency", "enqueue")
            )
            log.info(
                f"Average on {size} runs - GPU latency: {compute} ms - "
                f"Host latency: {latency} ms (enqueue {enqueue} ms)"
            )
        elif line == half:
            log.info(f"... Omitting {len(starts) - _MOST_TRACE_LINES} lines")
    log.info("\n=== Performance summary ===")
    log.info(f"Throughput: {figure(len(runs) / seconds)} qps")
    for title, part in _SUMMARY.items():
        log.info(f"{title}: {_spread([getattr(run, part) for run in runs], options['percentile'])}")
    log.info(f"Total Host Walltime: {figure(seconds)} s")
    log.info(f"Total GPU Compute Time: {figure(sum(run.compute for run in runs) / 1e3)} s")
    log.info()


def export_times(runs: Sequence[Run], path: Path) -> None:
    parts = ("h2d", "compute", "d2h", "latency")
    export_rows(
        path,
        [dict(zip(_TIME_KEYS, run)) | {f"{p}Ms": getattr(run, p) for p in parts} for run in runs],
    )


def profile_rows(times: Mapping[str, Sequence[float]]) -> list[dict[str, Any]]:
    total = sum(map(sum, times.values()))
    rows = [
        {
            "name": name,
            "timeMs": sum(samples),
            "averageMs": statistics.fmean(samples),
            "medianMs": statistics.median(samples),
            "percentage": 100 * sum(samples) / total if total else 0.0,
        }
        for name, samples in times.items()
    ]
    return [{"count": max(map(len, times.values()), default=0)}, *rows]


def print_profile(rows: Sequence[Mapping[str, Any]], log: Log) -> None:
    head, *layers = rows
    keys = ("timeMs", "averageMs", "medianMs", "percentage")
    total = {"name": "Total"} | {key: sum(layer[key] for layer in layers) for key in keys}
    log.info(f"=== Profile ({head['count']} iterations ) ===")
    log.info("   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer")
    layout = "{timeMs:11.2f} {averageMs:12.4f} {medianMs:12.4f} {percentage:9.1f}   {name}"
    for row in (*layers, total):
        log.info(layout.format_map(row))
    log.info()


def print_outputs(outputs: Mapping[str, np.ndarray], log: Log) -> None:
    log.info("Output Tensors:")
    for name, array in outputs.items():
        log.info(f"{name}: ({shape_text(array.shape)})")
        log.info(" ".join(f"{x:g}" if isinstance(x, float) else str(x) for x in _flat(array)))


def export_outputs(outputs: Mapping[str, np.ndarray], path: Path) -> None:
    export_rows(
        path,
        [
            {"name": name, "dimensions": shape_text(array.shape), "values": _flat(array)}
            for name, array in outputs.items()
        ],
    )


def write_raw(
    engine: trt.ICudaEngine, kinds: Mapping[str, Mapping[str, np.ndarray]], options: Options
) -> None:
    """An input may have come from its own earlier dump, which then has nothing to change."""
    dumps = [dump for kind, arrays in kinds.items() for dump in _raw_files(engine, kind, arrays)]
    dumps = [(p, data) for p, data in dumps if not os.path.isfile(p) or read_bytes(p) != data]
    check_files(options, [path for path, _ in dumps])
    for path, data in dumps:
        write_file(path, data)


def _raw_files(
    engine: trt.ICudaEngine, kind: str, arrays: Mapping[str, np.ndarray]
) -> Iterator[tuple[Path, bytes]]:
    words = {np.dtype(trt.nptype(dtype)): word for word, dtype in TYPES.items()}
    for name, array in arrays.items():
        stem = re.sub(r"[^\w.-]", "_", name)  # a name must not lead out of this folder
        parts = [stem, kind, *map(str, array.shape), words.get(array.dtype, array.dtype.name)]
        yield Path(".".join([*parts, "raw"])), as_stored(engine._specs[name], array).tobytes()


def _flat(array: np.ndarray) -> list[Any]:
    wide = {"b": np.uint8, "i": np.int64, "u": np.uint64}.get(array.dtype.kind, np.float64)
    return array.astype(wide).ravel().tolist()


def export_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    write_file(path, ("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n").encode())
