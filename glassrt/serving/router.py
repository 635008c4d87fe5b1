"""Ray's own choice of replica, kept from swamping a replica that has one free place."""

from __future__ import annotations

import asyncio
from typing import Any

from ray.serve._private.request_router import PowerOfTwoChoicesRequestRouter


class OneAtATimeRouter(PowerOfTwoChoicesRequestRouter):
    async def choose_replicas(self, *arguments: Any, **keywords: Any) -> Any:
        # A request counts against its replica only once its own task has run. Without this pause,
        # all that wait are sent to the same place, and turning them away takes most of its time.
        await asyncio.sleep(0)
        return await super().choose_replicas(*arguments, **keywords)
