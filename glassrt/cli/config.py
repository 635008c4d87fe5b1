"""`glassrt config`"""

from __future__ import annotations

import shlex
from typing import Annotated

import typer

from glassrt.cli import output
from glassrt.support import native_build

_RELEASES = (8, 10)


def config(
    cflags: Annotated[bool, typer.Option("--cflags", help="The compiler's flags.")] = False,
    libs: Annotated[bool, typer.Option("--libs", help="The linker's flags.")] = False,
    cmake_dir: Annotated[
        bool, typer.Option("--cmake-dir", help="The folder for CMake's glassrt_DIR.")
    ] = False,
    prefix: Annotated[
        bool, typer.Option("--prefix", help="The folder with include/ and lib/.")
    ] = False,
    release: Annotated[
        int, typer.Option(metavar="N", help="The release of TensorRT for --cflags: 8 or 10.")
    ] = 10,
) -> None:
    """Print what a C++ program needs to use GlassRT. The first call compiles the libraries."""
    if (cflags or libs) + cmake_dir + prefix != 1:
        raise typer.BadParameter("give --cflags, --libs or both; or --cmake-dir; or --prefix")
    if release not in _RELEASES:
        raise typer.BadParameter(f"--release is 8 or 10, not {release}")
    folder = native_build.prefix()
    include, lib = folder / "include", folder / "lib"
    if cmake_dir or prefix:
        return output.say(str(lib / "cmake" / "glassrt" if cmake_dir else folder))
    # nvcc takes these spellings too.
    words = [f"-I{include}", "-isystem", str(include / "plugin_common")] if cflags else []
    words += [f"-DGLASSRT_TENSORRT_RELEASE={release}"] if cflags and release != 10 else []
    if libs:
        words += [f"-L{lib}", "-Xlinker", "-rpath", "-Xlinker", str(lib), "-lnvinfer", "-lglassrt"]
    return output.say(shlex.join(words))
