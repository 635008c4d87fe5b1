"""A node that a plugin computes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from glassrt.ir.graph import Op, Role, TensorType, Value

if TYPE_CHECKING:
    from glassrt.plan.plan import Plan
    from glassrt.plugins.use import Use


@dataclass(frozen=True, eq=False)
class PluginCall(Op):
    """Until it has a `plan`, its operands are the model's. With one, they are its format's.

    The plan has one step. That reads its operands' buffers as they are, so precision must not
    narrow them. The cpu target computes the op through `plugins.on_host`.
    """

    role = Role.OPAQUE
    foldable = False
    use: Use
    types: tuple[TensorType, ...]
    plan: Plan | None = None

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def name(self) -> str:
        return self.use.plugin.op_type

    def infer(self, *inputs: Value) -> list[TensorType]:
        return list(self.types)
