"""Leaves a context as it was when memory runs out, so that a smaller request finds room."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from glassrt.runtime.cuda.contexts import allowed_during_capture
from glassrt.support.errors import OutOfMemoryError

Method = TypeVar("Method", bound=Callable[..., Any])


def giving_back_on_shortage(method: Method) -> Method:
    """For the methods of a CudaExecutor that grow its arenas."""

    @functools.wraps(method)
    def guarded(executor: Any, *arguments: Any) -> Any:
        before = [arena.mapped_bytes for arena in executor._arenas]
        try:
            return method(executor, *arguments)
        except OutOfMemoryError as error:
            with executor.device.current, allowed_during_capture():
                executor.device.execute([])  # inputs may be on their way into the new memory
            executor._runs.clear()  # the newest may point into it
            for arena, nbytes in zip(executor._arenas, before):
                arena.shrink(nbytes)
            # The frames hold result arrays, and the caller may try again inside its `except`.
            raise error.with_traceback(None) from None

    return cast(Method, guarded)
