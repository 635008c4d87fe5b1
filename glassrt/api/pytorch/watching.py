"""Notices when a weight is written to, or gets other memory, in nanoseconds for each.

A tensor's version counter misses writes through `.data`, and inference tensors have none. So a
watched storage is marked as copy-on-write, with no second owner. PyTorch takes that mark off, and
copies nothing, before it lets any code write.

Asking PyTorch about hundreds of weights would take longer than a launch. The words that hold the
answers are read from its C++ objects in one gather instead. A trial finds where they are.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from glassrt.runtime.dlpack import as_bits
from glassrt.support import dtypes

_WORD = 8
# All of memory as words, from the second on. Only the method is kept, so nothing can print it.
_take: Callable[[np.ndarray], np.ndarray] = as_bits(
    _WORD, dtypes.INT64, (1 << 54,), (_WORD,), None
).take


class _Fields(NamedTuple):
    """Offsets in words."""

    storage: int  # in a tensor's object, as the next is
    offset: int
    mark: int  # in a storage's object, as the next is
    data: int


class _Storage:
    """Its weak reference keeps the C++ object readable, but not its data."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.reference = StorageWeakRef(storage)
        self.markings = 0  # so that one watch cannot hide a write from another


_storages: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()
_lock = threading.RLock()
_markings = 0  # of all storages


def _index(address: int) -> int:
    return address // _WORD - 1


@functools.cache
def _fields() -> _Fields | None:
    def words(address: int, count: int) -> list[int]:
        return _take(_index(address) + np.arange(count)).tolist()

    try:
        trial = torch.zeros(800, device="cpu")[777:]
        storage = trial.untyped_storage()._cdata
        own, plain = words(trial._cdata, 20), words(storage, 6)
        torch._lazy_clone(trial)
        marked = words(storage, 6)
        trial.data.add_(1)
        # The first two words are the type and the count of references.
        mark = next(n for n in range(2, 6) if marked[n] != plain[n] == words(storage, 6)[n])
        data = plain.index(trial.untyped_storage().data_ptr())
        return _Fields(own.index(storage), own.index(777), mark, data)
    except (AttributeError, RuntimeError, StopIteration, ValueError):
        return None


def can_watch(tensor: torch.Tensor) -> bool:
    """Memory that is shared with NumPy, a file or another process can change unseen.

    So can a weight with a gradient, whose optimizer may step in a CUDA graph.
    """
    if tensor.is_leaf and tensor.grad is not None:
        return False
    storage = tensor.untyped_storage()
    if _fields() is None or not storage.resizable() or not tensor.numel():
        return False
    try:
        _mark(tensor)
    except RuntimeError:
        return False
    return True


def _mark(tensor: torch.Tensor) -> _Storage:
    global _markings
    storage = tensor.untyped_storage()
    with _lock:
        watched = _storages.get(storage._cdata) or _Storage(storage)
        _storages[storage._cdata] = watched
        if not torch._C._is_cow_tensor(tensor):
            torch._lazy_clone(tensor.detach())
            watched.markings += 1
            _markings += 1
        return watched


class Watch:
    """The caller has to keep the tensors alive while it asks."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        with _lock:
            self._storages = list(map(_mark, tensors))
            self._counts = [storage.markings for storage in self._storages]
            self._markings = _markings
        self._indices = np.array([_indices_of(x, "mark") for x in tensors], np.intp).reshape(-1, 3)
        self._words = _take(self._indices)
        self._bytes = self._words.tobytes()

    def touched(self) -> list[int]:
        """The positions of the tensors that may have changed."""
        if self._markings == _markings and _take(self._indices).tobytes() == self._bytes:
            return []
        with _lock:
            differs = (_take(self._indices) != self._words).any(axis=1)
            differs |= np.not_equal([s.markings for s in self._storages], self._counts)
            if not differs.any():
                self._markings = _markings
        return np.flatnonzero(differs).tolist()


class _Place(NamedTuple):
    addresses: tuple[int, ...]
    indices: np.ndarray
    words: bytes
    references: list[object]


class Addresses:
    """Those of a few sets of tensors that seldom move."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._places: dict[bytes, _Place] = {}

    def of(self, tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
        key = identity_of(tensors)
        if (place := self._places.get(key)) and _take(place.indices).tobytes() == place.words:
            return place.addresses
        addresses = tuple(x.data_ptr() for x in tensors)
        if _fields() is not None:
            if len(self._places) >= self._most:
                self._places.clear()
            forget = functools.partial(self._places.pop, key)
            references: list[object] = [weakref.ref(x, forget) for x in tensors]
            references += [StorageWeakRef(x.untyped_storage()) for x in tensors]
            indices = np.array([_indices_of(x, "data") for x in tensors], np.intp)
            self._places[key] = _Place(addresses, indices, _take(indices).tobytes(), references)
        return addresses


def identity_of(tensors: Sequence[torch.Tensor]) -> bytes:
    """The addresses of their Python objects, sooner than `id` gives them."""
    return np.fromiter(tensors, object, len(tensors)).tobytes()


def _indices_of(tensor: torch.Tensor, of_storage: str) -> tuple[int, int, int]:
    fields = _fields()
    assert fields is not None
    own, storage = _index(tensor._cdata), _index(tensor.untyped_storage()._cdata)
    return own + fields.storage, own + fields.offset, storage + getattr(fields, of_storage)
