"""glassrt run"""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from glassrt.cli import output
from glassrt.cli.array_arguments import input_files, write_outputs
from glassrt.cli.build_flags import BuildFlags
from glassrt.cli.flags import Inputs, Json, Rebuild, Seed, Subject, usage_error
from glassrt.cli.opening import check_files, open_with_inputs
from glassrt.runner.findings import DebugError
from glassrt.support.errors import GlassError

_VALUES_SHOWN = 6


def run(
    flags: BuildFlags,
    file: Subject,
    inputs: Inputs = None,
    destination: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .npz file to write, or .npy for one output."
        ),
    ] = None,
    random: Annotated[
        bool, typer.Option("--random", help="Make up the inputs that are not given.")
    ] = False,
    seed: Seed = 0,
    rebuild: Rebuild = True,
    debug: Annotated[
        bool,
        typer.Option(
            "--debug", help="Run step by step between guards, and say where it goes wrong."
        ),
    ] = False,
    reproducer_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where --debug writes its reproducer; by default, the temporary folder.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run an engine or a model once, on arrays from files."""
    if reproducer_dir and not debug:
        raise usage_error("--reproducer-dir", "it goes with --debug")
    suffix = destination.suffix.lower() if destination else None
    if suffix not in (None, ".npy", ".npz"):
        raise usage_error("--output", f"{destination} must end in .npz or .npy")
    check_files([file], flags, destination, input_files(inputs))
    engine, arrays = open_with_inputs(file, flags, rebuild, inputs, seed if random else None, debug)
    with engine, engine.context(debug=debug, reproducer_dir=reproducer_dir) as context:
        try:
            results = context.run(arrays)
        except DebugError as found:
            if as_json:
                output.print_json({"target": engine.target, "finding": found.as_json()})
            raise
    if suffix == ".npy" and len(results) != 1:
        raise GlassError(f"a .npy file holds one array, but the outputs are {[*results]}; use .npz")
    if destination is not None:
        write_outputs(destination, results)

    summaries = [_summary(name, array) for name, array in results.items()]
    if as_json:
        saved = str(destination) if destination else None
        output.print_json({"target": engine.target, "outputs": summaries, "saved": saved})
        return
    output.say(f"Ran on {engine.target}" + (f", and wrote {destination}" if destination else ""))
    if debug:
        output.say("The debug run found nothing wrong.")
    output.table(
        ["output", "type", "shape", ">min", ">mean", ">max", "values"],
        map(_row, summaries, results.values()),
    )


def _summary(name: str, array: np.ndarray) -> dict[str, Any]:
    """The statistics are of the finite elements."""
    values = array if array.dtype.kind in "iu" else array.astype(np.float64)
    finite = values[np.isfinite(values)]
    empty = finite.size == 0
    return {
        "name": name,
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "min": None if empty else finite.min().item(),
        "mean": None if empty else (finite / finite.size).sum().item(),
        "max": None if empty else finite.max().item(),
        "not_finite": array.size - finite.size,
    }


def _row(summary: dict[str, Any], array: np.ndarray) -> list[str]:
    first = [_number(value.item()) for value in array.flat[:_VALUES_SHOWN]]
    if array.size > _VALUES_SHOWN:
        first.append("...")
    if summary["not_finite"]:
        first.append(f"({summary['not_finite']:,} NaN or infinite)")
    statistics = [_number(summary[key]) for key in ("min", "mean", "max")]
    described = [summary["name"], summary["dtype"], output.shape(array.shape)]
    return [*described, *statistics, " ".join(first)]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
