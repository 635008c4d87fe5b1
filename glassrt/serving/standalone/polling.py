"""Keeps a front end's event loop awake for a lone client.

A core that has gone to sleep wakes slowly and with cold caches, which costs a short request as
much as its run.
"""

from __future__ import annotations

import asyncio
import time

_AWAKE_SECONDS = 0.003


class Poller:
    def __init__(self) -> None:
        self._loop, self._until = asyncio.get_running_loop(), 0.0

    def stay_awake(self) -> None:
        if not self._until:
            self._loop.call_soon(self._poll)
        self._until = time.monotonic() + _AWAKE_SECONDS

    def _poll(self) -> None:
        if time.monotonic() < self._until:
            self._loop.call_soon(self._poll)
        else:
            self._until = 0
