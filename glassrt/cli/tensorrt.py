"""The commands for TensorRT's users."""

from typing import Annotated

import typer

_PASSED_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
_BUILDER_SOCKET = 3  # the descriptor that libnvinfer passes


def register(app: typer.Typer) -> None:
    app.command("exec", context_settings=_PASSED_ON, add_help_option=False)(trtexec)
    app.command("as-tensorrt", context_settings=_PASSED_ON | {"allow_interspersed_args": False})(
        as_tensorrt
    )
    app.command("remote-builder", hidden=True)(remote_builder)


def trtexec(context: typer.Context) -> None:
    """Build and time an engine, with trtexec's flags."""
    from glassrt.trt.trtexec.main import main

    raise typer.Exit(main(context.args))


def as_tensorrt(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND...", help="A program, a .py file, or -m and a module."),
    ],
    release: Annotated[
        int, typer.Option(metavar="N", help="The release of TensorRT to stand in for: 8 or 10.")
    ] = 10,
) -> None:
    """Run a command in which `import tensorrt` and `trtexec` are GlassRT's."""
    from glassrt.cli.tensorrt_launcher import launch

    launch(command, release)


def remote_builder() -> None:
    """Build engines for the C++ program that started this command."""
    from glassrt import trt, trt8
    from glassrt.trt.remote import serve

    serve(_BUILDER_SOCKET, {8: trt8, 10: trt})
