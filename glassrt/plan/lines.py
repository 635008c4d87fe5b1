"""From a line of a kernel's source to the place where someone wrote it."""

from __future__ import annotations

from typing import NamedTuple

from glassrt.plan.plan import Kernel, PluginKernel


class SourceLine(NamedTuple):
    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f": {self.text}" if self.text else "")


def source_line(kernel: Kernel, line: int) -> SourceLine:
    text = "".join(kernel.source.split("\n")[line - 1 : line]).strip()
    origins = kernel.origins if isinstance(kernel, PluginKernel) else []
    for start, file, first in reversed(origins):
        if start <= line:
            return SourceLine(file, first + line - start, text)
    return SourceLine(f"<the {kernel.name} kernel>", line, text)
