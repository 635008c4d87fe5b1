"""Error recorders. An object that has one reports its errors there, and not to its logger."""

from __future__ import annotations

from typing import Any

from glassrt.support import errors
from glassrt.trt.enums import Severity, _numbered
from glassrt.trt.logs import ILogger

ErrorCodeTRT = _numbered(
    "ErrorCodeTRT",
    """SUCCESS UNSPECIFIED_ERROR INTERNAL_ERROR INVALID_ARGUMENT INVALID_CONFIG FAILED_ALLOCATION
    FAILED_INITIALIZATION FAILED_EXECUTION FAILED_COMPUTATION INVALID_STATE UNSUPPORTED_STATE""",
)
_CODES = {
    errors.OutOfMemoryError: ErrorCodeTRT.FAILED_ALLOCATION,
    errors.DeviceError: ErrorCodeTRT.FAILED_EXECUTION,
    errors.BuildError: ErrorCodeTRT.INVALID_CONFIG,
    object: ErrorCodeTRT.INVALID_ARGUMENT,
}


class IErrorRecorder:
    """Only `report_error` is called. The other methods are for the script itself to define."""

    MAX_DESC_LENGTH = 127

    def report_error(self, val: Any, desc: str) -> bool:
        raise NotImplementedError("an error recorder has to define report_error")


class _Diverted(ILogger):
    def __new__(cls, *arguments: Any) -> _Diverted:
        return object.__new__(cls)  # it is not one of the script's loggers

    def __init__(self, logger: ILogger, recorder: IErrorRecorder) -> None:
        self.logger, self.recorder = logger, recorder

    def log(self, severity: Any, msg: str) -> None:
        if severity <= Severity.ERROR:
            self.recorder.report_error(ErrorCodeTRT.UNSPECIFIED_ERROR, msg)
        else:
            self.logger.log(severity, msg)

    def _record_error(self, cause: object) -> None:
        code = next(code for kind, code in _CODES.items() if isinstance(cause, kind))
        self.recorder.report_error(code, str(cause))


class Recording:
    """What an object makes is given its logger, and so inherits its recorder."""

    __slots__ = ()
    _logger_attribute = "_logger"

    @property
    def error_recorder(self) -> IErrorRecorder | None:
        logger = getattr(self, self._logger_attribute)
        return logger.recorder if isinstance(logger, _Diverted) else None

    @error_recorder.setter
    def error_recorder(self, recorder: IErrorRecorder | None) -> None:
        logger = getattr(self, self._logger_attribute)
        own = logger.logger if isinstance(logger, _Diverted) else logger
        setattr(self, self._logger_attribute, own if recorder is None else _Diverted(own, recorder))
