"""trtexec's log: information on standard output, and warnings and errors on standard error."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from glassrt.support.escaping import plain, plain_lines
from glassrt.trt.enums import Severity
from glassrt.trt.logs import ILogger, letter, timestamp
from glassrt.version import __version__


class Log(ILogger):
    """As a logger it takes the library's messages, which get a tag of their own."""

    def __init__(self) -> None:
        self.verbose = False

    def log(self, severity: Any, msg: str) -> None:
        self._write(severity, msg, "[TRT] ")

    def info(self, text: str = "") -> None:
        self._write(Severity.INFO, text)

    def detail(self, text: str) -> None:
        self._write(Severity.VERBOSE, text)

    def warning(self, text: str) -> None:
        self._write(Severity.WARNING, text)

    def error(self, text: str) -> None:
        self._write(Severity.ERROR, text)

    def verdict(self, word: str, arguments: Sequence[str]) -> None:
        major, minor, patch = (int(part) for part in __version__.split(".")[:3])
        command = plain(" ".join(["glassrt exec", *arguments]))
        number = major * 10000 + minor * 100 + patch
        print(f"&&&& {word} GlassRT.trtexec [GlassRT v{number}] # {command}", flush=True)

    def _write(self, severity: Any, text: str, tag: str = "") -> None:
        if severity == Severity.VERBOSE and not self.verbose:
            return
        stream = sys.stderr if severity <= Severity.WARNING else sys.stdout
        start = f"{timestamp()} [{letter(severity)}] {tag}"
        print("\n".join(start + line for line in plain_lines(text).split("\n")), file=stream)
        stream.flush()
