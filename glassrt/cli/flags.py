"""The single options that several commands share, and usage errors."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from glassrt.plan.options import DEFAULT_OPT_LEVEL, BuildOptions
from glassrt.support.errors import BuildError
from glassrt.support.escaping import plain
from glassrt.targets import resolve_target


def usage_error(flag: str, message: str) -> typer.BadParameter:
    return typer.BadParameter(plain(message), param_hint=flag)


@contextlib.contextmanager
def checking(flag: str) -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        raise usage_error(flag, str(error)) from None


def _precision(text: str | None) -> str | None:
    with checking("--precision"):
        if text is not None:
            BuildOptions.parse(text)
    return text and text.lower()


def _target(text: str | None) -> str | None:
    if text is None or text.lower() in ("auto", "cuda", "stored"):
        return text and text.lower()
    with checking("--target"):
        return resolve_target(text).name


def values_by_name(flag: str, form: str, texts: list[str] | None) -> dict[str, str]:
    """Names may contain anything, and values never contain "=", so the last one divides them."""
    values: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = text.rpartition("=")
        if not equals:
            raise usage_error(flag, f"write {form}, not {text!r}")
        if name in values:
            raise usage_error(flag, f'"{name}" is given twice')
        values[name] = value
    return values


Subject = Annotated[
    Path, typer.Argument(metavar="FILE", help="An engine, or an ONNX model to build first.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON, and nothing else.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="A .npy file for one input, or a .npz file keyed by input name. Repeatable.",
    ),
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The seed of random inputs.")]
Device = Annotated[int, typer.Option(min=0, metavar="N", help="Which GPU to use.")]
Precision = Annotated[
    str | None,
    typer.Option(
        callback=_precision,
        metavar="NAME",
        help="fp32 (the default), tf32, fp16, bf16, int8 or fp8.",
    ),
]
TargetName = Annotated[
    str | None,
    typer.Option(
        callback=_target,
        metavar="NAME",
        help="auto (the GPU, else the CPU), cuda, cpu, emulator, or sm_NN to build with no GPU.",
    ),
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin", metavar="FILE", help="A plugin: a Python file or a shared library. Repeatable."
    ),
]
OptLevel = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=5,
        metavar="N",
        help=f"0 times nothing, and 5 the most kernels. The default is {DEFAULT_OPT_LEVEL}.",
    ),
]
Rebuild = Annotated[
    bool, typer.Option(help="Whether to rebuild an engine that was built for another target.")
]
