"""A node that code from outside computes."""

from __future__ import annotations

from dataclasses import dataclass

from glassrt.ir.graph import Op, Role, TensorType, Value


@dataclass(frozen=True, eq=False)
class ExternalCall(Op):
    """That code reads its operands' buffers as they are, so precision must not narrow them."""

    role = Role.OPAQUE
    foldable = False
    types: tuple[TensorType, ...]

    def infer(self, *inputs: Value) -> list[TensorType]:
        return list(self.types)
