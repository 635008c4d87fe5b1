"""The supervisor's child processes, from both sides."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from glassrt.support.errors import GlassError, notices_to


class Child:
    """It runs a module's `main`, and reports None each time that it has reached a stage."""

    def __init__(
        self,
        label: str,
        module: str,
        orders: Any,
        descriptors: Sequence[int],
        variables: Mapping[str, str],
    ) -> None:
        self.label, self._orders, self._module = label, orders, module
        self._descriptors, self._variables = descriptors, variables

    def start(self) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        paths = os.pathsep.join(filter(None, sys.path))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module, str(theirs.fileno())],
                stdin=subprocess.PIPE,  # it ends when we do, however that happens
                stdout=2,  # what libraries print must not get into --json
                pass_fds=[theirs.fileno(), *self._descriptors],
                env=os.environ | {"PYTHONPATH": paths, **self._variables},
                start_new_session=True,  # Ctrl-C is the supervisor's to handle
            )
        self.tell(self._orders)

    def tell(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `hear` reports its end
            self.pipe.send(message)

    def hear(self) -> None:
        """Waits for its next stage. Raises GlassError if it fails or ends."""
        try:
            error = self.pipe.recv()
        except (EOFError, OSError):
            raise GlassError(f"{self.label} ended with status {self.process.wait()}") from None
        if error:
            raise GlassError(f"{self.label} could not start: {error}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.pipe.close()
        assert self.process.stdin
        self.process.stdin.close()


def run_as_child(main: Callable[[Any, Connection], None]) -> None:
    def end_with_the_supervisor() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=end_with_the_supervisor, daemon=True).start()
    pipe = Connection(int(sys.argv[1]))
    try:
        with notices_to(lambda message: print(f"note: {message}", file=sys.stderr)):
            main(pipe.recv(), pipe)
    except GlassError as error:
        pipe.send(str(error))
