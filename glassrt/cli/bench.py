"""glassrt bench"""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import numpy as np
import typer

from glassrt.api.context import Context
from glassrt.api.engine import Engine
from glassrt.cli import output, summaries
from glassrt.cli.array_arguments import input_files
from glassrt.cli.build_flags import BuildFlags
from glassrt.cli.flags import Inputs, Json, Rebuild, Seed, Subject
from glassrt.cli.opening import check_files, open_with_inputs

_DEFAULT_SECONDS = 1.0
_FEWEST_RUNS, _MOST_RUNS = 5, 1000
_MOST_RUNS_PER_STEP = 20
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


def bench(
    flags: BuildFlags,
    file: Subject,
    inputs: Inputs = None,
    runs: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Timed runs. By default, as many as fit a second."),
    ] = None,
    warmup: Annotated[int, typer.Option(min=0, metavar="N", help="Runs before the timing.")] = 3,
    steps: Annotated[bool, typer.Option(help="Whether to time each step too.")] = True,
    streams: Annotated[
        int, typer.Option(min=1, max=64, metavar="N", help="Also run N contexts at once.")
    ] = 1,
    seed: Seed = 0,
    rebuild: Rebuild = True,
    as_json: Json = False,
) -> None:
    """Time an engine or a model. Inputs that are not given are random."""
    check_files([file], flags, read=input_files(inputs))
    engine, arrays = open_with_inputs(file, flags, rebuild, inputs, seed)
    with engine, steady_context(engine, arrays) as context:
        for _ in range(warmup):
            context.run(arrays)
        if runs is None:
            fit = _DEFAULT_SECONDS * 1e6 / _time_with_copies(context, arrays)
            runs = min(max(int(fit), _FEWEST_RUNS), _MOST_RUNS)
        latency = _statistics(context.time(arrays, runs))
        with_copies = _statistics([_time_with_copies(context, arrays) for _ in range(runs)])
        step_times = context.time_steps(arrays, min(runs, _MOST_RUNS_PER_STEP)) if steps else {}
        together = _runs_per_second(engine, arrays, streams, runs) if streams > 1 else None
        description = engine.describe()

    nodes = {step["name"]: step["nodes"] for step in description["steps"]}
    report = {key: description[key] for key in ("target", "architecture", "precision")} | {
        "shapes": {name: list(array.shape) for name, array in arrays.items()},
        "runs": runs,
        "latency_us": latency,
        "with_copies_us": with_copies,
        "runs_per_second": 1e6 / latency["mean"] if latency["mean"] else None,
        "streams": streams,
        "concurrent_runs_per_second": together,
        "steps": [
            {"name": name, "microseconds": microseconds, "nodes": nodes.get(name, [])}
            for name, microseconds in step_times.items()
        ],
    }
    if as_json:
        output.print_json(report)
    else:
        _show(report)


def steady_context(engine: Engine, arrays: Mapping[str, np.ndarray]) -> Context:
    """Its state, if it has any, stays at the typical length."""
    context, shapes = engine.context(), {name: x.shape for name, x in arrays.items()}
    context.reset_state(engine._programs.signature.zero_state(shapes, typical=True))
    if context._settings.state is not None:
        context._settings.state.commits = False
    return context


def _time_with_copies(context: Context, arrays: Mapping[str, np.ndarray]) -> float:
    start = time.perf_counter()
    context.run(arrays)
    return (time.perf_counter() - start) * 1e6


def _runs_per_second(
    engine: Engine, arrays: Mapping[str, np.ndarray], streams: int, runs: int
) -> float:
    """Each context has its own stream, so its copies overlap the other contexts' kernels."""
    contexts = [steady_context(engine, arrays) for _ in range(streams)]

    def work(context: Context) -> None:
        for _ in range(runs):
            context.run(arrays)

    for context in contexts:
        context.run(arrays)
    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(work, contexts))
    return streams * runs / (time.perf_counter() - start)


def _statistics(microseconds: Sequence[float]) -> dict[str, float]:
    values = np.percentile(microseconds, list(_PERCENTILES.values())).tolist()
    return dict(zip(_PERCENTILES, values)) | {"mean": float(np.mean(microseconds))}


def _show(report: dict[str, Any]) -> None:
    shapes = [f"{name} {output.shape(shape)}" for name, shape in report["shapes"].items()]
    output.say(", ".join([summaries.place(report), output.counted(report["runs"], "run"), *shapes]))
    output.heading("Latency")
    rows = {"compute": report["latency_us"], "NumPy in and out": report["with_copies_us"]}
    output.table(
        ["", *(f">{key}" for key in report["latency_us"])],
        [(title, *map(output.duration, times.values())) for title, times in rows.items()],
    )
    if report["runs_per_second"]:
        output.heading("Throughput")
        output.say(f"  {report['runs_per_second']:,.1f} runs/s")
    if rate := report["concurrent_runs_per_second"]:
        output.say(f"  {rate:,.1f} runs/s on {report['streams']} streams, NumPy in and out")
    if report["steps"]:
        total = sum(step["microseconds"] for step in report["steps"]) or 1
        output.heading("Steps")
        output.table(
            [">time", ">share", "step", "nodes"],
            [
                (
                    output.duration(step["microseconds"]),
                    f"{step['microseconds'] / total:.1%}",
                    step["name"],
                    summaries.first_nodes(step["nodes"]),
                )
                for step in report["steps"]
            ],
        )
