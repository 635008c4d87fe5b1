"""What the host knows of a context's state: its shapes, its room and, when it can, its lengths."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.plan.precisions import overflows_fp16
from glassrt.plan.signature import Signature, Sizes
from glassrt.plan.state import Slot, State, StateTensor
from glassrt.runtime.program import OutOfRoom
from glassrt.runtime.state import StateMemory, resized
from glassrt.support import dtypes
from glassrt.support.abridging import abridged
from glassrt.support.errors import InputError


class KeptState:
    def __init__(self, state: State, memory: StateMemory, wait: Callable[[], None]) -> None:
        """`wait` returns when no run is in flight."""
        self.memory, self._wait, self._state = memory, wait, state
        self.rooms: Sizes = {}  # the capacities that have grown
        self.slots: tuple[Slot, ...] | None = None
        self.in_use = False  # since the last reset, so that its shapes are settled
        self.lengths: list[int] | None = [0] * len(state.lengths)  # None if only the device knows
        self.unwatched = False  # whether the caller may hold a graph that runs it unseen

    def reset(self) -> None:
        self._wait()
        self.memory.clear()
        self.in_use, self.lengths = False, [0] * len(self._state.lengths)

    def settle(self, slots: tuple[Slot, ...]) -> None:
        """Makes those the slots. In use, they can differ only in their room and their types."""
        if slots != self.slots and self.slots is not None:
            retyped = [x.dtype for x in slots] != [x.dtype for x in self.slots]
            if self.memory.captured and (self.in_use or retyped):
                raise InputError(
                    "this run needs the state in another shape or type than a graph that you "
                    "captured does; give it a context of its own"
                )
            if self.in_use:
                self._move_to(slots)
            else:
                self.reset()
        self.slots, self.in_use = slots, True

    def admit(self, signature: Signature, inputs: Sequence[Any], sizes: Sizes) -> list[int] | None:
        """Raises unless a run fits the state. Gives the lengths after it, if the host can tell."""
        was_in_use = self.in_use
        self.settle(signature.state.slots(sizes))
        try:
            return self._lengths_after(signature, inputs, sizes)
        except InputError:
            self.lengths = None  # a launch that was counted may have failed
            self.in_use = was_in_use
            return self._lengths_after(signature, inputs, sizes)

    def contents(self) -> dict[str, np.ndarray]:
        if not (self.in_use or self.unwatched) or self.slots is None:
            return {}
        self._wait()
        return self.memory.contents(self._state, self.slots)

    def fill(self, state: State, arrays: Mapping[str, np.ndarray], sizes: Sizes) -> None:
        """`arrays` has every tensor. Nothing changes unless they all fit."""
        lengths: dict[int | None, int] = {}
        for tensor in state.tensors:
            given = arrays[tensor.input].shape
            if len(given) != len(tensor.shape):
                raise InputError(f'the state "{tensor.input}" cannot have the shape {list(given)}')
            for axis, (dim, size) in enumerate(zip(tensor.shape, given)):
                if axis == tensor.axis:
                    lengths.setdefault(tensor.length, size)
                    size = max(size, sym.evaluate(dim, sizes))
                if isinstance(dim, sym.Expr) and isinstance(dim.atom, sym.Symbol):
                    sizes[dim.atom.key] = size
        slots = state.slots(sizes)
        for tensor, slot in zip(state.tensors, slots):
            _check_contents(tensor, arrays[tensor.input], slot, lengths.get(tensor.length))
        counts = [lengths[number] for number in range(len(state.lengths))]
        self.reset()
        self._write(slots, [*(arrays[x.input] for x in state.tensors), *map(np.array, counts)])
        self.rooms |= {symbol.key: sizes[symbol.key] for symbol in state.capacities}
        self.slots, self.in_use, self.lengths = slots, True, counts

    def _lengths(self) -> list[int]:
        if self.lengths is None or self.unwatched:
            assert self.slots is not None
            self._wait()
            self.lengths = self.memory.lengths(self._state, self.slots)
        return self.lengths

    def _lengths_after(
        self, signature: Signature, inputs: Sequence[Any], sizes: Sizes
    ) -> list[int] | None:
        state, lengths = signature.state, self._lengths()
        sizes = sizes | {str(x.symbol): n for x, n in zip(state.lengths, lengths)}
        after = []
        for number, (length, old) in enumerate(zip(state.lengths, lengths)):
            if any(symbol.key not in sizes for symbol in sym.symbols_in(length.after)):
                continue
            after.append(sym.evaluate(length.after, sizes))
            if after[-1] > sym.evaluate(length.room, sizes):
                if isinstance(length.room, sym.Expr):
                    raise OutOfRoom(str(length.room), after[-1])
                name = next(x.input for x in state.tensors if x.length == number)
                raise InputError(
                    f'the state is full: "{name}" has the length {old}, and this run would make '
                    f"that {after[-1]}, but the profile's maximum is {length.room}. The state is "
                    "unchanged; call reset_state(), or build with larger shapes."
                )
        held = f"the state's length is {', '.join(map(str, lengths))}"
        for spec, array in zip(signature.inputs, inputs):
            if spec.follows_state and any(np.less(array.shape, needed := spec.shape_at(sizes))):
                raise InputError(
                    f'input "{spec.name}" has shape {list(array.shape)}, but {held}, so this run '
                    f"needs at least {list(needed)}"
                )
        for condition in state.conditions:
            if not sym.evaluate(condition.holds, sizes):
                raise InputError(f"{abridged(condition.message)}, where {held}")
        return after if len(after) == len(lengths) else None

    def _move_to(self, slots: tuple[Slot, ...]) -> None:
        assert self.slots is not None
        for tensor, old, new in zip(self._state.tensors, self.slots, slots):
            if tensor.with_length(old.shape, 0) != tensor.with_length(new.shape, 0):
                had, wanted = (list(tensor.with_length(x.shape, "n")) for x in (old, new))
                raise InputError(
                    f'the state "{tensor.input}" has the shape {had}, but these inputs need '
                    f"{wanted}; call reset_state() first".replace("'n'", "n")
                )
        self._wait()
        arrays = [self.memory.read(self.slots, position) for position in range(len(slots))]
        self.memory.clear()
        try:
            self._write(slots, arrays)
        except BaseException:  # such as a lack of memory, which must not cost the state
            self._write(self.slots, arrays)
            raise

    def _write(self, slots: tuple[Slot, ...], arrays: Sequence[np.ndarray]) -> None:
        for position, (slot, array) in enumerate(zip(slots, arrays)):
            self.memory.write(slots, position, resized(array.astype(slot.dtype), slot.shape))


def _check_contents(tensor: StateTensor, array: np.ndarray, slot: Slot, length: int | None) -> None:
    fits = array.shape == tensor.with_length(slot.shape, length)
    if not fits or any(np.greater(array.shape, slot.shape)):
        raise InputError(
            f'the state "{tensor.input}" cannot have the shape {list(array.shape)}: it has room '
            f"for {list(slot.shape)}, and must be as long as the tensors that grow with it"
        )
    if slot.dtype == dtypes.FLOAT16 and overflows_fp16(array).any():
        raise InputError(
            f'the state "{tensor.input}" is kept in FP16, and these values overflow it'
        )
