"""The `glassrt` command."""

from __future__ import annotations

import errno
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from glassrt.cli import (
    bench,
    build,
    compare,
    config,
    demo,
    doctor,
    inspect,
    output,
    plugin,
    run,
    serve,
    tensorrt,
)
from glassrt.cli.build_flags import with_build_flags
from glassrt.support.errors import GlassError
from glassrt.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # usage errors quote names, which must not be read as markup
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    demo.demo,
    build.build,
    run.run,
    bench.bench,
    inspect.inspect,
    compare.compare,
    serve.serve,
):
    app.command()(with_build_flags(_command))
app.command()(doctor.doctor)
app.command()(config.config)
app.add_typer(plugin.app, name="plugin")
tensorrt.register(app)


def _show_version(asked: bool) -> None:
    if asked:
        output.say(f"glassrt {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compile ONNX models into fused, autotuned GPU engines, and run them."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 on success, 1 on a failure and 2 on a usage error."""
    with output.terminal():
        try:
            try:
                app(arguments, prog_name="glassrt")
            finally:
                print(end="", flush=True)  # at exit, a full disk could no longer be reported
        except GlassError as error:
            output.complain(str(error))
            sys.exit(1)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
                raise
            output.discard_unwritten()
            if error.errno != errno.EPIPE:  # a reader such as `head` has had enough
                output.complain(f"cannot write {error.filename or 'the report'}: {error.strerror}")
            sys.exit(1)
        except MemoryError as error:
            output.complain(f"out of memory: {error}".removesuffix(": "))
            sys.exit(1)
