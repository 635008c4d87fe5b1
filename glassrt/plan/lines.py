"""From a line of a kernel's source to the place where someone wrote it."""

from __future__ import annotations

from typing import NamedTuple

from glassrt.plan.plan import Kernel

# What line tables and compilers' messages call a kernel's source.
SOURCE_NAME = "glassrt_plugin_source"


class SourceLine(NamedTuple):
    file: str
    line: int
    text: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}"
        return f"{place}: {self.text}" if self.text else place


def source_line(kernel: Kernel, line: int) -> SourceLine:
    text = "".join(kernel.source.split("\n")[line - 1 : line]).strip()
    for start, file, first in reversed(kernel.origins):
        if start <= line:
            return SourceLine(file, first + line - start, text)
    return SourceLine(f"<the {kernel.name} kernel>", line, text)
