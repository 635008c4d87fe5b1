"""What differs between kernel languages in printing a scalar expression or a statement."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from glassrt.support import dtypes
from glassrt.support.dtypes import DType


@dataclass(frozen=True)
class Spelling:
    """A function's code. {0}, {1}... are the operands, and {type} is the result's type."""

    code: str
    integer: str | None = None  # where integers, bools or float64 need other code
    boolean: str | None = None
    double: str | None = None
    fast: str | None = None  # accurate enough for a result that is rounded to 16 bits

    def code_for(self, dtype: DType, fast: bool) -> str:
        if dtype == dtypes.BOOL:
            return self.boolean or self.integer or self.code
        if dtypes.is_integer(dtype):
            return self.integer or self.code
        if dtype == dtypes.FLOAT64:
            return self.double or self.code
        return self.fast if fast and self.fast else self.code


class Renderer(ABC):
    # One for each name that `Reader.call` takes, but for its three conversions.
    spellings: ClassVar[dict[str, Spelling]]

    def function(self, name: str, operand: DType, result: DType, fast: bool = False) -> str:
        """Code with {0}, {1}... for the operands, of which the last has the type `operand`."""
        code = self.spellings[name].code_for(operand, fast)
        return code.replace("{type}", self.type_name(result))

    @abstractmethod
    def type_name(self, dtype: DType) -> str: ...

    @abstractmethod
    def literal(self, number: float, dtype: DType) -> str: ...

    @abstractmethod
    def converted(self, code: str, target: DType) -> str: ...

    @abstractmethod
    def reinterpreted(self, code: str, target: DType) -> str:
        """The same bits as another type of the same width."""

    @abstractmethod
    def index_division(self, x: str, divisor: str, remainder: bool) -> str:
        """Of an index that is not negative."""

    @abstractmethod
    def assignment(self, name: str, code: str) -> str: ...

    @abstractmethod
    def block(self, header: str, lines: list[str]) -> list[str]: ...
