"""Runs a command in which `import tensorrt` and `trtexec` are GlassRT's. Nothing is installed."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import glassrt
from glassrt import trt, trt8
from glassrt.compiler.autotune.cache import key_of
from glassrt.support.errors import GlassError
from glassrt.support.files import default_folder, explaining, replacing

_RELEASES = {8: trt8, 10: trt}
_MODULE = """\
import importlib.util
import sys

if importlib.util.find_spec("glassrt") is None:
    sys.path.append({root!r})
sys.modules[__name__] = importlib.import_module({module!r})
"""
_PROGRAM = "import sys, tensorrt; from glassrt.cli import main; main(['exec', *sys.argv[1:]])"


def launch(command: Sequence[str], release: int = 10) -> NoReturn:
    """The command replaces this process, so its signals and its exit status are its own."""
    if release not in _RELEASES:
        raise GlassError(f"the release must be one of {list(_RELEASES)}, not {release}")
    folder = _stand_ins(_RELEASES[release])

    def search_path(variable: str, *first: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, first), os.environ.get(variable)]))

    environment = os.environ | {
        "PYTHONPATH": search_path("PYTHONPATH", folder),
        "PATH": search_path("PATH", folder / "bin"),
    }
    if command[0].endswith(".py") or command[0] in ("-m", "-c"):
        command = [sys.executable, *command]
    beside_python = str(Path(sys.executable).parent)  # for an environment that is not activated
    program = shutil.which(command[0], path=os.pathsep.join([environment["PATH"], beside_python]))
    if program is None:
        raise GlassError(f"there is no program {command[0]}")
    sys.stdout.flush()
    with explaining(f"cannot run {program}"):
        os.execve(program, [program, *command[1:]], environment)


def _stand_ins(module: ModuleType) -> Path:
    """A folder in the cache, because the command's children may outlive it."""
    root = str(Path(glassrt.__file__).absolute().parent.parent)
    files = {
        "tensorrt.py": _MODULE.format(root=root, module=module.__name__),
        "bin/trtexec": f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", _PROGRAM])} "$@"\n',
        # Tools that check their requirements would otherwise install the real one.
        f"tensorrt-{module.__version__}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: tensorrt\nVersion: {module.__version__}\n"
            "Summary: GlassRT, standing in for TensorRT\n"
        ),
    }
    folder = default_folder().absolute() / "launcher" / key_of(files)[:16]
    try:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as file:
                file.write(os.fsencode(text))
                if name.startswith("bin/"):
                    os.fchmod(file.fileno(), 0o755)
    except OSError as error:
        raise GlassError(
            f"cannot write to {folder}: {error.strerror}; set GLASSRT_CACHE_DIR to another folder"
        ) from None
    return folder
