"""glassrt build"""

import time
from pathlib import Path
from typing import Annotated

import typer

import glassrt
from glassrt.cli import output, summaries
from glassrt.cli.build_flags import BuildFlags
from glassrt.cli.flags import Json
from glassrt.cli.opening import check_files
from glassrt.support.units import in_units


def build(
    flags: BuildFlags,
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")],
    destination: Annotated[
        Path, typer.Option("--output", "-o", metavar="ENGINE", help="The engine file to write.")
    ],
    as_json: Json = False,
) -> None:
    """Compile an ONNX model into an engine file."""
    keywords = flags.build_keywords()
    check_files([model], flags, destination)
    start = time.perf_counter()
    with glassrt.build(model, **keywords) as engine:
        engine.save(destination)
        description = engine.describe()
    seconds, nbytes = time.perf_counter() - start, destination.stat().st_size
    if as_json:
        saved = {"engine": str(destination), "file_bytes": nbytes, "build_seconds": seconds}
        output.print_json(saved | description)
        return
    output.say(f"Built {destination} ({in_units(nbytes)}) in {seconds:.1f} s")
    summaries.show_summary(description)
