"""Runs the command line, and Python programs, as a user does."""

import contextlib
import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from glassrt.cli import main

ROOT = Path(__file__).parents[2]
# Ends a program by printing which of the compiler's packages it imported.
PRINT_HEAVY_IMPORTS = "import sys; print(sorted({'onnx', 'triton', 'torch'} & set(sys.modules)))"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one message of an expected failure."""
        assert (self.status, self.out) == (1, ""), self.err
        _, message = self.err.split("error: ")
        return message.strip()


def glassrt_command(*arguments):
    """In this process, which is faster. An unexpected exception fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main(list(map(str, arguments)))
    return Outcome(stop.value.code, out.getvalue(), err.getvalue())


def python(*arguments, stdin=None, seconds=300, **variables):
    """In a new process."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": paths} | variables,
        timeout=seconds,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)
