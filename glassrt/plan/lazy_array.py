"""An array that is a formula over other arrays, and computes only the part that is asked for."""

from __future__ import annotations

import functools
import math
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from glassrt.plan.actions import ACTIONS, Action, Read, strided
from glassrt.support import dtypes, scratch, slabs
from glassrt.support.dtypes import DType
from glassrt.support.slabs import Box

_MOST_SPREAD = 16
_LARGEST_READ = 4  # in slabs


def lazy(
    action: Action, dtype: DType, operands: Sequence[np.ndarray], settings: Mapping[str, Any] = {}
) -> np.ndarray:
    """A view where that will do, and else a LazyArray, which stands in for an ndarray."""
    made, (x, *_) = LazyArray(action, dtype, operands, settings), operands
    if isinstance(x, np.ndarray) and x.dtype == dtype:
        if action is ACTIONS["transpose"]:
            return x.transpose(settings["perm"])
        if action is ACTIONS["slice"]:
            return np.asarray(strided(x, **settings))
        if action is ACTIONS["reshape"]:
            moves_ones = np.squeeze(x).shape == tuple(n for n in made.shape if n != 1)
            if x.flags.c_contiguous or moves_ones:
                return x.reshape(made.shape)
            # As a formula, it can be made dense in a file if slabs cannot follow the reshape.
            return lazy(action, dtype, [converted(x, dtype)], settings)
    return cast(np.ndarray, made)


def converted(array: np.ndarray, dtype: DType) -> np.ndarray:
    return lazy(ACTIONS["cast"], dtype, [array])


class LazyArray(NDArrayOperatorsMixin):
    """Its shape, its type and a box of it are cheap, so `support.slabs` walks it in little memory.

    Any other use works as with an ndarray. It first computes the whole, into a mapped file.
    """

    def __init__(
        self,
        action: Action,
        dtype: DType,
        operands: Sequence[np.ndarray],
        settings: Mapping[str, Any],
    ) -> None:
        self.action, self.operands, self.settings = action, tuple(operands), settings
        self.dtype, self.shape = np.dtype(dtype), action.shape(*operands, **settings)
        if not all(isinstance(size, int | np.integer) and size >= 0 for size in self.shape):
            raise ValueError(f"a weight would have the shape {list(self.shape)}")
        self.shape = tuple(map(int, self.shape))
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.itemsize, self.nbytes = self.dtype.itemsize, self.size * self.dtype.itemsize
        formulas: list[Any] = [x for x in operands if isinstance(x, LazyArray)]
        # About how many elements are computed on the way to one of its own.
        spreads = (x.spread * max(1, x.size // max(1, self.size)) for x in formulas)
        self.spread: int = min(max(spreads, default=1), _MOST_SPREAD)
        self.depth: int = 1 + max((x.depth for x in formulas), default=0)
        self._whole: np.ndarray | None = None
        self._lock = threading.RLock()

    def whole(self) -> np.ndarray:
        with self._lock:
            if self._whole is None and 0 < self.nbytes < scratch.SMALLEST_MAPPED:
                self._whole = np.asarray(self._part(slabs.whole_box(self.shape)), order="C")
            elif self._whole is None:
                self._whole = scratch.kept(cast(np.ndarray, self))
            return self._whole

    def try_on_zeros(self) -> None:
        """Raises if the action cannot take its operands' types or its settings."""

        def zeros(x: np.ndarray, box: Box) -> np.ndarray:
            return np.broadcast_to(np.zeros((), x.dtype), slabs.shape_of(box))

        if self.size:
            with np.errstate(all="ignore"):
                self._compute(zeros, slabs.whole_box([1] * self.ndim))

    def __getitem__(self, key: Any) -> Any:
        is_box = isinstance(key, tuple) and len(key) == self.ndim
        if is_box and all(isinstance(part, slice) and part.step is None for part in key):
            box = tuple(slice(*part.indices(size)[:2]) for part, size in zip(key, self.shape))
            sizes = slabs.shape_of(box)
            if min(sizes, default=1) > 0 and math.prod(sizes) <= slabs.SLAB_ELEMENTS:
                return self._part(box)
        return self.whole()[key]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.whole(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        arrays = (x.whole() if isinstance(x, LazyArray) else x for x in operands)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self.whole(), name)

    def __reduce__(self) -> Any:
        return np.asarray, (self.whole(),)

    @functools.cached_property
    def _shared(self) -> set[int]:
        """The formulas below it that several others read."""
        readers: Counter[int] = Counter()
        pending: list[Any] = list(self.operands)
        while pending:
            if isinstance(x := pending.pop(), LazyArray):
                readers[id(x)] += 1
                pending += x.operands if readers[id(x)] == 1 else ()
        return {key for key, count in readers.items() if count > 1}

    def _part(self, box: Box) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self._compute(_Reader(self._shared).read, box)

    def _compute(self, read: Read, box: Box) -> np.ndarray:
        if self._whole is not None:
            return np.asarray(self._whole[box])
        part = np.asarray(self.action.part(read, box, *self.operands, **self.settings))
        if self.action.keeps_bits:
            if part.itemsize != self.itemsize:
                raise ValueError(f"{part.dtype} and {self.dtype} differ in width")
            return part.view(self.dtype)
        if part.dtype in dtypes.HALVES and part.dtype != self.dtype:
            part = part.astype(np.float32)
        return part.astype(self.dtype, copy=False)


class _Reader:
    """Computes one box, and each part that it needs twice only once."""

    def __init__(self, shared: set[int]) -> None:
        self._shared = shared
        self._known: dict[tuple[Any, ...], np.ndarray] = {}

    def read(self, x: np.ndarray | LazyArray, box: Box) -> np.ndarray:
        if not isinstance(x, LazyArray):
            return np.asarray(x[box])
        if math.prod(slabs.shape_of(box)) > _LARGEST_READ * slabs.SLAB_ELEMENTS:
            return x.whole()[box]  # the slab is scattered over it
        if id(x) not in self._shared:
            return x._compute(self.read, box)
        key = id(x), *((part.start, part.stop) for part in box)
        if key not in self._known:
            self._known[key] = x._compute(self.read, box)
        return self._known[key]
