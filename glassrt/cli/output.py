"""Everything that the command line prints. Reports go to stdout, and the rest to stderr.

Names come from files that anyone may have written, so all text passes through `plain`.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from glassrt.support.abridging import abridged
from glassrt.support.errors import GlassWarning
from glassrt.support.escaping import plain, plain_lines

_UNLIMITED_WIDTH = 1 << 16


def say(text: str = "") -> None:
    print(plain(text))


def say_lines(text: str) -> None:
    print(plain_lines(text))


def heading(text: str) -> None:
    _console().print(Text(f"\n{plain(text)}", style="bold"), soft_wrap=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose title starts with ">" is aligned to the right."""
    titles = [column.removeprefix(">") for column in columns]
    grid = Table(box=None, show_header=any(titles), header_style="dim", padding=(0, 0, 0, 2))
    for column, title in zip(columns, titles):
        grid.add_column(title, justify="left" if column == title else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(plain(cell)) for cell in row))
    console = _console()
    with console.capture() as drawn:
        console.print(grid)
    for line in drawn.get().splitlines():
        print(line.rstrip())


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def complain(message: str) -> None:
    print(f"error: {plain_lines(message)}", file=sys.stderr)


def discard_unwritten() -> None:
    """Python would try again at exit, and print the failure."""
    with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


@contextlib.contextmanager
def terminal() -> Iterator[None]:
    """Prints each notice once, as one line, and lets any name be printed in any locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    show_other = warnings.showwarning
    shown: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if not issubclass(category, GlassWarning):
            show_other(message, category, *where, **more)
        elif str(message) not in shown:
            shown.add(str(message))
            line = " ".join(part.strip() for part in str(message).split("\n"))
            print(f"note: {plain(line)}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", GlassWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def duration(microseconds: float) -> str:
    if microseconds < 1e3:
        return f"{microseconds:.1f} us"
    return f"{microseconds / 1e3:.2f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:.2f} s"


def shape(dims: Iterable[object]) -> str:
    return abridged(f"[{', '.join(map(str, dims))}]")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("s" if number != 1 else "")


def _console() -> Console:
    # A pipe gets whole rows, which grep can find.
    return Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH, highlight=False)
