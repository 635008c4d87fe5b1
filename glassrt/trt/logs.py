"""Loggers. As in TensorRT, a failure is a logged error and a result of False or None."""

from __future__ import annotations

import sys
import time
import weakref
from contextlib import AbstractContextManager
from typing import Any, Self

from glassrt.support.errors import notices_to
from glassrt.support.escaping import plain_lines
from glassrt.trt.basics import Scoped
from glassrt.trt.enums import Severity

_loggers: list[weakref.ref[ILogger]] = []


class ILogger(Scoped):
    Severity = Severity
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = Severity

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        """Subclasses do not always call `__init__`."""
        made = super().__new__(cls)
        _loggers[:] = [*(x for x in _loggers if x() is not None), weakref.ref(made)]
        return made

    def log(self, severity: Any, msg: str) -> None:
        raise NotImplementedError("a logger has to define log(severity, msg)")


class Logger(ILogger):
    def __init__(self, min_severity: Any = Severity.WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: Any, msg: str) -> None:
        if severity <= self.min_severity:
            print(f"{timestamp()} [TRT] [{letter(severity)}] {plain_lines(msg)}", file=sys.stderr)


def global_logger() -> ILogger:
    """For what has no logger of its own, such as a plugin creator: the script's newest."""
    return (
        next((x for x in (ref() for ref in reversed(_loggers)) if x is not None), None) or Logger()
    )


def timestamp() -> str:
    return time.strftime("[%m/%d/%Y-%H:%M:%S]")


def letter(severity: Any) -> str:
    return "FEWIV"[severity]


def fail(logger: ILogger, cause: object) -> bool:
    if report := getattr(logger, "_record_error", None):  # to an error recorder
        report(cause)
    else:
        logger.log(Severity.ERROR, str(cause))
    return False


def warn(logger: ILogger, message: str) -> None:
    logger.log(Severity.WARNING, message)


def inform(logger: ILogger, message: str) -> None:
    logger.log(Severity.INFO, message)


def notices_logged(
    logger: ILogger, severity: Any = Severity.WARNING
) -> AbstractContextManager[None]:
    return notices_to(lambda message: logger.log(severity, message))
