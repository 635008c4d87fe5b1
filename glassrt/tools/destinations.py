"""Checks where a command will write, before a long build and before any file is lost."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from glassrt.support.array_files import array_files_in
from glassrt.support.errors import GlassError, ModelError

_CODE = {".py", ".cu", ".cuh", ".h", ".hpp", ".so"}


@dataclass(frozen=True)
class Sources:
    """What a command reads."""

    files: Sequence[Path | None] = ()
    samples: Sequence[Path] = ()  # files, or folders of them
    models: Sequence[Path] = ()  # ONNX files, whose external data counts too
    plugins: Sequence[Path] = ()

    def protect(self, destinations: Iterable[Path | None]) -> None:
        """Refuses one that is a source or another destination, under whatever name."""
        written = list(filter(None, destinations))
        read = list(self._all(any(map(os.path.exists, written)))) if written else []
        for number, path in enumerate(written):
            for others, use in ((read, "read"), (written[:number], "written")):
                if same := next((x for x in others if _is_same_file(path, x)), None):
                    raise GlassError(
                        f"writing {path} would replace the file that is being {use} "
                        f"({same} names the same file)"
                    )
            # Which modules, sources and libraries a plugin uses shows only when it runs.
            is_code = Path(os.path.realpath(path)).suffix in _CODE
            if self.plugins and is_code and os.path.exists(path):
                raise GlassError(f"writing {path} would replace code that a plugin may read")

    def _all(self, with_external_data: bool) -> Iterator[Path]:
        """What cannot be read is left for the command to report."""
        yield from filter(None, [*self.files, *self.models, *self.plugins])
        for path in map(Path, map(os.path.expanduser, self.samples)):
            with contextlib.suppress(OSError):
                yield from array_files_in(path) if path.is_dir() else [path]
        for model in filter(os.path.isfile, self.models) if with_external_data else ():
            from glassrt.compiler.frontend.model_file import data_files

            with contextlib.suppress(ModelError):
                yield from data_files(model)


def check_writable(path: Path) -> None:
    target = Path(os.path.realpath(path))
    if os.path.isdir(target):
        raise GlassError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(target.parent):
        folder = target.parent if os.path.islink(path) else path.parent
        raise GlassError(f"cannot write {path}: there is no folder {folder}")
    if os.path.exists(path) and not os.path.isfile(path):
        raise GlassError(f"cannot write {path}: it is not a regular file")
    if not os.access(target.parent, os.W_OK):
        raise GlassError(f"cannot write {path}: its folder is read-only")


def _is_same_file(one: Path, other: Path) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:  # one of them is yet to be written
        return os.path.realpath(one) == os.path.realpath(other)
    except ValueError:  # a model may name a file that there cannot be
        return False
