"""glassrt compare"""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import glassrt
from glassrt.api.engine import Engine
from glassrt.cli import output
from glassrt.cli.array_arguments import input_files
from glassrt.cli.build_flags import BuildFlags
from glassrt.cli.flags import Inputs, Json, Rebuild, Seed, Subject
from glassrt.cli.opening import check_files, open_with_inputs
from glassrt.support.array_files import read_arrays, restore_dtype
from glassrt.support.errors import InputError

if TYPE_CHECKING:
    from glassrt.tools.compare.comparison import Comparison

_NODES_SHOWN = 12


def compare(
    flags: BuildFlags,
    file: Subject,
    inputs: Inputs = None,
    expect: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Saved outputs (.npz or .npy), instead of the model's."),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(min=0, help="The relative L2 error allowed; by default, by the precision."),
    ] = None,
    extract: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the step that goes wrong as a model of its own."),
    ] = None,
    seed: Seed = 0,
    rebuild: Rebuild = True,
    as_json: Json = False,
) -> None:
    """Check an engine against its model in FP32, and name the first step that goes wrong."""
    check_files([file], flags, read=[*input_files(inputs), expect])
    engine, arrays = open_with_inputs(file, flags, rebuild, inputs, seed)
    with engine:
        expected = _expected(expect, engine) if expect else None
        result = glassrt.compare(engine, arrays, expected, max_error)
        folder = result.extract(extract) if extract and result.culprit else None
    if as_json:
        output.print_json({"target": engine.target} | _report(result, folder))
    else:
        _show(result, folder)
    raise typer.Exit(0 if result.passed else 1)


def _expected(path: Path, engine: Engine) -> dict[str, Any]:
    arrays, types = read_arrays(path), {spec.name: spec.dtype for spec in engine.outputs}
    if None in arrays and len(types) != 1:
        raise InputError(f"{path} holds one array, but the outputs are {[*types]}; use .npz")
    named = {next(iter(types)) if name is None else name: x for name, x in arrays.items()}
    return {name: restore_dtype(x, types.get(name, x.dtype)) for name, x in named.items()}


def _report(result: "Comparison", folder: Path | None) -> dict[str, Any]:
    def number(error: float) -> float | None:
        return error if math.isfinite(error) else None

    culprit = result.culprit
    return {
        "passed": result.passed,
        "max_error": number(result.max_error),
        "errors": {name: number(error) for name, error in result.errors.items()},
        "culprit": culprit and dataclasses.asdict(culprit) | {"error": number(culprit.error)},
        "note": result.note,
        "extracted": folder and str(folder),
    }


def _show(result: "Comparison", folder: Path | None) -> None:
    rows = [
        [name, f"{error:.1e}", "ok" if error <= result.max_error else "MISMATCH"]
        for name, error in result.errors.items()
    ]
    output.table(["output", ">error", f"limit {result.max_error:.1e}"], rows)
    if result.note:
        output.say(f"No step is named: {result.note}.")
    if culprit := result.culprit:
        output.heading(f'First wrong step: "{culprit.step}" ({culprit.cause})')
        output.say(f"Cause: {culprit.explanation}.")
        more = len(culprit.nodes) - _NODES_SHOWN
        nodes = ", ".join(culprit.nodes[:_NODES_SHOWN])
        output.say(f"Nodes: {nodes} and {more} more" if more > 0 else f"Nodes: {nodes}")
        columns = ["", "type", "shape", ">min", ">max", ">NaN or infinite"]
        output.table(columns, map(_tensor_row, culprit.tensors))
    if folder:
        output.say(f"Its nodes and inputs are in {folder}")


def _tensor_row(tensor: dict[str, Any]) -> list[str]:
    ends = ["" if tensor[end] is None else f"{tensor[end]:.4g}" for end in ("min", "max")]
    described = [tensor["role"], tensor["dtype"], output.shape(tensor["shape"])]
    return [*described, *ends, f"{tensor['not_finite']:,}"]
